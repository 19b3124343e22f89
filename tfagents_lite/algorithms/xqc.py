"""SAC with batch-norm, unit-length weights and categorical critics (Palenicek et al., 2025)."""

import math
from functools import partial
from typing import Annotated, Any, ClassVar, cast

import keras
import pydantic
import tensorflow as tf

from tfagents_lite import heads, networks, ops
from tfagents_lite.agent.agent import Agent
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.exploration import Sampling
from tfagents_lite.schedules import Linear
from tfagents_lite.settings import (
    ActorCriticSettings,
    Converted,
    Count,
    Fixed,
    Flag,
    Fraction,
    Free,
    Normalization,
    Positive,
    Rate,
    Real,
    Sizes,
    Whole,
)


@keras.saving.register_keras_serializable("tfagents_lite")
class XQC(Agent):
    """Learns a stochastic continuous policy from few steps, with well-conditioned critics."""

    reward_powers = Agent.reward_powers | {"loss/actor": 1}

    class Settings(ActorCriticSettings):
        return_spread: ClassVar[float] = 1.0  # The atoms reach `max_value`.

        normalization: Fixed[Normalization] = "batch"
        unit_norm: Fixed[Flag] = True
        learning_rate: Free[Rate] = Linear(1.5e-3, 1e-4, 100_000)
        batch_size: Free[Count] = 128
        warmup_steps: Free[Whole] = 5000
        n_step: Free[Annotated[Count, pydantic.Field(le=100)]] = 2
        tau: Free[Fraction] = 0.02
        actor_units: Fixed[Sizes | None] = None
        atoms: Fixed[Annotated[Count, pydantic.Field(ge=2)]] = 51
        max_value: Fixed[Positive] = 5.0
        policy_delay: Free[Count] = 2
        temperature: Converted[Positive] = 0.01
        target_entropy: Free[Real | None] = None
        noise_theta: Free[Fraction | None] = None
        drift_share: Free[Fraction] = 0.5

    def build(self) -> None:
        settings, head = self.settings, heads.SquashedGaussian(self.action_space)

        def mlp(outputs: int, units: Any) -> keras.Model:
            how: dict[str, Any] = {
                "normalization": settings.normalization,
                "unit_norm": settings.unit_norm,
            }
            return networks.mlp(outputs, units, settings.activation, **how)

        def critic() -> keras.Model:
            inputs = [keras.Input((self.feature_size,)), keras.Input((head.size,))]
            joined = keras.layers.Concatenate()(inputs)
            return keras.Model(inputs, mlp(settings.atoms, settings.hidden_units)(joined))

        units = settings.hidden_units if settings.actor_units is None else settings.actor_units
        actor = partial(mlp, 2 * head.size, units)
        self.encoder = self.make_encoder()
        self.actor = self.make_network("actor", actor, [2 * head.size, head.size])
        self.critic = self.make_network("critic", critic, settings.atoms, action_size=head.size)
        self.critic_2 = self.make_twin(self.critic)
        self.target_encoder = self.make_target(self.encoder)
        self.target_critic = self.make_target(self.critic)
        self.target_critic_2 = self.make_target(self.critic_2)
        self.schedule_targets(self.tunables.tau)
        self.policy = self.make_policy(self.encoder, self.actor, head)
        self.exploration = Sampling(
            settings.warmup_steps, self.tunables.noise_theta, self.tunables.drift_share
        )
        self.reach = networks.Reach(settings.fine_control)
        self.experience = Replay(one_step=self.reach.is_narrow)
        self.optimizer = self.make_optimizer([self.actor, *self.policy.head.weights])
        self.critic_optimizer = self.make_optimizer(
            [self.encoder, self.critic, self.critic_2], settings.critic_learning_rate
        )
        start = keras.initializers.Constant(math.log(settings.temperature))
        self.log_temperature = keras.Variable(start, (), "float32", name="log_temperature")
        self.temperature_optimizer = self.make_optimizer(self.log_temperature)
        # Moving means of the reward and of 1 - discount. Their ratio is the typical value.
        self.typical = keras.Variable("zeros", (2,), "float32", False, aggregation="mean")

    def settings_changed(self, names: frozenset[str]) -> None:
        if "temperature" in names:
            self.log_temperature.assign(math.log(self.settings.temperature))

    def support(self) -> tf.Tensor:
        """The return that each atom stands for. They spread out if values would not fit."""
        reward, forgetting = tf.unstack(self.typical.value)
        needed = 2.0 * tf.abs(tf.math.divide_no_nan(reward, forgetting))
        return tf.linspace(-1.0, 1.0, self.settings.atoms) * tf.maximum(
            self.settings.max_value, needed
        )

    def _least_q(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """The lower of the two critics' means."""
        logits = [x([features, action], training=False) for x in (self.critic, self.critic_2)]
        probabilities = tf.nn.softmax(tf.cast(logits, tf.float32))
        return tf.reduce_min(tf.reduce_sum(probabilities * self.support(), axis=-1), axis=0)

    def _train_critics(
        self, batch: ReplayBatch, temperature: tf.Tensor, key: tf.Tensor
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        head = cast(heads.SquashedGaussian, self.policy.head)
        critics, support = [self.critic, self.critic_2], self.support()
        next_features = self.encoder(batch.next_observation, training=False)
        next_output = self.actor(next_features, training=False)
        next_action, next_log_prob = head.sample_with_log_prob(next_output, key)
        self.reach.adapt(next_output[:, : head.size])

        def halves(critic: keras.Layer, *features: tf.Tensor) -> list[tf.Tensor]:
            # Steps and their successors go through as one batch, so batch-norm treats both alike.
            inputs = [tf.concat(features, axis=0), tf.concat([batch.action, next_action], axis=0)]
            return list(tf.split(tf.cast(critic(inputs, training=True), tf.float32), 2))

        def mean(probabilities: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(probabilities * support, axis=-1)

        seen = [
            self.target_encoder(x, training=False)
            for x in (batch.observation, batch.next_observation)
        ]
        targets = (self.target_critic, self.target_critic_2)
        first, second = (tf.nn.softmax(halves(target, *seen)[1]) for target in targets)
        lower = tf.where((mean(first) < mean(second))[:, None], first, second)
        next_values = support - temperature * next_log_prob[:, None]
        returns = batch.reward[:, None] + batch.discount[:, None] * next_values
        target = ops.project(returns, lower, support)

        def loss_function() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            features = self.encoder(batch.observation, training=True)
            logits = [halves(critic, features, next_features)[0] for critic in critics]
            surprise = -tf.reduce_sum(target * tf.add_n(list(map(tf.nn.log_softmax, logits))), -1)
            return tf.reduce_mean(batch.weight * surprise), mean(tf.nn.softmax(logits[0])), features

        loss, q, features = self.minimize(
            loss_function, [self.encoder, *critics], self.critic_optimizer, self.reach.share
        )
        beyond = tf.reduce_sum(tf.where(tf.abs(returns) > support[-1], lower, 0.0), axis=-1)
        logs = {"loss/critic": loss, "train/q_value": tf.reduce_mean(q)}
        return logs | {
            "train/clipped": tf.reduce_mean(beyond),
            "td_error": mean(target) - q,
        }, features

    def _train_actor(self, features: tf.Tensor, key: tf.Tensor) -> dict[str, tf.Tensor]:
        head = cast(heads.SquashedGaussian, self.policy.head)
        temperature, wanted = tf.exp(self.log_temperature.value), self.tunables.target_entropy

        def loss_function() -> tuple[tf.Tensor, tf.Tensor]:
            action, log_prob = head.sample_with_log_prob(self.actor(features, training=True), key)
            q = self._least_q(features, action)
            return tf.reduce_mean(temperature * log_prob - q), -tf.reduce_mean(log_prob)

        actor, share = [self.actor, *head.weights], self.reach.actor_share
        loss, entropy = self.minimize(loss_function, actor, self.optimizer, share)
        usual = head.size * (tf.math.log(self.reach.share) - 0.5)
        excess = entropy - (usual if wanted is None else wanted)
        learnt = self.log_temperature
        self.minimize(lambda: learnt.value * excess, learnt, self.temperature_optimizer)
        return {"loss/actor": loss, "train/entropy": entropy}

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        latest = tf.reduce_mean(batch.weight * [batch.reward, 1.0 - batch.discount], axis=1)
        self.typical.assign(ops.moving_average(self.typical.value, latest, 0.001))
        temperature = tf.exp(self.log_temperature.value)
        logs, features = self._train_critics(batch, temperature, key)
        self.every(
            self.settings.policy_delay, self._train_actor, features, ops.fold_key(key, "actor")
        )
        return logs | {"train/temperature": temperature}

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        action = self.policy.head.best(self.actor(features, training=False))
        return self._least_q(features, action)
