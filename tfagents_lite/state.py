"""How an agent's parts hand over their state, and get it back."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

_BLOCK_BYTES = 8 * 2**20
# What a part's `state()` gives: variables or arrays, by the names that a checkpoint uses.
StateDict = dict[str, Any]


class StateMismatchError(Exception):
    """Stored state has no place in the agent that was built for it."""


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """An array that may be too large to hold twice, and so is read a block at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    # Given the number of rows in a block, yields all the blocks in order.
    read: Callable[[int], Iterator[np.ndarray]]

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each block, after the number of its first row."""
        size = max(1, _BLOCK_BYTES // max(1, self.dtype.itemsize * math.prod(self.shape[1:])))
        return ((index * size, block) for index, block in enumerate(self.read(size)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        count = max(1, math.prod(self.shape[:1]))
        return np.array(next(self.read(count), ()), self.dtype).reshape(self.shape)


def as_array(value: Any) -> np.ndarray:
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def prefixed(prefix: str, state: Mapping[str, Any]) -> StateDict:
    return {f"{prefix}/{name}": value for name, value in state.items()}


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a part's `restore` gets: its state, and how the settings differ from that state's."""

    state: Mapping[str, Any]
    settings: Mapping[str, Any]
    """The settings that the state was made under, as JSON values."""
    changed: frozenset[str] = frozenset()
    """The settings that have another value now, and `"seed"` and `"env"` if those do."""

    def under(self, prefix: str) -> "Stored":
        """The entries whose names start with `prefix` and a slash, without that start."""
        start = f"{prefix}/"
        found = {k.removeprefix(start): x for k, x in self.state.items() if k.startswith(start)}
        return dataclasses.replace(self, state=found)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: as_array(value) for name, value in self.state.items()}

    def __bool__(self) -> bool:
        return bool(self.state)

    def __contains__(self, name: str) -> bool:
        return name in self.state

    def entry(self, name: str) -> Any:
        if name not in self.state:
            raise StateMismatchError(f"it lacks {name}")
        return self.state[name]

    def __getitem__(self, name: str) -> np.ndarray:
        return as_array(self.entry(name))

    def assign(self, variables: Mapping[str, Any]) -> None:
        """Give each of `variables` the value stored under its name."""
        for name, variable in variables.items():
            value, shape = self[name], tuple(variable.shape)
            if value.shape != shape:
                raise StateMismatchError(f"it holds {name} with shape {value.shape}, not {shape}")
            variable.assign(value)


class Stateful(Protocol):
    """A part of an agent that a checkpoint holds."""

    def state(self, replay: bool) -> StateDict:
        """Its variables and arrays by name. Without `replay`, stored steps are left out."""

    def restore(self, stored: Stored) -> None:
        """Take what `state` gave, perhaps under other settings."""
