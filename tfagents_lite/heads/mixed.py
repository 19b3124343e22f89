"""Actions with both discrete and continuous parts, as two heads side by side."""

from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import keras
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.heads.continuous import Clipped, Gaussian
from tfagents_lite.heads.discrete import Categorical, Greedy
from tfagents_lite.heads.head import Head, distributions
from tfagents_lite.networks.builders import serializable
from tfagents_lite.spaces.actions import Actions, UnfitActionsError


@serializable
class GreedyClipped(Head):
    """`Greedy` for the discrete parts of a Dict or Tuple action, and `Clipped` for its Boxes.

    The agent holds such an action as floats: first the indices, then the continuous values.
    """

    kinds: ClassVar[tuple[type[Head], type[Head]]] = (Greedy, Clipped)

    def __init__(self, action_space: gymnasium.Space) -> None:
        super().__init__(action_space)
        if self.actions.halves is None:
            raise UnfitActionsError(f"needs discrete and continuous parts, not {action_space}.")
        self.choices, self.levels = (
            kind(half.space) for kind, half in zip(self.kinds, self.actions.halves, strict=True)
        )
        self.size = self.choices.size + self.levels.size

    def build(self, add_weight: Callable[..., keras.Variable], network_size: int) -> None:
        self.levels.build(add_weight, network_size - self.choices.size)

    def _halves(self, output: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.split(output, [self.choices.size, -1], axis=1))

    def _joined(self, choices: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.cast(choices, levels.dtype), levels], axis=1)

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        logits, means = self._halves(output)
        return self._joined(self.choices.best(logits, mask), self.levels.best(means))

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        logits, means = self._halves(output)
        return self.choices.details(logits, mask) | self.levels.details(means, None)

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        (logits, means), count = self._halves(output), self.choices.actions.size
        choices = self.choices.imitation_loss(logits, mask, action[:, :count], unit)
        return choices + self.levels.imitation_loss(means, None, action[:, count:], unit)

    def spread_loss(self, output: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        levels = action[:, self.choices.actions.size :]
        return self.levels.spread_loss(self._halves(output)[1], levels)

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        choices, levels = tf.split(action, [self.choices.actions.size, -1], axis=1)
        return self._joined(self.choices.to_env(choices), self.levels.to_env(levels))


@serializable
class CategoricalGaussian(GreedyClipped):
    """The joint distribution of `Categorical` discrete parts and `Gaussian` Boxes."""

    stochastic = True
    kinds = (Categorical, Gaussian)
    levels: Gaussian

    def start_stddev_at(self, stddev: float) -> None:
        """As `Gaussian.start_stddev_at`."""
        self.levels.start_stddev_at(stddev)

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        logits, means = self._halves(output)
        parts = [self.choices.distribution(logits, mask), self.levels.distribution(means)]
        return distributions().Blockwise(parts, dtype_override=tf.float32)

    def noise(self, shape: Any, key: tf.Tensor) -> Any:
        return self.choices.noise(shape, key), self.levels.noise(shape, ops.fold_key(key, "levels"))

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: Any) -> tf.Tensor:
        logits, means = self._halves(output)
        choices = self.choices.sample(logits, mask, noise[0])
        return self._joined(choices, self.levels.sample(means, None, noise[1]))


def for_space(action_space: gymnasium.Space, stochastic: bool) -> Head:
    """The head that fits any action space, with a distribution or without."""
    actions = Actions(action_space)
    both = CategoricalGaussian if stochastic else GreedyClipped
    return (both if actions.halves else both.kinds[not actions.discrete])(action_space)
