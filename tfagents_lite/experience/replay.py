"""Learning from a replay of past transitions, and drawing its batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.errors import CapacityError, UsageError
from tfagents_lite.experience.base import Experience, Rollout, Signal
from tfagents_lite.experience.buffer import Buffer, Layout, Returns, Sample
from tfagents_lite.experience.cutoff import fair_rows
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.experience.hindsight import Hindsight
from tfagents_lite.experience.placing import host_version, is_too_large, new_buffer
from tfagents_lite.experience.transfer import (
    add_logged,
    buffer_as_dataset,
    buffer_state,
    log_capacity,
    restore_buffer,
)
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.policy import Policy
from tfagents_lite.recurrent import Outcomes, Sequences
from tfagents_lite.schedules import value_at
from tfagents_lite.settings import ReplaySettings
from tfagents_lite.state import StateDict, Stored, prefixed

# How much of a sequence's priority its largest error decides, as in R2D2. The mean has the rest.
_MAX_ERROR_SHARE = 0.9


class BatchShape(NamedTuple):
    """A batch has about `rows` steps. With memory they come in sequences of `length`."""

    rows: int
    n_step: int
    gamma: Any
    length: int = 1
    burn_in: int = 0


class Windows(NamedTuple):
    """`sample` has a row per step. `real` is `[sequences, length]`, and 0 before the oldest."""

    sample: Sample
    observation: Sequences
    next_observation: Sequences
    real: tf.Tensor

    def errors(self, td_error: tf.Tensor) -> tf.Tensor:
        """One error per sequence, from one per step."""
        sizes = tf.abs(tf.reshape(td_error, self.real.shape)) * self.real
        mean = tf.reduce_sum(sizes, axis=1) / tf.reduce_sum(self.real, axis=1)
        return _MAX_ERROR_SHARE * tf.reduce_max(sizes, axis=1) + (1 - _MAX_ERROR_SHARE) * mean


def sample_windows(
    buffer: Buffer, policy: Policy, sizes: BatchShape, key: tf.Tensor, returns: Returns
) -> Windows:
    """Each sequence ends at a drawn step, whose `slot` and `priority` stand for all of it."""
    count, length = sizes.rows // sizes.length, sizes.length
    drawn, env, priority = buffer.draw(count, key)
    oldest, end = buffer.span()

    def rows_at(start: int, stop: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        wanted = drawn[:, None] + np.arange(start, stop)
        held = tf.reshape(tf.clip_by_value(wanted, oldest, end - 1), [-1])
        return wanted, held, tf.reshape(tf.tile(env[:, None], [1, stop - start]), [-1])

    def sequences(start: int, stop: int, **more: Any) -> Sequences:
        wanted, *where = rows_at(start, stop)
        steps = buffer.steps(*where)
        first = tf.where(wanted <= oldest, 1.0, tf.reshape(steps.first, wanted.shape))
        observation = policy.preprocessor.apply(steps.observation)
        state = policy.preprocessor.apply_to_state(steps.extras["state"])
        return Sequences(observation, state, first, **more)

    start = 1 - length
    wanted, rows, envs = rows_at(start, 1)
    sample, ahead = buffer.transitions(rows, envs, returns)
    last = buffer.steps(rows + tf.cast(ahead, tf.int64), envs)
    outcomes = Outcomes(
        policy.preprocessor.apply(last.next_observation),
        policy.preprocessor.apply_to_state(policy.state_after(last.action, last.reward)),
        tf.reshape(ahead + tf.cast(rows - tf.reshape(wanted, [-1]), tf.int32), wanted.shape),
    )
    burn_in = sequences(start - sizes.burn_in, start) if sizes.burn_in else ()
    return Windows(
        sample._replace(slot=buffer.slots(drawn, env), priority=priority),
        sequences(start, 1, burn_in=burn_in),
        sequences(start, sizes.n_step, burn_in=burn_in, outcomes=outcomes),
        tf.cast(wanted >= oldest, tf.float32),
    )


class ReplayBatch(NamedTuple):
    """Transitions from replay. Observations are preprocessed, ready for the encoder.

    `reward` sums up to `n_step` steps, and `discount` is the factor for the value of
    `next_observation`: zero after a termination. `weight` corrects for priorities.
    `extras` has the columns that `build` added, as they were at the first of those steps.
    `sums` has those of one number each, discounted and summed as `reward` is, but not scaled.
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
    extras: Mapping[str, tf.Tensor] = {}
    sums: Mapping[str, tf.Tensor] = {}


class Drawn(NamedTuple):
    """`errors` turns an error per row of the batch into one per `sample.slot`."""

    batch: ReplayBatch
    sample: Sample
    errors: Callable[[tf.Tensor], tf.Tensor]


