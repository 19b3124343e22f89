"""The state of a policy with memory, as its callers hold it."""

from typing import Any, NamedTuple

import numpy as np

from tfagents_lite.errors import SpaceError, UsageError
from tfagents_lite.spaces.task import Arrays

# Its key among an observation's fields, whose own names have no capitals.
STATE = "STATE"
NEXT_STATE = "next_state"


class Memory(NamedTuple):
    """One float32 vector per env, all zeros at an episode's start.

    With `takes_reward` its last entry holds the last reward. A policy leaves that entry at zero.
    """

    size: int
    takes_reward: bool

    def zeros(self, count: int) -> np.ndarray:
        return np.zeros((count, self.size), np.float32)

    def carried(self, next_state: Any, reward: Any, ended: Any) -> Any:
        """The state for the next step, once this one's outcome is known. It takes tensors too."""
        if self.takes_reward:
            last = np.eye(1, self.size, self.size - 1, np.float32)
            next_state = next_state + reward[:, None] * last
        return next_state * (1.0 - ended[:, None])


def _checked(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            values = np.array(given, np.float32)
    except (TypeError, ValueError):
        raise SpaceError(f"{name} is {given!r:.60}, not an array of numbers.") from None
    if values.shape != shape:
        raise SpaceError(f"{name} has shape {values.shape}, not {shape}.")
    if not np.isfinite(values).all():
        raise SpaceError(f"{name} is not finite.")
    return values


def read_state(memory: Memory | None, state: Any, reward: Any, rows: int) -> Arrays:
    """Check a caller's batch of states and last rewards, and return the field that holds them."""
    if reward is not None and not (memory and memory.takes_reward):
        raise UsageError("This policy takes no reward, as its memory_inputs had none.")
    if memory is None:
        if state is not None:
            raise UsageError("This policy has no memory, so it takes no state.")
        return {}
    if state is None:
        raise UsageError(
            f"This policy has memory, so pass state, of shape (batch, {memory.size}): zeros at an "
            "episode's start, and then the last next_state. Or use player(), which holds it."
        )
    values = _checked("state", state, (rows, memory.size))
    if memory.takes_reward:
        if reward is None:
            raise UsageError("This policy takes the last reward. Pass reward; 0 at a first step.")
        values[:, -1] = _checked("reward", reward, (rows,))
    return {STATE: values}


class States:
    """Holds the state of several envs for code that acts from Python. Without memory, none."""

    def __init__(self, memory: Memory | None, count: int) -> None:
        self._memory = memory
        self._next = memory.zeros(count) if memory else None

    def field(self, reward: np.ndarray, first: np.ndarray) -> Arrays:
        """The state to act from, given each env's last reward and whether its episode is new."""
        return {STATE: self._memory.carried(self._next, reward, first)} if self._memory else {}

    def keep(self, results: Arrays) -> Arrays:
        """Take the next state from a policy's results, and return them."""
        self._next = results.get(NEXT_STATE)
        return results
