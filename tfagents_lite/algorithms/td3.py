"""Twin delayed DDPG (Fujimoto et al., 2018)."""

import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.agent.actor_critic import Normalization
from tfagents_lite.agent.replay_agent import ReplayBatch
from tfagents_lite.algorithms.ddpg import DDPG
from tfagents_lite.policies.kinds import SquashedPolicy
from tfagents_lite.settings import Fixed, Free
from tfagents_lite.values import Count, Flag, NonNegative


class TD3(DDPG):
    """DDPG that overestimates less: two critics, smoothed targets and a slower actor."""

    class Settings(DDPG.Settings):
        normalization: Fixed[Normalization] = "none"
        normalize_observations: Fixed[Flag] = True
        policy_delay: Free[Count] = 2
        target_noise: Free[NonNegative] = 0.2
        target_noise_clip: Free[NonNegative] = 0.5

    def build(self) -> None:
        self._build(SquashedPolicy, [self._task.actions.size], twin=True, target_actor=True)

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        settings = self.settings
        next_features = self.target_encoder(batch.next_observation, training=False)
        noise = settings.target_noise * ops.normal_like(batch.action, key)
        noise = tf.clip_by_value(noise, -settings.target_noise_clip, settings.target_noise_clip)
        next_action = tf.clip_by_value(self._target_action(next_features) + noise, -1.0, 1.0)
        next_value = self._least_q(next_features, next_action, "target_")
        logs, features = self._train_critics(batch, next_value)
        self.every(settings.policy_delay, self._train_actor, features)
        return logs
