"""Fitted Q evaluation (Le et al., 2019), as an agent that `fit_offline` trains."""

from functools import partial

import keras
import tensorflow as tf

from tfagents_lite import heads, losses, networks
from tfagents_lite.agent.agent import Agent
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.exploration import Exploration
from tfagents_lite.settings import ActorCriticSettings, Count, Fixed, Flag, Fraction, Free, Real


class FittedQ(Agent):
    """Learns the value of a fixed policy.

    An action here is the logged one minus the policy's, so the policy itself always takes zero.
    Under a time limit each sample gets a random number of steps left, and the critic sees it.
    """

    class Settings(ActorCriticSettings):
        batch_size: Free[Count] = 256
        normalize_observations: Fixed[Flag] = True
        tau: Free[Fraction] = 0.02
        time_limit: Fixed[Count | None] = None
        # The critic gives the mean reward per step, in units of the log's rewards.
        reward_mean: Fixed[Real] = 0.0
        reward_spread: Fixed[Real] = 1.0

    def build(self) -> None:
        settings, head = self.settings, heads.Clipped(self.action_space)
        self.encoder, size = self.make_encoder(), head.size + 2
        body = (settings.hidden_units, settings.activation, settings.normalization)
        critic = partial(networks.action_critic, self.feature_size, size, *body)
        self.critic = self.make_network("critic", critic, 1, action_size=size)
        self.target_encoder = self.make_target(self.encoder)
        self.target_critic = self.make_target(self.critic)
        self.schedule_targets(settings.tau)
        zero = self.make_network(
            "actor", lambda: keras.layers.Dense(head.size, None, False, "zeros"), head
        )
        self.policy = self.make_policy(self.encoder, zero, head)
        self.exploration, self.experience = Exploration(), Replay()
        self.optimizer = self.make_optimizer([self.encoder, self.critic])

    def _discounted_count(self, left: tf.Tensor) -> tf.Tensor:
        """The return of a reward of 1 at every step."""
        gamma = self.settings.gamma
        if self.settings.time_limit is None:
            return tf.ones_like(left) / max(1 - gamma, 0.01)
        return left if gamma == 1 else (1 - tf.pow(float(gamma), left)) / (1 - gamma)

    def _q(
        self, critic: keras.Layer, features: tf.Tensor, action: tf.Tensor, left: tf.Tensor
    ) -> tf.Tensor:
        settings, count = self.settings, self._discounted_count(left)
        clock = tf.stack([left / (settings.time_limit or 1), tf.math.rsqrt(1 + count)], axis=1)
        rate = losses.least_q([critic], features, tf.concat([action, 2 * clock - 1], axis=1))
        return count * (settings.reward_mean + settings.reward_spread * rate)

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        settings, limit = self.settings, self.settings.time_limit
        left = next_left = tf.ones_like(batch.reward)
        if limit is not None:
            next_left = tf.floor(tf.random.stateless_uniform(left.shape, key) * limit)
            left = next_left + 1
        next_features = self.target_encoder(batch.next_observation, training=False)
        next_q = self._q(self.target_critic, next_features, tf.zeros_like(batch.action), next_left)
        target = batch.reward + batch.discount * next_q

        def loss_function() -> tuple[tf.Tensor, tf.Tensor]:
            features = self.encoder(batch.observation, training=True)
            q = self._q(self.critic, features, batch.action, left)
            return tf.reduce_mean(tf.square((target - q) / settings.reward_spread)), q

        loss, q = self.minimize(loss_function, [self.encoder, self.critic], self.optimizer)
        return {"loss/critic": loss, "train/q_value": tf.reduce_mean(q)}

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        rows = tf.shape(features)[0]
        left = tf.fill([rows], float(self.settings.time_limit or 1))
        return self._q(self.critic, features, tf.zeros([rows, self.policy.head.size]), left)
