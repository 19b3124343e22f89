"""ClipUp, and Keras's Adam and RMSprop with their state in single vectors."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.errors import UsageError
from tfagents_lite.networks import serializable


class _Packed(keras.optimizers.Optimizer):
    """Runs an elementwise optimizer on one long vector, with the same results.

    Each variable costs microseconds at every call into XLA, and a small network's slots
    cost more that way than its arithmetic does.
    """

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            weights = list(variables)
            self._weights = lambda: weights  # Hidden from Keras, which would adopt them.
            size = sum(math.prod(weight.shape) for weight in weights)
            self._change = keras.Variable("zeros", (size,), "float32", name="change")
            super().build([self._change])

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        weights = self._weights()
        given = zip(trainable_variables or weights, grads, strict=True)
        found = {
            id(w.value if isinstance(w, keras.Variable) else w): g
            for w, g in given
            if g is not None
        }
        if found.keys() - {id(weight.value) for weight in weights}:
            raise UsageError("This optimizer was made for other variables. Use make_optimizer.")
        parts = [found.get(id(weight.value), tf.zeros(weight.shape)) for weight in weights]
        self._change.assign(tf.zeros(self._change.shape))
        super().apply([tf.concat([tf.reshape(part, [-1]) for part in parts], 0)], [self._change])
        changes = tf.split(self._change.value, [math.prod(weight.shape) for weight in weights])
        for weight, change in zip(weights, changes, strict=True):
            if id(weight.value) in found:
                moved = weight.value + tf.reshape(change, weight.shape)
                weight.assign(weight.constraint(moved) if weight.constraint else moved)


class PackedAdam(_Packed, keras.optimizers.Adam):
    pass


class PackedRMSprop(_Packed, keras.optimizers.RMSprop):
    pass


_PACKED = {"adam": PackedAdam, "rmsprop": PackedRMSprop}
_LARGEST_PACKED = 100_000


def named_optimizer(name: str, weights: Sequence[keras.Variable]) -> type[keras.Optimizer]:
    small = 0 < sum(math.prod(weight.shape) for weight in weights) <= _LARGEST_PACKED
    packable = small and len(weights) > 1 and all(w.dtype == "float32" for w in weights)
    return _PACKED[name] if packable and name in _PACKED else OPTIMIZERS[name]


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


OPTIMIZERS = {"clipup": ClipUp} | {
    name.lower(): kind
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and not name.endswith("Optimizer")
}
