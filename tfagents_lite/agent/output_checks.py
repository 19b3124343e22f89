"""Finding a last activation that would keep a user's network from learning."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.heads import Greedy, GreedyClipped, Head
from tfagents_lite.networks import full_precision

# An output is unbounded if a weight or an input of the first size takes it past the second.
_PUSH, _FAR = 1e12, 1e6
_JOINT_PUSHES = 32
_RESHAPING = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims")
_SCALING = ("Mul", "RealDiv", "AddV2", "Sub", "Neg")
_BOUNDING = {
    op: op.lower()
    for op in ("Tanh", "Sigmoid", "Softmax", "Softplus", "Softsign", "Relu", "Relu6", "Elu", "Selu")
} | {"Exp": "exp", "LogSoftmax": "log_softmax", "Maximum": "a clip", "Minimum": "a clip"}
# As near to 1 as a saturated tanh has to come.
_WHOLE_RANGE = 0.999


def _pushes(model: keras.Layer, inputs: Any) -> Iterator[tuple[list[Any], Any]]:
    """Pairs of replaced weights and inputs, with some of them huge. The last layer comes first."""
    generator = np.random.default_rng(0)

    def noise(like: Any, size: float) -> tf.Tensor:
        return tf.cast(size * generator.normal(size=tuple(like.shape)), like.dtype)

    varied = tf.nest.map_structure(lambda x: noise(x, 1.0), inputs)
    weights = [w for w in reversed(model.weights) if tf.as_dtype(w.dtype).is_floating]
    yield [], inputs
    for weight in weights:
        value = noise(weight, _PUSH)
        for given in (inputs, varied):
            yield from (([(weight, x)], given) for x in (value, -value))
    for sign in (1, -1):
        yield [], tf.nest.map_structure(lambda x, sign=sign: sign * _PUSH * x, varied)
    # The least of several branches rises only if they all do.
    biases = [weight for weight in weights if len(weight.shape) < 2]
    for _ in range(_JOINT_PUSHES):
        yield [(bias, noise(bias, _PUSH)) for bias in biases], varied


def output_limits(model: keras.Layer, inputs: Any, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most of each of the first `columns` outputs, infinite if unbounded.

    The model is run with huge weights, so any activation is found, however it is written.
    """
    low, high = np.full(columns, np.inf), np.full(columns, -np.inf)
    with full_precision(model):
        for weights, given in _pushes(model, inputs):
            try:
                with keras.StatelessScope(weights):
                    output = model(given, training=False)
            except tf.errors.InvalidArgumentError:  # The model checks its own values.
                continue
            rows = tf.cast(output, tf.float32).numpy()[:, :columns]
            low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
            if (low < -_FAR).all() and (high > _FAR).all():
                break
    # Where all were NaN, nothing is known.
    low[(low < -_FAR) | (low == np.inf)] = -np.inf
    high[(high > _FAR) | (high == -np.inf)] = np.inf
    return low, high


def last_activation(model: keras.Layer, inputs: Any) -> str | None:
    """The name of the function that bounds the model's output, if it is a well-known one."""
    traced = tf.function(lambda: model(inputs, training=False), autograph=False)
    operation = traced.get_concrete_function().graph.outputs[0].op
    while True:
        varying = [x.op for x in operation.inputs if x.op.type != "Const"]
        if operation.type in _RESHAPING or (operation.type in _SCALING and len(varying) == 1):
            operation = operation.inputs[0].op if operation.type in _RESHAPING else varying[0]
        else:
            return _BOUNDING.get(operation.type)


def _harmless(outputs: Head | Sequence[int], logits: bool) -> list[Sequence[str]]:
    """For each output that has to be checked, the last activations that do no harm."""
    if isinstance(outputs, GreedyClipped):
        return _harmless(outputs.choices, logits) + _harmless(outputs.levels, logits)
    if not isinstance(outputs, Head):
        # The longer choice adds log deviations, which may well be clipped.
        return [("log_softmax",) * logits] * min(outputs)
    logits = isinstance(outputs, Greedy) and not outputs.actions.binary
    return [(*outputs.harmless_activations, *("log_softmax",) * logits)] * outputs.size


def output_problem(
    name: str, model: keras.Layer, inputs: Any, outputs: Head | Sequence[int]
) -> str | None:
    """What to tell the user, if `model` cannot give all the values that the agent needs."""
    # A critic with several outputs gives the logits of a distribution.
    logits = name == "critic" and not isinstance(outputs, Head) and min(outputs) > 1
    harmless = _harmless(outputs, logits)
    low, high = output_limits(model, inputs, len(harmless))
    bounded = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
    last = last_activation(model, inputs) if len(bounded) else None
    for column in bounded:
        # Any function that spans what tanh does is as harmless, and a narrowed tanh is not.
        spans = low[column] <= -_WHOLE_RANGE and high[column] >= _WHOLE_RANGE
        allowed = harmless[column]
        if not ((spans and "tanh" in allowed) or (last != "tanh" and last in allowed)):
            return (
                f"The {name} ends in {last or 'a bounded function'}, which keeps its output "
                f"between {low[column]:.2g} and {high[column]:.2g}, so it cannot learn what it "
                "has to. End it in a linear layer: the agent adds any softmax, squashing and "
                "scaling itself."
            )
    return None
