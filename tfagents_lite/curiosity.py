"""Exploration that seeks what is new, by random network distillation (Burda et al., 2019).

One network learns to copy a fixed random one on what the agent has seen. Its error is novelty.
"""

import math
from typing import Any, cast

import keras
import tensorflow as tf

from tfagents_lite import networks, ops
from tfagents_lite.agent.agent import Agent
from tfagents_lite.errors import UsageError
from tfagents_lite.experience import (
    ReplayBatch,
    RolloutBatch,
    Sequences,
    Signal,
    StateScaler,
    Steps,
)
from tfagents_lite.exploration import InSomeEpisodes
from tfagents_lite.heads import Head, QValues

__all__ = ["Explorer", "NoveltyBonus"]

_UNITS = (64, 64)
# A bonus's deviation, in the units of its critic, and what its advantage counts for. That is too
# little to outvote a reward that tells actions apart, and decides where none does.
_BONUS, _WEIGHT = 0.05, 0.05
# The copy trains on every so many rows. Rollouts are used many times, and novelty must outlast one.
_TRAINED_EVERY = 4
# The statistics of its inputs take in about this many numbers of a rollout, at most.
_MOST_MEASURED = 2**22
# An explorer counts an action as half new at this multiple of the usual error.
_HALF_NEW = 50.0
# Each of its episodes weighs novelty by a number between 1 and this, against values of up to 50.
_BOLDEST = 1000.0
# It begins this share of episodes, and hands one back after at most so many new actions. Far from
# all that is known, it would only fill the replay with disasters.
_SHARE, _MOST_NEW = 0.2, 10
# Errors pile up in a value that is learnt from its own maximum. So each step towards something new
# takes a toll, all values are pulled towards 0, and small ones are not followed.
_TOLL, _PULL, _WORTH_FOLLOWING = 0.01, 0.02, 0.2


class _Distillation(keras.Model):
    """Gives `count` errors for each row."""

    def __init__(self, inputs: int, count: int, width: int) -> None:
        super().__init__(dtype="float32", name="distillation")
        start = {"input_gain": 1.0, "output_initializer": keras.initializers.VarianceScaling()}
        self.fixed, self.copy = (
            networks.mlp(count * width, _UNITS, orthogonal=True, **start) for _ in range(2)
        )
        for network in (self.fixed, self.copy):
            network.build((None, inputs))
        self.fixed.trainable, self._shape, self.built = False, (-1, count, width), True

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        # Squashed, so that a few outlying rows do not make up all of the mean error.
        errors = tf.square(tf.tanh(self.copy(rows)) - tf.tanh(self.fixed(rows)))
        return tf.reduce_mean(tf.reshape(errors, self._shape), axis=-1)


def _flat(observation: Any) -> tf.Tensor:
    if isinstance(observation, Sequences):
        observation = (observation.outcomes or observation).observation
    return tf.concat([tf.reshape(x, [x.shape[0], -1]) for x in tf.nest.flatten(observation)], 1)


