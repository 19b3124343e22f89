"""The log-probabilities and entropies that training needs, in few ops.

TensorFlow Probability has these too, but takes a second to import.
"""

import math
from typing import NamedTuple

import tensorflow as tf

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_LEAST_LOG, _ILLEGAL = -80.0, -1e8


class Choices(NamedTuple):
    """`logits` are `[batch, values]`, or `[batch, choices, values]` for independent choices."""

    logits: tf.Tensor

    def _total(self, each: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(each, axis=list(range(1, len(each.shape))))

    def _shifted(self) -> tf.Tensor:
        # With log_softmax in place of these sums, a small agent's whole loop takes a sixth longer.
        return self.logits - tf.stop_gradient(tf.reduce_max(self.logits, -1, keepdims=True))

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        shifted = self._shifted()
        chosen = tf.equal(tf.cast(action, tf.int32)[..., None], tf.range(shifted.shape[-1]))
        own = tf.reduce_sum(tf.where(chosen, shifted, 0.0), -1)
        return self._total(own - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1)))

    def entropy(self) -> tf.Tensor:
        # A network may rule out an action with minus infinity, and 0 times that is NaN.
        shifted = tf.maximum(self._shifted(), tf.float32.min)
        weights = tf.exp(shifted)
        total = tf.reduce_sum(weights, -1)
        return self._total(tf.math.log(total) - tf.reduce_sum(weights * shifted, -1) / total)

    def mean_log_prob(self) -> tf.Tensor:
        """The mean over each choice's legal values, which falls without limit as one dies out."""
        legal, logs = self.logits > _ILLEGAL, tf.nn.log_softmax(self.logits)
        count = tf.reduce_sum(tf.cast(legal, logs.dtype), -1)
        return self._total(tf.reduce_sum(tf.where(legal, logs, 0.0), -1) / count)

    def kl_divergence(self, other: "Choices") -> tf.Tensor:
        mine, theirs = (tf.maximum(tf.nn.log_softmax(x.logits), _LEAST_LOG) for x in (self, other))
        return self._total(tf.reduce_sum(tf.exp(mine) * (mine - theirs), -1))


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

    def kl_divergence(self, other: "Normal") -> tf.Tensor:
        ratio, shift = self.stddev / other.stddev, (self.mean - other.mean) / other.stddev
        return tf.reduce_sum(0.5 * (ratio**2 + shift**2 - 1) - tf.math.log(ratio), axis=-1)
