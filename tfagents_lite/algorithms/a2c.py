"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form."""

from functools import partial
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import heads, losses, networks
from tfagents_lite.agent.agent import Agent
from tfagents_lite.experience import Advantages, RolloutBatch
from tfagents_lite.exploration import Sampling
from tfagents_lite.settings import (
    Activation,
    Converted,
    Count,
    Fixed,
    Flag,
    Fraction,
    Free,
    GradientSettings,
    Model,
    NonNegative,
    Positive,
    Scheduled,
)

_WITH_STDDEV = (heads.Gaussian, heads.CategoricalGaussian)


@keras.saving.register_keras_serializable("tfagents_lite")
class A2C(Agent):
    """Makes one policy-gradient update from each short rollout of several envs."""

    reward_powers = Agent.reward_powers | {"loss/critic": 2}

    class Settings(GradientSettings):
        with_memory: ClassVar = {"memory_units": 64, "rollout_length": 32}

        num_envs: Converted[Count] = 8
        rollout_length: Free[Count] = 8
        activation: Fixed[Activation] = "tanh"
        max_gradient_norm: Free[Positive | None] = 0.5
        gae_lambda: Free[Fraction] = 0.95
        entropy_weight: Free[Scheduled] = 0.0
        value_weight: Free[NonNegative] = 0.5
        normalize_advantages: Free[Flag] = False
        initial_stddev: Converted[Positive] = 1.0
        shared_trunk: Fixed[Flag] = False
        input_gain: Fixed[Positive | None] = 1.0
        center_binary: Fixed[Flag] = True
        actor: Fixed[Model] = None
        critic: Fixed[Model] = None

        def encoder_options(self) -> dict[str, Any]:
            return {"center_binary": self.center_binary}

    def build(self) -> None:
        settings, head = self.settings, heads.for_space(self.action_space, stochastic=True)
        units, activation = settings.hidden_units, settings.activation

        spread: dict[str, Any] = {"orthogonal": True, "input_gain": settings.input_gain}

        def trunk() -> keras.Model:
            return keras.Sequential(networks.hidden_layers(units, activation, "none", **spread))

        def default(size: int, gain: float, **start: Any) -> keras.Model:
            own, last = () if settings.shared_trunk else units, keras.initializers.Orthogonal(gain)
            return networks.mlp(size, own, activation, output_initializer=last, **start)

        # Choices are learnt fastest from features that start out centred.
        start = {"orthogonal": True} if head.actions.discrete else spread
        actor = partial(default, head.size, 0.01, **start)
        self.encoder = self.make_encoder(trunk if settings.shared_trunk and units else None)
        self.actor = self.make_network("actor", actor, head)
        self.critic = self.make_network("critic", partial(default, 1, 1.0, **spread), 1)
        self.policy = self.make_policy(self.encoder, self.actor, head)
        if isinstance(self.policy.head, _WITH_STDDEV):
            self.policy.head.start_stddev_at(settings.initial_stddev)
        self.exploration = Sampling()
        self.experience = Advantages(self.tunables.gae_lambda, settings.normalize_advantages)
        self.optimizer = self.make_optimizer([self.policy, self.critic])

    def settings_changed(self, names: frozenset[str]) -> None:
        if "initial_stddev" in names and isinstance(self.policy.head, _WITH_STDDEV):
            self.policy.head.start_stddev_at(self.settings.initial_stddev)

    def train_step(self, batch: RolloutBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        def loss_function() -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            features = self.encoder(batch.observation, training=True)
            output = self.actor(features, training=True)
            distribution = self.policy.head.density(output, batch.action_mask)
            value = losses.in_training(self.critic, features)[:, 0]
            gain = batch.advantage * distribution.log_prob(batch.action)
            return losses.actor_critic(
                gain, distribution, value, batch.value_target, self.tunables, self.step_count
            )

        return dict(self.minimize(loss_function, [self.policy, self.critic], self.optimizer)[1])

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(self.critic(features, training=False), tf.float32)[:, 0]
