"""The base class of environments written in TensorFlow."""

import copy
from typing import Any, NamedTuple, Self

import gymnasium
import tensorflow as tf

from tfagents_lite.ops import fold_key


class State(NamedTuple):
    """All that a batch of envs remembers: the subclass's own state, and each episode's age."""

    own: Any
    elapsed: tf.Tensor


class TimeStep(NamedTuple):
    """The outcome of a step, with one row per env.

    Where an episode ended, `observation` starts the next one and `final_observation` is
    the last of the old one. Elsewhere the two are equal.
    """

    observation: Any
    reward: tf.Tensor
    terminated: tf.Tensor
    truncated: tf.Tensor
    final_observation: Any


def where_rows(condition: tf.Tensor, chosen: Any, other: Any) -> Any:
    def pick(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.reshape(condition, [-1] + [1] * (len(b.shape) - 1)), a, b)

    return tf.nest.map_structure(pick, chosen, other)


class Environment:
    """A batch of `num_envs` independent envs, as pure functions of tensors.

    A subclass sets the two spaces and writes `initial_state`, `advance` and `observe`. The
    state is a tensor or a nest of them, each with `num_envs` rows. `reset` and `step` add
    the time limit and start new episodes. An agent works on a copy with its own `num_envs`.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_episode_steps: int | None = None
    num_envs: int = 1

    def initial_state(self, key: tf.Tensor) -> Any:
        """The state at an episode's start. Pass `key` to `tf.random.stateless_*` ops."""
        raise NotImplementedError

    def advance(self, state: Any, action: tf.Tensor, key: tf.Tensor) -> tuple[Any, Any, Any]:
        """The next state, the reward, and whether that state is terminal."""
        raise NotImplementedError

    def observe(self, state: Any) -> Any:
        """What the agent sees of `state`, nested as `observation_space` is."""
        return state

    def batched(self, num_envs: int) -> Self:
        """A copy that runs `num_envs` envs."""
        other = copy.copy(self)
        other.num_envs = num_envs
        return other

    def reset(self, key: tf.Tensor) -> tuple[State, Any]:
        """Start every env. Returns the state and the observation."""
        own = self.initial_state(key)
        return State(own, tf.zeros(self.num_envs, tf.int32)), self.observe(own)

    def step(self, state: State, action: tf.Tensor, key: tf.Tensor) -> tuple[State, TimeStep]:
        """Step every env, and restart those whose episode ended."""
        reached, reward, terminated = self.advance(state.own, action, key)
        terminated = tf.cast(terminated, tf.bool)
        elapsed = state.elapsed + 1
        truncated = elapsed >= (self.max_episode_steps or tf.int32.max)
        ended = terminated | truncated
        own = where_rows(ended, self.initial_state(fold_key(key, "reset")), reached)
        outcome = TimeStep(
            self.observe(own),
            tf.cast(reward, tf.float32),
            terminated,
            truncated,
            self.observe(reached),
        )
        return State(own, tf.where(ended, 0, elapsed)), outcome
