"""Learning from the returns of many versions of a policy, a generation at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.experience.base import Experience
from tfagents_lite.networks import flatten, unflatten
from tfagents_lite.ops import Tensors
from tfagents_lite.settings import PopulationSettings
from tfagents_lite.spaces.task import NEXT_STATE, Arrays
from tfagents_lite.state import StateDict, Stored
from tfagents_lite.values import means, whole_number


class Generation(NamedTuple):
    """Each member's offset from the mean, `[population, weights]`, and its return."""

    noise: tf.Tensor
    returns: tf.Tensor


class EpisodeResults(NamedTuple):
    """Each episode's return and length, and the `moments` of the observations that count."""

    returns: Any
    lengths: Any
    moments: Any


class Generations(Experience[PopulationSettings]):
    """Plays an episode with each member of a population, and updates from their `Generation`.

    Args:
        noise: From a key to each member's offset from the policy's flattened trainable weights.
        depends_on: Settings that `noise` reads. If one changes, members are asked for again.
    """

    Settings = PopulationSettings

    def __init__(
        self, noise: Callable[[tf.Tensor], tf.Tensor], depends_on: Sequence[str] = ()
    ) -> None:
        self._noise = noise
        self._depends_on = {"seed", "env", "population_size", "mirrored", *depends_on}

    def build(self) -> None:
        if len(self._learner.placement.devices) > 1:
            raise SettingsError("A population is not split over replicas. Use workers for that.")
        if self.columns:
            raise UsageError("A generation has no steps, so it cannot hold columns.")
        self._searched: list[int] = []
        self._seen = np.zeros((3, self.policy.preprocessor.width))
        self._allocate_members()
        self._learner.programs.on_drop += [self._allocate_members, self._actor.call.traced.clear]

    def _allocate_members(self) -> None:
        """Make room for this generation's members, followed by copies of the mean."""
        weights, settings = self.policy.trainable_weights, self.settings
        if weights and self._searched != list(map(id, weights)):
            self._searched, self.asked = list(map(id, weights)), False
            shape = (settings.population_size + settings.mean_episodes, *flatten(weights).shape)
            with self._learner.placement.scope():
                self.members = tf.Variable(tf.zeros(shape), trainable=False)
            self._learner.programs.know("generation", {"members": self.members})

    def draw(self) -> tf.Tensor:
        """Set `members` for this generation, and return their noise."""
        noise = self._noise(self._learner.key("population", self._learner.updates))
        mean = flatten(self.policy.trainable_weights)
        self.members.assign(mean + tf.pad(noise, [[0, self.settings.mean_episodes], [0, 0]]))
        return noise

    def member_step(self, inputs: Tensors) -> Tensors:
        """Act on each row as its `member_`, and sum the moments of those with a `weight_`."""
        rows = tf.gather(self.members, inputs["member_"])
        results = self._actor.best(inputs, unflatten(rows, self.policy.trainable_weights))
        return results | {"moments": self.policy.preprocessor.moments(inputs, inputs["weight_"])}

    def act_as_members(self, inputs: Arrays) -> Arrays:
        return self._actor.call("members", self.member_step, inputs)

    def learn_from(self, noise: tf.Tensor, played: EpisodeResults) -> None:
        size, learner = self.settings.population_size, self._learner
        returns, steps = tf.cast(played.returns, tf.float32), tf.reduce_sum(played.lengths[:size])
        learner.steps.assign_add(steps)
        self._move_targets(steps)
        learner.update(Generation(noise, returns[:size]))
        # Only now, so that a whole generation is judged under the same statistics.
        self.policy.preprocessor.add_moments(played.moments)
        logs = {"train/return": returns[:size], "train/best_return": tf.reduce_max(returns[:size])}
        if returns.shape[0] > size:
            logs["train/length"] = played.lengths[:size]
            logs["train/mean_policy_return"] = returns[size:]
        learner.metrics.add(logs)

    def ask(self) -> np.ndarray:
        """This generation's members, as rows of flattened weights."""
        self._learner.run(lambda: self._learner.programs.get("draw", self.draw, Jit.UPDATE)())
        self.asked = True
        return np.array(self.members.numpy()[: self.settings.population_size])

    def act(
        self, observation: Any, action_mask: Any, member: int, state: Arrays
    ) -> tuple[Any, Any]:
        """One member's action for one raw observation, and any next state."""
        size, task = self.settings.population_size, self.policy.task
        if not self.asked:
            raise UsageError("There are no members until ask() is called.")
        if whole_number("member", member, minimum=0) >= size:
            raise SettingsError(f"member must be below {size}, not {member}.")
        row = {"member_": np.array([member], np.int32), "weight_": np.ones(1, np.float32)}
        result = self.act_as_members(
            task.read(observation, action_mask, batched=False) | row | state
        )
        self._seen += result["moments"]
        self._learner.draws += 1
        return task.member(result["action"][0]), result.get(NEXT_STATE)

    def tell(self, returns: Sequence[float]) -> dict[str, float]:
        """Update from the return of each member that `ask` gave. Returns the logs."""
        size, learner = self.settings.population_size, self._learner
        learner.notice_freezing()
        if not self.asked:
            raise UsageError("Call ask() before each tell().")
        scores = np.asarray(returns, np.float64)
        if scores.shape != (size,):
            raise SettingsError(
                f"tell needs {size} returns, one per member, not shape {scores.shape}."
            )
        usable = np.abs(scores) <= np.finfo(np.float32).max
        if not usable.all():
            raise SettingsError(f"Member {usable.argmin()}'s return is {scores[usable.argmin()]}.")
        lengths = np.zeros(size, np.int64)
        lengths[0] = steps = max(learner.draws, size)
        played = EpisodeResults(*map(tf.constant, (scores, lengths, self._seen)))

        def work() -> None:
            noise = learner.programs.get("draw", self.draw, Jit.UPDATE)()
            learner.programs.get("tell", self.learn_from, Jit.UPDATE)(noise, played)

        logs = means(learner.run(work)[1])
        learner.requested += steps
        self.asked, learner.draws, self._seen = False, 0, np.zeros_like(self._seen)
        return logs

    def state(self, replay: bool) -> StateDict:
        running = {"running/asked": np.array(self.asked), "running/seen": self._seen}
        return super().state(replay) | running

    def restore(self, stored: Stored) -> None:
        super().restore(stored)
        self._seen = np.array(stored["running/seen"])
        # Members that were drawn under other settings cannot be drawn again.
        if stored["running/asked"] and not stored.changed & self._depends_on:
            self.ask()
