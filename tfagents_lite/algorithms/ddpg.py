"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

import math
from typing import Annotated, Any, Literal

import tensorflow as tf

from tfagents_lite.agent.actor_critic import ActorCritic, ActorCriticSettings, Normalization, q_of
from tfagents_lite.agent.replay_agent import ReplayBatch
from tfagents_lite.policies.kinds import SquashedPolicy
from tfagents_lite.schedules import Linear, value_at
from tfagents_lite.settings import Fixed, Free, Scheduled
from tfagents_lite.values import Fraction, Word


class DDPG(ActorCritic):
    """Learns a deterministic continuous policy by climbing a learnt Q-function."""

    class Settings(ActorCriticSettings):
        normalization: Fixed[Normalization] = "batch"
        noise: Free[Annotated[Literal["gaussian", "ou"], Word]] = "ou"
        noise_scale: Free[Scheduled] = Linear(0.8, 0.1, 20_000)
        noise_theta: Free[Fraction] = 0.05

    def build(self) -> None:
        self._build(SquashedPolicy, [self._task.actions.size], twin=False, target_actor=True)

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        next_features = self.target_encoder(batch.next_observation, training=False)
        next_value = q_of(self.target_critic, next_features, self._target_action(next_features))
        logs, features = self._train_critics(batch, next_value)
        return logs | self._train_actor(features)

    def _target_action(self, features: tf.Tensor) -> tf.Tensor:
        return tf.tanh(tf.cast(self.target_actor(features, training=False), tf.float32))

    def _train_actor(self, features: tf.Tensor) -> dict[str, tf.Tensor]:
        def loss_function() -> tf.Tensor:
            # Each network is in training mode for its own loss only.
            action = tf.tanh(tf.cast(self.actor(features, training=True), tf.float32))
            return -tf.reduce_mean(q_of(self.critic, features, action))

        return {"loss/actor": self.minimize(loss_function, self.actor, self.optimizer)}

    def _noise_size(self) -> int:
        return self._task.actions.size if self.settings.noise == "ou" else 0

    def _draw(self, steps: tf.Tensor, key: tf.Tensor) -> Any:
        warming_up, uniform, normal = super()._draw(steps, key)
        return warming_up, uniform, value_at(self.settings.noise_scale, steps) * normal

    def _explore(
        self, output: tf.Tensor, mask: Any, noise: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        warming_up, uniform, offset = draws
        if self.settings.noise == "ou":
            # Ornstein-Uhlenbeck noise, whose spread settles at `noise_scale`.
            kept = 1.0 - self.settings.noise_theta
            offset = noise = kept * noise + math.sqrt(1.0 - kept**2) * offset
        action = tf.clip_by_value(tf.tanh(output) + offset, -1.0, 1.0)
        return tf.where(warming_up, uniform, action), noise
