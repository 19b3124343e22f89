"""Building, checking and copying any Keras model."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfagents_lite.errors import SettingsError
from tfagents_lite.networks import layers_in
from tfagents_lite.ops import moving_average

ModelSource: TypeAlias = keras.Layer | Callable[[], keras.Layer]
_global_random = threading.RLock()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generator that unseeded Keras layers draw from, and put it back afterwards."""
    with _global_random:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


def _shapes(values: Any) -> Any:
    return tf.nest.map_structure(
        lambda x: "(" + ", ".join(["batch", *map(str, x.shape[1:])]) + ")", values
    )


def build_model(
    name: str, source: ModelSource, inputs: Any, sizes: Sequence[int] = ()
) -> keras.Layer:
    """Build a model on the batch `inputs`, and check that it gives one of `sizes` per row."""
    model = source if isinstance(source, keras.Layer) else source()
    if not isinstance(model, keras.Layer):
        raise SettingsError(f"The function given as {name} returned {model!r}, not a Keras model.")
    try:
        outputs = model(inputs, training=False)
    except (ValueError, TypeError, KeyError, IndexError, tf.errors.OpError) as error:
        hint = "" if name == "encoder" else " A model for the observation itself is an encoder."
        raise SettingsError(
            f"The {name} cannot take its input, {_shapes(inputs)}.{hint} Keras says: {error}"
        ) from error
    rows = tf.nest.flatten(inputs)[0].shape[0]
    fits = tf.is_tensor(outputs) and len(outputs.shape) == 2 and outputs.shape[0] == rows
    if not fits or (sizes and outputs.shape[1] not in sizes):
        expected = " or ".join(f"(batch, {size})" for size in sizes) or "(batch, features)"
        raise SettingsError(f"The {name} must give {expected}, but it gives {_shapes(outputs)}.")
    return model


class Shadow(keras.Model):
    """Runs another model's computation with weights of its own.

    Cloning fails on lambdas, and silently forgets a subclass's constructor arguments.
    """

    def __init__(self, model: keras.Layer) -> None:
        super().__init__(dtype="float32")
        self._model = lambda: model  # Hidden from Keras, which would adopt its weights.
        self.copies = [
            self.add_weight(w.shape, "zeros", w.dtype, trainable=False, autocast=False)
            for w in model.weights
        ]
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        model = self._model()
        pairs = [(w, copy.value) for w, copy in zip(model.weights, self.copies, strict=True)]
        with keras.StatelessScope(pairs):
            return model(inputs, training=training)


def target_of(name: str, model: keras.Layer, source: ModelSource, inputs: Any) -> keras.Layer:
    """An independent model that starts with `model`'s weights."""
    target = Shadow(model) if isinstance(source, keras.Layer) else build_model(name, source, inputs)
    if shares_weights(model, target):
        # A builder that closes over a pretrained model returns the same layers each time.
        target = Shadow(model)
    if [w.shape for w in target.weights] != [w.shape for w in model.weights]:
        raise SettingsError(f"The function given as {name} must build the same model each time.")
    move_target(target, model, 1.0)
    return target


def shares_weights(first: keras.Layer, second: keras.Layer) -> bool:
    return bool({id(w) for w in first.weights} & {id(w) for w in second.weights})


def move_target(target: keras.Layer, model: keras.Layer, rate: Any) -> None:
    """Move all of `target`'s weights, batch-norm statistics included, towards `model`'s."""
    for average, weight in zip(target.weights, model.weights, strict=True):
        average.assign(moving_average(average.value, weight.value, rate))


def has_convolution(models: Sequence[keras.Layer]) -> bool:
    return any(hasattr(layer, "kernel_size") for layer in layers_in(*models))


@contextlib.contextmanager
def full_precision(*models: keras.Layer) -> Iterator[None]:
    """Compute in float32 for a while, whatever mixed-precision policy the layers have."""
    mixed = [(x, x.dtype_policy) for x in layers_in(*models) if "mixed" in x.dtype_policy.name]
    try:
        for layer, _ in mixed:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in mixed:
            layer.dtype_policy = policy
