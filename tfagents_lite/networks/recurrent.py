"""An encoder with a recurrent core, for one step or for sequences of them."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.networks.builders import serializable
from tfagents_lite.networks.models import layers_in

# In XLA, the time for a scan's gradient grows faster than its length.
_LONGEST_SCAN = 128


class Outcomes(NamedTuple):
    """The observations that follow steps of some `Sequences`, a row each.

    Row `[i, t]` follows step `t + ahead[i, t]` of sequence `i`. Of `state`, only the last action
    and reward are read: the core comes from running that sequence.
    """

    observation: Any
    state: tf.Tensor
    ahead: tf.Tensor


class Sequences(NamedTuple):
    """What a batch holds in place of observations when the agent has memory. Encode it as usual.

    `observation` and the stored `state` have a row per step, one sequence after another. `first`
    is `[sequences, length]`, and 1 where a step does not follow from the one before it.
    Any `burn_in` is the `Sequences` that come before, and only warms the state. With `outcomes`,
    the features are of those, and not of the steps.
    """

    observation: Any
    state: tf.Tensor
    first: tf.Tensor
    burn_in: Any = ()
    outcomes: Any = ()


def _sizes(size: Any) -> Any:
    return [_sizes(x) for x in size] if isinstance(size, list | tuple) else int(size)


def state_sizes(cell: keras.Layer) -> list[Any]:
    """The widths of a cell's states, nested as it takes them."""
    sizes = _sizes(cell.state_size)
    return sizes if isinstance(sizes, list) else [sizes]


def default_cell(kind: str, units: int, inputs: int) -> keras.Layer:
    """Its units start out remembering for anything from one step to dozens."""
    cell = (keras.layers.GRUCell if kind == "gru" else keras.layers.LSTMCell)(units)
    cell.build((None, inputs))
    bias, keep = np.zeros(cell.bias.shape, np.float32), np.linspace(-1.0, 4.0, units)
    if kind == "gru":
        bias[0, :units] = keep
    else:
        bias[: 2 * units] = np.concatenate([-keep, keep])
    cell.bias.assign(bias)
    return cell


def require_cell(cell: Any) -> None:
    if hasattr(cell, "cell") or not (isinstance(cell, keras.Layer) and hasattr(cell, "state_size")):
        raise SettingsError(
            f"memory must be a Keras RNN cell, such as keras.layers.GRUCell(64), not {cell!r:.60}."
        )
    rates = ("dropout", "recurrent_dropout")
    if any(isinstance(x, float) and x for y in layers_in(cell) for x in map(vars(y).get, rates)):
        raise SettingsError("A memory cell cannot have dropout. Put that in the encoder.")
    if hasattr(cell, "get_initial_state") and any(
        np.any(x) for x in tf.nest.flatten(cell.get_initial_state(1))
    ):
        raise SettingsError("A memory cell must start from zeros, not its own get_initial_state.")


@serializable
class Recurrent(keras.Model):
    """Gives an encoder's features beside the output of a cell that has seen them all so far.

    A state is the cell's own, then `action_size` numbers for the last action, then any reward.
    """

    def __init__(
        self,
        encoder: keras.Layer,
        cell: keras.Layer,
        action_size: int,
        takes_reward: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.encoder, self.cell = encoder, cell
        self.action_size, self.takes_reward = action_size, takes_reward
        self.core_size = sum(tf.nest.flatten(state_sizes(cell)))
        self.state_size = self.core_size + action_size + takes_reward
        self.built = True

    def _encode(self, observation: Any, state: tf.Tensor, training: bool) -> list[tf.Tensor]:
        """The encoder's features, and the cell's input."""
        inputs = [tf.cast(self.encoder(observation, training=training), tf.float32)]
        if self.action_size:
            inputs.append(state[:, self.core_size : self.core_size + self.action_size])
        if self.takes_reward:
            # Rewards come raw, so that a server needs no statistics of them.
            inputs.append(tf.sign(state[:, -1:]) * tf.math.log1p(tf.abs(state[:, -1:])))
        return [inputs[0], tf.concat(inputs, axis=1)]

    def _advance(self, inputs: tf.Tensor, core: tf.Tensor, training: bool) -> list[tf.Tensor]:
        sizes = state_sizes(self.cell)
        states = tf.nest.pack_sequence_as(sizes, tf.split(core, tf.nest.flatten(sizes), axis=1))
        output, states = self.cell(inputs, states, training=training)
        core = tf.concat([tf.cast(x, tf.float32) for x in tf.nest.flatten(states)], axis=1)
        return [tf.cast(output, tf.float32), core]

    def step(
        self, observation: Any, state: tf.Tensor, core: Any = None, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's features and its cell's next state. Any `core` replaces that in `state`."""
        features, inputs = self._encode(observation, state, training)
        core = state[:, : self.core_size] if core is None else core
        output, core = self._advance(inputs, core, training)
        return tf.concat([features, output], axis=1), core

    def _unroll(self, steps: Sequences, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """The features as rows, and the cell's states after them as `[sequences, length, size]`."""
        count, length = steps.first.shape
        if length == 1 and not steps.burn_in:
            features, core = self.step(steps.observation, steps.state, training=training)
            return features, core[:, None]

        def by_time(rows: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.reshape(rows, [count, length, -1]), [1, 0, 2])

        def advance(before: list[tf.Tensor], step: list[tf.Tensor]) -> list[tf.Tensor]:
            inputs, stored, first = step
            return self._advance(inputs, tf.where(first > 0, stored, before[1]), training)

        features, inputs = self._encode(steps.observation, steps.state, training)
        columns = [by_time(x) for x in (inputs, steps.state[:, : self.core_size], steps.first)]
        start = columns[1][0]
        if steps.burn_in:
            start = tf.stop_gradient(self._unroll(steps.burn_in, False)[1][:, -1])
        nothing = tf.zeros(self._advance(columns[0][0], start, False)[0].shape)
        last, pieces = [nothing, start], []
        for at in range(0, length, _LONGEST_SCAN):
            piece = [x[at : at + _LONGEST_SCAN] for x in columns]
            pieces.append(tf.scan(advance, piece, last, parallel_iterations=1))
            last = [x[-1] for x in pieces[-1]]
        outputs, cores = (
            tf.transpose(tf.concat(x, axis=0), [1, 0, 2]) for x in zip(*pieces, strict=True)
        )
        return tf.concat([features, tf.reshape(outputs, [count * length, -1])], axis=1), cores

    def call(self, steps: Sequences, training: bool = False) -> tf.Tensor:
        if not isinstance(steps, Sequences):
            raise UsageError("With memory, an encoder takes tfl.experience.Sequences.")
        features, cores = self._unroll(steps, training)
        if not steps.outcomes:
            return features
        observation, state, ahead = steps.outcomes
        before = tf.gather(cores, tf.range(ahead.shape[1]) + ahead, batch_dims=1)
        return self.step(observation, state, tf.reshape(before, [-1, self.core_size]), training)[0]

    def get_config(self) -> dict[str, Any]:
        parts = keras.saving.serialize_keras_object([self.encoder, self.cell])
        return {"name": self.name, "parts": [*parts, self.action_size, self.takes_reward]}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Recurrent":
        return cls(*keras.saving.deserialize_keras_object(config["parts"]), name=config["name"])

    def build_from_config(self, config: Any) -> None:
        """The parts are built from their own configs."""
