"""Environments written in TensorFlow: the base class, and its forms for training and scoring."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np
import tensorflow as tf

from tfagents_lite.envs.pools import EnvPool, Reply, as_batch
from tfagents_lite.errors import EnvError, SpaceError
from tfagents_lite.heads import split_action
from tfagents_lite.ops import Tensors, fold_key, stream_key
from tfagents_lite.spaces.fields import MaskField
from tfagents_lite.spaces.task import Task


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


class FlatStep(NamedTuple):
    """One step of every env. `final` is the observation before any reset. Flags are float32."""

    observation: Tensors
    final: Tensors
    reward: tf.Tensor
    terminated: tf.Tensor
    ended: tf.Tensor
    columns: Tensors = {}  # noqa: RUF012 - a tuple's field is never changed


def unpack(task: Task, size: int, packed: tf.Tensor) -> Tensors:
    """The fields of `size` envs, from a vector that is laid out as `Envs.packed` is."""
    fields, start = {}, 0
    for dtype in map(np.dtype, (np.float64, np.float32, np.uint8)):
        if group := [field for field in task.fields if field.dtype == dtype]:
            sizes = [size * field.size for field in group]
            words = -(-sum(sizes) * dtype.itemsize // 4)
            vector = packed if words == packed.shape[0] else packed[start : start + words]
            start += words
            if dtype != np.float32:
                vector = tf.reshape(vector, [-1, 2]) if dtype == np.float64 else vector
                vector = tf.reshape(tf.bitcast(vector, dtype), [-1])
            sizes += [spare] if (spare := vector.shape[0] - sum(sizes)) else []
            for field, part in zip(group, tf.split(vector, sizes), strict=False):
                fields[field.name] = tf.reshape(part, [size, *field.shape])
    return {field.name: fields[field.name] for field in task.fields}


class FlatEnvironment:
    """A TensorFlow env whose observations are a task's flat fields, with frames stacked."""

    def __init__(self, env: Environment, task: Task) -> None:
        self.env, self._task = env, task
        self._stacked = [field.name for field in task.inputs if field.stack > 1]

    def _flatten(self, observation: Any) -> Tensors:
        fields = {}
        for field in self._task.fields:
            try:
                value = field.find(observation)
                if isinstance(field, MaskField) and (pieces := field.pieces(value)):
                    rows = [tf.reshape(x, [self.env.num_envs, -1]) for x in pieces]
                    value = tf.concat([tf.cast(x, field.dtype) for x in rows], axis=1)
            except SpaceError as error:
                raise EnvError(f"In {type(self.env).__name__}.observe, {error}.") from None
            fields[field.name] = self._shaped(
                field.label, tf.cast(value, field.dtype), field.frame_shape
            )
        return fields

    def _shaped(self, label: str, value: tf.Tensor, shape: tuple[int, ...] = ()) -> tf.Tensor:
        expected = (self.env.num_envs, *shape)
        if not value.shape.is_compatible_with(expected):
            raise EnvError(
                f"{type(self.env).__name__} gives {label} the shape {value.shape}, "
                f"not {expected}. The first axis is num_envs."
            )
        return value if value.shape.is_fully_defined() else tf.ensure_shape(value, expected)

    def _for_env(self, action: tf.Tensor) -> Any:
        actions = self._task.actions
        if actions.nesting is None:
            return tf.cast(action, actions.dtype)
        named, parts = split_action(actions, action), actions.nesting.parts
        return actions.nesting.nest({x.name: tf.cast(named[x.name], x.space.dtype) for x in parts})

    def _start_stacks(self, fields: Tensors) -> Tensors:
        depth = self._task.frame_stack
        return fields | {name: tf.stack([fields[name]] * depth, axis=1) for name in self._stacked}

    def reset(self, key: tf.Tensor) -> tuple[Any, Tensors]:
        state, observation = self.env.reset(key)
        return state, self._start_stacks(self._flatten(observation))

    def step(
        self, state: Any, observation: Tensors, action: tf.Tensor, key: tf.Tensor
    ) -> tuple[Any, FlatStep]:
        state, outcome = self.env.step(state, self._for_env(action), key)
        reward, terminated, truncated = (
            self._shaped(name, tf.cast(getattr(outcome, name), tf.float32))
            for name in ("reward", "terminated", "truncated")
        )
        ended = tf.maximum(terminated, truncated)
        following = self._start_stacks(self._flatten(outcome.observation))
        final = self._flatten(outcome.final_observation)
        for name in self._stacked:
            final[name] = tf.concat([observation[name][:, 1:], final[name][:, None]], axis=1)
            following[name] = where_rows(ended > 0, following[name], final[name])
        return state, FlatStep(following, final, reward, terminated, ended)

    def is_valid(self, fields: Tensors, terminal: tf.Tensor | None = None) -> tf.Tensor:
        """Whether `Task.fault` would find nothing, for fields with any leading axes."""
        checks = [tf.constant(True)]
        for field in self._task.fields:
            if field.categories is not None:
                index = tf.cast(fields[field.name], tf.float32) - field.categories[0]
                checks.append(tf.reduce_all((index >= 0) & (index < field.categories[1])))
            elif field.dtype.kind == "f":
                rounded = tf.cast(fields[field.name], tf.float32)
                checks.append(tf.reduce_all(tf.math.is_finite(rounded)))
        mask = self._task.mask
        if mask is not None and self._task.masked:
            for part in tf.split(fields[mask.name], mask.counts.tolist(), axis=-1):
                legal = tf.reduce_any(part > 0, axis=-1)
                checks.append(tf.reduce_all(legal if terminal is None else legal | (terminal > 0)))
        return tf.reduce_all(checks)


class TensorPool(EnvPool):
    """A TensorFlow env that is stepped from Python, as evaluation does."""

    lockstep = True

    def __init__(self, env: Environment) -> None:
        self._env, self.size = env, env.num_envs
        self._step: Any = None
        self._state: Any = None
        self._observation: Any = None

    def _row(self, batch: Any, row: int) -> Any:
        if isinstance(batch, np.ndarray):
            return batch[row]
        return tf.nest.map_structure(lambda values: values[row], batch)

    def _advance(self, state: Any, action: tf.Tensor, key: tf.Tensor) -> Any:
        return self._env.step(state, action, key), key + [0, 1]

    def start(self, seeds: Sequence[int]) -> list[Reply]:
        self._key = stream_key(seeds[0], "step", 0)
        self._state, observation = self._env.reset(stream_key(seeds[0], "start", 0))
        self._observation = tf.nest.map_structure(np.asarray, observation)
        return self.reset(range(self.size), seeds)

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> list[Reply]:
        return [(self._row(self._observation, row), {}) for row in rows]

    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> Iterator[Reply]:
        action = tf.nest.map_structure(tf.constant, as_batch(self._env.action_space, actions))
        if self._step is None:
            traced = tf.function(self._advance, autograph=False)
            self._step = traced.get_concrete_function(self._state, action, self._key)
        (self._state, outcome), self._key = self._step(self._state, action, self._key)
        outcome = tf.nest.map_structure(lambda tensor: tensor.numpy(), outcome)
        self._observation = outcome.observation
        signals = (outcome.reward.tolist(), outcome.terminated.tolist(), outcome.truncated.tolist())
        for row, signal in enumerate(zip(*signals, strict=True)):
            yield self._row(outcome.final_observation, row), *signal, {}
