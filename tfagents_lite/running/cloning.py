"""Behaviour cloning: its loss, its own updates, and its fading part in a later `fit`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.experience import Experience, Replay
from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.experience.replay import BatchShape, ReplayBatch, Sampler
from tfagents_lite.experience.transfer import (
    add_logged,
    buffer_state,
    log_capacity,
    log_layout,
    restore_buffer,
)
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.heads import QValues
from tfagents_lite.learner import Learner, Penalty
from tfagents_lite.ops import stream_key
from tfagents_lite.optimizers import KerasSchedule, Optimizers, safe_step
from tfagents_lite.policy import Actor
from tfagents_lite.settings import GradientSettings
from tfagents_lite.state import StateDict, Stored, as_array, prefixed
from tfagents_lite.values import means

_HELD_OUT_ROWS = 4096
# Demonstrations go into checkpoints, so only this much of them is kept.
_DEMONSTRATION_BYTES = 2**25
# Over `cloning_steps`, the cloning loss's weight falls geometrically between these.
_FIRST_WEIGHT, _LAST_WEIGHT = 10.0, 0.01
# A Q-network needs more: its first TD errors are far larger than the gaps between its actions.
_Q_NETWORK_FACTOR = 100.0


class RewardSizes(NamedTuple):
    """The size of a typical reward and of a typical discounted return, in the env's units.

    Both are 0 for a log without rewards.
    """

    reward: Any
    value: Any


def cloning_sampler(experience: Experience[GradientSettings]) -> Sampler:
    settings, policy = experience.settings, experience.policy
    rows = settings.rows_per_update()
    shape = BatchShape(rows, 1, experience.tunables.gamma)
    if policy.memory:
        length = settings.steps_per_sequence()
        shape = shape._replace(length=length, burn_in=getattr(settings, "burn_in", length))
    return Sampler(policy, shape, tf.identity)


def _scaled(experience: Experience[GradientSettings], size: Any) -> tf.Tensor:
    """A reward or a return as the critic sees it, or 1 if the log has no rewards."""
    size = tf.cast(size, tf.float32)
    return tf.where(size > 0, size / experience.scale_reward.unscaled(tf.constant(1.0)), 1.0)


def cloning_loss(
    experience: Experience[GradientSettings], batch: ReplayBatch, sizes: RewardSizes, training: bool
) -> list[Any]:
    """The mean loss of the policy's best actions, and that of its spread."""
    policy = experience.policy
    features = policy.encoder(batch.observation, training=training)
    output = tf.cast(policy.network(features, training=training), tf.float32)
    unit = _scaled(experience, sizes.reward)
    losses = (
        policy.head.imitation_loss(output, batch.action_mask, batch.action, unit),
        policy.head.spread_loss(output, batch.action),
    )
    return [tf.reduce_mean(batch.weight * loss) for loss in losses]


def cloning_weight(experience: Experience[GradientSettings], sizes: RewardSizes) -> Any:
    """The factor that puts `cloning_loss` on the scale of the agent's own loss."""
    if isinstance(experience.policy.head, QValues):
        return tf.square(_scaled(experience, sizes.reward))  # Its loss is a squared error.
    # A replay agent's actor loss is a value. Advantages have no unit.
    return _scaled(experience, sizes.value) if isinstance(experience, Replay) else 1.0


