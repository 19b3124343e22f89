"""Moving averages."""

import tensorflow as tf


def moving_average(average: tf.Tensor, value: tf.Tensor, rate: float) -> tf.Tensor:
    """Move `average` the share `rate` of the way to `value`. A rate of 1 copies exactly."""
    average, value = tf.convert_to_tensor(average), tf.convert_to_tensor(value)
    if rate == 1 or not value.dtype.is_floating:
        return value
    return average + rate * (value - average)
