"""A pool of envs as clean, checked arrays."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfagents_lite.envs.pools import EnvPool, Reply
from tfagents_lite.envs.wrappers import LIFE_LOST
from tfagents_lite.errors import EnvError, SpaceError
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.task import Arrays, Task

Totals = dict[str, tuple[float, float]]
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def read_outcome(reward: Any, terminated: Any, truncated: Any) -> tuple[float, bool, bool]:
    """A step's reward and flags as plain Python values."""
    if type(reward) is not float:
        array = np.asarray(reward)
        if array.size != 1 or array.dtype.kind not in "fiub":
            raise SpaceError(f"reward is {reward!r:.60}, not one number")
        reward = float(array.item())
    if not abs(reward) <= _FLOAT32_MAX:
        raise SpaceError(f"reward is {reward}, which is not a finite float32")
    if type(terminated) is not bool or type(truncated) is not bool:
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if np.size(flag) != 1 or np.asarray(flag).item() not in (0, 1):
                raise SpaceError(f"{name} is {flag!r:.60}, not true or false")
        terminated, truncated = bool(np.all(terminated)), bool(np.all(truncated))
    return reward, terminated, truncated


class EnvBatch:
    """Converts, checks and stacks what a pool's envs say.

    `observation` holds each env's present one. Its arrays are replaced, never changed.
    `lost_life` lists the envs whose last step ended a training episode but not the game.
    """

    def __init__(self, pool: EnvPool, task: Task, first_env: int = 0) -> None:
        self.pool, self.task, self.size = pool, task, pool.size
        self.observation = task.zeros(self.size)
        self.first_env = first_env
        self.steps = [0] * self.size
        self.lost_life: list[int] = []
        self._info: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._stacked = task.inputs if task.frame_stack > 1 else []

    def _error(self, row: int, problem: Any, resetting: bool) -> EnvError:
        when = "the reset after step" if resetting else "step"
        return EnvError(f"Env {self.first_env + row}, {when} {self.steps[row]}: {problem}.")

    def _write(self, batch: Arrays, row: int, observation: Any, info: Any, terminal: bool) -> None:
        place = (row, -1) if self._stacked else row
        for field in self.task.inputs:
            frame = field.find(observation) if field.path else observation
            batch[field.name][place] = field.convert(frame, field.frame_shape)
        mask = self.task.mask
        if mask is None or not self.task.masked:
            return
        if terminal:
            batch[MASK][row] = 1
        elif mask.in_observation or MASK in info:
            found = mask.find(observation) if mask.in_observation else info[MASK]
            batch[MASK][row] = mask.convert(found, mask.shape)
        else:
            raise SpaceError(f"info has no {MASK!r}, though the first reset's had")

    def _accept(self, batch: Arrays, resetting: bool) -> None:
        fault = self.task.fault(batch)
        if fault:
            raise self._error(*fault, resetting)
        self.observation = batch

    def start(self, seeds: Sequence[int]) -> None:
        self._begin(range(self.size), self.pool.start(seeds))

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> None:
        self._begin(rows, self.pool.reset(rows, seeds))

    def _begin(self, rows: Sequence[int], replies: Iterable[Reply]) -> None:
        batch = {name: values.copy() for name, values in self.observation.items()}
        for row, (observation, info) in zip(rows, replies, strict=True):
            try:
                self._write(batch, row, observation, info, False)
            except SpaceError as error:
                raise self._error(row, error, True) from None
            for field in self._stacked:
                batch[field.name][row] = batch[field.name][row, -1]
        self._accept(batch, True)

    def restart_stacks(self, rows: Sequence[int]) -> None:
        """Fill the frame stacks of `rows` with their newest frame, as at an episode's start."""
        self.observation = {name: values.copy() for name, values in self.observation.items()}
        for field in self._stacked:
            self.observation[field.name][rows] = self.observation[field.name][rows, -1:]

    def step(self, rows: Sequence[int], actions: np.ndarray) -> list[tuple[float, bool, bool]]:
        """Step `rows` with one action each. Returns each one's reward and two flags."""
        spec = self.task.actions
        members = actions.tolist() if spec.single else list(spec.cast(actions))
        if not (spec.single or spec.shape):
            members = list(map(np.array, members))  # A Box holds arrays, even with no axes.
        batch = {name: values.copy() for name, values in self.observation.items()}
        for field in self._stacked:
            batch[field.name][rows, :-1] = self.observation[field.name][rows, 1:]
        outcomes, self.lost_life = [], []
        for row, reply in zip(rows, self.pool.step(rows, members), strict=True):
            observation, reward, terminated, truncated, info = reply
            self.steps[row] += 1
            try:
                outcome = read_outcome(reward, terminated, truncated)
                self._write(batch, row, observation, info, outcome[1])
                for key in self.pool.info_keys:
                    self._note(key, info)
            except SpaceError as error:
                raise self._error(row, error, False) from None
            if info and LIFE_LOST in info:
                self.lost_life.append(row)
            outcomes.append(outcome)
        self._accept(batch, False)
        return outcomes

    def drain_info(self) -> Totals:
        """The sum and count of each chosen `info` key since the last call."""
        totals = {tag: (total, count) for tag, (total, count) in self._info.items()}
        self._info.clear()
        return totals

    def _note(self, key: str, info: dict[str, Any]) -> None:
        if key in info:
            try:
                value = float(np.mean(info[key]))
            except (TypeError, ValueError):
                raise SpaceError(f"info[{key!r}] is {info[key]!r:.60}, not a number") from None
            if math.isfinite(value):
                totals = self._info[f"info/{key}"]
                totals[0] += value
                totals[1] += 1
