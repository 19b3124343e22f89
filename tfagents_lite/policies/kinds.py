"""The ways in which a network's output becomes an action."""

import math
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.networks.builders import serializable
from tfagents_lite.policies.policy import Policy
from tfagents_lite.policies.preprocessing import Tensors
from tfagents_lite.spaces.fields import MASK

# Finite, so that an illegal action's probability times its log is zero and not NaN.
_ILLEGAL_LOGIT = -1e30
_LOG_STDDEV_RANGE = (-20.0, 2.0)


def _tfp() -> Any:
    # Imported late: it takes a second, and DQN, DDPG, TD3 and PGPE never need it.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        import tensorflow_probability as tfp

        return tfp.distributions and tfp


@serializable
class QPolicy(Policy):
    """The legal joint action with the highest Q-value."""

    def mask_of(self, fields: Tensors) -> tf.Tensor | None:
        if MASK not in fields or self.actions.size == 1:
            return super().mask_of(fields)
        assert self.task.mask is not None
        flags = self.actions.joint_table() + self.task.mask.offsets
        legal = tf.gather(tf.cast(fields[MASK], tf.float32), flags, axis=1)
        return tf.reduce_min(legal, axis=-1) > 0

    def best(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.argmax(ops.mask_values(output, mask), axis=-1, output_type=tf.int32)

    def explain(self, output: tf.Tensor, mask: tf.Tensor | None) -> Tensors:
        return {"q_values": ops.mask_values(output, mask)}

    def from_env(self, action: Any) -> np.ndarray:
        index = np.ravel_multi_index(tuple(self.actions.encode(action)), tuple(self.actions.counts))
        return np.array(index, np.int32)

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        if self.actions.size > 1:
            action = tf.gather(self.actions.joint_table().astype(np.int32), action)
        return super().to_env(action)


@serializable
class GreedyPolicy(Policy):
    """The legal value with the highest logit, for each choice of a discrete action."""

    def logits(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """`[batch, values]` for Discrete; otherwise `[batch, choices, values]`, padded."""
        counts = self.actions.counts
        if self.actions.binary:
            pairs = tf.stack([tf.zeros_like(output), output], axis=-1)
            output = tf.reshape(pairs, [-1, self.actions.mask_size])
        if mask is not None:
            output = tf.where(mask, output, _ILLEGAL_LOGIT)
        if self.actions.single:
            return output
        real = self._real_entries()
        places = np.where(real, (np.cumsum(counts) - counts)[:, None] + np.arange(counts.max()), 0)
        return tf.where(real, tf.gather(output, places, axis=1), _ILLEGAL_LOGIT)

    def _real_entries(self) -> np.ndarray:
        return np.arange(self.actions.counts.max()) < self.actions.counts[:, None]

    def best(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.argmax(self.logits(output, mask), axis=-1, output_type=tf.int32)


@serializable
class CategoricalPolicy(GreedyPolicy):
    """An independent categorical distribution for each choice of a discrete action."""

    stochastic = True

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        """The TensorFlow Probability distribution that the actor's output stands for."""
        tfd = _tfp().distributions
        choices = tfd.Categorical(logits=self.logits(tf.cast(output, tf.float32), mask))
        return choices if self.actions.single else tfd.Independent(choices, 1)

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        # Gumbel noise can be drawn for a whole rollout at once, before the logits are known.
        table = self._real_entries().shape[self.actions.single :]
        uniform = tf.maximum(tf.random.stateless_uniform([*shape, *table], key), 1e-20)
        return -tf.math.log(-tf.math.log(uniform))

    def draw(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        return tf.argmax(self.logits(output, mask) + noise, axis=-1, output_type=tf.int32)

    def explain(self, output: tf.Tensor, mask: tf.Tensor | None) -> Tensors:
        table = tf.nn.softmax(self.logits(output, mask))
        if self.actions.binary:
            table = table[:, :, 1]
        elif not self.actions.single:
            real = self._real_entries()
            table = tf.gather(tf.reshape(table, [-1, real.size]), np.flatnonzero(real), axis=1)
        return {"probabilities": table}


@serializable
class ClippedPolicy(Policy):
    """The network's output, clipped to the action space."""

    def best(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return output

    def _shaped(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *self.actions.shape])

    def explain(self, output: tf.Tensor, mask: tf.Tensor | None) -> Tensors:
        return {"mean": self._shaped(output)}


@serializable
class SquashedPolicy(ClippedPolicy):
    """The network's output, squashed into the action space by tanh."""

    def best(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.tanh(output)


@serializable
class GaussianPolicy(ClippedPolicy):
    """A diagonal Gaussian whose samples are clipped on their way to the env.

    A network of twice the action's size gives the means and then the log standard
    deviations. Otherwise the deviations are weights that ignore the observation.
    """

    stochastic = True

    def add_own_weights(self, network_size: int) -> None:
        shared = network_size == self.actions.size
        self.log_stddev = self.add_weight((network_size,), "zeros") if shared else None

    def _parameters(self, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        output = tf.cast(output, tf.float32)
        if self.log_stddev is None:
            output, log_stddev = tf.split(output, 2, axis=-1)
            return output, tf.exp(tf.clip_by_value(log_stddev, *_LOG_STDDEV_RANGE))
        return output, tf.exp(self.log_stddev.value)

    def start_stddev_at(self, stddev: float) -> None:
        if self.log_stddev is not None:
            self.log_stddev.assign(tf.fill(self.log_stddev.shape, math.log(stddev)))

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        """The TensorFlow Probability distribution that the actor's output stands for."""
        tfd = _tfp().distributions
        return tfd.Independent(tfd.Normal(*self._parameters(output)), 1)

    def best(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return self._parameters(output)[0]

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_normal([*shape, self.actions.size], key)

    def draw(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        mean, stddev = self._parameters(output)
        return mean + stddev * noise

    def explain(self, output: tf.Tensor, mask: tf.Tensor | None) -> Tensors:
        mean, stddev = self._parameters(output)
        return {"mean": self._shaped(mean), "stddev": self._shaped(stddev + tf.zeros_like(mean))}


@serializable
class SquashedGaussianPolicy(GaussianPolicy):
    """A diagonal Gaussian passed through tanh."""

    def best(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.tanh(super().best(output, mask))

    def draw(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        return tf.tanh(super().draw(output, mask, noise))

    def draw_with_log_prob(self, output: tf.Tensor, key: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A differentiable sample in [-1, 1], and its log-density."""
        # The density comes from the value before the tanh, which a saturated action has lost.
        raw = super().draw(output, None, ops.normal_like(output[:, : self.actions.size], key))
        # log(1 - tanh**2). TFP's Tanh bijector would keep the whole graph in a global cache.
        stretch = tf.reduce_sum(2.0 * (math.log(2.0) - raw - tf.nn.softplus(-2.0 * raw)), axis=-1)
        return tf.tanh(raw), self.distribution(output).log_prob(raw) - stretch