class Imitation:
    """Behaviour cloning. It has its own optimizer, so that the agent's keep no state from it."""

    def __init__(
        self,
        learner: Learner,
        experience: Experience[GradientSettings],
        agent_optimizer: Callable[[], keras.Optimizer],
    ) -> None:
        """Its learning rate follows that of `agent_optimizer()`."""
        self._learner, self._experience, self._policy = learner, experience, experience.policy
        self._settings, self._agent_optimizer = experience.settings, agent_optimizer
        self._optimizers = Optimizers(self._settings.optimizer, self._settings.rates())
        self._held: dict[str, Any] = {}
        self._saved: dict[str, np.ndarray] = {}
        self._own_schedule = isinstance(self._settings.learning_rate, KerasSchedule)

    def prepare(self) -> None:
        """Make the optimizer, or make it anew if weights were frozen."""
        if not self._held:
            made = self._optimizers.make([self._policy], None if self._own_schedule else 1.0)
            self._held["optimizer"] = made
            if [x.shape for x in self._saved.values()] == [tuple(x.shape) for x in made.variables]:
                for variable, value in zip(made.variables, self._saved.values(), strict=True):
                    variable.assign(value)
        self._optimizers.renew(self._held)
        self._learner.programs.know("imitation", self._optimizers.variables())

    def refuse_zero_rate(self) -> None:
        learner = self._learner
        step = learner.timeline_step
        if self._own_schedule:  # It counts this optimizer's updates.
            with learner.placement.scope():
                self.prepare()
            self._optimizers.refuse_zero_rates(step)
        else:
            learner.optimizers.refuse_zero_rates(step, only=self._agent_optimizer())

    def update(self, buffer: Buffer, sizes: RewardSizes) -> None:
        learner, optimizer = self._learner, self._held["optimizer"]
        key = learner.key("imitate", learner.offline_updates)
        batch = cloning_sampler(self._experience).draw(buffer, key).batch

        def step(batch: ReplayBatch) -> None:
            def loss() -> tuple[tf.Tensor, tf.Tensor]:
                best, spread = cloning_loss(self._experience, batch, sizes, True)
                return best + spread, best

            limit = learner.tunables.max_gradient_norm
            (_, best), norm, finite = safe_step(loss, [self._policy], optimizer, limit)
            learner.metrics.add_update(
                finite, {"loss/imitation": best, "train/gradient_norm": norm}
            )

        def placed(batch: ReplayBatch) -> None:
            if not self._own_schedule:
                # Schedules and Keras's callbacks move the rate of the agent's optimizer.
                learner.optimizers.apply_schedules(learner.steps + learner.offline_updates)
                optimizer.learning_rate.assign(self._agent_optimizer().learning_rate)
            learner.placement.per_replica(step, batch)

        learner.programs.update_program("imitate", placed)(batch)

    def held_out_loss(self, buffer: Buffer, sizes: RewardSizes) -> dict[str, float]:
        """The cloning loss on held-out rows, which are the same each time."""
        sampler = cloning_sampler(self._experience)

        def loss(draw: tf.Tensor) -> tf.Tensor:
            batch = sampler.draw(buffer, stream_key(0, "held out", draw)).batch
            return cloning_loss(self._experience, batch, sizes, False)[0]

        draws = -(-min(_HELD_OUT_ROWS, 4 * len(buffer)) // sampler.sizes.rows)
        with self._learner.placement.scope():
            program = self._learner.programs.get("held_out", loss, None)
            total = sum(float(program(tf.constant(draw, tf.int64))) for draw in range(draws))
        return means({"loss/held_out": (total, draws)})

    def use_averages(self) -> None:
        with self._learner.placement.scope():
            if self._optimizers.use_averages():
                self._learner.targets.copy()

    def state(self) -> StateDict:
        arrays = self._held["optimizer"].variables if self._held else self._saved.values()
        return prefixed("offline/optimizer", {str(i): as_array(x) for i, x in enumerate(arrays)})

    def restore(self, stored: Stored) -> None:
        if "optimizer" not in stored.changed:
            self._saved = stored.under("offline/optimizer").arrays()


class Demonstrations:
    """Lets `fit` keep cloning after `imitate`, with a falling weight, while the critic learns."""

    def __init__(
        self, learner: Learner, actor: Actor, experience: Experience[GradientSettings]
    ) -> None:
        self._learner, self._actor, self._experience = learner, actor, experience
        self._settings = experience.settings
        self._buffer: Buffer | None = None
        self._began, self._sizes = 0, RewardSizes(1.0, 1.0)

    def _allocate(self, capacity: int) -> Buffer:
        layout = log_layout(self._actor, capacity)
        self._buffer = self._learner.placement.unreplicated(lambda: Buffer(layout))
        self._learner.programs.know("demonstrations", self._buffer.variables)
        return self._buffer

    def keep(self, steps: Transitions, rows: np.ndarray, sizes: RewardSizes) -> None:
        fitting = int(_DEMONSTRATION_BYTES / log_layout(self._actor, 1000).bytes * 1000)
        rows = rows[: max(fitting, 1)]
        add_logged(self._allocate(log_capacity(steps, rows)), steps, self._actor.policy, rows)
        self._sizes = sizes

    def begin(self) -> None:
        self._began = int(self._learner.steps.numpy())

    @property
    def constants(self) -> tuple[Any, ...]:
        """What `penalty` puts into a trace, beside the settings."""
        return self._began, self._sizes

    def steps_left(self) -> int:
        if self._buffer is None:
            return 0
        left = self._began + self._settings.cloning_steps - self._learner.steps.numpy()
        return max(int(left), 0)

    def penalty(self, _: object) -> Penalty:
        """The cloning loss on a batch of the demonstrations, whatever the update's own batch."""
        learner, experience = self._learner, self._experience
        assert self._buffer is not None
        key = learner.key("demonstrations", learner.updates)
        batch = cloning_sampler(experience).draw(self._buffer, key).batch
        done = tf.cast(learner.steps - self._began, tf.float32) / self._settings.cloning_steps
        weight = _FIRST_WEIGHT * tf.pow(_LAST_WEIGHT / _FIRST_WEIGHT, done)
        weight *= _Q_NETWORK_FACTOR if isinstance(experience.policy.head, QValues) else 1.0
        return Penalty(
            experience.policy,
            lambda: cloning_loss(experience, batch, self._sizes, False)[0],
            weight * cloning_weight(experience, self._sizes),
        )

    def state(self) -> StateDict:
        if self._buffer is None or not self.steps_left():
            return {}
        facts = np.array([self._buffer.layout.rows, self._began, *self._sizes], np.float64)
        return {"running/cloning": facts} | prefixed(
            "replay/demonstrations", buffer_state(self._buffer)
        )

    def restore(self, stored: Stored) -> None:
        if steps := stored.under("replay/demonstrations"):
            capacity, began, *sizes = stored["running/cloning"].tolist()
            self._began, self._sizes = int(began), RewardSizes(*sizes)
            buffer = self._allocate(int(capacity))
            restore_buffer(buffer, steps, buffer.layout)
