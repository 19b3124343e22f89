"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

from functools import partial
from typing import Annotated, Literal

import keras
import tensorflow as tf

from tfagents_lite import heads, losses, networks
from tfagents_lite.agent.agent import Agent
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.exploration import ActionNoise
from tfagents_lite.schedules import Linear
from tfagents_lite.settings import (
    ActorCriticSettings,
    Fixed,
    Fraction,
    Free,
    Normalization,
    Scheduled,
    Word,
)


@keras.saving.register_keras_serializable("tfagents_lite")
class DDPG(Agent):
    """Learns a deterministic continuous policy by climbing a learnt Q-function."""

    reward_powers = Agent.reward_powers | {"loss/actor": 1, "loss/critic": 2}

    class Settings(ActorCriticSettings):
        normalization: Fixed[Normalization] = "batch"
        noise: Free[Annotated[Literal["gaussian", "ou"], Word]] = "ou"
        noise_scale: Free[Scheduled] = Linear(0.8, 0.1, 20_000)
        noise_theta: Free[Fraction] = 0.05

    def build(self) -> None:
        settings, head = self.settings, heads.Squashed(self.action_space)
        self.encoder = self.make_encoder()
        body = (
            settings.hidden_units,
            settings.activation,
            settings.normalization,
            settings.unit_norm,
        )
        actor = partial(networks.squashed_actor, head.size, *body)
        critic = partial(networks.action_critic, self.feature_size, head.size, *body)
        self.actor = self.make_network("actor", actor, head)
        self.critic = self.make_network("critic", critic, 1, action_size=head.size)
        self.target_encoder = self.make_target(self.encoder)
        self.target_critic = self.make_target(self.critic)
        self.target_actor = self.make_target(self.actor)
        self.schedule_targets(self.tunables.tau)
        self.policy = self.make_policy(self.encoder, self.actor, head)
        theta = self.tunables.noise_theta if settings.noise == "ou" else None
        self.exploration = ActionNoise(self.tunables.noise_scale, theta, settings.warmup_steps)
        self.reach = networks.Reach(settings.fine_control)
        self.experience = Replay(one_step=self.reach.is_narrow)
        self.optimizer = self.make_optimizer(self.actor)
        self.critic_optimizer = self.make_optimizer(
            [self.encoder, self.critic], settings.critic_learning_rate
        )

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        next_features = self.target_encoder(batch.next_observation, training=False)
        next_output = self.target_actor(next_features, training=False)
        next_action = self.policy.head.best(next_output)
        self.reach.adapt(next_output)
        next_value = losses.least_q([self.target_critic], next_features, next_action)
        _, logs, features = self.minimize(
            lambda: losses.critics(self.encoder, [self.critic], batch, next_value),
            [self.encoder, self.critic],
            self.critic_optimizer,
            self.reach.share,
        )
        actor_loss = partial(losses.deterministic_actor, self.actor, self.critic, features)
        loss = self.minimize(actor_loss, self.actor, self.optimizer, self.reach.actor_share)
        return {**logs, "loss/actor": loss}

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        action = self.policy.head.best(self.actor(features, training=False))
        return losses.least_q([self.critic], features, action)
