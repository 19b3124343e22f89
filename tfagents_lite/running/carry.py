"""What one step of the loop hands to the next, and keeping that between calls."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.envs.environment import Tensors
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import Arrays, Task

# Each tensor in a loop costs time to compile, so more fields than this travel joined.
_MOST_APART = 4


class Carry(NamedTuple):
    env: Any
    observation: Tensors
    first: tf.Tensor
    noise: Any
    memory: Tensors


class KeptCarry:
    """A carry in variables. Its observation is as `join` gives it, except in a snapshot."""

    def __init__(self, task: Task, start: Carry) -> None:
        self._groups: dict[str, list[Field]] = {}
        for field in task.fields if len(task.fields) > _MOST_APART else ():
            self._groups.setdefault(field.dtype.name, []).append(field)
        start = start._replace(observation=self.join(start.observation))
        self._start = tf.nest.map_structure(tf.convert_to_tensor, start)

        def variable(x: tf.Tensor) -> tf.Variable:
            # A GPU cannot hold an int32 variable, and XLA cannot use one on another device.
            return tf.Variable(tf.cast(x, tf.int64) if x.dtype == tf.int32 else x, trainable=False)

        self.variables: Carry = tf.nest.map_structure(variable, self._start)

    def join(self, fields: Tensors) -> Tensors:
        return {
            dtype: tf.concat([tf.reshape(fields[f.name], [-1, f.size]) for f in group], axis=1)
            for dtype, group in self._groups.items()
        } or fields

    def split(self, joined: Tensors) -> Tensors:
        """Undo `join`, under any leading axes."""
        return {
            field.name: tf.reshape(x, [*x.shape[:-1], *field.shape])
            for dtype, group in self._groups.items()
            for field, x in zip(
                group, tf.split(joined[dtype], [f.size for f in group], -1), strict=True
            )
        } or joined

    def read(self) -> Carry:
        carry: Carry = tf.nest.map_structure(
            lambda kept, start: tf.cast(tf.convert_to_tensor(kept), start.dtype),
            self.variables,
            self._start,
        )
        return carry

    def write(self, carry: Carry) -> None:
        tf.nest.map_structure(
            lambda kept, x: kept.assign(tf.cast(x, kept.dtype)), self.variables, carry
        )

    def _named(self) -> tuple[Carry, Carry]:
        """Each leaf's name in a checkpoint, and its value."""
        carry = self.read()
        carry = carry._replace(observation=self.split(carry.observation))

        def names(prefix: str, part: Any) -> Any:
            count = len(tf.nest.flatten(part))
            return tf.nest.pack_sequence_as(part, [f"{prefix}/{index}" for index in range(count)])

        seen = {name: f"observation/{name}" for name in carry.observation}
        noise, memory = names("noise", carry.noise), names("memory", carry.memory)
        return Carry(names("env", carry.env), seen, "first/0", noise, memory), carry

    def snapshot(self) -> Arrays:
        pairs = zip(*map(tf.nest.flatten, self._named()), strict=True)
        return {name: x.numpy() for name, x in pairs}

    def load(self, saved: Arrays) -> bool:
        """Take `saved`, if it has this very layout. The noise may be of another kind."""
        present = self.snapshot()
        mine, theirs = (
            {k: x.shape for k, x in arrays.items() if not k.startswith(("stream/", "noise/"))}
            for arrays in (present, saved)
        )
        if mine == theirs:
            present |= {
                k: x for k, x in saved.items() if k in present and x.shape == present[k].shape
            }
            carry = tf.nest.map_structure(present.get, self._named()[0])
            self.write(carry._replace(observation=self.join(carry.observation)))
        return mine == theirs
