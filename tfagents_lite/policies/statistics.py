"""Running statistics that free a policy from the units of observations and rewards.

Every limit here is relative, so scaling an input by a power of two changes no bit of the result.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

# How many deviations from its mean a standardised number may be.
CLIP = 10.0
# A spread of fewer float steps than this is rounding, not a signal.
_ROUNDING_STEPS = 2.0
# The largest return so far is scaled to at most this many deviations (Lee et al., 2025).
_LARGEST_RETURN = 5.0


def moments(values: tf.Tensor, weight: tf.Tensor | None = None) -> tf.Tensor:
    """The count, sum and sum of squares of `[rows, ..., size]` values. Such triples add up."""
    values = tf.cast(values, tf.float64)
    powers = tf.stack([tf.ones_like(values), values, tf.square(values)])
    if weight is not None:
        counts = tf.reshape(weight > 0, [1, -1] + [1] * (len(values.shape) - 1))
        powers = tf.where(counts, powers, tf.zeros((), tf.float64))
    return tf.reduce_sum(powers, axis=list(range(1, len(values.shape))))


def mean_and_variance(totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """From summed `moments`."""
    count = tf.maximum(totals[0], 1.0)
    mean = totals[1] / count
    return mean, tf.maximum(totals[2] / count - tf.square(mean), 0.0)


def floored_mean_and_scale(totals: tf.Tensor) -> tf.Tensor:
    """The mean and the inverse deviation without `unit_free`: the variance has a fixed floor."""
    mean, variance = mean_and_variance(totals)
    scale = tf.where(totals[0] > 1, tf.math.rsqrt(variance + 1e-8), tf.ones_like(mean))
    return tf.cast(tf.stack([mean, scale]), tf.float32)


def _statistic(layer: keras.Layer, shape: tuple[int, ...], dtype: str, start: str = "zeros") -> Any:
    return layer.add_weight(shape, start, dtype, trainable=False, autocast=False)


class Standardizer(keras.Layer):
    """The mean and inverse deviation of some columns. One that has never varied has a scale of 0.

    Moments are taken about an early value of each column, since the squares of a timestamp would
    swallow its variance. `wide` says which columns come as float64.
    """

    def __init__(self, wide: np.ndarray) -> None:
        super().__init__(dtype="float32")
        self._rounding = _ROUNDING_STEPS * np.where(wide, 2.0**-52, 2.0**-23)
        # The three moments, the origin that they are taken about, and the mean.
        self.totals = _statistic(self, (5, len(wide)), "float64")
        self.rounded = _statistic(self, (2, len(wide)), "float32")
        self.built = True

    def mean_and_scale(self, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean is of `dtype`, so a graph of float32 inputs holds no float64."""
        mean, scale = tf.unstack(tf.convert_to_tensor(self.rounded))
        return (self.totals.value[4] if dtype == tf.float64 else mean), scale

    def origin(self, sample: tf.Tensor | None = None) -> tf.Tensor:
        """What to take moments about. The first `sample` of each column decides it."""
        totals = self.totals.value
        return totals[3] if sample is None else tf.where(totals[0] > 0, totals[3], sample)

    def add(self, seen: tf.Tensor, origin: tf.Tensor) -> None:
        """Take in `moments` about `origin`."""
        totals = self.totals.value[:3] + seen
        offset, variance = mean_and_variance(totals)
        mean, deviation = origin + offset, tf.sqrt(variance)
        varied = deviation > self._rounding * tf.abs(mean)
        scale = tf.where(varied, tf.minimum(1.0 / deviation, tf.float32.max), tf.zeros_like(mean))
        self.totals.assign(tf.concat([totals, [origin, mean]], axis=0))
        self.rounded.assign(tf.cast(tf.stack([mean, scale]), tf.float32))

    def add_summed(self, seen: tf.Tensor) -> None:
        """Take in `moments` about `origin()`, which were summed without a sample to choose it.

        A first sum that has lost a column's variance only moves that column's origin.
        """
        origin, (mean, variance) = self.origin(), mean_and_variance(seen)
        lost = (self.totals.value[0] < 1) & (origin == 0) & (variance < 1e-9 * tf.square(mean))
        self.add(tf.where(lost, tf.zeros_like(seen), seen), tf.where(lost, mean, origin))


class RewardUnit(keras.Layer):
    """What a critic's 1 is worth in the env's rewards. It is 1 until a reward has been paid."""

    def __init__(self) -> None:
        super().__init__(dtype="float32")
        # The moments of the running discounted return, and its largest size.
        self.totals = _statistic(self, (4,), "float64")
        self.unit = _statistic(self, (), "float32", "ones")
        self.built = True

    def add(self, returns: tf.Tensor, spread: float, counted: bool = True) -> None:
        """Take in returns, and choose the unit in which their deviation is at most `spread`.

        Those that are not `counted` only say how large a return can be.
        """
        returns, totals = tf.cast(tf.reshape(returns, [-1, 1]), tf.float64), self.totals.value
        seen = totals[:3] + moments(returns)[:, 0] if counted else totals[:3]
        largest = tf.maximum(totals[3], tf.reduce_max(tf.abs(returns)))
        size = tf.maximum(tf.sqrt(mean_and_variance(seen)[1]), largest / _LARGEST_RETURN)
        unit = tf.cast(size / spread, tf.float32)
        self.totals.assign(tf.concat([seen, [largest]], axis=0))
        self.unit.assign(tf.where(unit > 0, unit, 1.0))

    def reset(self) -> None:
        self.totals.assign(np.zeros(4))
        self.unit.assign(1.0)
