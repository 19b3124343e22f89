"""One safe optimizer step."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfagents_lite.errors import UsageError

Trainable: TypeAlias = keras.Layer | keras.Variable


def as_list(model: Trainable | Sequence[Trainable]) -> list[Trainable]:
    return list(model) if isinstance(model, list | tuple) else [model]


def trainable_weights(parts: Sequence[Trainable]) -> list[keras.Variable]:
    weights = [w for part in parts for w in getattr(part, "trainable_weights", [part])]
    return list({id(w): w for w in weights if w.trainable}.values())


def minimize(
    loss_function: Callable[[], Any],
    parts: Sequence[Trainable],
    optimizer: keras.Optimizer,
    max_norm: float | None,
    extra_loss: Callable[[], tf.Tensor] | None = None,
    share: Any = 1.0,
) -> tuple[Any, tf.Tensor, tf.Tensor]:
    """Returns what `loss_function` did, the gradient's norm, and whether all was finite.

    Whatever the loss does, every weight of `parts` stays finite.
    """
    layers = [part for part in parts if isinstance(part, keras.Layer)]
    weights = trainable_weights(parts)
    # Batch-norm changes its statistics in the forward pass, before the loss is known.
    statistics = [w for x in layers if x.trainable for w in x.non_trainable_weights]
    guarded = [(w, tf.convert_to_tensor(w)) for w in weights + statistics if "float" in w.dtype]
    replica = tf.distribute.get_replica_context()
    replicas = replica.num_replicas_in_sync
    scale = tf.cast(optimizer.scale_loss(1.0), tf.float32)

    with tf.GradientTape() as tape:
        result = loss_function()
        loss = tf.convert_to_tensor(result[0] if isinstance(result, tuple) else result)
        if len(loss.shape):
            raise UsageError(f"A loss must be a scalar, but this one has shape {loss.shape}.")
        penalties = [tf.cast(penalty, tf.float32) for x in layers for penalty in x.losses]
        penalties += [extra_loss()] if extra_loss else []
        loss = sum(penalties, tf.cast(loss, tf.float32))
        scaled = loss * (scale / replicas)
    found = tape.gradient(scaled, [w.value for w in weights])
    used = [w for w, gradient in zip(weights, found, strict=True) if gradient is not None]
    if not used:
        if weights:
            raise UsageError("The loss does not depend on the model that was given to minimize.")
        return result, tf.constant(0.0), tf.math.is_finite(loss)
    gradients = [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]
    if replicas > 1:
        loss, *gradients = replica.all_reduce("sum", [loss, *gradients])

    norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(g / scale)) for g in gradients]))
    usable = finite = tf.math.is_finite(loss) & tf.math.is_finite(norm)
    # The optimizer sums over the replicas once more.
    factor = (1.0 if max_norm is None else max_norm / tf.maximum(norm, max_norm)) / replicas
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # Overflow is how it finds its scale: it must see it, and then skips the step.
        optimizer.apply([g * factor for g in gradients], used)
        finite = tf.math.is_finite(loss)
    else:
        optimizer.apply([tf.where(usable, g * factor, 0.0) for g in gradients], used)
    for weight, before in guarded:
        after = tf.convert_to_tensor(weight)
        if weight.trainable and (tf.is_tensor(share) or share != 1):
            after += tf.cast(1.0 - share, after.dtype) * (before - after)
        weight.assign(tf.where(finite & tf.math.is_finite(after), after, before))
    return result, tf.where(usable, norm, 0.0), finite
