"""The default networks and their layers, and helpers for writing others."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from tfagents_lite.errors import SettingsError
from tfagents_lite.ops import whole_batch

__all__ = [
    "Dueling",
    "Reach",
    "action_critic",
    "cnn",
    "flatten",
    "hidden_layers",
    "layers_in",
    "mlp",
    "squashed_actor",
    "unflatten",
]
Normalization = Literal["batch", "renorm", "layer", "none"]
serializable = keras.saving.register_keras_serializable("tfagents_lite")
# An actor's reach is how far its outputs spread. From this reach on, it takes full steps.
_WIDE = 0.5
_MIN_SHARE = 0.02
# Below this reach, exploration noise changes the reward far more than the actor's choice does.
_NARROW = 0.3
# The tracked reach decays by this factor at each update, but grows at once.
_KEPT = 0.999


def _kernel(initializer: keras.Initializer | None, unit_norm: bool) -> dict[str, Any]:
    """The arguments of a `Dense` layer that say how its kernel starts, and how it may move."""
    usual = keras.initializers.VarianceScaling(1.0 if unit_norm else 1 / 3, "fan_in", "uniform")
    return {
        "kernel_initializer": initializer or usual,
        "kernel_constraint": keras.constraints.UnitNorm() if unit_norm else None,
    }


def _normalizers(kind: Normalization) -> list[keras.Layer]:
    if kind == "none":
        return []
    if kind == "layer":
        return [keras.layers.LayerNormalization()]
    if kind not in ("batch", "renorm"):
        raise SettingsError(f"normalization is 'batch', 'renorm', 'layer' or 'none', not {kind!r}.")
    replicated = tf.distribute.get_strategy().num_replicas_in_sync > 1
    return [keras.layers.BatchNormalization(renorm=kind == "renorm", synchronized=replicated)]


def _input_normalizers(kind: Normalization) -> list[keras.Layer]:
    # Layer-norm over raw inputs would erase their scale, and all of a one-number input.
    return [] if kind == "layer" else _normalizers(kind)


def hidden_layers(
    units: Sequence[int],
    activation: str,
    normalization: Normalization,
    orthogonal: bool = False,
    unit_norm: bool = False,
    input_gain: float | None = None,
) -> list[keras.Layer]:
    """The layers of an `mlp` before its last."""
    layers: list[keras.Layer] = []
    for size in units:
        start = keras.initializers.Orthogonal(math.sqrt(2)) if orthogonal else None
        kernel = _kernel(start, unit_norm)
        if input_gain is not None and not layers:
            kernel["kernel_initializer"] = keras.initializers.VarianceScaling(input_gain**2)
            kernel["bias_initializer"] = keras.initializers.RandomNormal(stddev=input_gain**0.5)
        if normalization == "none":
            layers.append(keras.layers.Dense(size, activation, **kernel))
            continue
        # Batch statistics would cancel a bias.
        dense = keras.layers.Dense(size, use_bias=normalization == "layer", **kernel)
        layers += [dense, *_normalizers(normalization), keras.layers.Activation(activation)]
    return layers


def _output_layer(
    size: int, initializer: keras.Initializer | None, unit_norm: bool = False
) -> keras.Layer:
    # float32 even under mixed precision, since values and targets need the digits.
    return keras.layers.Dense(size, dtype="float32", **_kernel(initializer, unit_norm))


def mlp(
    outputs: int,
    hidden_units: Sequence[int] = (64, 64),
    activation: str = "relu",
    *,
    normalization: Normalization = "none",
    output_initializer: keras.Initializer | None = None,
    orthogonal: bool = False,
    unit_norm: bool = False,
    input_gain: float | None = None,
) -> keras.Sequential:
    """A stack of dense layers that ends in `outputs` linear units.

    Args:
        outputs: The size of the last layer.
        hidden_units: The size of each hidden layer.
        activation: The name of a Keras activation.
        normalization: What comes before each activation. `"batch"` and `"renorm"` also
            normalise the input.
        output_initializer: The last kernel's initializer.
        orthogonal: Start hidden kernels orthogonal, not uniform within 1/sqrt(inputs).
        unit_norm: Rescale each unit's incoming weights to length 1 after every update. A last
            layer with an `output_initializer` is left free.
        input_gain: Start the first hidden layer with this gain and with random biases. Small
            weights and no biases leave a tanh network nearly linear, which it is slow to unlearn.
    """
    return keras.Sequential(
        [
            *_input_normalizers(normalization),
            *hidden_layers(
                hidden_units, activation, normalization, orthogonal, unit_norm, input_gain
            ),
            _output_layer(outputs, output_initializer, unit_norm and not output_initializer),
        ]
    )


def cnn(image_shape: Sequence[int], features: int | None = None) -> keras.Sequential:
    """A convolutional encoder sized to fit `(height, width, channels)` images.

    From 64 pixels a side it is the network of Mnih et al. (2015), with 512 features.
    Smaller images get smaller kernels and strides, and 128 features.
    """
    side = min(image_shape[:2])
    if side >= 64:
        plan, padding = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], "valid"
    else:
        plan, padding = [(16, 3, 2 if side > 16 else 1), (32, 3, 2 if side > 8 else 1)], "same"
    convolutions = [
        keras.layers.Conv2D(
            filters,
            kernel,
            stride,
            padding,
            data_format="channels_last",
            activation="relu",
            kernel_initializer="he_uniform",
        )
        for filters, kernel, stride in plan
    ]
    return keras.Sequential(
        [
            keras.Input(tuple(image_shape)),
            *convolutions,
            keras.layers.Flatten(data_format="channels_last"),
            keras.layers.Dense(features or (512 if side >= 64 else 128), "relu"),
        ]
    )


@serializable
class Windows(keras.Layer):
    """Each `size` by `size` window of a board, flat. A dense layer on these is a convolution.

    Unlike Keras's own, it is quick inside an XLA loop on a CPU.
    """

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = size

    def call(self, board: tf.Tensor) -> tf.Tensor:
        rows, columns = (side - self.size + 1 for side in board.shape[1:3])
        corners = itertools.product(range(self.size), repeat=2)
        return tf.concat([board[:, i : i + rows, j : j + columns] for i, j in corners], axis=-1)


def board_encoder(shape: Sequence[int]) -> keras.Sequential:
    """Looks for the same patterns in every 4 by 4 window of a game's board."""

    def dense(units: int) -> list[keras.Layer]:
        # Halved weights with doubled outputs learn twice as fast as the layers after them.
        start = keras.initializers.Orthogonal(2**0.5 / 2)
        return [keras.layers.Dense(units, kernel_initializer=start), keras.layers.Rescaling(2.0)]

    patterns = [Windows(4), *dense(128), keras.layers.ReLU(), *dense(32), keras.layers.ReLU()]
    whole = [keras.layers.Flatten(data_format="channels_last"), *dense(128)]
    last = [keras.layers.LayerNormalization(center=False, scale=False), keras.layers.ReLU()]
    return keras.Sequential([keras.Input(tuple(shape)), *patterns, *whole, *last])


