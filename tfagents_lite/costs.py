"""A limit on an episode's cost, held by a multiplier under PI control (Stooke et al., 2020)."""

import math
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite import losses, networks, ops
from tfagents_lite.agent.agent import Agent
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.experience import ReplayBatch, RewardUnit, Rollout, RolloutBatch, Signal, Steps
from tfagents_lite.exploration import InSomeEpisodes
from tfagents_lite.heads import Head

__all__ = ["CostLimit"]

_COST, _GREEDY = "cost", "_greedy"
# The share of episodes that are played as an export plays, to measure what that costs.
_GREEDY_SHARE = 0.25
# The controller rests while the cost is between this share of the limit and the limit.
_CLOSE_ENOUGH = 0.97
# It moves the multiplier's logarithm in proportion to the relative excess, and by its sum over
# updates. Few episodes are late and noisy news, so each adds only so much to either gain.
_PROPORTIONAL, _INTEGRAL, _GAIN_PER_EPISODE = 2.0, 1e-3, 0.12
# The measured cost is a mean over about this many updates, but over several episodes at least.
_WINDOW, _KEPT_PER_EPISODE = 300, 0.7
# The multiplier grows linearly up to the first of these, and stops at the second.
_SMALL, _LARGEST = 0.05, 1000.0
# Both critics are scaled, so 1 is a likely price. From 0, a policy would first learn to overspend.
_START = 0.5


class _GreedyEpisodes(InSomeEpisodes):
    def special(self, head: Head, output: Any, mask: tf.Tensor | None, luck: tf.Tensor) -> Any:
        return head.best(output, mask), luck

    def columns(self, state: Any) -> dict[str, tf.Tensor]:
        return super().columns(state) | {_GREEDY: tf.cast(state[1][:, 0] > 0, tf.float32)}


