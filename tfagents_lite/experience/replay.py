"""Learning from a replay of past transitions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compute.compiling import repeat
from tfagents_lite.compute.placement import HOST, Jit
from tfagents_lite.datasets.dataset import Dataset
from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.errors import CapacityError, UsageError
from tfagents_lite.experience import carrying, logged
from tfagents_lite.experience.batches import Sampler
from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.experience.experience import Experience
from tfagents_lite.experience.hindsight import Hindsight
from tfagents_lite.experience.layout import Layout
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.experience.windows import Sizes
from tfagents_lite.learning.learner import Learner
from tfagents_lite.ops import stream_key
from tfagents_lite.schedules import value_at
from tfagents_lite.settings import ReplaySettings
from tfagents_lite.state import State, Stored, as_array, prefixed

# Beyond this a replay stays in host memory, and leaves the accelerator's to the networks.
_LARGEST_ON_DEVICE = 2**30


def placed_buffer(layout: Layout, learner: Learner) -> Callable[[], Buffer]:
    """What makes a buffer, on the device if it is small enough."""
    placement = learner.placement
    on_host = placement.device != HOST and layout.bytes > _LARGEST_ON_DEVICE
    if on_host:
        learner.runner.limit_to(Jit.UPDATE)
    return lambda: placement.unreplicated(lambda: Buffer(layout), HOST if on_host else None)


class Replay(Experience):
    """Stores every step, and after each rollout makes updates from `ReplayBatch`es.

    While the traced function `one_step` gives true, batches are drawn as if `n_step` were 1.
    """

    Settings = ReplaySettings
    _one_step: Callable[[], Any] | None = None

    def __init__(self, one_step: Callable[[], Any] | None = None) -> None:
        self._one_step = one_step

    def build(self) -> None:
        settings, placement = self.settings, self._learner.placement
        self.staleness, self.warmup_steps = settings.max_staleness, settings.warmup_steps
        placement.require_even_split("batch_size", settings.batch_size)
        memory, sizes = (
            self.policy.memory,
            Sizes(settings.batch_size, settings.n_step, settings.gamma),
        )
        if memory:
            sizes = sizes._replace(length=settings.steps_per_sequence(), burn_in=settings.burn_in)
            placement.require_even_split("The number of sequences", sizes.rows // sizes.length)
        state_size = memory.size if memory else 0
        layout = Layout(self.policy.task, self._actor.action_spec, dict(settings), state_size)
        self.buffer: Buffer = self._once(
            ("replay", layout.key), placed_buffer(layout, self._learner)
        )
        self._hindsight = self._make_hindsight() if settings.goals_per_real else None
        scale = self.scale_reward.relabelled if self._hindsight else self.scale_reward
        self.sampler = Sampler(self.policy, sizes, scale, self._hindsight, self._one_step)
        # The steps that the targets' schedule has counted, and when replay was last empty.
        self._clock = placement.unreplicated(lambda: tf.Variable([0, 0], dtype=tf.int64))

    def _make_hindsight(self) -> Hindsight:
        learner = self._learner
        learner.runner.limit_to(Jit.UPDATE)  # The env's compute_reward is Python.
        hindsight: Hindsight = learner.placement.unreplicated(
            lambda: Hindsight(self.buffer, self.settings.goals_per_real, learner)
        )
        return hindsight

    def adapt_observations(self, rollout: Rollout) -> None:
        super().adapt_observations(rollout)
        if self._hindsight:
            super().adapt_observations(
                rollout._replace(observation=self._hindsight.typical(rollout))
            )

    def learn(self, rollout: Rollout) -> None:
        if self._hindsight:
            self._hindsight.note_played(rollout)
        self.buffer.add(rollout)
        self.adapt(rollout)
        self._update_if_ready(self.settings.updates_per_rollout)

    def _pass_steps(self, count: Any) -> None:
        clock, emptied = tf.unstack(self._clock)
        self._clock.assign(tf.stack([clock + count, emptied]))
        self._learner.targets.after_steps(clock, clock + count)

    def _update_if_ready(self, updates: int) -> None:
        ready = self._learner.steps - self._clock[1] >= max(self.warmup_steps, 1)
        repeat(tf.where(ready, updates, 0), self._sample_and_update)

    def _sample_and_update(self) -> None:
        learner = self._learner
        key = stream_key(learner.seed, "replay", learner.updates)
        exponent = value_at(self.settings.importance_exponent, learner.steps)
        drawn = self.sampler.draw(self.buffer, key, exponent)
        results = self.update(drawn.batch)
        if drawn.sample.priority is not None:
            errors = results.get("td_error")
            if errors is None or errors.shape != drawn.batch.weight.shape:
                raise UsageError("With priorities, train_step must return a td_error per sample.")
            self.buffer.set_priorities(drawn.sample.slot, drawn.errors(errors))

    def remember(self, steps: Transitions) -> None:
        """Store logged steps, for `Agent.remember`. They count towards the first update."""
        rows = np.arange(len(steps.dataset))
        if (needed := logged.room_for(steps, rows)) > self.settings.replay_capacity:
            raise CapacityError(
                f"This dataset needs a replay_capacity of {needed:,}, not "
                f"{self.settings.replay_capacity:,}. Raise it with agent.configure."
            )
        logged.fill(self.buffer, steps, self.policy, rows)
        self._clock.assign_sub([0, len(rows)])

    def dataset(self) -> Dataset:
        """A copy of the steps that it holds."""
        if not len(self.buffer):
            raise UsageError("The replay is empty, so it gives no dataset.")
        return logged.dataset_of(self.buffer, self.policy)

    def add(self, step: Rollout) -> None:
        def store(step: Rollout) -> None:
            self._learner.steps.assign_add(1)
            self.buffer.add(step)
            self.adapt(step)

        if self._hindsight:
            self._hindsight.note_observed(step)
        with self._learner.placement.scope():
            program = self._learner.runner.program("store", store, Jit.LEARNING)
            program(tf.nest.map_structure(tf.constant, step))

    def train(self) -> None:
        def update() -> None:
            # An update with no new step counts as one, so that targets also move on old data.
            self._pass_steps(tf.maximum(self._learner.steps - self._clock[0], 1))
            self._update_if_ready(1)

        self._learner.runner.program("update_once", update, Jit.LEARNING)()

    def state(self, replay: bool) -> State:
        steps = prefixed("replay", carrying.state_of(self.buffer)) if replay else {}
        if self._hindsight:
            steps |= self._hindsight.state(replay)
        return {"state/clock": self._clock} | super().state(replay) | steps

    def restore(self, stored: Stored) -> None:
        super().restore(stored)
        steps = int(self._learner.steps.numpy())
        # In a file of format 1, a subclass's own `clock` may have taken its place.
        clock, emptied = as_array(stored.state.get("state/clock", (steps, 0)))
        new = self.buffer.layout
        old = Layout(new.task, new.action, stored.settings, new.state_size)
        sources = carrying.restore(self.buffer, stored.under("replay"), old)
        if self._hindsight:
            self._hindsight.restore(stored, sources)
        # Saved without replay, it gathers `warmup_steps` again before the next update.
        self._clock.assign([clock, emptied if len(self.buffer) else steps])
