"""What one step of the loop hands to the next, and keeping that between calls."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.envs.tensors import Tensors
from tfagents_lite.spaces.task import Arrays


class Carry(NamedTuple):
    env: Any
    observation: Tensors
    first: tf.Tensor
    actor: Any


def _named(carry: Carry) -> dict[str, Any]:
    """Each leaf under the name that it has in a checkpoint."""
    named = {f"observation/{name}": x for name, x in carry.observation.items()}
    for name, part in (("env", carry.env), ("first", carry.first), ("noise", carry.actor)):
        named |= {f"{name}/{index}": x for index, x in enumerate(tf.nest.flatten(part))}
    return named


class KeptCarry:
    def __init__(self, start: Carry) -> None:
        self._start = tf.nest.map_structure(tf.convert_to_tensor, start)

        def variable(x: tf.Tensor) -> tf.Variable:
            # A GPU cannot hold an int32 variable, and XLA cannot use one on another device.
            return tf.Variable(tf.cast(x, tf.int64) if x.dtype == tf.int32 else x, trainable=False)

        self.variables: Carry = tf.nest.map_structure(variable, self._start)

    def read(self) -> Carry:
        carry: Carry = tf.nest.map_structure(
            lambda kept, start: tf.cast(tf.convert_to_tensor(kept), start.dtype),
            self.variables,
            self._start,
        )
        return carry

    def write(self, carry: Carry) -> None:
        tf.nest.map_structure(
            lambda kept, x: kept.assign(tf.cast(x, kept.dtype)), self.variables, carry
        )

    def snapshot(self) -> Arrays:
        dtypes = {name: x.dtype.as_numpy_dtype for name, x in _named(self._start).items()}
        return {name: x.numpy().astype(dtypes[name]) for name, x in _named(self.variables).items()}

    def load(self, saved: Arrays) -> bool:
        """Take `saved`, if it has this very layout. The actor's state may be of another kind."""
        variables = _named(self.variables)
        mine, theirs = (
            {
                k: tuple(x.shape)
                for k, x in arrays.items()
                if not k.startswith(("stream/", "noise/"))
            }
            for arrays in (variables, saved)
        )
        for name, variable in variables.items() if mine == theirs else ():
            if name in saved and saved[name].shape == tuple(variable.shape):
                variable.assign(saved[name].astype(variable.dtype.as_numpy_dtype))
        return mine == theirs
