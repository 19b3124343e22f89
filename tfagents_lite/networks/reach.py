"""Finer steps for an actor whose useful actions are a small part of the action space."""

from typing import Any

import keras
import tensorflow as tf

# An actor whose outputs reach this far from their middle takes whole steps.
_WIDE = 0.5
_LEAST_SHARE = 0.02
# Under this reach, exploring actions cost far more than the actor's own differ by.
_NARROW = 0.3
# What is left of a past reach after each update. It grows at once, so that no escape is slowed.
_KEPT = 0.999


class Reach(keras.Layer):
    """Follows how far an actor's outputs differ between observations, before they are squashed.

    An optimizer's steps have a fixed size, so they would blur a policy that needs only a
    hundredth of the bounds. Both shares are 1 for a policy that uses its bounds, and always if
    this is not `enabled`.
    """

    def __init__(self, enabled: bool) -> None:
        super().__init__(dtype="float32")
        self.reach: Any = None
        if enabled:
            self.reach = self.add_weight((), "ones", trainable=False, aggregation="mean")
        self.built = True

    def adapt(self, outputs: tf.Tensor) -> None:
        """Take in the actor's `[batch, actions]` outputs, once per update."""
        if self.reach is not None:
            replica = tf.distribute.get_replica_context()
            if replica.num_replicas_in_sync > 1:
                outputs = replica.all_gather(outputs, axis=0)
            widths = tf.reduce_max(outputs, axis=0) - tf.reduce_min(outputs, axis=0)
            spread = tf.cast(tf.reduce_max(widths), tf.float32) / 2
            self.reach.assign(tf.maximum(_KEPT * self.reach.value, tf.minimum(spread, 1.0)))

    @property
    def actor_share(self) -> Any:
        """How much of each step the actor takes."""
        if self.reach is None:
            return 1.0
        return tf.clip_by_value(self.reach.value / _WIDE, _LEAST_SHARE, 1.0)

    @property
    def share(self) -> Any:
        """The same for critics and for noise. It falls less: they must notice far actions too."""
        return 1.0 if self.reach is None else tf.sqrt(self.actor_share)

    def is_narrow(self) -> Any:
        """Whether the later steps of a return would swamp the reward of its first."""
        return False if self.reach is None else self.reach.value < _NARROW
