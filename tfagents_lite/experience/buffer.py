"""A replay buffer in `tf.Variable`s."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.errors import CapacityError
from tfagents_lite.experience.base import Rollout
from tfagents_lite.ops import select
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import ColumnShapes, Task

_MIN_PRIORITY = 1e-6
_SHARE_FROM_BYTES = 1024
# Room for the frames that start episodes. Shorter episodes make old steps leave early.
_SPARE_FRAMES = 0.1
_MAX_INTERLEAVED = 16
_BRANCHES = 16
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Sample(NamedTuple):
    observation: dict[str, tf.Tensor]
    action: tf.Tensor
    reward: tf.Tensor
    discount: tf.Tensor
    next_observation: dict[str, tf.Tensor]
    slot: tf.Tensor
    priority: tf.Tensor | None
    extras: dict[str, tf.Tensor]
    sums: dict[str, tf.Tensor]


class Returns(NamedTuple):
    """How a sample's rewards are summed. Where the tensor `one_step` is true, only one counts."""

    n_step: int
    gamma: Any
    scale_reward: Callable[[tf.Tensor], tf.Tensor]
    one_step: Any = False

    def summed(
        self, reward: tf.Tensor, terminated: tf.Tensor, cut: Any, columns: Mapping[str, tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """`ops.n_step_return` of `[n_step, batch]` windows of raw rewards, and of `columns`."""
        if self.one_step is not False:
            cut = tf.where(self.one_step, 1.0, tf.cast(cut, tf.float32))
        sums = {k: ops.n_step_return(x, terminated, cut, self.gamma)[0] for k, x in columns.items()}
        return *ops.n_step_return(self.scale_reward(reward), terminated, cut, self.gamma), sums


def free_bytes() -> int:
    free = psutil.virtual_memory().available
    for name in _CONTAINER_LIMITS:
        try:
            free = min(free, int(Path(name).read_text()) - psutil.Process().memory_info().rss)
        except (OSError, ValueError):
            continue
    return int(free)


class Layout:
    """The sizes of a buffer's arrays, known before any is allocated."""

    def __init__(
        self,
        task: Task,
        action: tf.TensorSpec,
        settings: Mapping[str, Any],
        state_size: int = 0,
        columns: ColumnShapes | None = None,
    ) -> None:
        capacity, num_envs = settings["replay_capacity"], settings["num_envs"]
        rollout_length = settings["rollout_length"]
        self.priority_exponent = settings["priority_exponent"] if settings["prioritized"] else None
        self.task, self.action, self.num_envs = task, action, num_envs
        self._capacity = capacity
        self.rows = max(-(-capacity // num_envs), rollout_length)
        self.stack = task.frame_stack
        self.shared = [f for f in task.inputs if self.is_shared(f)]
        self.frames = math.ceil(self.rows * (1 + _SPARE_FRAMES)) + (self.stack + 1) * rollout_length
        self.tables: dict[str, dict[str, tuple[int, ...]]] = {
            "float32": {"action": tuple(action.shape), "reward": (), "terminated": (), "first": ()}
        }
        for field in task.fields:
            if field not in self.shared:
                shapes = self.tables.setdefault(field.dtype.name, {})
                shapes[f"before/{field.name}"] = shapes[f"after/{field.name}"] = field.shape
        self.state_size, self.columns = state_size, columns or {}
        self.summed = [name for name, shape in self.columns.items() if not shape]
        self.extras = ({"state": (state_size,)} if state_size else {}) | dict(self.columns)
        self.tables["float32"] |= {f"extras/{name}": shape for name, shape in self.extras.items()}

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two layouts of one task if their replays can take each other's variables."""
        sizes = self.num_envs, self.rows, self.frames * bool(self.shared)
        return *sizes, self.priority_exponent, self.state_size, self.action, *self.columns.items()

    def column(self, name: str) -> int:
        """Where a value starts in a row of the float32 table."""
        shapes = self.tables["float32"]
        return sum(map(math.prod, list(shapes.values())[: list(shapes).index(name)]))

    @staticmethod
    def is_shared(field: Field) -> bool:
        return field.stack > 1 or field.size * field.dtype.itemsize >= _SHARE_FROM_BYTES

    @property
    def bytes(self) -> int:
        row = sum(
            np.dtype(dtype).itemsize * sum(math.prod(shape) for shape in columns.values())
            for dtype, columns in self.tables.items()
        )
        frame = sum(f.dtype.itemsize * math.prod(f.frame_shape) for f in self.shared)
        return self.num_envs * (self.rows * (row + 8 * bool(frame)) + self.frames * frame)

    def require_room(self) -> None:
        if self.bytes > free_bytes() or self.rows * self.num_envs >= 2**30:
            raise CapacityError(
                f"A replay_capacity of {self._capacity:,} needs {self.bytes / 1e9:,.1f} GB, and "
                f"{free_bytes() / 1e9:,.1f} GB are free. Lower it, or shrink the observations: "
                "bytes take a quarter of floats, and frame_stack shares frames."
            )


def blank(shape: tuple[int, ...], dtype: Any) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)


class PackedRows:
    """Named values of one dtype, packed into rows so that a lookup is a single gather."""

    def __init__(self, rows: int, shapes: Mapping[str, tuple[int, ...]], dtype: Any) -> None:
        self._shapes, self._order = dict(shapes), None
        if len(shapes) > _MAX_INTERLEAVED:
            # The format alternates each field before and after. Rows are reordered in one op, so
            # that XLA sees whole observations, not hundreds of slices to compile.
            owners = np.repeat(list(shapes), [math.prod(shape) for shape in shapes.values()])
            self._order = np.argsort(np.char.startswith(owners, "after/"), kind="stable")
            self._shapes = {str(name): shapes[name] for name in owners[self._order]}
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self.variable = blank((rows, sum(self._sizes)), dtype)

    def write(self, index: tf.Tensor, values: Mapping[str, tf.Tensor]) -> None:
        columns = [
            tf.reshape(tf.cast(values[name], self.variable.dtype), [-1, size])
            for name, size in zip(self._shapes, self._sizes, strict=True)
        ]
        rows = tf.concat(columns, axis=1)
        if self._order is not None:
            rows = tf.gather(rows, np.argsort(self._order), axis=1)
        self.variable.scatter_nd_update(tf.reshape(index, [-1, 1]), rows)

    def column(self, index: tf.Tensor, place: int) -> tf.Tensor:
        """One number of each row, without reading the others."""
        return tf.gather_nd(self.variable, tf.stack([index, tf.fill(index.shape, place)], axis=-1))

    def read(self, index: tf.Tensor) -> dict[str, tf.Tensor]:
        rows = tf.gather(self.variable, index)
        if self._order is not None:
            rows = tf.gather(rows, self._order, axis=-1)
        columns = tf.split(rows, self._sizes, axis=-1)
        return {
            name: tf.reshape(column, [*index.shape, *shape])
            for (name, shape), column in zip(self._shapes.items(), columns, strict=True)
        }


class Frames:
    """A ring of single frames for each env, from which stacked observations are put together.

    A step adds only its newest frame; an episode's first step also adds the stack it
    started from. The last observation of an episode therefore survives the reset.
    """

    def __init__(self, field: Field, length: int, num_envs: int) -> None:
        self._field, self._length, self._num_envs = field, length, num_envs
        self.variable = blank((length * num_envs, math.prod(field.frame_shape)), field.dtype)

    def _slots(self, position: tf.Tensor, env: tf.Tensor) -> tf.Tensor:
        return tf.cast(position % self._length, tf.int32) * self._num_envs + env

    def write(self, position: tf.Tensor, observation: tf.Tensor, outcome: tf.Tensor) -> None:
        """Store `[time, envs]` steps. `position` is where each outcome's newest frame goes."""
        stack, width = self._field.stack, self.variable.shape[1]
        before, after = (
            tf.reshape(x, [*position.shape, stack, width]) for x in (observation, outcome)
        )
        # Mid-episode the older frames are there already, and are rewritten unchanged.
        places = position[..., None] + tf.range(-stack, 1, dtype=tf.int64)
        slots = self._slots(places, tf.range(self._num_envs)[:, None])
        frames = tf.concat([before, after[:, :, -1:]], axis=2)
        self.variable.scatter_nd_update(tf.reshape(slots, [-1, 1]), tf.reshape(frames, [-1, width]))

    def read(self, newest: tf.Tensor, env: tf.Tensor) -> tf.Tensor:
        places = newest[:, None] + tf.range(1 - self._field.stack, 1, dtype=tf.int64)
        frames = tf.gather(self.variable, self._slots(places, env[:, None]))
        return tf.reshape(frames, [newest.shape[0], *self._field.shape])


class SumTree:
    """Each level holds the sums of `_BRANCHES` entries of the level below."""

    def __init__(self, size: int) -> None:
        self.levels: list[tf.Variable] = []
        while not self.levels or size > 1:
            size = -(-size // _BRANCHES)
            self.levels.append(tf.Variable(tf.zeros((size, _BRANCHES)), trainable=False))

    def set(self, index: tf.Tensor, priority: tf.Tensor) -> None:
        # Sums are recomputed, not adjusted, so that rounding errors cannot pile up.
        for level in self.levels:
            parent = index // _BRANCHES
            level.scatter_nd_update(tf.stack([parent, index % _BRANCHES], axis=1), priority)
            index, priority = parent, tf.reduce_sum(tf.gather(level, parent), axis=1)

    def clear(self, index: tf.Tensor, chosen: tf.Tensor) -> None:
        """Zero the priority of those of `index` where `chosen` is true."""
        siblings = tf.gather(self.levels[0], index // _BRANCHES)
        self.set(index, tf.where(chosen, 0.0, select(siblings, index % _BRANCHES)))

    def sample(self, count: int, key: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Draw `count` indices, and return them with their priorities."""
        draws = tf.random.stateless_uniform([len(self.levels), count, 1], key)
        index = tf.zeros(count, tf.int32)
        slots = tf.range(_BRANCHES)
        for level, draw in zip(self.levels[::-1], tf.unstack(draws), strict=True):
            children = tf.gather(level, index)
            ends = tf.cumsum(children, axis=1)
            # The last child that starts at or below the draw, and never an empty one.
            starts = tf.concat([tf.zeros((count, 1)), ends[:, :-1]], axis=1)
            reached = (starts <= draw * ends[:, -1:]) & (children > 0)
            child = tf.reduce_max(tf.where(reached, slots, 0), axis=1)
            index = index * _BRANCHES + child
        return index, tf.reduce_sum(
            tf.where(tf.equal(child[:, None], slots), children, 0.0), axis=1
        )


class Buffer:
    """A ring of rows, each with one step of every env. Step `t` of env `e` is in one slot.

    Within one XLA program, write before reading: the other order copies every array.
    """

    def __init__(self, layout: Layout) -> None:
        layout.require_room()
        self.layout = layout
        self._rows, self._envs = layout.rows, layout.num_envs
        slots = self._rows * self._envs
        self._tables = {
            name: PackedRows(slots, shapes, name) for name, shapes in layout.tables.items()
        }
        self._frames = {f.name: Frames(f, layout.frames, self._envs) for f in layout.shared}
        # The first row still held, and the one to be written next, counted from the start.
        self._span = blank((2,), tf.int64)
        self.variables = {"span": self._span}
        self.variables |= {f"table/{name}": t.variable for name, t in self._tables.items()}
        self.variables |= {f"frames/{name}": f.variable for name, f in self._frames.items()}
        if self._frames:
            self._position = self.variables["position"] = blank((slots,), tf.int64)
            self._newest = self.variables["newest"] = blank((self._envs,), tf.int64)
        self.tree = None if layout.priority_exponent is None else SumTree(slots)
        if self.tree is not None:
            self._top = self.variables["top_priority"] = blank((), tf.float32)
            self.variables |= {f"priority/{i}": v for i, v in enumerate(self.tree.levels)}
        self.reset_counters()

    def reset_counters(self) -> None:
        self._span.assign([0, 0])
        if self._frames:
            # Room for a whole stack, in case the first step that arrives is mid-episode.
            self._newest.assign([self.layout.stack] * self._envs)
        if self.tree is not None:
            self._top.assign(1.0)

    def __len__(self) -> int:
        oldest, end = self._span.numpy()
        return int(end - oldest) * self._envs

    def span(self) -> list[tf.Tensor]:
        """The first row still held, and the one to be written next."""
        return list(tf.unstack(self._span))

    def slots(self, row: tf.Tensor, env: tf.Tensor) -> tf.Tensor:
        return tf.cast(row % self._rows, tf.int32) * self._envs + env

    def _row_slots(self, start: tf.Tensor, count: int) -> tf.Tensor:
        return self.slots(start + tf.range(count, dtype=tf.int64)[:, None], tf.range(self._envs))

    def add(self, rollout: Rollout) -> None:
        length = rollout.reward.shape[0]
        oldest, start = self.span()
        slots = self._row_slots(start, length)
        values = rollout._asdict() | {f"extras/{name}": x for name, x in rollout.extras.items()}
        values |= {f"before/{name}": x for name, x in rollout.observation.items()}
        values |= {f"after/{name}": x for name, x in rollout.next_observation.items()}
        for table in self._tables.values():
            table.write(slots, values)
        end = start + length
        oldest = tf.maximum(oldest, end - self._rows)
        if self.tree is not None:
            self.tree.set(tf.reshape(slots, [-1]), tf.fill([length * self._envs], self._top))
        if self._frames:
            oldest = self._add_frames(rollout, slots, oldest, end)
        self._span.assign(tf.stack([oldest, end]))

    def _add_frames(
        self, rollout: Rollout, slots: tf.Tensor, oldest: tf.Tensor, end: tf.Tensor
    ) -> tf.Tensor:
        """Store the frames, and return the first row whose own have not been overwritten."""
        stack = self.layout.stack
        added = 1 + stack * tf.cast(rollout.first, tf.int64)
        position = self._newest + tf.cumsum(added, axis=0)
        self._newest.assign(position[-1])
        self._position.scatter_nd_update(tf.reshape(slots, [-1, 1]), tf.reshape(position, [-1]))
        for name, frames in self._frames.items():
            frames.write(position, rollout.observation[name], rollout.next_observation[name])

        reach = min((stack + 1) * slots.shape[0], self._rows)
        at_risk = self._row_slots(oldest, reach)
        lost = tf.gather(self._position, at_risk) - stack <= position[-1] - self.layout.frames
        lost = tf.reduce_any(lost, axis=1) & (oldest + tf.range(reach, dtype=tf.int64) < end)
        if self.tree is not None:
            self.tree.clear(tf.reshape(at_risk, [-1]), tf.repeat(lost, self._envs))
        return oldest + tf.reduce_sum(tf.cast(lost, tf.int64))

    def draw(self, count: int, key: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """The row and the env of random steps, and any priorities."""
        oldest, end = self.span()
        if self.tree is None:
            bits = tf.random.stateless_uniform([count], key, None, None, tf.uint32)
            pick = tf.bitwise.right_shift(tf.cast(bits, tf.int64) * (end - oldest) * self._envs, 32)
            return oldest + pick // self._envs, tf.cast(pick % self._envs, tf.int32), None
        slot, priority = self.tree.sample(count, key)
        row = oldest + (tf.cast(slot // self._envs, tf.int64) - oldest) % self._rows
        return row, slot % self._envs, priority

    def sample(self, count: int, key: tf.Tensor, returns: Returns) -> Sample:
        """Random `transitions`."""
        row, env, priority = self.draw(count, key)
        return self.transitions(row, env, returns)[0]._replace(priority=priority)

    def transitions(
        self, row: tf.Tensor, env: tf.Tensor, returns: Returns
    ) -> tuple[Sample, tf.Tensor]:
        """Up to `n_step` steps from each, and how far ahead the last of them is.

        They are cut at an episode's end or the newest step.
        """
        start = finish = self.steps(row, env)
        if returns.n_step == 1:
            reward, ahead = returns.scale_reward(start.reward), tf.zeros_like(env)
            discount = returns.gamma * (1.0 - start.terminated)
            sums = {name: start.extras[name] for name in self.layout.summed}
        else:
            rows = row + tf.range(returns.n_step, dtype=tf.int64)[:, None]
            window = self._tables["float32"].read(self.slots(rows, env))
            breaks = tf.maximum(window["first"], tf.cast(rows >= self.span()[1], tf.float32))
            cut = tf.concat([breaks[1:], tf.ones_like(breaks[:1])], axis=0)
            columns = {name: window[f"extras/{name}"] for name in self.layout.summed}
            reward, discount, ahead, sums = returns.summed(
                window["reward"], window["terminated"], cut, columns
            )
            finish = self.steps(row + tf.cast(ahead, tf.int64), env)
        before, after, slot = start.observation, finish.next_observation, self.slots(row, env)
        outcome = start.action, reward, discount, after
        return Sample(before, *outcome, slot, None, start.extras, sums), tf.cast(ahead, tf.int32)

    def breaks(self, rows: tf.Tensor, env: tf.Tensor) -> tf.Tensor:
        """1 where a step does not follow from the one before it, or is not stored yet."""
        first = self._tables["float32"].column(self.slots(rows, env), self.layout.column("first"))
        return tf.maximum(first, tf.cast(rows >= self.span()[1], tf.float32))

    def steps(self, row: tf.Tensor, env: tf.Tensor) -> Rollout:
        """Single steps as they were stored, with one leading axis."""
        slot = self.slots(row, env)
        held = {k: v for table in self._tables.values() for k, v in table.read(slot).items()}
        for name, frames in self._frames.items():
            position = tf.gather(self._position, slot)
            held[f"before/{name}"] = frames.read(position - 1, env)
            held[f"after/{name}"] = frames.read(position, env)
        before, after = (
            {field.name: held[f"{side}/{field.name}"] for field in self.layout.task.fields}
            for side in ("before", "after")
        )
        action = tf.cast(held["action"], self.layout.action.dtype)
        extras = {name: held[f"extras/{name}"] for name in self.layout.extras}
        return Rollout(
            before, action, held["reward"], held["terminated"], after, held["first"], extras
        )

    def set_priorities(self, slot: tf.Tensor, td_error: tf.Tensor, exponent: Any) -> None:
        assert self.tree is not None
        size = tf.where(tf.math.is_finite(td_error), tf.abs(td_error), 1.0)
        priority = tf.pow(size + _MIN_PRIORITY, exponent)
        self.tree.set(slot, priority)
        self._top.assign(tf.maximum(self._top, tf.reduce_max(priority)))
