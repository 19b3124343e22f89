"""Implicit Q-learning (Kostrikov et al., 2022), with standardised advantages and a reward model."""

from functools import partial
from typing import Annotated, ClassVar

import keras
import pydantic
import tensorflow as tf

from tfagents_lite import heads, losses, networks, ops
from tfagents_lite.agent.agent import Agent
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.exploration import Sampling
from tfagents_lite.settings import (
    Count,
    Fixed,
    Fraction,
    Free,
    Model,
    NonNegative,
    ReplaySettings,
    Sizes,
)

# An action weighs at most e to this power times as much as one that is worth the value.
_MAX_EXPONENT = 7.0


def _cloning_weights(advantage: tf.Tensor, whole: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
    """They average 1 over the `whole` batch, of which a replica has only a part."""
    own, every = (
        tf.minimum(tf.math.divide_no_nan(x, unit), _MAX_EXPONENT) for x in (advantage, whole)
    )
    return tf.exp(own - tf.reduce_logsumexp(every)) * tf.cast(tf.size(every), tf.float32)


@keras.saving.register_keras_serializable("tfagents_lite")
class IQL(Agent):
    """Learns the values of the actions in its data, and clones the better ones."""

    reward_powers = Agent.reward_powers | {"loss/critic": 2, "loss/reward": 2, "loss/value": 2}
    own_conservatism = True

    class Settings(ReplaySettings):
        return_spread: ClassVar[float] = 3.0

        hidden_units: Fixed[Sizes] = (128, 128)
        batch_size: Free[Count] = 256
        n_step: Free[Annotated[Count, pydantic.Field(le=100)]] = 1
        tau: Free[Fraction] = 0.02
        expectile: Free[Annotated[float, pydantic.Field(ge=0.5, lt=1)] | None] = None
        shrinkage: Free[NonNegative] = 30.0
        actor: Fixed[Model] = None
        critic: Fixed[Model] = None

    def build(self) -> None:
        settings, head = self.settings, heads.for_space(self.action_space, stochastic=True)
        body, size = (settings.hidden_units, settings.activation), head.actions.feature_size
        self.encoder = self.make_encoder()
        actor = partial(networks.squashed_actor, head.size, *body, "none")
        critic = partial(networks.action_critic, self.feature_size, size, *body, "none")
        self.actor = self.make_network("actor", actor, head)
        self.critic = self.make_network("critic", critic, 1, action_size=size)
        self.critic_2 = self.make_twin(self.critic)
        self.value_network = self.make_network("value_network", partial(networks.mlp, 1, *body), 1)
        self.reward_network = self.make_network("reward_network", critic, 1, action_size=size)
        self.reward_factor = keras.Variable("ones", (), "float32", name="reward_factor")
        self.target_critic = self.make_target(self.critic)
        self.target_critic_2 = self.make_target(self.critic_2)
        self.schedule_targets(self.tunables.tau)
        self.policy = self.make_policy(self.encoder, self.actor, head)
        self.exploration, self.experience = Sampling(), Replay()
        self.optimizer = self.make_optimizer(self._trained())

    def _trained(self) -> list[keras.Layer | keras.Variable]:
        critics = [self.critic, self.critic_2, self.reward_network, self.reward_factor]
        return [self.policy, *critics, self.value_network]

    def _boldness(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The expectile, the temperature, and how hard the actor climbs the critics' slope.

        Cloning cannot reach beyond the logged actions, but the slope is only known near them.
        """
        conservatism, expectile = self.tunables.conservatism, self.tunables.expectile
        if expectile is None:
            expectile = tf.maximum(0.98 - 0.7 * conservatism, 0.7)
        climbing = 0.5 * tf.square(tf.maximum(1 - conservatism / 0.4, 0.0))
        return expectile, 0.05 + 2.5 * conservatism, climbing

    def _target_q(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        reward = losses.least_q([self.reward_network], features, action)
        rest = losses.least_q([self.target_critic, self.target_critic_2], features, action)
        return self.reward_factor.value * reward + rest

    def _critic_loss(
        self, features: tf.Tensor, action: tf.Tensor, batch: ReplayBatch, target: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Rewards are far less noisy than returns, so each Q builds on a model of them."""
        critics = [self.critic, self.critic_2]
        reward, *rests = (
            losses.least_q([model], features, action, training=True)
            for model in (self.reward_network, *critics)
        )
        qs = [self.reward_factor.value * tf.stop_gradient(reward) + rest for rest in rests]
        error = tf.add_n([tf.reduce_mean(batch.weight * tf.square(target - q)) for q in qs])
        reward_error = tf.reduce_mean(batch.weight * tf.square(batch.reward - reward))
        rows = tf.cast(self.step_count + self.offline_rows, tf.float32)
        prior = losses.shrinkage(critics, error / 2, rows)
        prior += losses.shrinkage([self.reward_network], reward_error / 2, rows)
        logs = {"loss/critic": error, "loss/reward": reward_error}
        logs |= {"train/q_value": tf.reduce_mean(qs[0]), "td_error": target - qs[0]}
        return error + reward_error + self.tunables.shrinkage * prior, logs

    def _climb(self, features: tf.Tensor, best: tf.Tensor, climbing: tf.Tensor) -> tf.Tensor:
        """Has Q's gradient in the policy's `best` action, and none in the critics' weights."""
        head = self.policy.head
        action = heads.action_features(head.actions, head.to_env(best))

        def slope() -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(action)
                q = self._target_q(features, action)
            return tape.gradient(q, action)

        # The slope takes a fifth of an update's time, and narrow logs have no use for it.
        found = tf.cond(climbing > 0, slope, lambda: tf.zeros_like(action))
        return tf.reduce_sum(tf.stop_gradient(found) * action, axis=1)

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        head, (expectile, temperature, climbing) = self.policy.head, self._boldness()
        action = heads.action_features(head.actions, head.to_env(batch.action))
        next_value = self.estimate_value(self.encoder(batch.next_observation, training=False), None)
        target = batch.reward + batch.discount * next_value

        def loss_function() -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            features = losses.in_training(self.encoder, batch.observation)
            loss, logs = self._critic_loss(features, action, batch, target)

            fixed = tf.stop_gradient(features)
            value = losses.in_training(self.value_network, fixed)[:, 0]
            advantage = tf.stop_gradient(self._target_q(fixed, action)) - value
            side = tf.where(advantage > 0, expectile, 1 - expectile)
            logs["loss/value"] = tf.reduce_mean(batch.weight * side * tf.square(advantage))

            advantage = tf.stop_gradient(advantage)
            whole = ops.whole_batch(advantage)
            spread = tf.math.reduce_std(whole)
            output = tf.cast(self.actor(features, training=True), tf.float32)
            cloning = head.imitation_loss(output, batch.action_mask, batch.action, tf.ones(()))
            cloning += head.spread_loss(output, batch.action)
            weight = batch.weight * _cloning_weights(advantage, whole, temperature * spread)
            logs["loss/actor"] = tf.reduce_mean(weight * cloning)
            if not head.actions.discrete:
                best = head.best(output, batch.action_mask)
                climb = batch.weight * self._climb(fixed, best, climbing)
                loss -= climbing * tf.math.divide_no_nan(tf.reduce_mean(climb), spread)
            return loss + logs["loss/value"] + logs["loss/actor"], logs

        share = ops.settling(self.update_count)
        return dict(self.minimize(loss_function, self._trained(), self.optimizer, share)[1])

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(self.value_network(features, training=False), tf.float32)[:, 0]
