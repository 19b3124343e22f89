"""Asking an env of Gymnasium's goal convention what another goal would have paid."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import EnvError, SpaceError
from tfagents_lite.spaces import paths
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import Task

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


def goal_fields(task: Task) -> tuple[list[Field], list[Field]]:
    """The leaves of the achieved goal and of the desired one, in one order."""
    found = {key: [f for f in task.inputs if f.path[:1] == (key,)] for key in (ACHIEVED, DESIRED)}
    if missing := [key for key, fields in found.items() if not fields]:
        raise SpaceError(
            f"hindsight needs a Dict observation with {ACHIEVED!r} and {DESIRED!r}, but "
            f"{task.env_space} lacks {' and '.join(map(repr, missing))}."
        )
    achieved, desired = (
        [(f.path[1:], f.shape, f.dtype) for f in fields] for fields in found.values()
    )
    if achieved != desired:
        raise SpaceError(f"hindsight needs {ACHIEVED!r} and {DESIRED!r} to be of one form.")
    return found[ACHIEVED], found[DESIRED]


class Goals:
    """An env's `compute_reward` and any `compute_terminated`, for batches of goals.

    A batch is a list with one array for each leaf of a goal.
    """

    def __init__(self, task: Task, name: str, reward: Any, terminated: Any) -> None:
        if not callable(reward):
            raise EnvError(
                f"hindsight needs {name} to have compute_reward(achieved_goal, desired_goal, info)."
            )
        assert isinstance(task.env_space, spaces.Dict)
        self._space, self._fields, self._name = task.env_space[ACHIEVED], goal_fields(task)[0], name
        self._functions = {"compute_reward": reward, "compute_terminated": terminated}
        self.knows_ends, self._warned = callable(terminated), False
        self._batched = {
            name: self._takes_batches(name) for name, x in self._functions.items() if x
        }

    def _nested(self, leaves: Sequence[np.ndarray]) -> Any:
        found = {field.path[1:]: x for field, x in zip(self._fields, leaves, strict=True)}
        return paths.nest(self._space, found.__getitem__)

    def _rows(self, leaves: Sequence[np.ndarray]) -> Iterable[Any]:
        plain = self._fields[0].path == (ACHIEVED,)
        return leaves[0] if plain else map(self._nested, zip(*leaves, strict=True))

    def _call(self, name: str, batched: bool, *goals: Sequence[np.ndarray]) -> np.ndarray:
        function, count = self._functions[name], len(goals[0][0])
        typed = [
            [x.astype(field.space.dtype) for field, x in zip(self._fields, leaves, strict=True)]
            for leaves in goals
        ]
        if batched and count:
            infos = np.array([{}] * count)
            return np.asarray(function(*map(self._nested, typed), infos), np.float32)
        each = [function(*pair, {}) for pair in zip(*map(self._rows, typed), strict=True)]
        return np.array(each, np.float32).reshape(count)

    def _takes_batches(self, name: str) -> bool:
        """The convention asks for that, but many envs, Gymnasium-Robotics' too, do not keep it."""
        zeros = [
            np.zeros((7, *f.frame_shape)) + (f.categories[0] if f.categories else 0)
            for f in self._fields
        ]
        other = [x + (np.arange(7) % 2).reshape(-1, *[1] * (x.ndim - 1)) for x in zeros]
        try:
            expected = self._call(name, False, zeros, other)
        except Exception as error:
            raise EnvError(
                f"hindsight calls {self._name}.{name}(achieved_goal, desired_goal, info) with an "
                f"empty info, and that raised {error!r}."
            ) from error
        with contextlib.suppress(Exception):
            found = self._call(name, True, zeros, other)
            return found.shape == expected.shape and np.allclose(found, expected, equal_nan=True)
        return False

    def judge(self, reward: np.ndarray, ended: np.ndarray, *leaves: np.ndarray) -> list[np.ndarray]:
        """For the achieved, the real and the new goals of steps that paid `reward`.

        Returns the new rewards, and whether each step meets the real goal and the new one.
        `compute_terminated` is asked about the real goal only for the steps that `ended`.
        """
        size = len(self._fields)
        achieved, real, new = (leaves[at : at + size] for at in (0, size, 2 * size))

        def ask(name: str, goal: Sequence[np.ndarray], rows: Any = ...) -> np.ndarray:
            pair = ([x[rows] for x in leaves] for leaves in (achieved, goal))
            return self._call(name, self._batched[name], *pair)

        paid = functools.partial(ask, "compute_reward")
        was, now = paid(real), paid(new)
        if not self._warned and np.mean(~np.isclose(was, reward, 1e-3, 1e-4)) > 0.5:
            self._warned = True
            warnings.warn(
                f"{self._name} pays other rewards than its compute_reward gives. hindsight takes "
                "the difference to be the same for every goal, as a cost of acting is. If a "
                "wrapper scales the rewards, give it a compute_reward too.",
                stacklevel=1,
            )
        if self.knows_ends:
            met = [ended > 0, ask("compute_terminated", new) > 0]
            met[0][ended > 0] = ask("compute_terminated", real, ended > 0) > 0
        else:
            best = paid(achieved)
            met = [was >= best, now >= best]
        return [reward - was + now, *met]
