"""Holding a cloned policy to its demonstrations for a while, as `fit` goes on from it."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.agent import logs
from tfagents_lite.agent.logs import Units
from tfagents_lite.experience import Experience
from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.experience.transfer import (
    add_logged,
    buffer_state,
    log_capacity,
    log_layout,
    restore_buffer,
)
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.heads import QValues
from tfagents_lite.learning.learner import Learner, Penalty
from tfagents_lite.ops import stream_key
from tfagents_lite.policies.actor import Actor
from tfagents_lite.state import State, Stored, prefixed

# They go into checkpoints, so only this much of them is kept.
_MOST_BYTES = 2**25
# The cloning term's weight falls geometrically from the one to the other.
_FIRST_WEIGHT, _LAST_WEIGHT = 10.0, 0.01
# A Q-network is its own critic, and its first errors dwarf the gaps between its actions.
_FOR_VALUES = 100.0


class Demonstrations:
    """An untrained critic would pull the policy apart, so updates go on cloning, ever less."""

    def __init__(self, learner: Learner, actor: Actor, experience: Experience) -> None:
        self._learner, self._actor, self._experience = learner, actor, experience
        self._buffer: Buffer | None = None
        self._began, self._units = 0, Units(1.0, 1.0)

    def _allocate(self, capacity: int) -> Buffer:
        layout = log_layout(self._actor, capacity)
        self._buffer = self._learner.placement.unreplicated(lambda: Buffer(layout))
        return self._buffer

    def keep(self, steps: Transitions, rows: np.ndarray, units: Units) -> None:
        fitting = int(_MOST_BYTES / log_layout(self._actor, 1000).bytes * 1000)
        rows = rows[: max(fitting, 1)]
        add_logged(self._allocate(log_capacity(steps, rows)), steps, self._actor.policy, rows)
        self._units = units

    def begin(self) -> None:
        self._began = int(self._learner.steps.numpy())

    def steps_left(self) -> int:
        if self._buffer is None:
            return 0
        left = self._began + self._learner.settings.cloning_steps - self._learner.steps.numpy()
        return max(int(left), 0)

    def penalty(self, batch: Any) -> Penalty:
        learner, experience = self._learner, self._experience
        assert self._buffer is not None
        key = stream_key(learner.seed, "demonstrations", learner.updates)
        shown = logs.cloning_sampler(experience).draw(self._buffer, key).batch
        done = tf.cast(learner.steps - self._began, tf.float32) / learner.settings.cloning_steps
        weight = _FIRST_WEIGHT * tf.pow(_LAST_WEIGHT / _FIRST_WEIGHT, done)
        weight *= _FOR_VALUES if isinstance(experience.policy.head, QValues) else 1.0
        return Penalty(
            experience.policy,
            lambda: logs.cloning_loss(experience, shown, self._units, False)[0],
            weight * logs.cloning_weight(experience, self._units),
        )

    def state(self) -> State:
        if self._buffer is None or not self.steps_left():
            return {}
        facts = np.array([self._buffer.layout.rows, self._began, *self._units], np.float64)
        return {"running/cloning": facts} | prefixed(
            "replay/demonstrations", buffer_state(self._buffer)
        )

    def restore(self, stored: Stored) -> None:
        if steps := stored.under("replay/demonstrations"):
            capacity, began, *units = stored["running/cloning"].tolist()
            self._began, self._units = int(began), Units(*units)
            buffer = self._allocate(int(capacity))
            restore_buffer(buffer, steps, buffer.layout)
