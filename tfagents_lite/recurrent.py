"""An encoder with a recurrent core, for one step or for sequences of them."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.networks import layers_in, serializable

# In XLA, the time for a scan's gradient grows faster than its length.
_LONGEST_SCAN = 128
# Too small to matter to a cell, but it tells a state of zeros from an episode's start.
_NOT_QUITE_ZERO = 1e-30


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
    burn_in: "Sequences | tuple[()]" = ()
    outcomes: "Outcomes | tuple[()]" = ()


def _zeros(size: Any) -> Any:
    return [_zeros(x) for x in size] if isinstance(size, list | tuple) else tf.zeros((1, size))


def _initial_states(cell: keras.Layer) -> list[Any]:
    """A cell's first states for a batch of one, nested as `keras.layers.RNN` gives them to it."""
    if hasattr(cell, "get_initial_state"):
        states = cell.get_initial_state(batch_size=1)
    else:
        states = _zeros(cell.state_size)
    return list(states) if isinstance(states, list | tuple) else [states]


def _has_own_start(cell: keras.Layer) -> bool:
    """Whether it may start from other values than the zeros of Keras's cells."""
    methods = [getattr(layer, "get_initial_state", None) for layer in layers_in(cell)]
    return any(x and not x.__module__.startswith("keras.") for x in methods)


def _as_rows(parts: Any) -> tf.Tensor:
    """Tensors of any rank side by side, as float32 `[batch, width]`."""
    flat = [tf.cast(x, tf.float32) for x in tf.nest.flatten(parts)]
    rows = [x if len(x.shape) == 2 else tf.reshape(x, [-1, math.prod(x.shape[1:])]) for x in flat]
    return tf.concat(rows, axis=1)


def _all_zero(core: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.reduce_max(tf.abs(core), axis=1, keepdims=True), 0.0)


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


def own_cell(given: Any, inputs: int) -> keras.Layer:
    """The user's cell or stack of cells, built as far as its first states need."""
    cells = given if isinstance(given, list | tuple) and given else [given]
    for cell in cells:
        is_cell = isinstance(cell, keras.Layer) and hasattr(cell, "state_size")
        if not is_cell or isinstance(cell, keras.layers.RNN):
            raise SettingsError(
                "memory must be a Keras RNN cell, such as keras.layers.GRUCell(64), "
                f"not {cell!r:.60}."
            )
    cell = keras.layers.StackedRNNCells(list(cells)) if cells is given else given
    if _has_own_start(cell):
        # Its first states may be weights. Without such a `build`, Keras builds it at its call.
        build = type(cell).build
        takes_shape = len(inspect.signature(build).parameters) == 2
        if not cell.built and build is not keras.Layer.build and takes_shape:
            cell.build((None, inputs))
        if not np.array_equal(*(_as_rows(_initial_states(cell)) for _ in range(2))):
            raise SettingsError(
                "The memory cell's get_initial_state is random, so training could not repeat what "
                "the policy did. Start from constants or from weights."
            )
    return cell


@serializable
class Recurrent(keras.Model):
    """Gives an encoder's features beside the output of a cell that has seen them all so far.

    A state is the cell's own, then `action_size` numbers for the last action, then any reward.
    All zeros mean an episode's start, where the cell gets its `get_initial_state`.
    """

    def __init__(
        self,
        encoder: keras.Layer,
        cell: keras.Layer,
        action_size: int,
        takes_reward: bool,
        core_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.encoder, self.cell = encoder, cell
        self.action_size, self.takes_reward = action_size, takes_reward
        self.core_size = core_size or int(_as_rows(_initial_states(cell)).shape[1])
        self._own_start = _has_own_start(cell)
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
        initial = _initial_states(self.cell)
        if self._own_start:
            core = tf.where(_all_zero(core), _as_rows(initial), core)
        shapes = [tuple(x.shape[1:]) for x in tf.nest.flatten(initial)]
        parts = tf.split(core, list(map(math.prod, shapes)), axis=1)
        parts = [
            x if len(shape) == 1 else tf.reshape(x, [-1, *shape])
            for x, shape in zip(parts, shapes, strict=True)
        ]
        states = tf.nest.pack_sequence_as(initial, parts)
        output, core = map(_as_rows, self.cell(inputs, states, training=training))
        if self._own_start:
            core += _NOT_QUITE_ZERO * tf.cast(_all_zero(core), tf.float32)
        return [output, core]

    @contextlib.contextmanager
    def _one_dropout_mask(self, training: bool) -> Iterator[bool]:
        """Keras's cells keep their dropout masks until told to forget them. Yields if any does."""
        layers = layers_in(self.cell) if training else []
        cells = [x for x in layers if hasattr(x, "reset_dropout_mask")]
        try:
            yield any(x.dropout or x.recurrent_dropout for x in cells)
        finally:
            for cell in cells:
                cell.reset_dropout_mask()
                cell.reset_recurrent_dropout_mask()

    def step(
        self, observation: Any, state: tf.Tensor, core: Any = None, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's features and its cell's next state. Any `core` replaces that in `state`."""
        features, inputs = self._encode(observation, state, training)
        core = state[:, : self.core_size] if core is None else core
        with self._one_dropout_mask(training):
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
        with self._one_dropout_mask(training) as masked:
            # This also draws the masks, which has to happen outside the scan.
            nothing = tf.zeros(self._advance(columns[0][0], start, masked)[0].shape)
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
        parts = [*parts, self.action_size, self.takes_reward]
        # Keras builds the cell after this model is made, too late to ask for its first states.
        return {"name": self.name, "parts": parts, "core_size": self.core_size}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Recurrent":
        encoder, cell, actions, reward = keras.saving.deserialize_keras_object(config["parts"])
        return cls(encoder, cell, actions, reward, config.get("core_size"), name=config["name"])

    def build_from_config(self, config: Any) -> None:
        """The parts are built from their own configs."""
