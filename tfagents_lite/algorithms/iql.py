"""Implicit Q-learning (Kostrikov et al., 2022), with standardised advantages."""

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


def _cloning_weights(advantage: tf.Tensor, temperature: float) -> tf.Tensor:
    """They average 1 over the whole batch, also where replicas share it."""
    whole = ops.whole_batch(advantage)
    unit = temperature * tf.math.reduce_std(whole)
    own, every = (
        tf.minimum(tf.math.divide_no_nan(x, unit), _MAX_EXPONENT) for x in (advantage, whole)
    )
    return tf.exp(own - tf.reduce_logsumexp(every)) * tf.cast(tf.size(every), tf.float32)


@keras.saving.register_keras_serializable("tfagents_lite")
class IQL(Agent):
    """Values only the actions in its data, and clones the better ones, in any action space."""

    reward_powers = Agent.reward_powers | {"loss/critic": 2, "loss/value": 2}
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
        self.target_critic = self.make_target(self.critic)
        self.target_critic_2 = self.make_target(self.critic_2)
        self.schedule_targets(settings.tau)
        self.policy = self.make_policy(self.encoder, self.actor, head)
        self.exploration, self.experience = Sampling(), Replay()
        self.optimizer = self.make_optimizer(self._trained())

    def _trained(self) -> list[keras.Layer]:
        return [self.policy, self.critic, self.critic_2, self.value_network]

    def _expectile_and_temperature(self) -> tuple[float, float]:
        """Without conservatism, the value and the policy follow all but the best action alone."""
        usual = max(0.98 - 0.7 * self.conservatism, 0.7)
        return self.settings.expectile or usual, 0.05 + 2.5 * self.conservatism

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        head, critics = self.policy.head, [self.critic, self.critic_2]
        expectile, temperature = self._expectile_and_temperature()
        action = heads.action_features(head.actions, head.to_env(batch.action))
        next_value = self.estimate_value(self.encoder(batch.next_observation, training=False), None)
        rows = tf.cast(self.step_count + self.offline_rows, tf.float32)

        def loss_function() -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            critic_loss, logs, features = losses.critics(
                self.encoder, critics, batch._replace(action=action), next_value
            )
            prior = self.settings.shrinkage * losses.shrinkage(critics, critic_loss / 2, rows)

            q = losses.least_q([self.target_critic, self.target_critic_2], features, action)
            value = losses.in_training(self.value_network, tf.stop_gradient(features))[:, 0]
            advantage = tf.stop_gradient(q) - value
            side = tf.where(advantage > 0, expectile, 1 - expectile)
            logs["loss/value"] = tf.reduce_mean(batch.weight * side * tf.square(advantage))

            weight = _cloning_weights(tf.stop_gradient(advantage), temperature)
            output = tf.cast(self.actor(features, training=True), tf.float32)
            cloning = head.imitation_loss(output, batch.action_mask, batch.action, tf.ones(()))
            cloning += head.spread_loss(output, batch.action)
            logs["loss/actor"] = tf.reduce_mean(batch.weight * weight * cloning)
            return critic_loss + prior + logs["loss/value"] + logs["loss/actor"], logs

        share = ops.settling(self.update_count)
        return dict(self.minimize(loss_function, self._trained(), self.optimizer, share)[1])

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(self.value_network(features, training=False), tf.float32)[:, 0]