class NoveltyBonus(Signal):
    """For an agent with `Advantages`: pays for reaching observations that are newer than most.

    Make it in `build`, give it to the experience as a signal, and call `train` in `train_step`.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__(name="novelty")
        self._agent, policy = agent, agent.policy
        size = _flat(policy.preprocessor.apply(policy.zeros(1))).shape[1]
        self.scaler, self.distillation = StateScaler(size), _Distillation(size, 1, 32)
        body = agent.settings.hidden_units, agent.settings.activation
        self.critic = agent.make_network(
            "novelty_critic", lambda: networks.mlp(1, *body, input_gain=1.0), 1
        )
        self.optimizer = agent.make_optimizer([self.distillation, self.critic])
        # The sum of all rollouts' deviations of novelty, and their number.
        self._spread = tf.Variable(tf.zeros(2), trainable=False)

    def reward(self, steps: Steps) -> tf.Tensor:
        rows = _flat(steps.next_observation)
        self.scaler.adapt(rows[:: math.ceil(rows.shape.num_elements() / _MOST_MEASURED)])
        novelty = tf.sqrt(self.distillation(self.scaler.apply(rows))[:, 0])
        mean, variance = tf.nn.moments(novelty, [0])
        total, count = tf.unstack(self._spread + tf.stack([tf.sqrt(variance), 1.0]))
        self._spread.assign(tf.stack([total, count]))
        # Centred, or it would pay for never ending an episode.
        bonus = tf.math.divide_no_nan(novelty - mean, total / count)
        return _BONUS * tf.clip_by_value(bonus, -10.0, 10.0)

    def weight(self) -> float:
        return _WEIGHT

    def train(self, batch: RolloutBatch, features: tf.Tensor) -> dict[str, tf.Tensor]:
        """Update the copy and the critic, and return the logs."""
        rows = self.scaler.apply(_flat(batch.observation)[::_TRAINED_EVERY])

        def loss() -> tuple[tf.Tensor, tf.Tensor]:
            novelty = tf.reduce_mean(self.distillation(rows))
            error = batch.signal_targets[self.name] - self.critic(features)[:, 0]
            return novelty + tf.reduce_mean(tf.square(error)), novelty

        models = [self.distillation, self.critic]
        return {"train/novelty": self._agent.minimize(loss, models, self.optimizer)[1]}


class _Promise(keras.Model):
    """For each action: how new it is, from 0 to 1, and that plus the novelty that it leads to."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__(dtype="float32", name="promise")
        self.distillation = _Distillation(inputs, actions, 8)
        # With relu it would run away on outlying rows.
        self.later = networks.mlp(actions, _UNITS, "tanh")
        self.later.build((None, inputs))
        self.usual_error = self.add_weight((), "ones", trainable=False, aggregation="mean")
        self.built = True

    def call(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        relative = self.distillation(features) / (_HALF_NEW * self.usual_error.value + 1e-12)
        new = 1 - 1 / (1 + relative**3)
        return new, new + self.later(features)


class _CuriousEpisodes(InSomeEpisodes):
    def special(self, head: Head, output: Any, mask: tf.Tensor | None, luck: tf.Tensor) -> Any:
        assert isinstance(head, QValues)
        values, (new, promise) = head.q_values(output[0]), output[1]
        followed = tf.reduce_max(promise, axis=1, keepdims=True) > _WORTH_FOLLOWING
        action = head.greedy(values + tf.where(followed, _BOLDEST**luck * promise, 0.0), mask)
        return action, luck - tf.round(ops.select(new, action))[:, None] / _MOST_NEW


class Explorer(tf.Module):
    """For an agent with `QValues` and a `Replay`: plays some episodes for what they may discover.

    The agent's own values stay those of the env's rewards. Make it in `build`, once there is an
    `exploration`, give `is_due` to the replay as `one_step`, and call `train` in `train_step`.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__(name="explorer")
        self._agent = agent
        self.promise = _Promise(agent.feature_size, cast(QValues, agent.policy.head).count)
        self.optimizer = agent.make_optimizer(self.promise)
        warmup_steps = getattr(agent.settings, "warmup_steps", 0)
        agent.exploration = _CuriousEpisodes(agent.exploration, _SHARE, warmup_steps)
        agent.exploration.model = self.promise

    def is_due(self) -> tf.Tensor:
        """It learns from every other batch, of single steps: later ones follow another policy."""
        return tf.equal(self._agent.update_count % 2, 1)

    def train(self, batch: ReplayBatch, features: tf.Tensor, next_features: tf.Tensor) -> None:
        """Update its networks, if that `is_due`."""
        if not isinstance(self._agent.exploration, _CuriousEpisodes):
            raise UsageError("curiosity cannot act, since build has replaced its exploration.")
        self._agent.every(2, self._update, batch, features, next_features)

    def _update(self, batch: ReplayBatch, *features: tf.Tensor) -> dict[str, tf.Tensor]:
        promise, (now, following) = self.promise, (tf.cast(x, tf.float32) for x in features)
        ahead = promise(following)[1]
        target = tf.nn.relu(ops.q_target(-_TOLL, batch.discount, ahead, batch.next_action_mask))

        def loss() -> tuple[tf.Tensor, tf.Tensor]:
            novelty = tf.reduce_mean(ops.select(promise.distillation(now), batch.action))
            later = promise.later(now)
            error = tf.reduce_mean(tf.square(target - ops.select(later, batch.action)))
            return novelty + error + _PULL * tf.reduce_mean(tf.square(later)), novelty

        _, novelty = self._agent.minimize(loss, promise, self.optimizer)
        promise.usual_error.assign(ops.moving_average(promise.usual_error.value, novelty, 0.01))
        return {"train/novelty": novelty}