def squashed_actor(
    outputs: int,
    hidden_units: Sequence[int],
    activation: str,
    normalization: Normalization,
    unit_norm: bool = False,
) -> keras.Sequential:
    """An `mlp` whose outputs start near zero, where a tanh after them is not saturated."""
    return mlp(
        outputs,
        hidden_units,
        activation,
        normalization=normalization,
        output_initializer=keras.initializers.RandomUniform(-0.003, 0.003),
        unit_norm=unit_norm,
    )


def action_critic(
    features: int,
    actions: int,
    hidden_units: Sequence[int],
    activation: str,
    normalization: Normalization,
    unit_norm: bool = False,
) -> keras.Model:
    """Q(features, action). The action joins the first layer without being normalised.

    `"batch"` gives batch renormalisation. Plain batch-norm would train on the statistics of
    replayed actions and judge the actor's with moving ones, which learns badly.
    """
    normalization = "renorm" if normalization == "batch" else normalization
    inputs = [keras.Input((features,)), keras.Input((actions,))]
    x = inputs[0]
    for layer in _input_normalizers(normalization):
        x = layer(x)
    x = keras.layers.Concatenate()([x, inputs[1]])
    hidden = hidden_layers(hidden_units, activation, normalization, unit_norm=unit_norm)
    for layer in [*hidden, _output_layer(1, None)]:
        x = layer(x)
    return keras.Model(inputs, x)


