"""Raw observations to what an encoder takes."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.networks.builders import Encoder, cnn, serializable
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import Task

Tensors = dict[str, tf.Tensor]
CLIP = 10.0
_EPSILON = 1e-8


def moments(values: tf.Tensor, weight: tf.Tensor | None = None) -> tf.Tensor:
    """The count, sum and sum of squares of `[rows, size]` values. Such triples just add up."""
    values = tf.cast(values, tf.float64)
    powers = tf.stack([tf.ones_like(values), values, tf.square(values)])
    if weight is not None:
        powers = tf.where(weight[None, :, None] > 0, powers, tf.zeros((), tf.float64))
    return tf.reduce_sum(powers, axis=1)


def mean_and_scale(totals: tf.Tensor) -> tf.Tensor:
    """The mean and the inverse standard deviation of summed `moments`, in float32."""
    count = tf.maximum(totals[0], 1.0)
    mean = totals[1] / count
    variance = tf.maximum(totals[2] / count - tf.square(mean), 0.0)
    scale = tf.where(totals[0] > 1, tf.math.rsqrt(variance + _EPSILON), tf.ones_like(mean))
    return tf.cast(tf.stack([mean, scale]), tf.float32)


def _is_plain(field: Field) -> bool:
    return not (field.categories or field.pixels or field.image_axes)


def _one_hot(field: Field, values: tf.Tensor) -> tf.Tensor:
    assert field.categories is not None
    starts, counts = (np.broadcast_to(part, field.shape).ravel() for part in field.categories)
    columns = tf.reshape(values, [-1, field.size])
    if field.size > 1:
        columns = tf.gather(columns, np.repeat(np.arange(field.size), counts), axis=1)
    wanted = np.concatenate([np.arange(s, s + n) for s, n in zip(starts, counts, strict=True)])
    return tf.cast(tf.equal(columns, wanted.astype(np.float32)), tf.float32)


def _channels_last(field: Field, values: tf.Tensor, axes: tuple[int, int]) -> tf.Tensor:
    """Everything but height and width becomes a channel, stacked frames too."""
    others = [axis for axis in range(len(field.shape)) if axis not in axes]
    order = [0, *(axis + 1 for axis in (*axes, *others))]
    if order != sorted(order):
        values = tf.transpose(values, order)
    channels = math.prod(field.shape[axis] for axis in others)
    return tf.reshape(values, [-1, field.shape[axes[0]], field.shape[axes[1]], channels])


@serializable
class Preprocessor(keras.Layer):
    """One-hot categories, channels-last images in [0, 1], and optionally standardised Boxes."""

    def __init__(self, task: Task, normalize: bool, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.task, self.normalize = task, normalize
        self.width = sum(field.size for field in self._normalized())
        if self.width:
            shape = (3, self.width)
            self.totals = self.add_weight(
                shape, "zeros", "float64", trainable=False, autocast=False
            )
            self.statistics = self.add_weight((2, self.width), "zeros", trainable=False)
            self.statistics.assign(mean_and_scale(self.totals.value))
        self.built = True

    def _normalized(self) -> list[Field]:
        return list(filter(_is_plain, self.task.inputs)) if self.normalize else []

    def moments(self, fields: Tensors, weight: tf.Tensor | None = None) -> tf.Tensor:
        """What `adapt` takes, from observations with any leading axes."""
        if not self.width:
            return tf.zeros((3, 0), tf.float64)
        return moments(self._joined(fields), weight)

    def _joined(self, fields: Tensors) -> tf.Tensor:
        columns = [
            tf.reshape(tf.cast(fields[f.name], tf.float32), [-1, f.size])
            for f in self._normalized()
        ]
        return tf.concat(columns, axis=1)

    def _standardized(self, fields: Tensors) -> Tensors:
        """All at once, since many small fields would each cost time to compile."""
        mean, scale = tf.unstack(tf.convert_to_tensor(self.statistics))
        values = tf.clip_by_value((self._joined(fields) - mean) * scale, -CLIP, CLIP)
        boxes = self._normalized()
        parts = tf.split(values, [f.size for f in boxes], axis=1) if boxes[1:] else [values]
        return {
            f.name: x if len(f.shape) < 2 else tf.reshape(x, [-1, *f.shape])
            for f, x in zip(boxes, parts, strict=True)
        }

    def adapt(self, seen: tf.Tensor) -> None:
        if self.width:
            totals = self.totals.value + seen
            self.totals.assign(totals)
            self.statistics.assign(mean_and_scale(totals))

    def apply(self, fields: Tensors) -> Any:
        """float32 tensors, nested as the observation space is."""
        standardized = self._standardized(fields) if self.width else {}

        def prepare(field: Field) -> tf.Tensor:
            if field.name in standardized:
                return standardized[field.name]
            values = fields[field.name]
            if field.categories and not field.binary:
                return _one_hot(field, values)
            if field.image_axes:
                values = _channels_last(field, values, field.image_axes)
            values = tf.cast(values, tf.float32)
            if field.pixels:
                values /= 255.0
            return values if field.shape else values[:, None]

        return self.task.nest(prepare)

    def default_encoder(
        self, center_binary: bool = False, input_scale: float | None = 1.0
    ) -> Encoder:
        """A CNN for each image. The arguments are the settings of those names."""
        if input_scale is None:
            # At full size, many standardised numbers drown out the action in a critic.
            input_scale = float(np.clip((25 / max(self.width, 1)) ** 2, 0.1, 1.0))

        def branch(field: Field, part: tf.Tensor) -> keras.Layer | None:
            if field.image_axes:
                return cnn(part.shape[1:])
            if _is_plain(field) and input_scale != 1:
                return keras.layers.Rescaling(input_scale)
            return keras.layers.Rescaling(2.0, -1.0) if center_binary and field.binary else None

        shapes = tf.nest.flatten(self.apply(self.task.zeros(1)))
        return Encoder(list(map(branch, self.task.inputs, shapes)))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "task": self.task.describe(), "normalize": self.normalize}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Preprocessor":
        return cls(Task.rebuild(config["task"]), config["normalize"], name=config["name"])
