"""Acting through an episode with a policy that may have memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfagents_lite.errors import UsageError
from tfagents_lite.spaces.task import Arrays, Memory, read_state

# From an observation, its mask, `deterministic` and the state's field, to an action and any state.
Step = Callable[[Any, Any, bool, Arrays], tuple[Any, np.ndarray | None]]


def refuse_with_memory(memory: Memory | None, way: str = "player()") -> None:
    if memory is not None:
        raise UsageError(
            f"This policy has memory, so an action depends on the steps before it. Use {way}, "
            "whose act holds the state, and call its reset() at each episode's start."
        )


class Player:
    """Acts in one env, and holds the state of a policy with memory. `player()` makes one."""

    state: np.ndarray | None
    """None without memory. To go on with an episode elsewhere, give it to another player."""

    def __init__(self, memory: Memory | None, step: Step) -> None:
        self._memory, self._step = memory, step
        self.reset()

    def reset(self) -> None:
        """Forget everything, as a new episode needs."""
        self.state = self._memory.zeros(1)[0] if self._memory else None

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool = True,
        *,
        reward: float | None = None,
    ) -> Any:
        """One action for the episode's next raw observation.

        If `memory_inputs` has `"reward"`, give the last step's at every step but the first.
        """
        if reward is None and self._memory and self._memory.takes_reward and not np.any(self.state):
            reward = 0.0
        state, paid = (None if x is None else [x] for x in (self.state, reward))
        field = read_state(self._memory, state, paid, 1)
        action, following = self._step(observation, action_mask, deterministic, field)
        self.state = None if following is None else following[0]
        return action
