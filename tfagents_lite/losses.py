"""Losses that several algorithms share, as plain functions of networks and a batch."""

from collections.abc import Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from tfagents_lite.experience.replay import ReplayBatch
from tfagents_lite.networks import layers_in
from tfagents_lite.schedules import Varying, value_at

__all__ = ["actor_critic", "critics", "deterministic_actor", "in_training", "least_q", "shrinkage"]

Logs = dict[str, tf.Tensor]


def in_training(model: keras.Layer, inputs: Any) -> tf.Tensor:
    """The float32 output of a value network in training mode, without batch-norm's noise.

    A batch's statistics shift all its values by more than actions differ, and targets are made
    without them. So the result has inference's value and training's gradient, as in batch
    renormalisation (Ioffe, 2017).
    """
    output = tf.cast(model(inputs, training=True), tf.float32)
    norms = [x for x in layers_in(model) if isinstance(x, keras.layers.BatchNormalization)]
    if all(x.renorm or not x.trainable for x in norms):
        return output
    return output + tf.stop_gradient(tf.cast(model(inputs, training=False), tf.float32) - output)


def least_q(
    critics: Sequence[keras.Layer], features: tf.Tensor, action: tf.Tensor, training: bool = False
) -> tf.Tensor:
    """The lowest of the critics' `[batch]` values of `action`."""
    inputs = [features, action]
    outputs = [in_training(x, inputs) if training else x(inputs, training=False) for x in critics]
    values = [tf.cast(output, tf.float32)[:, 0] for output in outputs]
    lowest = values[0]
    for value in values[1:]:
        lowest = tf.minimum(lowest, value)
    return lowest


def critics(
    encoder: keras.Layer, networks: Sequence[keras.Layer], batch: ReplayBatch, next_value: tf.Tensor
) -> tuple[tf.Tensor, Logs, tf.Tensor]:
    """The summed squared errors of Q-critics on a batch from replay, the logs, and the features."""
    target = batch.reward + batch.discount * next_value
    features = in_training(encoder, batch.observation)
    qs = [least_q([critic], features, batch.action, training=True) for critic in networks]
    loss = tf.add_n([tf.reduce_mean(batch.weight * tf.square(target - q)) for q in qs])
    logs = {"loss/critic": loss, "train/q_value": tf.reduce_mean(qs[0]), "td_error": target - qs[0]}
    return loss, logs, features


def deterministic_actor(actor: keras.Layer, critic: keras.Layer, features: tf.Tensor) -> tf.Tensor:
    """Minus the value of the actor's squashed action. Only the actor is in training mode."""
    action = tf.tanh(tf.cast(actor(features, training=True), tf.float32))
    return -tf.reduce_mean(least_q([critic], features, action))


def shrinkage(models: Sequence[keras.Layer], error: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """A Gaussian prior on the kernels, to add to a mean squared `error` over `rows` of data.

    It keeps a network from memorising noisy rewards, and fades with more rows or less noise.
    """
    kernels = [w for model in models for w in model.trainable_weights if len(w.shape) > 1]
    size = sum(tf.reduce_sum(tf.square(tf.cast(w.value, tf.float32))) for w in kernels)
    return size * tf.stop_gradient(error) / tf.maximum(rows, 1.0)


class LossWeights(Protocol):
    @property
    def value_weight(self) -> float: ...

    @property
    def entropy_weight(self) -> Varying: ...


def actor_critic(
    gain: tf.Tensor,
    distribution: Any,
    value: tf.Tensor,
    value_target: tf.Tensor,
    settings: LossWeights,
    step: tf.Tensor,
) -> tuple[tf.Tensor, Logs]:
    """The loss that raises each row's `gain` and the entropy, and fits `value`; and the logs.

    `settings`, such as an agent's `tunables`, has a `value_weight`, and an `entropy_weight` that
    may be a schedule over `step`.
    """
    logs = {
        "loss/actor": -tf.reduce_mean(gain),
        "loss/critic": tf.reduce_mean(tf.square(value_target - value)),
        "train/entropy": tf.reduce_mean(distribution.entropy()),
        "train/value": tf.reduce_mean(value),
    }
    loss = logs["loss/actor"] + settings.value_weight * logs["loss/critic"]
    return loss - value_at(settings.entropy_weight, step) * logs["train/entropy"], logs
