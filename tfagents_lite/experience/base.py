"""What every way of learning from steps has in common: rollouts, and scaling their rewards."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.envs.goals import Goals
from tfagents_lite.errors import UsageError
from tfagents_lite.learner import Learner
from tfagents_lite.ops import linear_scan
from tfagents_lite.policy import Actor
from tfagents_lite.preprocessing import CLIP, RewardUnit, floored_mean_and_scale, moments
from tfagents_lite.settings import AgentSettings, GradientSettings
from tfagents_lite.spaces.fields import InfoColumn
from tfagents_lite.spaces.task import STATE, ColumnShapes
from tfagents_lite.state import StateDict, StateMismatchError, Stored, prefixed
from tfagents_lite.tunables import Tunables

_LONGEST_HORIZON = 100

_SATURATED = 0.99
_Settings = TypeVar("_Settings", bound=AgentSettings, covariant=True)


class Rollout(NamedTuple):
    """Consecutive raw steps. Every tensor starts with `[time, envs]`, and flags are float32.

    `next_observation` is the true outcome of the step, never a reset. `first` is 1 where a
    step does not follow from the one before it: at a new episode, or after any other break.
    `extras` holds the columns that `build` added and, with memory, the `state` acted from.
    """

    observation: dict[str, tf.Tensor]
    action: tf.Tensor
    reward: tf.Tensor
    terminated: tf.Tensor
    next_observation: dict[str, tf.Tensor]
    first: tf.Tensor
    extras: dict[str, tf.Tensor] = {}  # noqa: RUF012 - a tuple's field is never changed


class RewardScaler:
    """Clips to [-1, 1], divides by the size of the discounted return, both, or neither.

    With `unit_free` the divisor is the policy's `unit`, so that it goes wherever the weights do.
    """

    def __init__(
        self, settings: AgentSettings, tunables: Tunables, unit: RewardUnit | None
    ) -> None:
        self._normalize = self._clip = False
        self._unit = unit
        self.variables: dict[str, tf.Variable] = {}
        if isinstance(settings, GradientSettings):
            self._normalize, self._clip = settings.normalize_rewards, settings.clip_rewards
            self._gamma, self._spread = tunables.gamma, settings.return_spread
        if self._normalize:
            size = settings.num_envs
            self.variables["returns"] = tf.Variable(
                lambda: tf.zeros(size), trainable=False, shape=[size]
            )
            if unit is None:
                self.variables["totals"] = tf.Variable(
                    tf.zeros((3, 1), tf.float64), trainable=False
                )

    def restore(self, stored: Stored) -> None:
        """Statistics outlive a change of envs; the returns of episodes in progress do not."""
        if "normalize_rewards" not in stored.changed:
            dropped = {"returns"} if "num_envs" in stored.changed else set()
            stored.assign({k: v for k, v in self.variables.items() if k not in dropped})
        elif self._unit is not None:
            self._unit.reset()

    def _clipped(self, reward: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(reward, -1.0, 1.0) if self._clip else reward

    def adapt(self, reward: tf.Tensor, first: tf.Tensor) -> None:
        """Take in `[time, envs]` rewards. `first` marks each episode's first step."""
        if self._normalize:
            carried = self.variables["returns"]
            returns = linear_scan(
                tf.concat([carried[None], self._clipped(reward)], axis=0),
                self._gamma * (1.0 - tf.concat([first[:1], first], axis=0)),
            )[1:]
            carried.assign(returns[-1])
            self.add_returns(returns)

    def add_returns(self, returns: np.ndarray | tf.Tensor) -> None:
        """Take in the running discounted returns of some steps."""
        if self._normalize and self._unit is not None:
            self._unit.add(returns, self._spread)
        elif self._normalize:
            self.variables["totals"].assign_add(moments(tf.reshape(returns, [-1, 1])))

    def __call__(self, reward: tf.Tensor) -> tf.Tensor:
        reward = self._clipped(reward)
        if not self._normalize:
            return reward
        if self._unit is not None:
            return reward / self._unit.unit.value
        return tf.clip_by_value(reward * self._floored_scale(), -CLIP, CLIP)

    def relabelled(self, reward: tf.Tensor) -> tf.Tensor:
        """Scale rewards that the env may never have paid, as hindsight makes them."""
        if self._normalize and self._unit is not None:
            # Goal episodes are short but bootstrap past their ends, so values exceed returns.
            # XQC, whose spread is 1, is exempt: a success would shrink to less than one atom.
            lost = tf.maximum(1 - self._gamma, 1 / _LONGEST_HORIZON) if self._spread > 1 else 1.0
            self._unit.add(self._clipped(reward) / lost, self._spread, counted=False)
        return self(reward)

    def _floored_scale(self) -> tf.Tensor:
        totals = tf.convert_to_tensor(self.variables["totals"])
        mean, scale = tf.unstack(floored_mean_and_scale(totals)[:, 0])
        # Returns that barely differ would otherwise all be scaled past the clip, and look alike.
        return tf.minimum(scale, 0.8 * CLIP / tf.abs(mean))

    def unscaled(self, value: tf.Tensor) -> tf.Tensor:
        """A value that was learnt from scaled rewards, in the units of the env's own."""
        if not self._normalize:
            return value
        return (
            value / self._floored_scale() if self._unit is None else value * self._unit.unit.value
        )