class CostLimit(Signal):
    """Holds the mean total of `info["cost"]` in the policy's episodes to the setting `cost_limit`.

    Make it in `build`, once there is an `exploration`, and give it to the experience as a signal.

    Args:
        agent: The agent that is being built.
        action_size: With it the critic values actions too, and learns from a `Replay`.
    """

    # An episode's discounted cost, its cost, its exploring steps and all its steps.
    carried_size = 4

    def __init__(self, agent: Agent, action_size: int | None = None) -> None:
        super().__init__(name=_COST)
        settings: Any = agent.settings
        if action_size and settings.workers:
            raise SettingsError(
                "cost_limit does not work with workers in an agent with replay, which gets their "
                "episodes in pieces. Use subprocess=True."
            )
        self._agent = agent
        agent.add_info_column(_COST, needed_by="cost_limit")
        warmup_steps = getattr(settings, "warmup_steps", 0)
        agent.exploration = _GreedyEpisodes(agent.exploration, _GREEDY_SHARE, warmup_steps)
        units, activation = settings.hidden_units, settings.activation

        def default() -> keras.Model:
            if action_size is None:
                return networks.mlp(1, units, activation, input_gain=1.0)
            sizes = agent.feature_size, action_size
            return networks.action_critic(*sizes, units, activation, settings.normalization)

        self.critic = agent.make_network("cost_critic", default, 1, action_size)
        self.target_critic = agent.make_target(self.critic) if action_size else None
        rate = getattr(settings, "critic_learning_rate", None)
        self.optimizer, self.unit = agent.make_optimizer(self.critic, rate), RewardUnit()
        # For greedy episodes and for all: fading totals of their costs, and of their number.
        self._measured = tf.Variable(tf.zeros((2, 2)), trainable=False)
        self._integral = tf.Variable(math.log1p(_START / _SMALL), trainable=False)
        self._last_update = tf.Variable(0, dtype=tf.int64, trainable=False)

    def adapt(self, rollout: Rollout, carried: tf.Tensor) -> tf.Tensor:
        if _GREEDY not in rollout.extras:
            raise UsageError("cost_limit cannot act, since build has replaced its exploration.")
        cost, agent = rollout.extras[_COST], self._agent
        steps = tf.stack([cost, cost, 1 - rollout.extras[_GREEDY], tf.ones_like(cost)], axis=-1)
        first = tf.concat([rollout.first[:1], rollout.first], axis=0)[..., None]
        kept = (1 - first) * tf.stack([agent.tunables.gamma, 1.0, 1.0, 1.0])
        sums = ops.linear_scan(tf.concat([carried[None], steps], axis=0), kept)
        self.unit.add(sums[1:, :, 0], agent.experience.settings.return_spread)

        # An episode is known to be over when the next one begins.
        _, total, explored, length = tf.unstack(sums[:-1], axis=-1)
        ended = tf.where(length > 0, rollout.first, 0.0)
        counted = tf.stack([tf.where(explored > 0, 0.0, ended), ended])
        self._control(tf.reduce_sum(counted * total, [1, 2]), tf.reduce_sum(counted, [1, 2]))
        return sums[-1]

    def _control(self, totals: tf.Tensor, counts: tf.Tensor) -> None:
        now = tf.convert_to_tensor(self._agent.update_count)
        waited = tf.cast(now - self._last_update, tf.float32)
        kept = tf.maximum(tf.exp(-waited / _WINDOW), _KEPT_PER_EPISODE**counts)
        self._measured.assign(kept * self._measured + tf.stack([totals, counts]))
        change = tf.minimum(_INTEGRAL * waited, _GAIN_PER_EPISODE * counts[0]) * self._excess()
        self._integral.assign(
            tf.clip_by_value(self._integral + change, 0.0, math.log(_LARGEST / _SMALL))
        )
        self._last_update.assign(tf.where(counts[0] > 0, now, self._last_update))

    def _excess(self) -> tf.Tensor:
        """From -1 to 1, whatever the units, and also under a limit of 0."""
        limit = self._agent.tunables.cost_limit
        cost = tf.math.divide_no_nan(self._measured[0, 0], self._measured[1, 0])
        excess = cost - tf.clip_by_value(cost, _CLOSE_ENOUGH * limit, limit)
        return tf.maximum(tf.math.divide_no_nan(excess, tf.maximum(tf.abs(cost), limit)), -1.0)

    def weight(self) -> tf.Tensor:
        """The multiplier, for the critics' units."""
        gain = tf.minimum(_PROPORTIONAL, _GAIN_PER_EPISODE * self._measured[1, 0])
        return _SMALL * tf.math.expm1(tf.nn.relu(self._integral + gain * self._excess()))

    def reward(self, steps: Steps) -> tf.Tensor:
        return -steps.extras[_COST] / self.unit.unit.value

    def explored(self, batch: RolloutBatch) -> tf.Tensor:
        """1 for each row whose action was sampled. A policy gradient can use no other."""
        return 1 - batch.extras[_GREEDY]

    def value(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """What to add to the value of each action, for its cost."""
        return self.weight() * losses.least_q([self.critic], features, action)

    def train(self, batch: RolloutBatch, features: tf.Tensor) -> dict[str, tf.Tensor]:
        """Update the critic of states, and return the logs."""
        return self._fit(features, batch.signal_targets[self.name], 1.0)

    def train_on_replay(
        self, batch: ReplayBatch, features: tf.Tensor, following: tuple[tf.Tensor, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        """The same for a critic of actions. `following` has the next features and action."""
        later = losses.least_q([self.target_critic], *following)
        target = batch.discount * later - batch.sums[_COST] / self.unit.unit.value
        return self._fit([features, batch.action], target, batch.weight)

    def _fit(self, inputs: Any, target: tf.Tensor, weight: Any) -> dict[str, tf.Tensor]:
        def loss() -> tf.Tensor:
            error = target - losses.in_training(self.critic, inputs)[:, 0]
            return tf.reduce_mean(weight * tf.square(error))

        agent, unit = self._agent, self.unit.unit.value
        error = agent.minimize(loss, self.critic, self.optimizer)
        costs = self._measured[0] / self._measured[1]  # NaN, which is not logged, until one ends.
        return {
            "loss/cost_critic": error * unit**2,
            "train/greedy_cost": costs[0],
            "train/cost": costs[1],
            "train/cost_multiplier": agent.experience.scale_reward.unscaled(self.weight()) / unit,
        }
