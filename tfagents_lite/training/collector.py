"""Collecting one rollout, as tensor code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.envs.tensors import Tensors
from tfagents_lite.ops.keys import fold_key, stream_key
from tfagents_lite.replay.rollout import Rollout
from tfagents_lite.training.sources import HostSource, TensorSource

# (observation, noise, first, step, key) to (action, the env's action, noise)
Explore = Callable[..., tuple[tf.Tensor, tf.Tensor, Any]]


class Carry(NamedTuple):
    """What one step hands to the next."""

    env: Any
    observation: Tensors
    first: tf.Tensor
    noise: Any


class Collector:
    def __init__(
        self, source: TensorSource | HostSource, start: Carry, action: tf.TensorSpec, length: int, seed: int
    ) -> None:
        self.source, self.length, self._seed = source, length, seed
        self.num_envs = start.first.shape[0]
        self._action = tf.TensorSpec((self.num_envs, *action.shape), action.dtype)
        self.carry: Carry = tf.nest.map_structure(lambda x: tf.Variable(x, trainable=False), start)

    def keep(self, carry: Carry) -> None:
        tf.nest.map_structure(lambda variable, x: variable.assign(x), self.carry, carry)

    def collect(self, explore: Explore, step: tf.Tensor) -> tuple[Rollout, Carry]:
        """The rollout that starts at `step`. No variable changes until `keep`."""

        def advance(carry: Carry, step: tf.Tensor, key: tf.Tensor) -> tuple[Carry, Rollout]:
            action, sent, noise = explore(carry.observation, carry.noise, carry.first, step, key)
            env, result = self.source.step(carry.env, carry.observation, sent, fold_key(key, "env"))
            row = Rollout(
                carry.observation, action, result.reward, result.terminated, result.final, carry.first
            )
            return Carry(env, result.observation, result.ended, noise), row

        carry = tf.nest.map_structure(tf.convert_to_tensor, self.carry)
        key = stream_key(self._seed, "collect", step)
        stride = tf.constant([0, self.num_envs])
        if self.length == 1 or tf.executing_eagerly():
            rows = []
            for index in range(self.length):
                offset = index * self.num_envs
                carry, row = advance(carry, *((step + offset, key + [0, offset]) if index else (step, key)))  # noqa: RUF005
                rows.append(row)
            return tf.nest.map_structure(lambda *xs: tf.stack(xs), *rows), carry

        def body(index: tf.Tensor, step: Any, key: Any, carry: Carry, arrays: Rollout) -> Any:
            carry, row = advance(carry, step, key)
            arrays = tf.nest.map_structure(lambda array, x: array.write(index, x), arrays, row)
            return index + 1, step + self.num_envs, key + stride, carry, arrays

        flag = carry.first
        example = Rollout(carry.observation, self._action, flag, flag, carry.observation, flag)
        arrays = tf.nest.map_structure(
            lambda x: tf.TensorArray(x.dtype, self.length, element_shape=x.shape), example
        )
        *_, carry, arrays = tf.while_loop(
            lambda index, *_: index < self.length,
            body,
            (tf.constant(0), step, key, carry, arrays),
            parallel_iterations=1,
        )
        return tf.nest.map_structure(lambda array: array.stack(), arrays), carry
