"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018)."""

import math
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.agent.actor_critic import ActorCritic, ActorCriticSettings
from tfagents_lite.agent.replay_agent import ReplayBatch
from tfagents_lite.policies.kinds import SquashedGaussianPolicy
from tfagents_lite.settings import Converted, Fixed, Free
from tfagents_lite.values import Flag, Positive, Real


class SAC(ActorCritic):
    """Learns a stochastic continuous policy that is paid for its entropy as well."""

    class Settings(ActorCriticSettings):
        normalize_observations: Fixed[Flag] = True
        temperature: Converted[Positive] = 0.2
        learn_temperature: Converted[Flag] = True
        target_entropy: Free[Real | None] = None

    policy: SquashedGaussianPolicy

    def build(self) -> None:
        size = self._task.actions.size
        self._build(SquashedGaussianPolicy, [2 * size, size], twin=True, target_actor=False)
        start = keras.initializers.Constant(math.log(self.settings.temperature))
        self.log_temperature = keras.Variable(start, (), "float32", name="log_temperature")
        if self.settings.learn_temperature:
            self.temperature_optimizer = self.make_optimizer(self.log_temperature)

    def settings_changed(self, names: frozenset[str]) -> None:
        if "temperature" in names:
            self.log_temperature.assign(math.log(self.settings.temperature))

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        temperature = tf.exp(self.log_temperature.value)
        next_output = self.actor(
            self.encoder(batch.next_observation, training=False), training=False
        )
        next_action, next_log_prob = self.policy.draw_with_log_prob(next_output, key)
        next_features = self.target_encoder(batch.next_observation, training=False)
        next_q = self._least_q(next_features, next_action, "target_")
        logs, features = self._train_critics(batch, next_q - temperature * next_log_prob)

        def actor_loss() -> tuple[tf.Tensor, tf.Tensor]:
            output = self.actor(features, training=True)
            action, log_prob = self.policy.draw_with_log_prob(output, ops.fold_key(key, "actor"))
            loss = tf.reduce_mean(temperature * log_prob - self._least_q(features, action))
            return loss, -tf.reduce_mean(log_prob)

        loss, entropy = self.minimize(actor_loss, self._actor_parts(), self.optimizer)
        if self.settings.learn_temperature:
            self._train_temperature(entropy)
        return logs | {
            "loss/actor": loss,
            "train/entropy": entropy,
            "train/temperature": temperature,
        }

    def _train_temperature(self, entropy: tf.Tensor) -> None:
        wanted = self.settings.target_entropy
        excess = entropy - (-self._task.actions.size if wanted is None else wanted)
        self.minimize(
            lambda: self.log_temperature.value * excess,
            self.log_temperature,
            self.temperature_optimizer,
        )

    def _explore(
        self, output: tf.Tensor, mask: Any, noise: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        warming_up, uniform, normal = draws
        return tf.where(warming_up, uniform, self.policy.draw(output, mask, normal)), noise
