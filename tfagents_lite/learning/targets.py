"""Moving target networks towards the networks that they follow."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compute.placement import Placement
from tfagents_lite.errors import UsageError
from tfagents_lite.networks import move_target


class Targets:
    """Those from `make_target`, and every attribute `target_x` beside an attribute `x`."""

    def __init__(self, placement: Placement, attributes: Callable[[], dict[str, Any]]) -> None:
        self._placement, self._attributes = placement, attributes
        self.made: list[tuple[keras.Layer, keras.Layer]] = []
        self.rate: float | None = None
        self.every_steps: int | None = None
        self.every_updates: int | None = None

    def _pairs(self) -> list[tuple[keras.Layer, keras.Layer]]:
        held = self._attributes()
        pairs = {id(target): (target, model) for target, model in self.made}
        for name, target in held.items():
            model = held.get(name.removeprefix("target_"))
            if isinstance(target, keras.Layer) and model is not None and model is not target:
                pairs[id(target)] = target, model
        return list(pairs.values())

    def require_schedule(self) -> None:
        if self.made and self.rate is None:
            raise UsageError("build made a target that would never move. Call schedule_targets.")

    def _move(self) -> None:
        for target, model in self._pairs():
            move_target(target, model, self.rate or 0.0)

    def copy(self) -> None:
        """Make each target equal to its network."""
        for target, model in self._pairs():
            move_target(target, model, 1.0)

    def after_steps(self, before: tf.Tensor, after: tf.Tensor) -> None:
        if self.every_steps == 1:
            self._move()
        elif self.every_steps and self._pairs():
            self._placement.when(after // self.every_steps > before // self.every_steps, self._move)

    def after_update(self, updates: tf.Variable) -> None:
        if self.every_updates == 1:
            self._move()
        elif self.every_updates:
            self._placement.when(tf.equal(updates % self.every_updates, 0), self._move)
