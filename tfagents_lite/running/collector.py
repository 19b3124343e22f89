"""Collecting one rollout, as tensor code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.tensors import Tensors
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.ops.keys import fold_key, stream_key
from tfagents_lite.running.sources import HostSource, TensorSource

# The step counts of a rollout and a key, to its random draws.
Draw = Callable[[tf.Tensor, tf.Tensor], Any]
# (observation, noise, first, one step's draws) to (action, the env's action, noise)
Explore = Callable[..., tuple[tf.Tensor, tf.Tensor, Any]]
# Outside XLA, a graph loop costs as much per turn as a small policy does.
_UNROLL_UP_TO = 8


def draws_for(
    draw: Draw, seed: int, step: Any, length: int, num_envs: int
) -> tuple[Any, tf.Tensor]:
    """The draws and the key of the rollout that starts at `step`."""
    step, key = tf.convert_to_tensor(step), stream_key(seed, "collect", step)
    offsets = np.arange(length * num_envs).reshape(length, num_envs, 1)
    return draw(step + offsets, key), key


class Carry(NamedTuple):
    """What one step hands to the next."""

    env: Any
    observation: Tensors
    first: tf.Tensor
    noise: Any


class Collector:
    def __init__(
        self,
        source: TensorSource | HostSource,
        start: Carry,
        action: tf.TensorSpec,
        length: int,
        seed: int,
    ) -> None:
        self.source, self.length, self._seed = source, length, seed
        self.num_envs = start.first.shape[0]
        self._action = tf.TensorSpec((self.num_envs, *action.shape), action.dtype)
        self.carry: Carry = tf.nest.map_structure(lambda x: tf.Variable(x, trainable=False), start)

    def keep(self, carry: Carry) -> None:
        tf.nest.map_structure(lambda variable, x: variable.assign(x), self.carry, carry)

    def collect(self, draw: Draw, explore: Explore, step: tf.Variable) -> tuple[Rollout, Carry]:
        """The rollout that starts at `step`. No variable changes until `keep`."""
        on_host = isinstance(self.source, HostSource)
        draws, key = draws_for(draw, self._seed, step, self.length, self.num_envs)

        def advance(carry: Carry, time: Any, drawn: Any) -> tuple[Carry, Rollout]:
            action, sent, noise = explore(carry.observation, carry.noise, carry.first, drawn)
            env_key = key if on_host else fold_key(key, "env") + tf.stack([0, time * self.num_envs])
            env, result = self.source.step(carry.env, carry.observation, sent, env_key)
            row = Rollout(
                carry.observation,
                action,
                result.reward,
                result.terminated,
                result.final,
                carry.first,
            )
            return Carry(env, result.observation, result.ended, noise), row

        carry = tf.nest.map_structure(tf.convert_to_tensor, self.carry)
        if self.length <= (_UNROLL_UP_TO if on_host else 1) or tf.executing_eagerly():
            rows = []
            columns = [tf.unstack(x) for x in tf.nest.flatten(draws)]
            for time in range(self.length):
                drawn = tf.nest.pack_sequence_as(draws, [column[time] for column in columns])
                carry, row = advance(carry, time, drawn)
                rows.append(row)
            return tf.nest.map_structure(lambda *xs: tf.stack(xs), *rows), carry

        def body(time: tf.Tensor, carry: Carry, arrays: Rollout) -> Any:
            carry, row = advance(
                carry, time, tf.nest.map_structure(lambda x: tf.gather(x, time), draws)
            )
            arrays = tf.nest.map_structure(lambda array, x: array.write(time, x), arrays, row)
            return time + 1, carry, arrays

        flag = carry.first
        example = Rollout(carry.observation, self._action, flag, flag, carry.observation, flag)
        arrays = tf.nest.map_structure(
            lambda x: tf.TensorArray(x.dtype, self.length, element_shape=x.shape), example
        )
        _, carry, arrays = tf.while_loop(
            lambda time, *_: time < self.length,
            body,
            (tf.constant(0), carry, arrays),
            parallel_iterations=1,
        )
        return tf.nest.map_structure(lambda array: array.stack(), arrays), carry
