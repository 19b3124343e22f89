"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018)."""

import math
from functools import partial
from typing import Any, cast

import keras
import tensorflow as tf

from tfagents_lite import heads, losses, networks, ops
from tfagents_lite.agent.agent import Agent
from tfagents_lite.costs import CostLimit
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.exploration import Sampling
from tfagents_lite.settings import (
    ActorCriticSettings,
    Converted,
    Fixed,
    Flag,
    Fraction,
    Free,
    NonNegative,
    Positive,
    Real,
)


@keras.saving.register_keras_serializable("tfagents_lite")
class SAC(Agent):
    """Learns a stochastic continuous policy that is also rewarded for its entropy."""

    reward_powers = Agent.reward_powers | {"loss/actor": 1, "loss/critic": 2}

    class Settings(ActorCriticSettings):
        input_scale: Fixed[Positive | None] = None
        temperature: Converted[Positive] = 0.2
        learn_temperature: Converted[Flag] = True
        target_entropy: Free[Real | None] = None
        noise_theta: Free[Fraction | None] = None
        drift_share: Free[Fraction] = 0.5
        cost_limit: Converted[NonNegative | None] = None

        def encoder_options(self) -> dict[str, Any]:
            return {"input_scale": self.input_scale}

    def build(self) -> None:
        settings, head = self.settings, heads.SquashedGaussian(self.action_space)
        self.encoder = self.make_encoder()
        body = (
            settings.hidden_units,
            settings.activation,
            settings.normalization,
            settings.unit_norm,
        )
        actor = partial(networks.squashed_actor, 2 * head.size, *body)
        critic = partial(networks.action_critic, self.feature_size, head.size, *body)
        self.actor = self.make_network("actor", actor, [2 * head.size, head.size])
        self.critic = self.make_network("critic", critic, 1, action_size=head.size)
        self.target_encoder = self.make_target(self.encoder)
        self.target_critic = self.make_target(self.critic)
        self.critic_2 = self.make_twin(self.critic)
        self.target_critic_2 = self.make_target(self.critic_2)
        self.schedule_targets(self.tunables.tau)
        self.policy = self.make_policy(self.encoder, self.actor, head)
        self.exploration = Sampling(
            settings.warmup_steps, self.tunables.noise_theta, self.tunables.drift_share
        )
        self.reach = networks.Reach(settings.fine_control)
        self.cost_control = None if settings.cost_limit is None else CostLimit(self, head.size)
        self.experience = Replay(
            self.reach.is_narrow, [self.cost_control] if self.cost_control else []
        )
        self.optimizer = self.make_optimizer([self.actor, *self.policy.head.weights])
        self.critic_optimizer = self.make_optimizer(
            [self.encoder, self.critic, self.critic_2], settings.critic_learning_rate
        )
        start = keras.initializers.Constant(math.log(settings.temperature))
        self.log_temperature = keras.Variable(start, (), "float32", name="log_temperature")
        if settings.learn_temperature:
            self.temperature_optimizer = self.make_optimizer(self.log_temperature)

    def settings_changed(self, names: frozenset[str]) -> None:
        if "temperature" in names:
            self.log_temperature.assign(math.log(self.settings.temperature))

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        head = cast(heads.SquashedGaussian, self.policy.head)
        critics, temperature = [self.critic, self.critic_2], tf.exp(self.log_temperature.value)
        next_features = self.encoder(batch.next_observation, training=False)
        next_output = self.actor(next_features, training=False)
        next_action, next_log_prob = head.sample_with_log_prob(next_output, key)
        self.reach.adapt(next_output[:, : head.size])
        next_features = self.target_encoder(batch.next_observation, training=False)
        targets = [self.target_critic, self.target_critic_2]
        next_value = losses.least_q(targets, next_features, next_action)
        next_value -= temperature * next_log_prob
        _, logs, features = self.minimize(
            lambda: losses.critics(self.encoder, critics, batch, next_value),
            [self.encoder, *critics],
            self.critic_optimizer,
            self.reach.share,
        )
        if self.cost_control:
            logs |= self.cost_control.train_on_replay(batch, features, (next_features, next_action))

        def actor_loss() -> tuple[tf.Tensor, tf.Tensor]:
            output = self.actor(features, training=True)
            action, log_prob = head.sample_with_log_prob(output, ops.fold_key(key, "actor"))
            q = losses.least_q(critics, features, action)
            q = q + self.cost_control.value(features, action) if self.cost_control else q
            return tf.reduce_mean(temperature * log_prob - q), -tf.reduce_mean(log_prob)

        actor, share = [self.actor, *head.weights], self.reach.actor_share
        loss, entropy = self.minimize(actor_loss, actor, self.optimizer, share)
        if self.settings.learn_temperature:
            wanted = self.tunables.target_entropy
            usual = head.size * (tf.math.log(self.reach.share) - 1)
            excess = entropy - (usual if wanted is None else wanted)
            self.minimize(
                lambda: self.log_temperature.value * excess,
                self.log_temperature,
                self.temperature_optimizer,
            )
        logs |= {"loss/actor": loss, "train/entropy": entropy, "train/temperature": temperature}
        return dict(logs)

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        action = self.policy.head.best(self.actor(features, training=False))
        return losses.least_q([self.critic, self.critic_2], features, action)
