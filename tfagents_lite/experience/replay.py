"""Learning from a replay of past transitions."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.compute.compiling import repeat
from tfagents_lite.compute.placement import HOST, Jit
from tfagents_lite.errors import UsageError
from tfagents_lite.experience import carrying
from tfagents_lite.experience.buffer import Buffer, Sample
from tfagents_lite.experience.experience import Experience
from tfagents_lite.experience.layout import Layout
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.experience.windows import sample_windows
from tfagents_lite.ops.keys import stream_key
from tfagents_lite.schedules import value_at
from tfagents_lite.settings import ReplaySettings
from tfagents_lite.state import State, Stored, as_array, prefixed

# Beyond this a replay stays in host memory, and leaves the accelerator's to the networks.
_LARGEST_ON_DEVICE = 2**30


class ReplayBatch(NamedTuple):
    """Transitions from replay. Observations are preprocessed, ready for the encoder.

    `reward` sums up to `n_step` steps, and `discount` is the factor for the value of
    `next_observation`: zero after a termination. `weight` corrects for priorities.
    With memory the two observations are `Sequences`, and the rest has a row for each step.
    """

    observation: Any
    action: tf.Tensor
    reward: tf.Tensor
    discount: tf.Tensor
    next_observation: Any
    weight: tf.Tensor
    action_mask: tf.Tensor | None
    next_action_mask: tf.Tensor | None


class Replay(Experience):
    """Stores every step, and after each rollout makes updates from `ReplayBatch`es."""

    Settings = ReplaySettings

    def build(self) -> None:
        settings, placement = self.settings, self._learner.placement
        self.staleness, self.warmup_steps = settings.max_staleness, settings.warmup_steps
        placement.require_even_split("batch_size", settings.batch_size)
        memory = self.policy.memory
        if memory:
            placement.require_even_split("The number of sequences", settings.sequences_per_update())
        state_size = memory.size if memory else 0
        layout = Layout(self.policy.task, self._actor.action_spec, dict(settings), state_size)
        on_host = placement.device != HOST and layout.bytes > _LARGEST_ON_DEVICE
        if on_host:
            self._learner.runner.limit_to(Jit.UPDATE)
        self.buffer: Buffer = self._once(
            ("replay", layout.key),
            lambda: placement.unreplicated(lambda: Buffer(layout), HOST if on_host else None),
        )
        # The steps that the targets' schedule has counted, and when replay was last empty.
        self._clock = placement.unreplicated(lambda: tf.Variable([0, 0], dtype=tf.int64))

    def learn(self, rollout: Rollout) -> None:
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
        settings, policy, learner = self.settings, self.policy, self._learner
        key = stream_key(learner.seed, "replay", learner.updates)
        if policy.memory:
            windows = sample_windows(self.buffer, policy, settings, key, self.scale_reward)
            drawn, before, after, real = windows
            weight = tf.reshape(real * self._importance(drawn)[:, None], [-1])
        else:
            drawn = self.buffer.sample(
                settings.batch_size, key, settings.n_step, settings.gamma, self.scale_reward
            )
            before, after = map(
                policy.preprocessor.apply, (drawn.observation, drawn.next_observation)
            )
            weight = self._importance(drawn)
        masks = map(policy.mask_of, (drawn.observation, drawn.next_observation))
        results = self.update(
            ReplayBatch(before, drawn.action, drawn.reward, drawn.discount, after, weight, *masks)
        )
        if drawn.priority is not None:
            errors = results.get("td_error")
            if errors is None or errors.shape != weight.shape:
                raise UsageError("With priorities, train_step must return a td_error per sample.")
            self.buffer.set_priorities(
                drawn.slot, windows.errors(errors) if policy.memory else errors
            )

    def _importance(self, drawn: Sample) -> tf.Tensor:
        if drawn.priority is None:
            return tf.ones(drawn.slot.shape)
        exponent = value_at(self.settings.importance_exponent, self._learner.steps)
        return tf.pow(tf.reduce_min(drawn.priority) / drawn.priority, exponent)

    def add(self, step: Rollout) -> None:
        def store(step: Rollout) -> None:
            self._learner.steps.assign_add(1)
            self.buffer.add(step)
            self.adapt(step)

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
        return {"state/clock": self._clock} | super().state(replay) | steps

    def restore(self, stored: Stored) -> None:
        super().restore(stored)
        steps = int(self._learner.steps.numpy())
        # In a file of format 1, a subclass's own `clock` may have taken its place.
        clock, emptied = as_array(stored.state.get("state/clock", (steps, 0)))
        new = self.buffer.layout
        old = Layout(new.task, new.action, stored.settings, new.state_size)
        carrying.restore(self.buffer, stored.under("replay"), old)
        # Saved without replay, it gathers `warmup_steps` again before the next update.
        self._clock.assign([clock, emptied if len(self.buffer) else steps])
