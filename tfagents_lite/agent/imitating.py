"""Behaviour cloning."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.agent import logs
from tfagents_lite.compute import metrics
from tfagents_lite.compute.placement import Jit
from tfagents_lite.experience import Experience
from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.learning import gradients
from tfagents_lite.learning.learner import Learner
from tfagents_lite.learning.optimizers import Optimizers
from tfagents_lite.ops import stream_key
from tfagents_lite.settings import KerasSchedule
from tfagents_lite.state import State, Stored, as_array, prefixed

_HELD_OUT_ROWS = 4096


class Imitation:
    """Has an optimizer of its own, so that the agent's start afresh on their own losses."""

    def __init__(self, learner: Learner, experience: Experience) -> None:
        self._learner, self._experience, self._policy = learner, experience, experience.policy
        self._optimizers = Optimizers(learner.settings)
        self._held: dict[str, Any] = {}
        self._saved: dict[str, np.ndarray] = {}
        self._own_schedule = isinstance(learner.settings.learning_rate, KerasSchedule)

    def prepare(self) -> None:
        """Make the optimizer, or make it anew if weights were frozen."""
        if not self._held:
            made = self._optimizers.make([self._policy], None if self._own_schedule else 1.0)
            self._held["optimizer"] = made
            if [x.shape for x in self._saved.values()] == [tuple(x.shape) for x in made.variables]:
                for variable, value in zip(made.variables, self._saved.values(), strict=True):
                    variable.assign(value)
        self._optimizers.renew(self._held)

    def refuse_spent_schedule(self) -> None:
        learner = self._learner
        step = learner.algorithm.timeline_step
        if self._own_schedule:  # It counts this optimizer's updates.
            with learner.placement.scope():
                self.prepare()
            self._optimizers.refuse_spent_schedules(step)
        else:
            learner.optimizers.refuse_spent_schedules(step, only=learner.algorithm.optimizer)

    def update(self, buffer: Buffer, units: logs.Units) -> None:
        learner, optimizer = self._learner, self._held["optimizer"]
        key = stream_key(learner.seed, "imitate", learner.offline_updates)
        batch = logs.cloning_sampler(self._experience).draw(buffer, key).batch

        def step(batch: Any) -> None:
            def loss() -> tuple[tf.Tensor, tf.Tensor]:
                best, spread = logs.cloning_loss(self._experience, batch, units, True)
                return best + spread, best

            limit = learner.settings.max_gradient_norm
            (_, best), norm, finite = gradients.minimize(loss, [self._policy], optimizer, limit)
            learner.metrics.add_update(
                finite, {"loss/imitation": best, "train/gradient_norm": norm}
            )

        def placed(batch: Any) -> None:
            if not self._own_schedule:
                # Schedules and Keras's callbacks move the rate of the agent's optimizer.
                learner.optimizers.apply_schedules(learner.steps + learner.offline_updates)
                optimizer.learning_rate.assign(learner.algorithm.optimizer.learning_rate)
            learner.placement.per_replica(step, batch)

        if learner.runner.jit == Jit.UPDATE:
            placed = learner.runner.program("imitate", placed, Jit.UPDATE)
        placed(batch)

    def held_out_loss(self, buffer: Buffer, units: logs.Units) -> dict[str, float]:
        """On the same random rows each time."""
        sampler, runner = logs.cloning_sampler(self._experience), self._learner.runner

        def loss(draw: tf.Tensor) -> tf.Tensor:
            batch = sampler.draw(buffer, stream_key(0, "held out", draw)).batch
            return logs.cloning_loss(self._experience, batch, units, False)[0]

        draws = -(-min(_HELD_OUT_ROWS, 4 * len(buffer)) // sampler.sizes.rows)
        with self._learner.placement.scope():
            program = runner.program("held_out", loss, None)
            total = sum(float(program(tf.constant(draw, tf.int64))) for draw in range(draws))
        return metrics.means({"loss/held_out": (total, draws)})

    def use_averages(self) -> None:
        with self._learner.placement.scope():
            if self._optimizers.use_averages():
                self._learner.targets.copy()

    def state(self) -> State:
        arrays = self._held["optimizer"].variables if self._held else self._saved.values()
        return prefixed("offline/optimizer", {str(i): as_array(x) for i, x in enumerate(arrays)})

    def restore(self, stored: Stored) -> None:
        if "optimizer" not in stored.changed:
            self._saved = stored.under("offline/optimizer").arrays()
