"""Agents that learn from a replay of past transitions."""

from typing import Annotated, Any, ClassVar, NamedTuple

import keras
import pydantic
import tensorflow as tf

from tfagents_lite.agent.gradient_agent import GradientAgent
from tfagents_lite.compute.compiling import repeat
from tfagents_lite.compute.memory import free_bytes
from tfagents_lite.compute.placement import HOST, Jit
from tfagents_lite.errors import CapacityError, UsageError
from tfagents_lite.experience import carrying
from tfagents_lite.experience.buffer import Layout, Replay
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.networks import models
from tfagents_lite.networks.models import Recipe
from tfagents_lite.ops.keys import stream_key
from tfagents_lite.schedules import value_at
from tfagents_lite.settings import Converted, Free, GradientSettings, ScheduledFraction
from tfagents_lite.state import State, Stored, prefixed
from tfagents_lite.values import Count, Flag, Fraction, Whole

# Beyond this a replay stays in host memory, and leaves the accelerator's to the networks.
_LARGEST_ON_DEVICE = 2**30


class ReplayBatch(NamedTuple):
    """Transitions from replay. Observations are preprocessed, ready for the encoder.

    `reward` sums up to `n_step` steps, and `discount` is the factor for the value of
    `next_observation`: zero after a termination. `weight` corrects for priorities.
    """

    observation: Any
    action: tf.Tensor
    reward: tf.Tensor
    discount: tf.Tensor
    next_observation: Any
    weight: tf.Tensor
    action_mask: tf.Tensor | None
    next_action_mask: tf.Tensor | None


class ReplaySettings(GradientSettings):
    batch_size: Free[Count] = 64
    replay_capacity: Converted[Count] = 100_000
    warmup_steps: Free[Whole] = 1000
    updates_per_rollout: Free[Count] = 1
    n_step: Free[Annotated[Count, pydantic.Field(le=100)]] = 3
    prioritized: Converted[Flag] = False
    priority_exponent: Converted[Fraction] = 0.6
    importance_exponent: Free[ScheduledFraction] = 0.5
    tau: Free[Fraction] = 0.005
    max_staleness: Free[Whole] = 8


class ReplayAgent(GradientAgent):
    Settings: ClassVar[type[ReplaySettings]] = ReplaySettings
    _off_policy = True

    def _prepare(self) -> None:
        super()._prepare()
        settings = self.settings
        self._placement.require_even_split("batch_size", settings.batch_size)
        layout = Layout(self._task, self._action_spec, dict(settings))
        self._replay_apart = self._placement.device != HOST and layout.bytes > _LARGEST_ON_DEVICE
        self._replay = self._once(("replay", layout.key), lambda: self._allocate(layout))
        # The steps that the targets' schedule has counted, and when replay was last empty.
        self._clock = self._placement.unreplicated(lambda: tf.Variable([0, 0], dtype=tf.int64))

    def _allocate(self, layout: Layout) -> Replay:
        settings = self.settings
        if layout.bytes > free_bytes() or layout.rows * layout.num_envs >= 2**30:
            raise CapacityError(
                f"A replay_capacity of {settings.replay_capacity:,} needs "
                f"{layout.bytes / 1e9:,.1f} GB, and {free_bytes() / 1e9:,.1f} GB are free. Lower "
                "it, or shrink the observations: bytes take a quarter of floats, and "
                "frame_stack shares frames."
            )
        return self._placement.unreplicated(
            lambda: Replay(layout), HOST if self._replay_apart else None
        )

    def _choose_jit(self) -> Jit:
        jit = super()._choose_jit()
        return min(jit, Jit.UPDATE) if self._replay_apart else jit

    def _target(self, name: str, model: keras.Layer, default: Recipe, inputs: Any) -> keras.Layer:
        """A target for the model of the setting `name`."""
        recipe = getattr(self.settings, name)
        chosen = default if recipe is None else recipe
        return self._once(f"target_{name}", lambda: models.target_of(name, model, chosen, inputs))

    def _follow(self) -> None:
        """Move every `target_x` attribute towards `x`, by `tau`."""
        held = vars(self)
        for name, target in held.items():
            model = held.get(name.removeprefix("target_"))
            if isinstance(target, keras.Layer) and model is not None and model is not target:
                models.follow(target, model, self.settings.tau)

    def _before_updates(self, before: tf.Tensor, after: tf.Tensor) -> None:
        """Called as the step count goes from `before` to `after`."""

    def _warming_up(self, step: tf.Tensor) -> tf.Tensor:
        return step < self.settings.warmup_steps

    def _store(self, rollout: Rollout) -> None:
        self._replay.add(rollout)
        self._preprocessor.adapt(self._preprocessor.moments(rollout.observation))
        self._scale_reward.adapt(rollout.reward, rollout.first)

    def _learn_from(self, rollout: Rollout) -> None:
        self._store(rollout)
        self._train(self.settings.updates_per_rollout, rollout.reward.shape.num_elements())

    def _train(self, updates: int, elapsed: Any) -> None:
        clock, emptied = tf.unstack(self._clock)
        self._clock.assign(tf.stack([clock + elapsed, emptied]))
        self._before_updates(clock, clock + elapsed)
        ready = self._steps - emptied >= max(self.settings.warmup_steps, 1)
        repeat(tf.where(ready, updates, 0), self._sample_and_update)

    def _sample_and_update(self) -> None:
        settings, policy = self.settings, self.policy
        key = stream_key(self._seed, "replay", self._updates)
        drawn = self._replay.sample(
            settings.batch_size, key, settings.n_step, settings.gamma, self._scale_reward
        )
        weight = tf.ones(settings.batch_size)
        if drawn.priority is not None:
            exponent = value_at(settings.importance_exponent, self._steps)
            weight = tf.pow(tf.reduce_min(drawn.priority) / drawn.priority, exponent)
        batch = ReplayBatch(
            self._preprocessor.apply(drawn.observation),
            drawn.action,
            drawn.reward,
            drawn.discount,
            self._preprocessor.apply(drawn.next_observation),
            weight,
            policy.mask_of(drawn.observation),
            policy.mask_of(drawn.next_observation),
        )
        results = self._step_once(batch)
        if drawn.priority is not None:
            if "td_error" not in results or results["td_error"].shape != weight.shape:
                raise UsageError("With priorities, train_step must return a td_error per sample.")
            self._replay.set_priorities(drawn.slot, results["td_error"])

    def _take(self, step: Rollout) -> None:
        def store(step: Rollout) -> None:
            self._steps.assign_add(1)
            self._store(step)

        with self._placement.scope():
            self._program("store", store, Jit.LEARNING)(tf.nest.map_structure(tf.constant, step))

    def _update_on_request(self) -> None:
        def update() -> None:
            # An update with no new step counts as one, so that targets also move on old data.
            self._train(1, tf.maximum(self._steps - self._clock[0], 1))

        self._program("update_once", update, Jit.LEARNING)()

    def _state(self, replay: bool) -> State:
        stored = carrying.state_of(self._replay) if replay else {}
        return super()._state(replay) | prefixed("replay", stored)

    def _restore(self, stored: Stored) -> None:
        super()._restore(stored)
        old = Layout(self._task, self._action_spec, stored.settings)
        carrying.restore(self._replay, stored.under("replay"), old)
        if not len(self._replay):
            # Saved without replay: gather `warmup_steps` again before the next update.
            self._clock.assign([self._clock.numpy()[0], self.steps])