class Signal(tf.Module):
    """Something beside the reward that a policy seeks or avoids, such as novelty or a cost.

    Keep it as an attribute of the agent, so that its models and variables are saved.
    `Advantages` needs its `critic`, `reward` and `weight`.
    """

    critic: keras.Layer
    """From the encoder's features to a `[batch, 1]` value of its rewards."""
    carried_size = 0
    """How many numbers it keeps about each env's episode in progress."""

    def adapt(self, rollout: Rollout, carried: tf.Tensor) -> tf.Tensor:
        """Take in a rollout. Returns the next `[envs, carried_size]` numbers, which start at 0."""
        return carried

    def reward(self, steps: Any) -> tf.Tensor:
        """What it pays for each of some `Steps`, in the critic's units."""
        raise NotImplementedError

    def weight(self) -> Any:
        """What its advantage is multiplied by, as it is added to the reward's."""
        raise NotImplementedError

    def train(self, batch: Any, features: tf.Tensor) -> dict[str, tf.Tensor]:
        """For `train_step`: fit the critic to a `RolloutBatch`, and return the logs."""
        raise NotImplementedError


class Context(NamedTuple):
    """What an experience gets from its agent."""

    settings: AgentSettings
    learner: Learner
    actor: Actor
    estimate_value: Callable[[tf.Tensor, tf.Tensor | None], tf.Tensor]
    reuse: Callable[[Hashable, Callable[[], Any]], Any]
    """Given a key and a function, calls the function, unless `configure` has kept its result."""
    goals: Callable[[], Goals]
    info_columns: Mapping[str, InfoColumn]