class Sampler(NamedTuple):
    """Draws a `ReplayBatch` from a buffer: the replay's, or one that holds a dataset."""

    policy: Policy
    sizes: BatchShape
    scale_reward: Callable[[tf.Tensor], tf.Tensor]
    hindsight: Hindsight | None = None
    one_step: Callable[[], Any] | None = None

    def draw(self, buffer: Buffer, key: tf.Tensor, importance_exponent: Any = 0.0) -> Drawn:
        policy, sizes = self.policy, self.sizes
        one_step = self.one_step() if self.one_step else False
        returns = Returns(sizes.n_step, sizes.gamma, self.scale_reward, one_step)
        if policy.memory:
            windows = sample_windows(buffer, policy, sizes, key, returns)
            sample, before, after, real = windows
            weight = tf.reshape(real * _importance(sample, importance_exponent)[:, None], [-1])
        else:
            how = (sizes.rows, key, returns)
            sample = self.hindsight.sample(buffer, *how) if self.hindsight else buffer.sample(*how)
            before, after = map(
                policy.preprocessor.apply, (sample.observation, sample.next_observation)
            )
            weight = _importance(sample, importance_exponent)
        mask, next_mask = map(policy.mask_of, (sample.observation, sample.next_observation))
        outcome = (sample.action, sample.reward, sample.discount, after)
        extras = {name: sample.extras[name] for name in buffer.layout.columns}
        batch = ReplayBatch(before, *outcome, weight, mask, next_mask, extras, sample.sums)
        return Drawn(batch, sample, windows.errors if policy.memory else tf.identity)


def _importance(drawn: Sample, exponent: Any) -> tf.Tensor:
    if drawn.priority is None:
        return tf.ones(drawn.slot.shape)
    return tf.pow(tf.reduce_min(drawn.priority) / drawn.priority, exponent)


