"""The ClipUp optimizer."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.networks.builders import serializable


@serializable
class ClipUp(keras.optimizers.Optimizer):
    """Momentum on unit-length gradients, with a speed limit (Toklu et al., 2020).

    Lengths are taken per variable, and the limit is twice the learning rate.
    """

    def __init__(self, learning_rate: Any = 0.075, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = momentum

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        rate = tf.cast(learning_rate, tf.float32)
        stored = self.velocities[self._get_variable_index(variable)]
        direction = tf.math.divide_no_nan(gradient, tf.norm(gradient))
        velocity = self.momentum * stored.value + rate * direction
        velocity *= tf.minimum(1.0, tf.math.divide_no_nan(2.0 * rate, tf.norm(velocity)))
        self.assign(stored, velocity)
        self.assign_sub(variable, velocity)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum}
