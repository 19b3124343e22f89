"""Training from a dataset, with no env."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.agent import logs
from tfagents_lite.agent.demonstrations import Demonstrations
from tfagents_lite.agent.imitating import Imitation
from tfagents_lite.compute.placement import Jit
from tfagents_lite.envs.batch import Totals
from tfagents_lite.errors import SettingsError
from tfagents_lite.experience import Experience, Replay
from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.experience.replay import placed_buffer
from tfagents_lite.experience.transfer import add_logged, log_capacity, log_layout
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.learning.learner import Learner, Penalty
from tfagents_lite.ops import stream_key
from tfagents_lite.policies.actor import Actor
from tfagents_lite.state import State, Stored


class Lesson(NamedTuple):
    """One call of `imitate`, which has a `validation_split`, or of `fit_offline`."""

    steps: Transitions
    validation_split: float | None = None

    @property
    def key(self) -> tuple[str, float | None]:
        return self.steps.fingerprint, self.validation_split


class Offline:
    """Keeps the last lesson's buffers and program, until the agent next learns from an env."""

    def __init__(self, learner: Learner, actor: Actor, experience: Experience) -> None:
        self._learner, self._actor, self._experience = learner, actor, experience
        self.imitation = Imitation(learner, experience)
        self._demonstrations = Demonstrations(learner, actor, experience)
        # The fingerprints of the datasets that the normalisers have taken in.
        self.seen: list[str] = []
        self._mode: Any = None
        self._buffers: list[Buffer] = []
        self._units = logs.Units(1.0, 1.0)

    def _switch(self, mode: Any, penalty: Callable[[Any], Penalty] | None) -> None:
        if mode != self._mode:
            self._learner.runner.drop_programs()
            self._mode, self._learner.penalty, self._buffers = mode, penalty, []

    def go_online(self) -> int:
        """Returns for how many more steps the updates will also clone."""
        left = self._demonstrations.steps_left()
        self._switch(*(("cloning", self._demonstrations.penalty) if left else (None, None)))
        return left

    def take_in(self, steps: Transitions) -> logs.Units:
        returns, units = logs.running_returns(steps, self._learner.settings)
        if steps.fingerprint not in self.seen:
            with self._learner.placement.scope():
                logs.adapt(self._experience, steps, returns)
            self.seen.append(steps.fingerprint)
        return units

    def require_suitable(self, lesson: Lesson) -> None:
        if lesson.validation_split is None and self._learner.settings.prioritized:
            raise SettingsError(
                "fit_offline cannot use prioritized, since conservatism relies on the data's own "
                "proportions. Set prioritized=False."
            )
        logs.accept(lesson.steps, self._learner.settings, lesson.validation_split is not None)

    def prepare(self, lesson: Lesson) -> None:
        settings, steps, policy = self._learner.settings, lesson.steps, self._actor.policy
        cloning = lesson.validation_split is not None
        self.require_suitable(lesson)
        if lesson.key != self._mode:
            parts = [x for x in logs.split(steps, lesson.validation_split or 0) if len(x)]
            layouts = [log_layout(self._actor, log_capacity(steps, x)) for x in parts]
            self._switch(None, None)
            buffers = [placed_buffer(layout, self._learner)() for layout in layouts]
            for buffer, rows in zip(buffers, parts, strict=True):
                add_logged(buffer, steps, policy, rows)
            self._units = self.take_in(steps)
            if cloning:
                self._demonstrations.keep(steps, parts[0], self._units)
            conservative = not cloning and settings.conservatism > 0
            self._switch(lesson.key, self._conservative if conservative else None)
            self._buffers = buffers

    def _conservative(self, batch: Any) -> Penalty:
        experience, units = self._experience, self._units
        return Penalty(
            experience.policy,
            # In the mode of the agent's own loss. Batch-norm could give each mode its own policy.
            lambda: logs.cloning_loss(experience, batch, units, True)[0],
            experience.settings.conservatism * logs.cloning_weight(experience, units),
        )

    def _reinforce(self) -> None:
        learner, settings, replay = self._learner, self._learner.settings, self._experience
        assert isinstance(replay, Replay)
        key = stream_key(learner.seed, "replay", learner.updates)
        replay.update(replay.sampler.draw(self._buffers[0], key).batch)
        # Targets move as often per update as they do in `fit`.
        per_rollout, done = settings.num_envs * settings.rollout_length, learner.offline_updates
        before, after = ((done + x) * per_rollout // settings.updates_per_rollout for x in (0, 1))
        learner.targets.after_steps(before, after)

    def advance(self, lesson: Lesson, count: int) -> Totals:
        self.prepare(lesson)
        learner, cloning = self._learner, lesson.validation_split is not None

        def update(done: tf.Tensor) -> tuple[tf.Tensor]:
            if cloning:
                self.imitation.update(self._buffers[0], self._units)
            else:
                self._reinforce()
            learner.offline_updates.assign_add(1)
            return (done + 1,)

        def updates(count: tf.Tensor) -> None:
            def unfinished(done: tf.Tensor) -> tf.Tensor:
                return (done < count) & learner.metrics.healthy()

            tf.while_loop(unfinished, update, (tf.constant(0),), parallel_iterations=1)

        def work() -> None:
            if cloning:
                self.imitation.prepare()
            learner.runner.program("offline", updates, Jit.LEARNING)(tf.constant(count))
            if cloning:
                learner.targets.copy()
                self._demonstrations.begin()

        learner.offline = True
        try:
            return learner.run(work)[1]
        finally:
            learner.offline = False

    def gauges(self, lesson: Lesson) -> dict[str, float]:
        self.prepare(lesson)
        held_out = self._buffers[1:]
        return self.imitation.held_out_loss(held_out[0], self._units) if held_out else {}

    def state(self, replay: bool) -> State:
        if not self.seen:
            return {}
        seen = np.array([list(bytes.fromhex(x)) for x in self.seen], np.uint8)
        own = {"offline/updates": self._learner.offline_updates, "offline/datasets": seen}
        return own | self.imitation.state() | (self._demonstrations.state() if replay else {})

    def restore(self, stored: Stored) -> None:
        if "offline/datasets" in stored:
            self.seen = [row.tobytes().hex() for row in stored["offline/datasets"]]
            stored.assign({"offline/updates": self._learner.offline_updates})
            self.imitation.restore(stored)
            self._demonstrations.restore(stored)
