"""Fitted Q evaluation (Le et al., 2019), as an agent that `fit_offline` trains."""

import math
from collections.abc import Iterator
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import heads, losses, networks
from tfagents_lite.agent.agent import Agent
from tfagents_lite.errors import DataError
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.exploration import Exploration
from tfagents_lite.settings import ActorCriticSettings, Count, Fixed, Fraction, Free, Real
from tfagents_lite.spaces.task import Arrays

# A basis takes at most this many of the encoder's features.
_MOST_FEATURES = 128
_ROWS_PER_CALL, _MOST_ROWS = 2048, 200_000
# Under a time limit, rows are used again with other numbers of steps left, up to this many.
_FEWEST_SAMPLES = 50_000
# The fit has settled once its target has moved this many times for each step that counts.
_BACKUPS_PER_STEP = 4
# Holds the solution near the fit, as strongly as this many rows would.
_PRIOR_ROWS = 10


@keras.saving.register_keras_serializable("tfagents_lite")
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


def _calls(steps: Transitions, count: int) -> Iterator[np.ndarray]:
    for block in steps.blocks(np.arange(count)):
        yield from np.split(block, range(_ROWS_PER_CALL, len(block), _ROWS_PER_CALL))


def _samples(steps: Transitions, limit: int | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows, and the steps left at each. Every number of steps comes equally often."""
    random, count = np.random.default_rng(seed), len(steps.dataset)
    passes = -(-_FEWEST_SAMPLES // count) if limit else 1
    rows = np.concatenate([random.permutation(count)[:_MOST_ROWS] for _ in range(passes)])
    return rows, 1 + np.arange(len(rows)) * (limit or 1) // len(rows)


def _correction(estimator: FittedQ, steps: Transitions, first_basis: np.ndarray) -> float:
    """What the first value gains if the critic's last layer is solved for, by least-squares TD.

    A fit carries rewards back one step for each move of its target. This finds the same fixed
    point at once, however long the episodes are (Bradtke and Barto, 1996).
    """
    settings, log, size = estimator.settings, steps.dataset, len(first_basis)
    rows, left = _samples(steps, settings.time_limit, estimator.seed)
    matrix, (squares, errors, totals) = np.zeros((size, size)), np.zeros((3, size))
    for call in _calls(steps, len(rows)):
        at, action = rows[call], log.actions[rows[call]]
        q, basis = estimator.q_and_basis(steps.fields(at), action, left[call])
        next_q, next_basis = estimator.q_and_basis(
            steps.fields(at, outcome=True), np.zeros_like(action), left[call] - 1
        )
        discount = settings.gamma * ~log.terminated[at]
        matrix += basis.T @ (basis - discount[:, None] * next_basis)
        errors += basis.T @ (log.rewards[at] + discount * next_q - q)
        squares += np.square(basis).sum(axis=0)
        totals += basis.sum(axis=0)
    scale = np.where(squares > 0, squares, np.inf) ** -0.5
    ridge = _PRIOR_ROWS / min(len(log), _MOST_ROWS) / estimator.typical_steps()

    def solve(sums: np.ndarray, ridge: float) -> float:
        system = scale[:, None] * matrix * scale + ridge * np.eye(size)
        return float((first_basis * scale) @ np.linalg.solve(system, scale * sums))

    # With a reward of 1 a step, only the ridge bounds the value of an episode that never ends.
    unbounded = settings.gamma == 1 and settings.time_limit is None
    if unbounded and solve(totals, ridge / 100) > 10 * abs(solve(totals, ridge)):
        raise DataError(
            "By this log, the policy's episodes never end. Give max_steps, or a gamma below 1."
        )
    return solve(errors, ridge)


def first_value(estimator: FittedQ, steps: Transitions, firsts: np.ndarray) -> float:
    """The mean value of the rows `firsts`, in the units of the original rewards."""
    settings, value, basis = estimator.settings, 0.0, np.zeros(1)
    for call in _calls(steps, len(firsts)):
        rows, left = firsts[call], np.full(len(call), settings.time_limit or 1)
        action = np.zeros_like(steps.dataset.actions[rows])
        q, bases = estimator.q_and_basis(steps.fields(rows), action, left)
        value, basis = value + q.sum() / len(firsts), basis + bases.sum(axis=0) / len(firsts)
    backups = estimator.offline_updates * settings.tau
    if backups < _BACKUPS_PER_STEP * estimator.most_steps():
        value += _correction(estimator, steps, basis)
    return float(settings.reward_scale * value + settings.reward_shift * estimator.typical_steps())
