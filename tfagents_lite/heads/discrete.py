"""Choosing each part of a discrete action by its logits."""

from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

from tfagents_lite.heads.head import Head, distributions
from tfagents_lite.networks.builders import serializable

# Finite, so that an illegal action's probability times its log is zero and not NaN.
_ILLEGAL_LOGIT = -1e30


@serializable
class Greedy(Head):
    """The legal value with the highest logit, for each choice of a discrete action."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        super().__init__(action_space)
        self.actions.require_discrete()
        if not self.stochastic:
            # Only the outputs' order matters, or for a switch their sign.
            ordered = () if self.actions.binary else ("softmax", "sigmoid")
            self.harmless_activations = ("tanh", *ordered)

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

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        table = tf.nn.log_softmax(self.logits(output, mask))
        chosen = tf.one_hot(tf.cast(action, tf.int32), table.shape[-1]) > 0
        return -tf.reduce_sum(tf.where(chosen, table, 0.0), axis=list(range(1, len(table.shape))))

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.argmax(self.logits(output, mask), axis=-1, output_type=tf.int32)


@serializable
class Categorical(Greedy):
    """An independent categorical distribution for each choice of a discrete action."""

    stochastic = True

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        tfd = distributions()
        choices = tfd.Categorical(logits=self.logits(tf.cast(output, tf.float32), mask))
        return choices if self.actions.single else tfd.Independent(choices, 1)

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        # Gumbel noise can be drawn for a whole rollout at once, before the logits are known.
        table = self._real_entries().shape[self.actions.single :]
        uniform = tf.maximum(tf.random.stateless_uniform([*shape, *table], key), 1e-20)
        return -tf.math.log(-tf.math.log(uniform))

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        return tf.argmax(self.logits(output, mask) + noise, axis=-1, output_type=tf.int32)

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        table = tf.nn.softmax(self.logits(output, mask))
        if self.actions.binary:
            table = table[:, :, 1]
        elif not self.actions.single:
            real = self._real_entries()
            table = tf.gather(tf.reshape(table, [-1, real.size]), np.flatnonzero(real), axis=1)
        return {"probabilities": table}
