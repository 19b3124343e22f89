"""Reading a network's output as a continuous action."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import keras
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.heads.head import Head, distributions
from tfagents_lite.networks.builders import serializable
from tfagents_lite.spaces.actions import Actions

_LOG_STDDEV_RANGE = (-20.0, 2.0)
# A clone of a deterministic teacher keeps this much, so that it can still explore.
_LEAST_CLONED_STDDEV = 0.2


@serializable
class Clipped(Head):
    """The network's output, clipped to the action space."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        super().__init__(action_space)
        self.actions.require_continuous()
        self.harmless_activations = ("tanh",) if self.actions.bounded.all() else ()

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return output

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        return tf.reduce_mean(tf.square(self.best(output) - action), axis=-1)

    def _shaped(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *self.actions.shape])

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        return {"mean": self._shaped(output)}


@serializable
class Squashed(Clipped):
    """The network's output, squashed into the action space by tanh."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        Actions(action_space).require_bounded()
        super().__init__(action_space)
        self.harmless_activations = ()

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.tanh(tf.cast(output, tf.float32))


@serializable
class Gaussian(Clipped):
    """A diagonal Gaussian whose samples are clipped on their way to the env.

    A network of twice the action's size gives the means and then the log standard
    deviations. Otherwise the deviations are weights that ignore the observation.
    """

    stochastic = True

    def build(self, add_weight: Callable[..., keras.Variable], network_size: int) -> None:
        shared = network_size == self.actions.size
        self.log_stddev = add_weight((network_size,), "zeros") if shared else None

    def _parameters(self, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        output = tf.cast(output, tf.float32)
        if self.log_stddev is None:
            output, log_stddev = tf.split(output, 2, axis=-1)
            return output, tf.exp(tf.clip_by_value(log_stddev, *_LOG_STDDEV_RANGE))
        return output, tf.exp(self.log_stddev.value)

    def start_stddev_at(self, stddev: float) -> None:
        """Set the deviations, if they are weights."""
        if self.log_stddev is not None:
            self.log_stddev.assign(tf.fill(self.log_stddev.shape, math.log(stddev)))

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        tfd = distributions()
        return tfd.Independent(tfd.Normal(*self._parameters(output)), 1)

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return self._parameters(output)[0]

    def spread_loss(self, output: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        error = tf.stop_gradient(tf.square(self.best(output) - action)) + _LEAST_CLONED_STDDEV**2
        stddev = self._parameters(output)[1]
        # Least where the variance is the mean error, and gentle enough not to swamp the means.
        return 0.01 * tf.reduce_mean(tf.math.log(stddev) + error / (2 * tf.square(stddev)), axis=-1)

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_normal([*shape, self.actions.size], key)

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        mean, stddev = self._parameters(output)
        return mean + stddev * noise

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        mean, stddev = self._parameters(output)
        return {"mean": self._shaped(mean), "stddev": self._shaped(stddev + tf.zeros_like(mean))}


@serializable
class SquashedGaussian(Gaussian):
    """A diagonal Gaussian passed through tanh."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        Actions(action_space).require_bounded()
        super().__init__(action_space)
        self.harmless_activations = ()

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.tanh(super().best(output, mask))

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        return tf.tanh(super().sample(output, mask, noise))

    def sample_with_log_prob(
        self, output: tf.Tensor, key: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """A differentiable sample in [-1, 1], and its log-density."""
        # The density comes from the value before the tanh, which a saturated action has lost.
        raw = super().sample(output, None, ops.normal_like(output[:, : self.actions.size], key))
        # log(1 - tanh**2). TFP's Tanh bijector would keep the whole graph in a global cache.
        stretch = tf.reduce_sum(2.0 * (math.log(2.0) - raw - tf.nn.softplus(-2.0 * raw)), axis=-1)
        return tf.tanh(raw), self.distribution(output).log_prob(raw) - stretch
