"""Keeping an episode's last observation from the reset that SameStep autoreset makes at once.

Gymnasium does not copy it first, so an env that reuses its arrays overwrites it.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from tfagents_lite.errors import EnvError
from tfagents_lite.spaces.description import KeyPath, label, value_at_path

# A discrete field beside others that differ may equal the next episode's first by chance.
_COINCIDENCES = 8


class _CopyLast(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        last = copy.deepcopy(observation) if terminated or truncated else observation
        return last, reward, terminated, truncated, info


@contextlib.contextmanager
def copying_steps(env: VectorEnv) -> Iterator[None]:
    """Makes a `SyncVectorEnv`'s envs return copies. Only for a step, since it is the user's."""
    if not isinstance(env, SyncVectorEnv):
        yield
        return
    own, env.envs = env.envs, list(map(_CopyLast, env.envs))
    try:
        yield
    finally:
        env.envs = own


def _leaves(space: gymnasium.Space, path: KeyPath = ()) -> list[KeyPath]:
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        parts = space.items() if isinstance(space, Mapping) else enumerate(space.spaces)
        return [leaf for key, part in parts for leaf in _leaves(part, (*path, key))]
    return [path] if space.shape is not None else []


class OverwriteCheck:
    """Refuses a vector env whose single envs are out of reach, if it loses last observations.

    The sign is a field that jumps to its reset value in a truncated episode's last step, and has
    never been seen to differ from that value at an episode's end.
    """

    def __init__(self, space: gymnasium.Space, name: str) -> None:
        self._name, self._fields = name, _leaves(space)
        self._doubtful = list(self._fields)
        self._jumps: collections.Counter[KeyPath] = collections.Counter()
        self._previous: list[dict[KeyPath, np.ndarray]] = []

    def remember(self, seen: Sequence[Any]) -> None:
        self._previous = [
            {path: np.array(value_at_path(row, path)) for path in self._doubtful} for row in seen
        ]

    def check(self, seen: Sequence[Any], finals: Mapping[int, Any], terminated: Any) -> None:
        """`seen` is what the step returned, and `finals` the last observations of ended rows."""
        same = {
            row: [path for path in self._fields if _equal(final, seen[row], path)]
            for row, final in finals.items()
        }
        self._doubtful = [x for x in self._doubtful if all(x in found for found in same.values())]
        for row, final in finals.items():
            whole = same[row] == self._fields
            for path in () if terminated[row] else self._doubtful:
                value = value_at_path(final, path)
                reusable = isinstance(value, np.ndarray | list) or (whole and bool(path))
                stayed = np.array_equal(value_at_path(seen[row], path), self._previous[row][path])
                if reusable and not stayed:
                    self._jumps[path] += 1
                    exact = whole or np.asarray(value).dtype.kind == "f"
                    if exact or self._jumps[path] >= _COINCIDENCES:
                        raise self._refusal(path)
        self.remember(seen)

    def _refusal(self, path: KeyPath) -> EnvError:
        return EnvError(
            f"Cannot use {self._name} in autoreset mode SameStep: a truncated episode's last "
            f"{label('observation', path)} equals the next one's first, so the env seems to "
            "reuse an array that its reset overwrites. Return a copy from the env, use the "
            "NextStep mode, or pass a function that makes one env, with subprocess=True."
        )


def _equal(final: Any, first: Any, path: KeyPath) -> bool:
    value = np.asarray(value_at_path(first, path))
    last = np.asarray(value_at_path(final, path), value.dtype)
    return np.array_equal(last.ravel(), value.ravel())
