"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import losses, ops
from tfagents_lite.algorithms.ddpg import DDPG
from tfagents_lite.experience import ReplayBatch
from tfagents_lite.settings import Count, Fixed, Free, NonNegative, Normalization, Positive


@keras.saving.register_keras_serializable("tfagents_lite")
class TD3(DDPG):
    """DDPG that overestimates less: two critics, smoothed targets and a slower actor."""

    class Settings(DDPG.Settings):
        normalization: Fixed[Normalization] = "none"
        input_scale: Fixed[Positive | None] = None
        policy_delay: Free[Count] = 2
        target_noise: Free[NonNegative] = 0.2
        target_noise_clip: Free[NonNegative] = 0.5

        def encoder_options(self) -> dict[str, Any]:
            return {"input_scale": self.input_scale}

    def build(self) -> None:
        super().build()
        self.critic_2 = self.make_twin(self.critic)
        self.target_critic_2 = self.make_target(self.critic_2)
        self.schedule_targets(self.tunables.tau, every_updates=self.settings.policy_delay)
        self.critic_optimizer = self.make_optimizer(
            [self.encoder, self.critic, self.critic_2], self.settings.critic_learning_rate
        )

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        tunables, critics = self.tunables, [self.critic, self.critic_2]
        next_features = self.target_encoder(batch.next_observation, training=False)
        next_output = self.target_actor(next_features, training=False)
        next_action = self.policy.head.best(next_output)
        self.reach.adapt(next_output)
        noise = self.reach.share * tunables.target_noise * ops.normal_like(batch.action, key)
        noise = tf.clip_by_value(noise, -tunables.target_noise_clip, tunables.target_noise_clip)
        next_action = tf.clip_by_value(next_action + noise, -1.0, 1.0)
        targets = [self.target_critic, self.target_critic_2]
        next_value = losses.least_q(targets, next_features, next_action)
        _, logs, features = self.minimize(
            lambda: losses.critics(self.encoder, critics, batch, next_value),
            [self.encoder, *critics],
            self.critic_optimizer,
            self.reach.share,
        )

        def train_actor(features: tf.Tensor) -> dict[str, tf.Tensor]:
            loss = partial(losses.deterministic_actor, self.actor, self.critic, features)
            return {
                "loss/actor": self.minimize(
                    loss, self.actor, self.optimizer, self.reach.actor_share
                )
            }

        self.every(self.settings.policy_delay, train_actor, features)
        return dict(logs)

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        action = self.policy.head.best(self.actor(features, training=False))
        return losses.least_q([self.critic, self.critic_2], features, action)
