"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form."""

from functools import partial
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import heads, losses, networks
from tfagents_lite.agent.agent import Agent
from tfagents_lite.errors import SettingsError
from tfagents_lite.experience import Advantages, RolloutBatch, StateScaler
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
# About how far the anchor lags behind the policy.
_ANCHOR_STEPS = 128_000
_IN_GAMES = {
    "hidden_units": (128, 128),
    "activation": "relu",
    "gae_lambda": 0.7,
    "normalize_advantages": True,
}
# Magnetic mirror descent (Sokota et al., 2023), played by the average of its weights.
_SELF_PLAY = {"entropy_weight": 0.02, "anchor_weight": 0.3, "averaging": 0.15}
# Who wins in the end is a noisy sign of one move's worth, and a noisy target for a shared encoder.
_SELF_PLAY |= {"gae_lambda": 0.4, "value_weight": 0.1}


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
        central_critic: Fixed[Flag] = False
        anchor_weight: Converted[Positive | None] = None
        barrier_weight: Free[Positive | None] = None

        def game_defaults(self, agents: int, others: int, discrete: bool) -> dict[str, Any]:
            # A column of the rollout is shared among the agents, and each needs a run of steps.
            defaults = _IN_GAMES | {"rollout_length": self.rollout_length * min(agents, 8)}
            if self.competitive:
                return defaults | _SELF_PLAY | {"barrier_weight": 0.02 if discrete else None}
            if others and not self.central_critic:
                # Its critic cannot see what it does to a teammate, so only real returns show that.
                # The signal is faint, and an entropy bonus would drown it.
                return defaults | {"gamma": 0.95, "gae_lambda": 0.95}
            return defaults | {"gamma": 0.95, "entropy_weight": 0.05 if discrete else 0.0}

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
        critic, states = partial(default, 1, 1.0, **spread), self.env_state_size
        self.critic = self.make_network("critic", critic, 1, more_features=states)
        self.state_scaler = StateScaler(states) if states else None
        self.policy = self.make_policy(self.encoder, self.actor, head)
        if isinstance(self.policy.head, _WITH_STDDEV):
            self.policy.head.start_stddev_at(settings.initial_stddev)
        if settings.barrier_weight and not isinstance(head, heads.Categorical):
            raise SettingsError("barrier_weight needs discrete actions.")
        if settings.anchor_weight:
            self.target_encoder, self.target_actor = map(
                self.make_target, (self.encoder, self.actor)
            )
            steps = settings.num_envs * settings.rollout_length
            self.schedule_targets(min(steps / _ANCHOR_STEPS, 1.0), every_steps=steps)
        self.exploration = Sampling()
        self.experience = Advantages(
            self.tunables.gae_lambda, settings.normalize_advantages, self.state_scaler
        )
        self.optimizer = self.make_optimizer([self.policy, self.critic])

    def settings_changed(self, names: frozenset[str]) -> None:
        if "initial_stddev" in names and isinstance(self.policy.head, _WITH_STDDEV):
            self.policy.head.start_stddev_at(self.settings.initial_stddev)

    def train_step(self, batch: RolloutBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        def loss_function() -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            features = self.encoder(batch.observation, training=True)
            output = self.actor(features, training=True)
            distribution = self.policy.head.density(output, batch.action_mask)
            value = losses.in_training(self.critic, batch.for_critic(features))[:, 0]
            gain = batch.advantage * distribution.log_prob(batch.action)
            loss, logs = losses.actor_critic(
                gain, distribution, value, batch.value_target, self.tunables, self.step_count
            )
            return loss + self.self_play_loss(distribution, batch), logs

        return dict(self.minimize(loss_function, [self.policy, self.critic], self.optimizer)[1])

    def self_play_loss(self, distribution: Any, batch: RolloutBatch) -> tf.Tensor:
        """The terms of `anchor_weight` and `barrier_weight`, for the policy's `distribution`."""
        loss, weights = tf.zeros(()), self.tunables
        if weights.anchor_weight is not None:  # A pull towards a slow copy damps cycles.
            features = self.target_encoder(batch.observation, training=False)
            output = self.target_actor(features, training=False)
            anchor = self.policy.head.density(output, batch.action_mask)
            loss += weights.anchor_weight * tf.reduce_mean(distribution.kl_divergence(anchor))
        if weights.barrier_weight is not None:  # Poor moves stay in play, to learn their answers.
            loss -= weights.barrier_weight * tf.reduce_mean(distribution.mean_log_prob())
        return loss

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(self.critic(features, training=False), tf.float32)[:, 0]
