"""Proximal policy optimisation (Schulman et al., 2017)."""

import warnings
from typing import Any

import tensorflow as tf

from tfagents_lite.agent.rollout_agent import RolloutBatch
from tfagents_lite.algorithms.a2c import A2C
from tfagents_lite.errors import UsageError
from tfagents_lite.networks.models import layers_in
from tfagents_lite.schedules import value_at
from tfagents_lite.settings import Free, Rate, Scheduled
from tfagents_lite.values import Count, Flag, Positive


class PPO(A2C):
    """A2C that reuses each rollout for several passes, without letting the policy stray far."""

    class Settings(A2C.Settings):
        rollout_length: Free[Count] = 128
        learning_rate: Free[Rate] = 5e-4
        normalize_advantages: Free[Flag] = True
        batch_size: Free[Count] = 128
        passes: Free[Count] = 10
        clip_range: Free[Scheduled] = 0.2
        target_kl: Free[Positive | None] = None

    def build(self) -> None:
        super().build()
        if any("Dropout" in type(layer).__name__ for layer in layers_in(self.policy)):
            warnings.warn(
                "PPO compares each action's probability with the acting policy's, so dropout "
                "stays off in its encoder and actor. Use a regularizer there instead.",
                stacklevel=2,
            )

    def _assess(self, observation: Any, mask: Any, training: bool) -> tuple[Any, tf.Tensor]:
        # The policy runs as it did when it acted, or the ratio would not start at 1.
        features = self.encoder(observation, training=False)
        distribution = self.policy.distribution(self.actor(features, training=False), mask)
        return distribution, tf.cast(self.critic(features, training=training), tf.float32)[:, 0]

    def _after_updates(self, batch: RolloutBatch) -> None:
        def move_statistics(observation: Any) -> None:
            self.actor(self.encoder(observation, training=True), training=True)

        if any(x.trainable and x.non_trainable_weights for x in (self.encoder, self.actor)):
            self._placement.per_replica(move_statistics, batch.observation)

    def _actor_loss(self, batch: RolloutBatch, log_prob: tf.Tensor) -> dict[str, Any]:
        limit = value_at(self.settings.clip_range, self._steps)
        log_ratio = log_prob - batch.log_prob
        ratio = tf.exp(log_ratio)
        clipped = tf.clip_by_value(ratio, 1.0 - limit, 1.0 + limit)
        gain = tf.minimum(ratio * batch.advantage, clipped * batch.advantage)
        return {
            "loss/actor": -tf.reduce_mean(gain),
            "train/kl": tf.reduce_mean(ratio - 1.0 - log_ratio),
            "train/clip_fraction": tf.reduce_mean(tf.cast(tf.abs(ratio - 1.0) > limit, tf.float32)),
        }

    def _schedule(self) -> tuple[int, int]:
        return self.settings.passes, min(self.settings.batch_size, self._rollout_steps)

    def _enough(self, results: dict[str, tf.Tensor]) -> tf.Tensor:
        if self.settings.target_kl is None:
            return tf.constant(False)
        if "train/kl" not in results:
            raise UsageError("With target_kl, train_step must return 'train/kl'.")
        return results["train/kl"] > self.settings.target_kl