class Replay(Experience[ReplaySettings]):
    """Stores every step, and after each rollout makes updates from `ReplayBatch`es.

    While the traced function `one_step` gives true, batches are drawn as if `n_step` were 1.
    The `signals` see each rollout as it is stored.
    """

    Settings = ReplaySettings

    def __init__(
        self, one_step: Callable[[], Any] | None = None, signals: Sequence[Signal] = ()
    ) -> None:
        self._one_step, self.signals = one_step, signals

    def build(self) -> None:
        settings, placement = self.settings, self._learner.placement
        self.staleness, self.warmup_steps = settings.max_staleness, settings.warmup_steps
        placement.require_even_split("batch_size", settings.batch_size)
        memory = self.policy.memory
        sizes = BatchShape(settings.batch_size, settings.n_step, self.tunables.gamma)
        if memory:
            sizes = sizes._replace(
                length=settings.steps_per_sequence(), burn_in=settings.burn_in or 0
            )
            placement.require_even_split("The number of sequences", sizes.rows // sizes.length)
        state_size = memory.size if memory else 0
        layout = Layout(
            self.policy.task, self._actor.action_spec, dict(settings), state_size, self.columns
        )
        if settings.hindsight or is_too_large(layout, placement):
            self.jit_limit = Jit.UPDATE  # Hindsight calls the env's compute_reward, in Python.
        on_host = placement.on_host or not self._written_in_xla()
        self.buffer: Buffer = self._context.reuse(
            ("replay", layout.key, on_host), lambda: new_buffer(layout, placement, on_host)
        )
        self._hindsight: Hindsight | None = None
        if settings.hindsight:
            goals, errors = self._context.goals, self._learner.python_errors
            self._hindsight = placement.unreplicated(
                lambda: Hindsight(self.buffer, settings.hindsight, goals, errors)
            )
        scale = self.scale_reward.relabelled if self._hindsight else self.scale_reward
        self.sampler = Sampler(self.policy, sizes, scale, self._hindsight, self._one_step)
        # The steps that the targets' schedule has counted, and when replay was last empty.
        self._clock = placement.unreplicated(lambda: tf.Variable([0, 0], dtype=tf.int64))
        self._follow_plan()
        self._learner.programs.on_drop.append(self._follow_plan)

    def _written_in_xla(self) -> bool:
        return min(self._learner.programs.plan.jit, self.jit_limit) >= Jit.LEARNING

    def _follow_plan(self) -> None:
        """Leave the device if XLA has been given up since the buffer was made."""
        if not self._written_in_xla():
            self.buffer = host_version(self.buffer)
        self._learner.programs.know("replay", {"clock": self._clock, **self.buffer.variables})

    def adapt_observations(self, rollout: Rollout) -> None:
        super().adapt_observations(rollout)
        if self._hindsight:
            super().adapt_observations(
                rollout._replace(observation=self._hindsight.with_achieved_goals(rollout))
            )

    def learn(self, rollout: Rollout) -> None:
        if self._hindsight:
            self._hindsight.note_played(rollout)
        self.store(rollout)
        self.make_updates(self.settings.updates_per_rollout)

    def store(self, rollout: Rollout) -> None:
        self.buffer.add(rollout)
        self.adapt(rollout)

    def make_updates(self, count: int) -> tf.Tensor:
        """Make `count` updates, unless it is too early. Returns a 0 that is known only then."""
        due = self._updates_due(count)
        (left,) = tf.while_loop(
            lambda left: left > 0, self._update_once, (due,), parallel_iterations=1
        )
        return left

    @property
    def updates_first(self) -> bool:
        """Whether a rollout's updates may come before it is stored, and so beside its last step."""
        settings = self.settings
        has_rows = settings.warmup_steps > settings.num_envs * settings.rollout_length
        return settings.overlap and has_rows and type(self).learn is Replay.learn

    def _move_targets(self, count: Any) -> None:
        clock, emptied = tf.unstack(self._clock)
        self._clock.assign(tf.stack([clock + count, emptied]))
        self._learner.targets.after_steps(clock, clock + count)

    def _updates_due(self, updates: int) -> tf.Tensor:
        warmed_up = self._learner.steps - self._clock[1] >= max(self.warmup_steps, 1)
        return tf.where(warmed_up, updates, 0)

    def _update_once(self, left: tf.Tensor) -> tuple[tf.Tensor]:
        """The body of a loop that counts down the updates that are `left`."""
        learner = self._learner
        key = learner.key("replay", learner.updates)
        exponent = value_at(self.tunables.importance_exponent, learner.steps)
        drawn = self.sampler.draw(self.buffer, key, exponent)
        results = self.update(drawn.batch)
        if drawn.sample.priority is not None:
            errors = results.get("td_error")
            if errors is None or errors.shape != drawn.batch.weight.shape:
                raise UsageError("With priorities, train_step must return a td_error per sample.")
            self.buffer.set_priorities(
                drawn.sample.slot, drawn.errors(errors), self.tunables.priority_exponent
            )
        return (left - 1,)

    def remember(self, steps: Transitions) -> None:
        """Store logged steps, for `Agent.remember`. They count towards the first update."""
        rows = fair_rows(steps.dataset)
        steps.require_columns(self.columns)
        if (needed := log_capacity(steps, rows)) > self.settings.replay_capacity:
            raise CapacityError(
                f"This dataset needs a replay_capacity of {needed:,}, not "
                f"{self.settings.replay_capacity:,}. Raise it with agent.configure."
            )
        add_logged(self.buffer, steps, self.policy, rows)
        self._clock.assign_sub([0, len(rows)])

    def dataset(self) -> Dataset:
        """A copy of the steps that it holds."""
        if self.policy.task.agent:
            raise UsageError("A dataset cannot say whose its steps are, so this replay gives none.")
        if not len(self.buffer):
            raise UsageError("The replay is empty, so it gives no dataset.")
        return buffer_as_dataset(self.buffer, self.policy)

    def add(self, step: Rollout) -> None:
        def store(step: Rollout) -> None:
            self._learner.steps.assign_add(1)
            self.store(step)

        if self._hindsight:
            self._hindsight.note_observed(step)
        with self._learner.placement.scope():
            program = self._learner.programs.get("store", store, Jit.LEARNING)
            program(tf.nest.map_structure(tf.constant, step))

    def train(self) -> None:
        def update() -> None:
            # An update with no new step counts as one, so that targets also move on old data.
            self._move_targets(tf.maximum(self._learner.steps - self._clock[0], 1))
            self.make_updates(1)

        self._learner.programs.get("update_once", update, Jit.LEARNING)()

    def state(self, replay: bool) -> StateDict:
        steps = prefixed("replay", buffer_state(self.buffer)) if replay else {}
        if self._hindsight:
            steps |= self._hindsight.state(replay)
        return {"state/clock": self._clock} | super().state(replay) | steps

    def restore(self, stored: Stored) -> None:
        super().restore(stored)
        steps = int(self._learner.steps.numpy())
        clock, emptied = stored["state/clock"]
        new = self.buffer.layout
        old = Layout(new.task, new.action, stored.settings, new.state_size, new.columns)
        sources = restore_buffer(self.buffer, stored.under("replay"), old)
        if self._hindsight:
            self._hindsight.restore(stored, sources)
        # Saved without replay, it gathers `warmup_steps` again before the next update.
        self._clock.assign([clock, emptied if len(self.buffer) else steps])
