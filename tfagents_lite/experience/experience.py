"""What every way of learning from steps has in common."""

from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from tfagents_lite.compute.calls import Calls
from tfagents_lite.errors import UsageError
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.rewards import RewardScaler
from tfagents_lite.policies.actor import Actor
from tfagents_lite.settings import AgentSettings, GradientSettings
from tfagents_lite.spaces.task import STATE
from tfagents_lite.state import State, Stored, prefixed


class Experience:
    """Turns rollouts into batches, and decides when `train_step` gets one.

    A subclass writes `learn`. It has the agent's `settings` and `policy`, and `scale_reward`,
    which clips and normalises rewards as the settings say. The `tf.Variable`s that `build`
    puts in `variables` are saved with the agent.
    """

    Settings: ClassVar[type[AgentSettings]] = GradientSettings
    """The class that the agent's settings must derive from."""
    staleness: int | None = None
    """By how many rollouts a worker's policy may be out of date. None keeps workers in step."""
    warmup_steps = 0
    """How many steps pass before the first update."""

    def attach(self, learner: Learner, actor: Actor, call: Calls, once: Callable[..., Any]) -> None:
        """Called by the agent, once its own `build` is done."""
        if not isinstance(learner.settings, self.Settings):
            raise UsageError(
                f"{type(self).__name__} needs the agent's Settings to derive from "
                f"tfl.settings.{self.Settings.__name__}."
            )
        self._learner, self._actor, self._call, self._once = learner, actor, call, once
        self.settings: Any = learner.settings
        self.policy = actor.policy
        self.scale_reward = RewardScaler(self.settings, self.policy.preprocessor.reward_unit)
        learner.unscaled = self.scale_reward.unscaled
        self.variables: dict[str, tf.Variable] = {}
        self.build()

    def build(self) -> None:
        """Create what it stores."""

    def learn(self, rollout: Rollout) -> None:
        """Take in a rollout, and call `update` as often as is due. This is traced."""
        raise NotImplementedError

    def update(self, batch: Any) -> dict[str, tf.Tensor]:
        """Run the agent's `train_step` on a nest of tensors, and return its results."""
        return self._learner.update(batch)

    def adapt(self, rollout: Rollout) -> None:
        """Add a rollout to the statistics that normalise observations and rewards."""
        self.adapt_observations(rollout)
        self.scale_reward.adapt(rollout.reward, rollout.first)

    def adapt_observations(self, rollout: Rollout) -> None:
        """`adapt`, without the rewards."""
        state = {STATE: rollout.extras["state"]} if self.policy.memory else {}
        self.policy.preprocessor.adapt(rollout.observation | state)

    def receive(self, rollout: Rollout) -> None:
        """Count a rollout from the loop, and learn from it."""
        steps, count = self._learner.steps, rollout.reward.shape.num_elements()
        steps.assign_add(count)
        self._pass_steps(count)
        self.learn(rollout)

    def _pass_steps(self, count: Any) -> None:
        self._learner.targets.after_steps(self._learner.steps - count, self._learner.steps)

    def add(self, step: Rollout) -> None:
        """Take in and count one step of arrays, for `Agent.observe`."""
        raise UsageError(f"{type(self).__name__} takes no steps from your own loop.")

    def train(self) -> None:
        """Learn from what `add` took in, for `Agent.update`."""
        raise UsageError(f"{type(self).__name__} takes no steps from your own loop.")

    def before_policy_changes(self) -> None:
        """Called before `fit` or `set_weights` moves the policy."""

    def state(self, replay: bool) -> State:
        """Its variables and arrays by name. Without `replay`, stored steps may be left out."""
        rewards = prefixed("rewards", self.scale_reward.variables)
        return rewards | prefixed("experience", self.variables)

    def restore(self, stored: Stored) -> None:
        """Take what `state` gave, which may have been under other settings."""
        self.scale_reward.restore(stored.under("rewards"))
        stored.under("experience").assign(self.variables)
