"""The log-probabilities and entropies that training needs, in few ops.

TensorFlow Probability has these too, but takes a second to import.
"""

import math
from typing import NamedTuple

import tensorflow as tf

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Choices(NamedTuple):
    """`logits` are `[batch, values]`, or `[batch, choices, values]` for independent choices."""

    logits: tf.Tensor

    def _total(self, table: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(table, axis=list(range(1, len(table.shape))))

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        table = tf.nn.log_softmax(self.logits)
        chosen = tf.equal(tf.cast(action, tf.int32)[..., None], tf.range(table.shape[-1]))
        return self._total(tf.where(chosen, table, 0.0))

    def entropy(self) -> tf.Tensor:
        # A network may rule out an action with minus infinity, and 0 times that is NaN.
        table = tf.maximum(tf.nn.log_softmax(self.logits), tf.float32.min)
        return -self._total(tf.exp(table) * table)


class Normal(NamedTuple):
    """Independent along the last axis of `mean`, to which `stddev` broadcasts."""

    mean: tf.Tensor
    stddev: tf.Tensor

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        squares = tf.square((action - self.mean) / self.stddev)
        return -tf.reduce_sum(0.5 * squares + tf.math.log(self.stddev) + _HALF_LOG_TWO_PI, axis=-1)

    def entropy(self) -> tf.Tensor:
        each = tf.math.log(self.stddev) + (_HALF_LOG_TWO_PI + 0.5)
        return tf.reduce_sum(each + tf.zeros_like(self.mean), axis=-1)
