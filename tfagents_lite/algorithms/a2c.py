"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form."""

from typing import Any

import tensorflow as tf

from tfagents_lite.agent.rollout_agent import RolloutAgent, RolloutBatch, RolloutSettings
from tfagents_lite.schedules import value_at
from tfagents_lite.settings import Free
from tfagents_lite.values import Count


class A2C(RolloutAgent):
    """Makes one policy-gradient update from each short rollout of several envs."""

    class Settings(RolloutSettings):
        rollout_length: Free[Count] = 8

    def train_step(self, batch: RolloutBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        settings = self.settings

        def loss_function() -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            distribution, value = self._assess(batch.observation, batch.action_mask, training=True)
            logs = self._actor_loss(batch, distribution.log_prob(batch.action))
            logs["loss/critic"] = tf.reduce_mean(tf.square(batch.value_target - value))
            logs["train/entropy"] = tf.reduce_mean(distribution.entropy())
            logs["train/value"] = tf.reduce_mean(value)
            loss = logs["loss/actor"] + settings.value_weight * logs["loss/critic"]
            if settings.entropy_weight:
                loss -= value_at(settings.entropy_weight, self._steps) * logs["train/entropy"]
            return loss, logs

        return dict(self.minimize(loss_function, [self.policy, self.critic], self.optimizer)[1])

    def _actor_loss(self, batch: RolloutBatch, log_prob: tf.Tensor) -> dict[str, Any]:
        return {"loss/actor": -tf.reduce_mean(batch.advantage * log_prob)}
