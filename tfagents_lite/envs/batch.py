"""Stepping a pool of envs: checked arrays, restarts, and the record of each episode."""

import functools
import math
import operator
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfagents_lite.envs.pools import EnvPool, Reply, five_values
from tfagents_lite.envs.wrappers import LIFE_LOST, info_number, success_in, success_rate
from tfagents_lite.errors import EnvError, SpaceError
from tfagents_lite.ops import derive_seed
from tfagents_lite.spaces.actions import FLOAT32_MAX
from tfagents_lite.spaces.fields import MASK, InfoColumn
from tfagents_lite.spaces.task import Arrays, Task
from tfagents_lite.values import Totals

# The most actions that are kept of one episode, for replaying it.
MAX_RECORDED_STEPS = 100_000
# Beyond this many numbers, NumPy checks observations faster than Python does.
_MOST_QUICK = 512
_FLOATS = (float, np.float64, np.float32, int)


def read_outcome(reward: Any, terminated: Any, truncated: Any) -> tuple[float, bool, bool]:
    """A step's reward and flags as plain Python values."""
    if isinstance(reward, float) or (type(reward) is int and abs(reward) <= FLOAT32_MAX):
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


def why_not_replayable(state: Arrays, recording: bool, may_replay: bool) -> str | None:
    """Why the episodes in a snapshot must not be replayed, if there is a reason."""
    if not recording:
        return "exact_resume is off"
    if not may_replay and state["lengths"].any():
        return (
            "replaying their actions might repeat effects outside the env "
            "(if it is a simulator, set exact_resume=True)"
        )
    if "actions/0" not in state:
        return f"they were not recorded, or are over {MAX_RECORDED_STEPS:,} steps long"
    return None


def views(task: Task, size: int, packed: np.ndarray) -> Arrays:
    """The fields of `size` envs inside a float32 vector: the widest dtype first."""
    found, memory, start = {}, packed.view(np.uint8), 0
    for field in sorted(task.fields, key=lambda field: -field.dtype.itemsize):
        end = start + size * field.size * field.dtype.itemsize
        found[field.name] = memory[start:end].view(field.dtype).reshape(-1, *field.shape)
        start = end
    return {field.name: found[field.name] for field in task.fields}


def _quick_format(task: Task, pool: EnvPool) -> str | None:
    """The `struct` format of all observations, if each is one small Box of floats as it comes."""
    field, *others = task.fields
    special = others or field.path or field.categories or task.frame_stack > 1
    count = field.size * pool.size
    if special or field.dtype.kind != "f" or count > _MOST_QUICK or not pool.bare_envs:
        return None
    return f"{count}{field.dtype.char}"


