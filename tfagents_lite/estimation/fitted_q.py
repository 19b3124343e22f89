"""Fitted Q evaluation (Le et al., 2019), as an agent that `fit_offline` trains."""

import math
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import heads, losses, networks
from tfagents_lite.agent.agent import Agent
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.exploration import Exploration
from tfagents_lite.settings import ActorCriticSettings, Count, Fixed, Fraction, Free, Real
from tfagents_lite.spaces.task import Arrays

# A basis takes at most this many of the encoder's features.
_MOST_FEATURES = 128


class FittedQ(Agent):
    """Learns the value of a fixed policy.

    An action here is the logged one minus the policy's, so the policy itself always takes zero.
    Under a time limit each sample gets a random number of steps left, and the critic sees it.
    """

    class Settings(ActorCriticSettings):
        batch_size: Free[Count] = 256
        tau: Free[Fraction] = 0.02
        time_limit: Fixed[Count | None] = None
        # The share of the logged steps that terminate.
        termination_rate: Fixed[Fraction] = 0.0
        # The critic gives how far the mean reward per step lies above this one.
        reward_mean: Fixed[Real] = 0.0
        # The `RewardUnits` that were removed from the log's rewards.
        reward_shift: Fixed[Real] = 0.0
        reward_scale: Fixed[Real] = 1.0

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

    def most_steps(self) -> float:
        """How many steps count, discounted, in an episode that does not terminate."""
        gamma, limit = self.settings.gamma, self.settings.time_limit or math.inf
        return float(limit if gamma == 1 else (1 - gamma**limit) / (1 - gamma))

    def typical_steps(self) -> float:
        """`most_steps`, or without a time limit how many count if steps terminate as logged."""
        settings = self.settings
        if settings.time_limit is None:
            return 1 / (1 - settings.gamma * (1 - settings.termination_rate))
        return self.most_steps()

    def _discounted_count(self, left: tf.Tensor) -> tf.Tensor:
        """The return of a reward of 1 at every step."""
        gamma = self.settings.gamma
        if self.settings.time_limit is None:
            return tf.ones_like(left) * self.typical_steps()
        return left if gamma == 1 else (1 - tf.pow(float(gamma), left)) / (1 - gamma)

    def _inputs(self, action: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
        count, limit = self._discounted_count(left), self.settings.time_limit
        left, limit = (left, limit) if limit else (tf.ones_like(left), 1)
        clock = tf.stack([left / limit, tf.math.rsqrt(1 + count)], axis=1)
        return tf.concat([action, 2 * clock - 1], axis=1)

    def _q(
        self, critic: keras.Layer, features: tf.Tensor, action: tf.Tensor, left: tf.Tensor
    ) -> tf.Tensor:
        rate = losses.least_q([critic], features, self._inputs(action, left))
        return self._discounted_count(left) * (self.settings.reward_mean + rate)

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
            return tf.reduce_mean(tf.square(target - q)), q

        loss, q = self.minimize(loss_function, [self.encoder, self.critic], self.optimizer)
        q = settings.reward_scale * q + settings.reward_shift * self._discounted_count(left)
        return {"loss/critic": loss, "train/q_value": tf.reduce_mean(q)}

    def q_and_basis(
        self, fields: Arrays, action: np.ndarray, left: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's value, and features whose weighted sum can be added to that, in float64."""
        features = self.encoder(self.policy.preprocessor.apply(fields), training=False)
        actions, steps_left = (tf.cast(x, tf.float32) for x in (action, left))
        inputs, critic = [features, self._inputs(actions, steps_left)], self.critic
        if self.settings.critic is None:
            both = keras.Model(critic.inputs, [critic.layers[-1].input, *critic.outputs])
            hidden, rate = both(inputs, training=False)
        else:
            hidden = rate = critic(inputs, training=False)
        parts = (np.ones(len(left)), features[:, :_MOST_FEATURES], action, hidden)
        basis = np.column_stack([np.asarray(x, np.float64) for x in parts])
        count = np.asarray(self._discounted_count(steps_left), np.float64)
        if self.settings.time_limit is not None:
            # One part of a value grows with the steps left, and another does not.
            basis = np.hstack([count[:, None] * basis, (left > 0)[:, None] * basis])
        return count * (self.settings.reward_mean + np.asarray(rate, np.float64).ravel()), basis
