"""A replay buffer in `tf.Variable`s."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.experience.layout import Layout
from tfagents_lite.experience.priorities import SumTree
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.experience.storage import Frames, Table, blank

_LEAST_PRIORITY = 1e-6


class Sample(NamedTuple):
    observation: dict[str, tf.Tensor]
    action: tf.Tensor
    reward: tf.Tensor
    discount: tf.Tensor
    next_observation: dict[str, tf.Tensor]
    slot: tf.Tensor
    priority: tf.Tensor | None


class Returns(NamedTuple):
    """How a sample's rewards are summed. Where the tensor `one_step` is true, only one counts."""

    n_step: int
    gamma: float
    scale_reward: Callable[[tf.Tensor], tf.Tensor]
    one_step: Any = False

    def summed(self, reward: tf.Tensor, terminated: tf.Tensor, cut: Any) -> tuple[tf.Tensor, ...]:
        """`ops.n_step_return` of `[n_step, batch]` windows of raw rewards."""
        if self.one_step is not False:
            cut = tf.where(self.one_step, 1.0, tf.cast(cut, tf.float32))
        return ops.n_step_return(self.scale_reward(reward), terminated, cut, self.gamma)


class Buffer:
    """A ring of rows, each with one step of every env. Step `t` of env `e` is in one slot.

    Within one XLA program, write before reading: the other order copies every array.
    """

    def __init__(self, layout: Layout) -> None:
        layout.require_room()
        self.layout, self._exponent = layout, layout.priority_exponent
        self._rows, self._envs = layout.rows, layout.num_envs
        slots = self._rows * self._envs
        self._tables = {name: Table(slots, shapes, name) for name, shapes in layout.tables.items()}
        self._frames = {f.name: Frames(f, layout.frames, self._envs) for f in layout.shared}
        # The first row still held, and the one to be written next, counted from the start.
        self._span = blank((2,), tf.int64)
        self.variables = {"span": self._span}
        self.variables |= {f"table/{name}": t.variable for name, t in self._tables.items()}
        self.variables |= {f"frames/{name}": f.variable for name, f in self._frames.items()}
        if self._frames:
            self._position = self.variables["position"] = blank((slots,), tf.int64)
            # Room for a whole stack, in case the first step that arrives is mid-episode.
            newest = tf.constant(layout.stack, tf.int64, (self._envs,))
            self._newest = self.variables["newest"] = tf.Variable(newest, trainable=False)
        self.tree = None if self._exponent is None else SumTree(slots)
        if self.tree is not None:
            self._top = self.variables["top_priority"] = tf.Variable(1.0, trainable=False)
            self.variables |= {f"priority/{i}": v for i, v in enumerate(self.tree.levels)}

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
        values = rollout._asdict() | rollout.extras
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
        else:
            rows = row + tf.range(returns.n_step, dtype=tf.int64)[:, None]
            window = self._tables["float32"].read(self.slots(rows, env))
            breaks = tf.maximum(window["first"], tf.cast(rows >= self.span()[1], tf.float32))
            cut = tf.concat([breaks[1:], tf.ones_like(breaks[:1])], axis=0)
            reward, discount, ahead = returns.summed(window["reward"], window["terminated"], cut)
            finish = self.steps(row + tf.cast(ahead, tf.int64), env)
        before, after, slot = start.observation, finish.next_observation, self.slots(row, env)
        sample = Sample(before, start.action, reward, discount, after, slot, None)
        return sample, tf.cast(ahead, tf.int32)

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
        extras = {"state": held["state"]} if "state" in held else {}
        return Rollout(
            before, action, held["reward"], held["terminated"], after, held["first"], extras
        )

    def set_priorities(self, slot: tf.Tensor, td_error: tf.Tensor) -> None:
        assert self.tree is not None
        size = tf.where(tf.math.is_finite(td_error), tf.abs(td_error), 1.0)
        priority = tf.pow(size + _LEAST_PRIORITY, self._exponent)
        self.tree.set(slot, priority)
        self._top.assign(tf.maximum(self._top, tf.reduce_max(priority)))