class Envs:
    """Steps a pool's envs, and converts, checks and stacks what they return.

    Evaluation calls `start`, `step` and `reset` itself. Training calls `start_training` and
    `training_step`, which restart each episode with a seed of its own. With `record`, the actions
    are kept too, so that `restore` can replay an episode. A lost Atari life ends an episode for
    the learner only: the game goes on, and is logged and recorded as a whole.
    """

    def __init__(
        self,
        pool: EnvPool,
        task: Task,
        first_env: int = 0,
        seed: int = 0,
        record: bool = False,
        may_replay: bool = True,
    ) -> None:
        self.pool, self.task, self.size, self.first_env = pool, task, pool.size, first_env
        self._rows = list(range(self.size))
        doubles, floats = (
            sum(f.size for f in task.fields if f.dtype == dtype) * self.size
            for dtype in (np.float64, np.float32)
        )
        words = -(-sum(f.size * f.dtype.itemsize for f in task.fields) * self.size // 4)
        self.packed = np.zeros(words, np.float32)
        self.observation = views(task, self.size, self.packed)
        """Each env's present one, as views of `packed`. Each step or reset overwrites them."""
        for name, values in task.zeros(self.size).items():
            self.observation[name][:] = values
        self._doubles = self.packed[: 2 * doubles].view(np.float64) if doubles else None
        self._floats, self._finite = self.packed[2 * doubles :][:floats], b"\1" * floats
        self._only_boxes = not any(field.categories for field in task.fields)
        self._stacked = task.inputs if task.frame_stack > 1 else []
        self._inputs = [(field, self.observation[field.name]) for field in task.inputs]

        self._steps = [0] * self.size
        self.infos: list[Any] = [{}] * self.size
        """The `info` of each env's last step."""
        self.watch_info: Callable[[int, Any], None] | None = None
        """Gets each step's row and `info`, before a reset can change it."""
        self.columns: Arrays = {}
        """Each env's values of the columns that `read_columns` named, from its last step."""
        self._info_columns: Mapping[str, InfoColumn] = {}
        self._log_keys: Sequence[str] = ()
        self._lost_life: list[int] = []
        self._logged: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])

        self._seed, self._record, self._may_replay = seed, record and not pool.lockstep, may_replay
        self.episodes = [0] * self.size
        """The number of each env's present training episode."""
        self._returns, self._lengths = [0.0] * self.size, [0] * self.size
        # Each env's actions in its present episode, at `_action_bytes` bytes each.
        self._actions, sent = [bytearray() for _ in self._rows], task.actions.export_dtype
        self._action_array = (self.size, *task.actions.shape), sent
        self._action_bytes = math.prod(task.actions.shape) * sent.itemsize
        self._choices = struct.Struct(f"{self.size}q").unpack if task.actions.single else None
        self._finished: list[tuple[float, int, bool | None]] = []
        self._has_success = False
        self._signals = struct.Struct(f"{3 * self.size}f")
        self._pack_rewards = struct.Struct(f"{self.size}f{8 * self.size}x").pack
        self._memory = self.packed.data.cast("B")
        self._field, layout = task.fields[0], _quick_format(task, pool)
        self._unpack = layout and struct.Struct(layout).unpack
        # The actions and rewards of steps that the lists above do not count yet.
        self._unbooked: list[tuple[bytes, list[float]]] = []

    def log_info(self, keys: Sequence[str]) -> None:
        """Sum these keys of each step's `info`, for `drain`."""
        self._log_keys, self.pool.info_keys = keys, (*keys, *self._info_columns)

    def read_columns(self, columns: Mapping[str, InfoColumn]) -> None:
        """Put these keys of each step's `info` in `columns`."""
        self._info_columns = columns
        self.columns = {k: np.zeros((self.size, *x.shape), np.float32) for k, x in columns.items()}
        self.log_info(self._log_keys)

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
        self._restart_stacks(rows)
        self._check(True)

    def _restart_stacks(self, rows: Sequence[int]) -> None:
        """Fill the frame stacks of `rows` with their newest frame, as at an episode's start."""
        for field in self._stacked:
            self.observation[field.name][rows] = self.observation[field.name][rows, -1:]

    def _shift_stacks(self, rows: Sequence[int]) -> None:
        for field in self._stacked:
            self.observation[field.name][rows, :-1] = self.observation[field.name][rows, 1:]

    def _outcomes(
        self, rows: Sequence[int], replies: Iterable[Reply]
    ) -> list[tuple[float, bool, bool]]:
        """Convert, store and check the replies. Returns each one's reward and two flags."""
        outcomes, self._lost_life = [], []
        for row, reply in zip(rows, replies, strict=True):
            observation, reward, terminated, truncated, info = reply
            self._steps[row] += 1
            self.infos[row] = info
            if self.watch_info is not None:
                self.watch_info(row, info)
            try:
                outcome = read_outcome(reward, terminated, truncated)
                self._write(row, observation, info, outcome[1])
                for key in self._log_keys:
                    self._add_to_logs(key, info)
                for key in self._info_columns:
                    self.columns[key][row] = self._info_columns[key].read(key, info)
            except SpaceError as error:
                raise self._error(row, error, False) from None
            if info and LIFE_LOST in info:
                self._lost_life.append(row)
            outcomes.append(outcome)
        self._check(False)
        return outcomes

    def step(self, rows: Sequence[int], actions: np.ndarray) -> list[tuple[float, bool, bool]]:
        """Step `rows` with one action each. Returns each one's reward and two flags."""
        self._shift_stacks(rows)
        return self._outcomes(rows, self.pool.step(rows, self.task.actions.members(actions)))

    def note_successes(self, infos: Sequence[Any]) -> None:
        """Log the share of whole episodes that succeeded, given their last `infos`."""
        if (rate := success_rate(infos)) is not None:
            self._logged["train/success"] = [rate * len(infos), len(infos)]

    def _add_to_logs(self, key: str, info: dict[str, Any]) -> None:
        if (value := info_number(key, info)) is not None:
            totals = self._logged[f"info/{key}"]
            totals[0] += value
            totals[1] += 1

    def _seed_of(self, row: int) -> int:
        return derive_seed(self._seed, "episode", self.first_env + row, self.episodes[row])

    def _new_episodes(self, rows: list[int]) -> list[int]:
        for row in rows:
            self.episodes[row] += 1
            self._returns[row], self._lengths[row], self._actions[row] = 0.0, 0, bytearray()
        return [self._seed_of(row) for row in rows]

    def start_training(self) -> Arrays:
        """Drop the episodes in progress and begin new ones."""
        self._book()
        self.start(self._new_episodes(self._rows))
        return self.observation

    def training_step(self, taken: bytes) -> bytes:
        """Step every env, and restart those that end. It takes and returns the bytes of arrays.

        The actions have their `export_dtype`. The results are float32s: the observations to act on,
        those before any reset, each env's reward, whether its episode terminated, whether it
        ended, and then `columns`.
        """
        actions: Sequence[Any]
        if self._choices is not None:
            actions = self._choices(taken)
        else:
            actions = self.task.actions.members(np.ndarray(*self._action_array, taken))
        field, unpack = self._field, self._unpack
        if not unpack or field.watch or self._log_keys or self.columns or self.watch_info:
            self._shift_stacks(self._rows)
            return self._take_all(taken, self.pool.step(self._rows, actions))

        # Beside a small env, each call of a function counts. So a step in which nothing needs
        # converting and no episode ends is dealt with here, and any other is handed on.
        pieces, rewards, dtype, shape = [], [], field.dtype, field.shape
        for env, action in zip(self.pool.bare_envs, actions):  # noqa: B905 - a keyword is slower
            reply = env.step(action)
            if type(reply) is tuple and len(reply) == 5:
                seen, reward, terminated, truncated, _ = reply
                if (
                    (terminated is False or terminated is np.False_)
                    and (truncated is False or truncated is np.False_)
                    and type(reward) in _FLOATS
                    and type(seen) is np.ndarray
                    and seen.dtype is dtype
                    and seen.shape == shape
                ):
                    pieces.append(seen.tobytes())
                    rewards.append(float(reward))
                    continue
            return self._take_all(taken, self._replies(pieces, rewards, [reply], actions))
        packed = b"".join(pieces)
        # NaN fails this too. So may values that are only large, which then get a closer look.
        if not math.hypot(*unpack(packed), *rewards) <= FLOAT32_MAX:
            return self._take_all(taken, self._replies(pieces, rewards, [], actions))
        self._memory[:] = packed
        self._unbooked.append((taken, rewards))
        return packed + packed + self._pack_rewards(*rewards)

    def _replies(
        self, pieces: list[bytes], rewards: list[float], odd: list[Any], actions: Sequence[Any]
    ) -> Iterator[Reply]:
        """All replies: the plain ones, any `odd` one, and those of the envs not yet stepped."""
        for piece, reward in zip(pieces, rewards, strict=True):
            yield np.ndarray(self._field.shape, self._field.dtype, piece), reward, False, False, {}
        yield from map(five_values, odd)
        done = len(pieces) + len(odd)
        yield from self.pool.step(self._rows[done:], actions[done:])

    def _book(self) -> None:
        """Add the steps that were only noted to their episodes' records."""
        if self._unbooked:
            taken, rewards = zip(*self._unbooked, strict=True)
            table = np.frombuffer(b"".join(taken), np.uint8).reshape(len(taken), self.size, -1)
            for row, paid in enumerate(zip(*rewards, strict=True)):
                self._returns[row] = functools.reduce(operator.add, paid, self._returns[row])
                self._lengths[row] += len(paid)
                self._steps[row] += len(paid)
                if self._record and self._lengths[row] <= MAX_RECORDED_STEPS:
                    self._actions[row] += table[:, row].tobytes()
            self._unbooked.clear()

    @property
    def steps(self) -> list[int]:
        """How many each env has taken. Another thread may ask."""
        return [count + len(self._unbooked) for count in self._steps]

    def _take_all(self, taken: bytes, replies: Iterable[Reply]) -> bytes:
        self._book()
        outcomes, ended, width = self._outcomes(self._rows, replies), [], self._action_bytes
        following = final = self.packed.tobytes()
        for row, (reward, terminated, truncated) in enumerate(outcomes):
            self._returns[row] += reward
            self._lengths[row] += 1
            if terminated or truncated:
                ended.append(row)
                success = success_in(self.infos[row])
                self._finished.append((self._returns[row], self._lengths[row], success))
            elif self._record and self._lengths[row] <= MAX_RECORDED_STEPS:
                self._actions[row] += taken[row * width : (row + 1) * width]
        rewards, terminals, cuts = map(list, zip(*outcomes, strict=True))
        if ended or self._lost_life:
            for row in self._lost_life:
                terminals[row] = True
            self._restart_stacks(self._lost_life)
            if ended:
                self.reset(ended, self._new_episodes(ended))
            following = self.packed.tobytes()
        signals = self._signals.pack(*rewards, *terminals, *map(operator.or_, terminals, cuts))
        return b"".join([following, final, signals, *map(bytes, self.columns.values())])

    def training_arrays(self, actions: np.ndarray) -> tuple[Arrays, Arrays, np.ndarray]:
        """`training_step` as arrays, with the reward and the flags as `[envs, 3]`."""
        taken = np.asarray(actions, self.task.actions.export_dtype).tobytes()
        self._shift_stacks(self._rows)
        replies = self.pool.step(self._rows, self.task.actions.members(actions))
        result, half = np.frombuffer(self._take_all(taken, replies), np.float32), self.packed.size
        following, final, signals, _ = np.split(result, np.cumsum([half, half, 3 * self.size]))
        task, size = self.task, self.size
        return views(task, size, following), views(task, size, final), signals.reshape(3, -1).T

    def drain(self) -> Totals:
        """The sum and count of everything to log since the last call."""
        self._book()
        totals = {tag: (total, count) for tag, (total, count) in self._logged.items()}
        self._logged.clear()
        if self._finished:
            returns, lengths, successes = zip(*self._finished, strict=True)
            totals["train/return"] = (sum(returns), len(returns))
            totals["train/length"] = (sum(lengths), len(lengths))
            # Some envs set the key only when they succeed.
            self._has_success |= any(success is not None for success in successes)
            if self._has_success:
                totals["train/success"] = (sum(map(bool, successes)), len(successes))
        self._finished = []
        return totals

    def snapshot(self) -> Arrays:
        self._book()
        state = {
            "episodes": np.array(self.episodes),
            "lengths": np.array(self._lengths),
            "returns": np.array(self._returns),
            "steps": np.array(self.steps),
        }
        if self._record and max(self._lengths) <= MAX_RECORDED_STEPS:
            for row, taken in enumerate(self._actions):
                table = np.frombuffer(bytes(taken), np.uint8)
                state[f"actions/{row}"] = table.reshape(-1, self._action_bytes) if taken else table
        return state

    def restore(self, state: Arrays, observation: Arrays, dtype: np.dtype) -> str | None:
        """Replay the episodes in `state`. If they do not lead to `observation`, say why."""
        self._book()
        self.episodes = state["episodes"].tolist()
        try:
            if self.pool.lockstep:
                return "a VectorEnv's episodes cannot be replayed one by one"
            cause = why_not_replayable(state, self._record, self._may_replay)
            return cause or self._replay(state, observation, dtype)
        finally:
            self._steps = state["steps"].tolist()
            self._logged.clear()

    def _replay(self, state: Arrays, observation: Arrays, dtype: np.dtype) -> str | None:
        lengths, shape = state["lengths"].tolist(), self.task.actions.shape
        self.start([self._seed_of(row) for row in self._rows])
        self._returns, self._lengths = [0.0] * self.size, lengths
        self._actions = [bytearray(state[f"actions/{row}"].tobytes()) for row in self._rows]
        actions = np.zeros((self.size, *shape), dtype)
        for step in range(max(lengths)):
            rows = [row for row in self._rows if step < lengths[row]]
            for row in rows:
                actions[row] = np.frombuffer(
                    state[f"actions/{row}"][step].tobytes(), dtype
                ).reshape(shape)
            for row, (reward, *flags) in zip(rows, self.step(rows, actions[rows]), strict=True):
                if any(flags):
                    return f"env {row} ended early when its actions were replayed"
                self._returns[row] += reward
            if self._lost_life:
                self._restart_stacks(self._lost_life)
        same = all(np.array_equal(observation[k], v) for k, v in self.observation.items())
        if not same or self._returns != state["returns"].tolist():
            return "the same seed and actions led the env somewhere else"
        return None
