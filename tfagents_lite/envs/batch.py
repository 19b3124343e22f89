"""A pool of envs as clean, checked arrays."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfagents_lite.envs.pools import EnvPool, Reply
from tfagents_lite.envs.wrappers import LIFE_LOST, success_rate
from tfagents_lite.errors import EnvError, SpaceError
from tfagents_lite.spaces.actions import FLOAT32_MAX
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.task import Arrays, Task

Totals = dict[str, tuple[float, float]]


def read_outcome(reward: Any, terminated: Any, truncated: Any) -> tuple[float, bool, bool]:
    """A step's reward and flags as plain Python values."""
    if isinstance(reward, float):
        reward = float(reward)
    else:
        array = np.asarray(reward)
        if array.size != 1 or array.dtype.kind not in "fiub":
            raise SpaceError(f"reward is {reward!r:.60}, not one number")
        reward = float(array.item())
    if not abs(reward) <= FLOAT32_MAX:
        raise SpaceError(f"reward is {reward}, which is not a finite float32")
    if type(terminated) is not bool or type(truncated) is not bool:
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if not isinstance(flag, bool | np.bool_) and (
                np.size(flag) != 1 or np.asarray(flag).item() not in (0, 1)
            ):
                raise SpaceError(f"{name} is {flag!r:.60}, not true or false")
        terminated, truncated = (bool(np.asarray(x).item()) for x in (terminated, truncated))
    return reward, terminated, truncated


def views(task: Task, size: int, packed: np.ndarray) -> Arrays:
    """The fields of `size` envs inside a float32 vector: the widest dtype first."""
    found, memory, start = {}, packed.view(np.uint8), 0
    for field in sorted(task.fields, key=lambda field: -field.dtype.itemsize):
        end = start + size * field.size * field.dtype.itemsize
        found[field.name], start = (
            memory[start:end].view(field.dtype).reshape(-1, *field.shape),
            end,
        )
    return {field.name: found[field.name] for field in task.fields}


class EnvBatch:
    """Converts, checks and stacks what a pool's envs say.

    `observation` holds each env's present one. Its arrays are views of `packed`, and each
    step or reset overwrites them.
    `lost_life` lists the envs whose last step ended a training episode but not the game.
    """

    def __init__(self, pool: EnvPool, task: Task, first_env: int = 0) -> None:
        self.pool, self.task, self.size = pool, task, pool.size
        doubles, floats = (
            sum(f.size for f in task.fields if f.dtype == dtype) * self.size
            for dtype in (np.float64, np.float32)
        )
        words = -(-sum(f.size * f.dtype.itemsize for f in task.fields) * self.size // 4)
        self.packed = np.zeros(words, np.float32)
        self.observation = views(task, self.size, self.packed)
        for name, values in task.zeros(self.size).items():
            self.observation[name][:] = values
        self._doubles = self.packed[: 2 * doubles].view(np.float64) if doubles else None
        self._floats, self._finite = self.packed[2 * doubles :][:floats], b"\1" * floats
        self._only_boxes = not any(field.categories for field in task.fields)
        self.first_env = first_env
        self.steps = [0] * self.size
        self.lost_life: list[int] = []
        self.infos: list[Any] = [{}] * self.size
        """The `info` of each env's last step."""
        self.watch_info: Callable[[int, Any], None] | None = None
        """Gets each step's row and `info`, before a reset can change it."""
        self._info: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._stacked = task.inputs if task.frame_stack > 1 else []
        self._inputs = [(field, self.observation[field.name]) for field in task.inputs]

    def _error(self, row: int, problem: Any, resetting: bool) -> EnvError:
        when = "the reset after step" if resetting else "step"
        return EnvError(f"Env {self.first_env + row}, {when} {self.steps[row]}: {problem}.")

    def _write(self, row: int, observation: Any, info: Any, terminal: bool) -> None:
        place = (row, -1) if self._stacked else row
        for field, values in self._inputs:
            frame = field.find(observation) if field.path else observation
            values[place] = field.convert(frame, field.frame_shape)
        mask = self.task.mask
        if mask is None or not self.task.masked:
            return
        if terminal:
            self.observation[MASK][row] = 1
        elif mask.in_observation or MASK in info:
            found = mask.find(observation) if mask.in_observation else info[MASK]
            self.observation[MASK][row] = mask.convert(found, mask.shape)
        else:
            raise SpaceError(f"info has no {MASK!r}, though the first reset's had")

    def _check(self, resetting: bool) -> None:
        # One pass over all the Boxes. Only a fault, or a category, needs a look at each field.
        floats, doubles = self._floats, self._doubles
        if (
            self._only_boxes
            and (not self._finite or np.isfinite(floats).tobytes() == self._finite)
            and (doubles is None or np.vdot(doubles, doubles) <= FLOAT32_MAX**2)
        ):
            return
        if fault := self.task.fault(self.observation):
            raise self._error(*fault, resetting)

    def start(self, seeds: Sequence[int]) -> None:
        self._begin(range(self.size), self.pool.start(seeds))

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> None:
        self._begin(rows, self.pool.reset(rows, seeds))

    def _begin(self, rows: Sequence[int], replies: Iterable[Reply]) -> None:
        for row, (observation, info) in zip(rows, replies, strict=True):
            try:
                if MASK in info and self.task.mask is not None and not self.task.masked:
                    raise SpaceError("it gives an action mask, but the policy was made without")
                self._write(row, observation, info, False)
            except SpaceError as error:
                raise self._error(row, error, True) from None
        self.restart_stacks(rows)
        self._check(True)

    def restart_stacks(self, rows: Sequence[int]) -> None:
        """Fill the frame stacks of `rows` with their newest frame, as at an episode's start."""
        for field in self._stacked:
            self.observation[field.name][rows] = self.observation[field.name][rows, -1:]

    def step(self, rows: Sequence[int], actions: np.ndarray) -> list[tuple[float, bool, bool]]:
        """Step `rows` with one action each. Returns each one's reward and two flags."""
        members = self.task.actions.members(actions)
        for field in self._stacked:
            self.observation[field.name][rows, :-1] = self.observation[field.name][rows, 1:]
        outcomes, self.lost_life = [], []
        for row, reply in zip(rows, self.pool.step(rows, members), strict=True):
            observation, reward, terminated, truncated, info = reply
            self.steps[row] += 1
            self.infos[row] = info
            if self.watch_info is not None:
                self.watch_info(row, info)
            try:
                outcome = read_outcome(reward, terminated, truncated)
                self._write(row, observation, info, outcome[1])
                for key in self.pool.info_keys:
                    self._note(key, info)
            except SpaceError as error:
                raise self._error(row, error, False) from None
            if info and LIFE_LOST in info:
                self.lost_life.append(row)
            outcomes.append(outcome)
        self._check(False)
        return outcomes

    def drain_info(self) -> Totals:
        """The sum and count of each chosen `info` key since the last call."""
        totals = {tag: (total, count) for tag, (total, count) in self._info.items()}
        self._info.clear()
        return totals

    def note_successes(self, infos: Sequence[Any]) -> None:
        """Log the share of whole episodes that succeeded, given their last `infos`."""
        if (rate := success_rate(infos)) is not None:
            self._info["train/success"] = [rate * len(infos), len(infos)]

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