class Experience(Generic[_Settings]):
    """Turns rollouts into batches, and decides when `train_step` gets one.

    A subclass writes `learn`. It has the agent's `settings`, `tunables` and `policy`, and
    `scale_reward`, which clips and normalises rewards as the settings say. The `tf.Variable`s that
    `build` puts in `variables` are saved with the agent.
    """

    Settings: ClassVar[type[AgentSettings]] = GradientSettings
    """The class that the agent's settings must derive from."""
    staleness: int | None = None
    """By how many rollouts a worker's policy may be out of date. None keeps workers in step."""
    warmup_steps = 0
    """How many steps pass before the first update."""

    signals: Sequence[Signal] = ()
    jit_limit = Jit.LOOP
    """The largest part of the loop that XLA may compile. `build` may lower it."""

    def attach(self, context: Context) -> None:
        """Called by the agent, once its own `build` is done."""
        if not isinstance(context.settings, self.Settings):
            raise UsageError(
                f"{type(self).__name__} needs the agent's Settings to derive from "
                f"tfl.settings.{self.Settings.__name__}."
            )
        self._context, self._learner, self._actor = context, context.learner, context.actor
        self.settings: _Settings = cast(_Settings, context.settings)
        self.tunables, self.policy = context.learner.tunables, context.actor.policy
        self.scale_reward = RewardScaler(
            context.settings, self.tunables, self.policy.preprocessor.reward_unit
        )
        self.variables: dict[str, tf.Variable] = {}
        self.info_columns = context.info_columns
        shapes = {name: x.shape for name, x in self.info_columns.items()}
        self.columns: ColumnShapes = dict(sorted((shapes | self._actor.column_shapes).items()))
        """The names and shapes of all the columns that the agent has added."""
        envs = context.settings.num_envs
        self._carried = {
            signal.name: tf.Variable(tf.zeros((envs, signal.carried_size)), trainable=False)
            for signal in self.signals
        }
        self.build()
        self._learner.programs.know("signals", self._carried)
        self._learner.programs.know("rewards", self.scale_reward.variables)
        self._learner.programs.know("experience", self.variables)

    def build(self) -> None:
        """Create what it stores."""

    def learn(self, rollout: Rollout) -> None:
        """Take in a rollout, and call `update` as often as is due. This is traced."""
        raise NotImplementedError

    def update(self, batch: Any) -> dict[str, tf.Tensor]:
        """Run the agent's `train_step` on a nest of tensors, and return its results."""
        return self._learner.programs.update_program("update", self._learner.update)(batch)

    def adapt(self, rollout: Rollout) -> None:
        """Add a rollout to the statistics that normalise observations and rewards."""
        self.adapt_observations(rollout)
        self.adapt_rewards(rollout)

    def adapt_rewards(self, rollout: Rollout) -> None:
        """`adapt`, for the rewards and the `signals` alone."""
        self.scale_reward.adapt(rollout.reward, rollout.first)
        for signal in self.signals:
            carried = self._carried[signal.name]
            carried.assign(signal.adapt(rollout, tf.convert_to_tensor(carried)))

    def adapt_observations(self, rollout: Rollout) -> None:
        """`adapt`, without the rewards."""
        state = {STATE: rollout.extras["state"]} if self.policy.memory else {}
        self.policy.preprocessor.adapt(rollout.observation | state)

    def count(self, rollout: Rollout) -> None:
        """Count a rollout's steps. The loop calls this just before `learn`."""
        if self.policy.task.actions.discrete_part is None:
            saturated = tf.abs(rollout.action) > _SATURATED
            self._learner.metrics.add({"train/action_saturation": saturated})
        steps = rollout.reward.shape.num_elements()
        self._learner.steps.assign_add(steps)
        self._move_targets(steps)

    def _move_targets(self, count: Any) -> None:
        """Move the targets if that fell due in the last `count` steps."""
        self._learner.targets.after_steps(self._learner.steps - count, self._learner.steps)

    def add(self, step: Rollout) -> None:
        """Take in and count one step of arrays, for `Agent.observe`."""
        raise UsageError(f"{type(self).__name__} takes no steps from your own loop.")

    def train(self) -> None:
        """Learn from what `add` took in, for `Agent.update`."""
        raise UsageError(f"{type(self).__name__} takes no steps from your own loop.")

    def before_policy_changes(self) -> None:
        """Called before `fit` or `set_weights` moves the policy."""

    def state(self, replay: bool) -> StateDict:
        """Its variables and arrays by name. Without `replay`, stored steps may be left out."""
        rewards = prefixed("rewards", self.scale_reward.variables)
        names = {"columns": np.array(json.dumps(self.columns))} if self.columns else {}
        carried = prefixed("running/signals", self._carried)
        return rewards | prefixed("experience", self.variables) | names | carried

    def restore(self, stored: Stored) -> None:
        """Take what `state` gave, which may have been under other settings."""
        theirs = str(stored["columns"]) if "columns" in stored else "{}"
        mine = json.dumps(self.columns)
        has_steps = "running/pending/0" in stored or (
            "replay/span" in stored and stored["replay/span"][1]
        )
        if has_steps and theirs != mine:
            raise StateMismatchError(
                f"its stored steps have the columns {theirs}, not {mine} (replay=False drops them)"
            )
        self.scale_reward.restore(stored.under("rewards"))
        stored.under("experience").assign(self.variables)
        carried = stored.under("running/signals")
        carried.assign({name: x for name, x in self._carried.items() if name in carried})