@serializable
class Dueling(keras.Layer):
    """Read a state's value and one advantage per action as Q-values (Wang et al., 2016)."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        value, advantage = inputs[:, :1], inputs[:, 1:]
        return value + advantage - tf.reduce_mean(advantage, axis=1, keepdims=True)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (input_shape[0], input_shape[1] - 1)


@serializable
class Encoder(keras.Model):
    """Pass each part of an observation through its branch, if any, then join them flat."""

    def __init__(self, branches: Sequence[keras.Layer | None], **kwargs: Any) -> None:
        # float32 here leaves the rounding of mixed precision to the layers that opt in.
        super().__init__(**{"dtype": "float32", **kwargs})
        self.branches = list(branches)

    def build(self, input_shape: Any) -> None:
        """The branches build themselves when first called."""

    def call(self, observation: Any, training: bool = False) -> tf.Tensor:
        parts = []
        for branch, part in zip(self.branches, tf.nest.flatten(observation), strict=True):
            if branch is not None:
                part = tf.cast(branch(part, training=training), tf.float32)
            flat = len(part.shape) == 2
            parts.append(part if flat else tf.reshape(part, [-1, math.prod(part.shape[1:])]))
        return parts[0] if len(parts) == 1 else tf.concat(parts, axis=1)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "branches": keras.saving.serialize_keras_object(self.branches[:]),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Encoder":
        return cls(keras.saving.deserialize_keras_object(config["branches"]), name=config["name"])


@serializable
class Chain(keras.Model):
    """One model after another. Unlike `Sequential`, it passes nested inputs on as they are."""

    def __init__(self, first: keras.Layer, second: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.first, self.second = first, second

    def build(self, input_shape: Any) -> None:
        """The parts build themselves when first called."""

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        return self.second(self.first(inputs, training=training), training=training)

    def get_config(self) -> dict[str, Any]:
        parts = keras.saving.serialize_keras_object([self.first, self.second])
        return {"name": self.name, "parts": parts}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Chain":
        return cls(*keras.saving.deserialize_keras_object(config["parts"]), name=config["name"])


@serializable
class WithAgent(keras.Model):
    """An observation's features from `encoder`, followed by the one-hot row of its agent."""

    def __init__(self, encoder: keras.Layer, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.encoder, self.built = encoder, True

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        observation, agent = inputs
        features = tf.cast(self.encoder(observation, training=training), tf.float32)
        return tf.concat([features, agent], axis=1)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "encoder": keras.saving.serialize_keras_object(self.encoder)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "WithAgent":
        return cls(keras.saving.deserialize_keras_object(config["encoder"]), name=config["name"])


class Reach(keras.Layer):
    """Follows how far an actor's outputs differ between observations, before they are squashed.

    An optimizer's steps have a fixed size, so they would blur a policy that needs only a
    hundredth of the bounds. Both shares are 1 for a policy that uses its bounds, and always if
    this is not `enabled`.
    """

    def __init__(self, enabled: bool) -> None:
        super().__init__(dtype="float32")
        self.reach: Any = None
        if enabled:
            self.reach = self.add_weight((), "ones", trainable=False, aggregation="mean")
        self.built = True

    def adapt(self, outputs: tf.Tensor) -> None:
        """Take in the actor's `[batch, actions]` outputs, once per update."""
        if self.reach is not None:
            outputs = whole_batch(outputs)
            widths = tf.reduce_max(outputs, axis=0) - tf.reduce_min(outputs, axis=0)
            spread = tf.cast(tf.reduce_max(widths), tf.float32) / 2
            self.reach.assign(tf.maximum(_KEPT * self.reach.value, tf.minimum(spread, 1.0)))

    @property
    def actor_share(self) -> Any:
        """How much of each step the actor takes."""
        if self.reach is None:
            return 1.0
        return tf.clip_by_value(self.reach.value / _WIDE, _MIN_SHARE, 1.0)

    @property
    def share(self) -> Any:
        """The same for critics and for noise. It falls less: they must notice far actions too."""
        return 1.0 if self.reach is None else tf.sqrt(self.actor_share)

    def is_narrow(self) -> Any:
        """Whether the later steps of a return would swamp the reward of its first."""
        return False if self.reach is None else self.reach.value < _NARROW


def layers_in(*models: keras.Layer) -> list[keras.Layer]:
    """The models and every layer inside them, outermost first."""
    found: dict[int, keras.Layer] = {}
    pending = list(models)
    while pending:
        layer = pending.pop(0)
        if id(layer) not in found:
            found[id(layer)] = layer
            held = keras.tree.flatten([*vars(layer).values(), getattr(layer, "layers", [])])
            pending += [value for value in held if isinstance(value, keras.Layer)]
    return list(found.values())


def flatten(weights: Sequence[keras.Variable]) -> tf.Tensor:
    """The values of `weights` as one vector."""
    return tf.concat([tf.reshape(weight.value, [-1]) for weight in weights], axis=0)


def unflatten(flat: tf.Tensor, weights: Sequence[keras.Variable]) -> list[tf.Tensor]:
    """Cut the last axis of `flat` into the shapes of `weights`."""
    parts = tf.split(flat, [math.prod(weight.shape) for weight in weights], axis=-1)
    lead = [-1] * (len(flat.shape) - 1)
    return [tf.reshape(x, [*lead, *w.shape]) for x, w in zip(parts, weights, strict=True)]
