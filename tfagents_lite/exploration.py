"""Explorations: how an agent chooses its actions while it trains."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.errors import UsageError
from tfagents_lite.heads import Head, QValues
from tfagents_lite.ops import fold_key
from tfagents_lite.schedules import Varying, number_at, value_at

__all__ = ["ActionNoise", "EpsilonGreedy", "Exploration", "InSomeEpisodes", "Sampling"]


class Exploration:
    """Chooses training's actions, as tensor code. Its randomness must all come from `draw`."""

    model: keras.Layer | None = None
    """With a network of its own, `choose` gets a pair: the policy's output, and this one's on the
    encoder's features. Keep it as an attribute of the agent too, so that it is saved."""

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

    def columns(self, state: Any) -> dict[str, tf.Tensor]:
        """Float32 rows to store with a step, from the state that `choose` returned.

        Start each name with `_`. A step that it did not choose, such as a dataset's, gets zeros.
        """
        return {}

    def gauges(self, steps: int) -> dict[str, float]:
        """Values to log at the end of an epoch."""
        return {}


class EpsilonGreedy(Exploration):
    """Any legal action in the share `epsilon` of steps, and always during `warmup_steps`.

    A random action is held for up to `longest_repeat` steps, n of them with a chance in
    proportion to 1/n (after Dabney et al., 2021). Single ones would mostly cancel out.
    """

    def __init__(self, epsilon: Varying, warmup_steps: int = 0, longest_repeat: int = 1) -> None:
        self.epsilon, self.warmup_steps = epsilon, warmup_steps
        self.longest_repeat = longest_repeat

    def initial_state(self, head: Head, envs: int) -> Any:
        """How many more steps the random scores are held, and those scores."""
        if self.longest_repeat == 1 or not isinstance(head, QValues):
            return ()
        return tf.zeros((envs, 1)), tf.zeros((envs, head.count))

    def draw(self, head: Head, steps: tf.Tensor, key: tf.Tensor) -> Any:
        if not isinstance(head, QValues):
            raise UsageError("EpsilonGreedy needs a tfl.heads.QValues head.")
        epsilon = tf.where(steps < self.warmup_steps, 1.0, value_at(self.epsilon, steps))
        uniform = tf.random.stateless_uniform([*steps.shape[:2], 1 + head.count], key)
        coin, scores = tf.split(uniform, [1, head.count], axis=-1)
        if self.longest_repeat == 1:
            return coin < epsilon, scores
        at_least = np.cumsum(1 / np.arange(self.longest_repeat, 0, -1))
        mean_length = float(self.longest_repeat / at_least[-1])
        # Longer runs start less often, so that epsilon stays the share of random steps.
        start = epsilon / (epsilon + mean_length * (1.0 - epsilon))
        reached = coin < start * (at_least / at_least[-1]).astype(np.float32)
        return tf.reduce_sum(tf.cast(reached, tf.float32), axis=-1, keepdims=True), scores

    def choose(
        self, head: Head, output: tf.Tensor, mask: tf.Tensor | None, state: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        assert isinstance(head, QValues)
        at_random, scores = draws
        if self.longest_repeat > 1:
            left, scores = (tf.where(state[0] > 0, *x) for x in zip(state, draws, strict=True))
            at_random, state = left > 0, (tf.maximum(left - 1.0, 0.0), scores)
        return head.greedy(tf.where(at_random, scores, head.q_values(output)), mask), state

    def gauges(self, steps: int) -> dict[str, float]:
        return {"train/epsilon": number_at(self.epsilon, steps)}


def _uniform(normal: tf.Tensor) -> tf.Tensor:
    """Standard normal numbers as uniform ones from -1 to 1, which saves a second draw."""
    return tf.math.erf(normal * 0.5**0.5)


def _drift(state: tf.Tensor, normal: tf.Tensor, theta: Any) -> tf.Tensor:
    """One step of Ornstein-Uhlenbeck noise, whose spread settles at that of `normal`."""
    kept = 1.0 - theta
    return kept * state + tf.sqrt(1.0 - kept * kept) * normal


def _is_one(value: Any) -> bool:
    """Whether it is the number 1. A variable may hold something else later."""
    return not tf.is_tensor(value) and value == 1


class ActionNoise(Exploration):
    """The best continuous action plus Gaussian noise, and uniform ones during `warmup_steps`.

    With `theta` it is Ornstein-Uhlenbeck noise, which loses that share of its value each step,
    and whose spread settles at `scale`.
    """

    def __init__(self, scale: Varying, theta: Any = None, warmup_steps: int = 0) -> None:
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
            offset = state = _drift(state, offset, self.theta)
        action = tf.clip_by_value(head.best(output, mask) + offset, -1.0, 1.0)
        return tf.where(warming_up, uniform, action), state


class Sampling(Exploration):
    """A sample from a stochastic head, and uniform actions during `warmup_steps`.

    With a `theta` below 1 the noise of a continuous head drifts, as in `ActionNoise`, which only
    an algorithm that learns off-policy can bear. `None` chooses it by the action's size.
    After the warm-up it drifts only in the share `drift_share` of episodes, since a lasting push
    finds far goals, but topples whatever must be balanced.
    """

    def __init__(self, warmup_steps: int = 0, theta: Any = 1.0, drift_share: Any = 1.0) -> None:
        self.warmup_steps, self.theta, self.drift_share = warmup_steps, theta, drift_share

    def _theta(self, head: Head) -> Any:
        # One motor needs a lasting push to explore, but lasting pushes on many topple a robot.
        return min(0.05 * head.actions.size**2, 1.0) if self.theta is None else self.theta

    def initial_state(self, head: Head, envs: int) -> Any:
        if _is_one(self._theta(head)):
            return ()
        head.actions.require_continuous()
        # The drifting noise, and 1 or -1 once it is decided whether this episode uses it.
        drift = tf.zeros((envs, head.actions.size))
        return drift if _is_one(self.drift_share) else (drift, tf.zeros((envs, 1)))

    def draw(self, head: Head, steps: tf.Tensor, key: tf.Tensor) -> Any:
        if self.warmup_steps and head.actions.halves:
            raise UsageError("Sampling has no warm-up for discrete and continuous parts together.")
        draws = [head.noise(steps.shape[:2], key)]
        if not (_is_one(self._theta(head)) or _is_one(self.drift_share)):
            coin = tf.random.stateless_uniform(steps.shape, fold_key(key, "drift"))
            draws.append(
                tf.where((coin < self.drift_share) | (steps < self.warmup_steps), 1.0, -1.0)
            )
        return (*draws, steps < self.warmup_steps) if self.warmup_steps else tuple(draws)

    def choose(
        self, head: Head, output: tf.Tensor, mask: tf.Tensor | None, state: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        noise, warming_up = draws[0], draws[-1]
        drifts = not _is_one(theta := self._theta(head))
        if drifts and _is_one(self.drift_share):
            noise = state = _drift(state, noise, theta)
        elif drifts:
            state = (
                _drift(state[0], noise, theta),
                tf.where(tf.equal(state[1], 0), draws[1], state[1]),
            )
            noise = tf.where(state[1] > 0, state[0], noise)
        if not self.warmup_steps:
            return head.sample(output, mask, noise), state
        if head.actions.discrete:
            return head.sample(tf.where(warming_up, 0.0, output), mask, noise), state
        return tf.where(warming_up, _uniform(noise), head.sample(output, mask, noise)), state


class InSomeEpisodes(Exploration):
    """The `usual` exploration, but with `special` actions throughout a `share` of the episodes.

    A subclass writes `special`. None is special that begins during `warmup_steps`.
    """

    def __init__(self, usual: Exploration, share: float, warmup_steps: int = 0) -> None:
        self.usual, self.share, self.warmup_steps = usual, share, warmup_steps

    def special(self, head: Head, output: Any, mask: tf.Tensor | None, luck: tf.Tensor) -> Any:
        """An action per env, and the luck that is left.

        `luck` is `[envs, 1]`, and starts an episode between 0 and 1. Below 0 the usual takes over.
        """
        raise NotImplementedError

    def initial_state(self, head: Head, envs: int) -> Any:
        """The usual one's, and the episode's luck once it is drawn: above 0 if it is special."""
        return self.usual.initial_state(head, envs), tf.zeros((envs, 1))

    def draw(self, head: Head, steps: tf.Tensor, key: tf.Tensor) -> Any:
        luck = 1 - tf.random.stateless_uniform(steps.shape, fold_key(key, "luck")) / self.share
        chosen = (luck > 0) & (steps >= self.warmup_steps)
        return self.usual.draw(head, steps, key), tf.where(chosen, luck, -1.0)

    def choose(
        self, head: Head, output: Any, mask: tf.Tensor | None, state: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        luck = tf.where(tf.equal(state[1], 0), draws[1], state[1])
        own = output if self.model is None else output[0]
        action, usual = self.usual.choose(head, own, mask, state[0], draws[0])
        special, left = self.special(head, output, mask, luck)
        action = tf.where((luck[:, 0] if len(action.shape) == 1 else luck) > 0, special, action)
        return action, (usual, tf.where((luck > 0) & (left > 0), left, -1.0))

    def columns(self, state: Any) -> dict[str, tf.Tensor]:
        return self.usual.columns(state[0])

    def gauges(self, steps: int) -> dict[str, float]:
        return self.usual.gauges(steps)
