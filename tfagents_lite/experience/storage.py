"""The two ways in which replay keeps data: side by side in a table, or as shared frames."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.spaces.fields import Field

_MOST_INTERLEAVED = 16


def blank(shape: tuple[int, ...], dtype: Any) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)


class Table:
    """Named values of one dtype, packed into rows so that a lookup is a single gather."""

    def __init__(self, rows: int, shapes: Mapping[str, tuple[int, ...]], dtype: Any) -> None:
        self._shapes, self._order = dict(shapes), None
        if len(shapes) > _MOST_INTERLEAVED:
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
