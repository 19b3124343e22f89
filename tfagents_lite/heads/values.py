"""Choosing an action by its value."""

import gymnasium
import numpy as np
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.heads.head import Head
from tfagents_lite.networks.builders import serializable


@serializable
class QValues(Head):
    """The legal action with the highest Q-value. Each combination of choices is one action."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        super().__init__(action_space)
        self.actions.require_joint()
        self.size = self.count = self.actions.joint_size

    def q_values(self, output: tf.Tensor) -> tf.Tensor:
        """`[batch, count]` values. Override it, and set `size`, to learn more than their means."""
        return output

    def greedy(self, values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """The legal action with the highest of `[batch, count]` values."""
        return tf.argmax(ops.mask_values(values, mask), axis=-1, output_type=tf.int32)

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return self.greedy(self.q_values(output), mask)

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        return {"q_values": ops.mask_values(self.q_values(output), mask)}

    def read_mask(self, flags: tf.Tensor) -> tf.Tensor:
        if self.actions.size == 1:
            return super().read_mask(flags)
        counts = self.actions.counts
        columns = self.actions.joint_table() + np.cumsum(counts) - counts
        return tf.reduce_min(tf.gather(tf.cast(flags, tf.float32), columns, axis=1), axis=-1) > 0

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        # The penalty of conservative Q-learning (Kumar et al., 2020).
        values = self.q_values(output) / unit
        legal = values if mask is None else tf.where(mask, values, -1e30)
        return tf.reduce_logsumexp(legal, axis=-1) - ops.select(values, action)

    def from_encoded(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.ravel_multi_index(tuple(rows.T), tuple(self.actions.counts)), np.int32)

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        if self.actions.size > 1:
            action = tf.gather(self.actions.joint_table().astype(np.int32), action)
        return super().to_env(action)
