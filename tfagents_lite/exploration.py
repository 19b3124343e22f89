"""The ways in which an agent strays from its best action while it trains."""

import math
from typing import Any

import tensorflow as tf

from tfagents_lite.errors import UsageError
from tfagents_lite.heads import Head, QValues
from tfagents_lite.schedules import Schedule, value_at

__all__ = ["ActionNoise", "EpsilonGreedy", "Exploration", "Sampling"]


class Exploration:
    """Chooses training's actions, as tensor code. Its randomness must all come from `draw`."""

    def initial_state(self, head: Head, envs: int) -> Any:
        """A nest of float32 `[envs, size]` zeros. Each episode starts from them again."""
        return ()

    def draw(self, head: Head, steps: tf.Tensor, key: tf.Tensor) -> Any:
        """A nest of `[time, envs, ...]` tensors, given each step's `[time, envs, 1]` count.

        Drawing for a whole rollout at once leaves few ops to run between env steps.
        """
        return ()

    def choose(
        self, head: Head, output: tf.Tensor, mask: tf.Tensor | None, state: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        """An action per env and the next state, from one step's `draws`. By default the best."""
        return head.best(output, mask), state

    def gauges(self, steps: int) -> dict[str, float]:
        """Values to log at the end of an epoch."""
        return {}


class EpsilonGreedy(Exploration):
    """Any legal action with chance `epsilon`, and always during the first `warmup_steps`."""

    def __init__(self, epsilon: float | Schedule, warmup_steps: int = 0) -> None:
        self.epsilon, self.warmup_steps = epsilon, warmup_steps

    def draw(self, head: Head, steps: tf.Tensor, key: tf.Tensor) -> Any:
        if not isinstance(head, QValues):
            raise UsageError("EpsilonGreedy needs a tfl.heads.QValues head.")
        epsilon = tf.where(steps < self.warmup_steps, 1.0, value_at(self.epsilon, steps))
        uniform = tf.random.stateless_uniform([*steps.shape[:2], 1 + head.count], key)
        coin, scores = tf.split(uniform, [1, head.count], axis=-1)
        return coin < epsilon, scores

    def choose(
        self, head: Any, output: tf.Tensor, mask: tf.Tensor | None, state: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        at_random, scores = draws
        return head.greedy(tf.where(at_random, scores, head.q_values(output)), mask), state

    def gauges(self, steps: int) -> dict[str, float]:
        epsilon = self.epsilon
        return {"train/epsilon": epsilon.at(steps) if isinstance(epsilon, Schedule) else epsilon}


def _uniform(normal: tf.Tensor) -> tf.Tensor:
    """Standard normal numbers as uniform ones from -1 to 1, which saves a second draw."""
    return tf.math.erf(normal * 0.5**0.5)


class ActionNoise(Exploration):
    """The best continuous action plus Gaussian noise, and uniform ones during `warmup_steps`.

    With `theta` it is Ornstein-Uhlenbeck noise, which loses that share of its value each step,
    and whose spread settles at `scale`.
    """

    def __init__(
        self, scale: float | Schedule, theta: float | None = None, warmup_steps: int = 0
    ) -> None:
        self.scale, self.theta, self.warmup_steps = scale, theta, warmup_steps

    def initial_state(self, head: Head, envs: int) -> Any:
        head.actions.require_bounded()
        return () if self.theta is None else tf.zeros((envs, head.actions.size))

    def draw(self, head: Head, steps: tf.Tensor, key: tf.Tensor) -> Any:
        normal = tf.random.stateless_normal([*steps.shape[:2], head.actions.size], key)
        return steps < self.warmup_steps, _uniform(normal), value_at(self.scale, steps) * normal

    def choose(
        self, head: Head, output: tf.Tensor, mask: tf.Tensor | None, state: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        warming_up, uniform, offset = draws
        if self.theta is not None:
            kept = 1.0 - self.theta
            offset = state = kept * state + math.sqrt(1.0 - kept**2) * offset
        action = tf.clip_by_value(head.best(output, mask) + offset, -1.0, 1.0)
        return tf.where(warming_up, uniform, action), state


class Sampling(Exploration):
    """A sample from a stochastic head, and uniform actions during `warmup_steps`."""

    def __init__(self, warmup_steps: int = 0) -> None:
        self.warmup_steps = warmup_steps

    def draw(self, head: Head, steps: tf.Tensor, key: tf.Tensor) -> Any:
        if self.warmup_steps and head.actions.halves:
            raise UsageError("Sampling has no warm-up for discrete and continuous parts together.")
        noise = head.noise(steps.shape[:2], key)
        return (noise, steps < self.warmup_steps) if self.warmup_steps else (noise,)

    def choose(
        self, head: Head, output: tf.Tensor, mask: tf.Tensor | None, state: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        if not self.warmup_steps:
            return head.sample(output, mask, draws[0]), state
        noise, warming_up = draws
        if head.actions.discrete:
            return head.sample(tf.where(warming_up, 0.0, output), mask, noise), state
        return tf.where(warming_up, _uniform(noise), head.sample(output, mask, noise)), state
