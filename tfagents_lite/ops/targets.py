"""Temporal-difference targets and losses."""

import tensorflow as tf


def mask_values(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Put the lowest float32 where `mask` is false. Unlike minus infinity, it is valid JSON."""
    values = tf.convert_to_tensor(values, tf.float32)
    return values if mask is None else tf.where(tf.cast(mask, tf.bool), values, tf.float32.min)


def q_target(
    reward: tf.Tensor, discount: tf.Tensor, next_q: tf.Tensor, next_mask: tf.Tensor | None = None
) -> tf.Tensor:
    """Bootstrap from the best legal next action (Mnih et al., 2015).

    `reward` and `discount` are `[batch]`; `next_q` and `next_mask` are `[batch, actions]`.
    """
    best = tf.reduce_max(mask_values(next_q, next_mask), axis=-1)
    return tf.stop_gradient(tf.add(reward, tf.multiply(discount, best)))


def double_q_target(
    reward: tf.Tensor,
    discount: tf.Tensor,
    next_q: tf.Tensor,
    next_q_selector: tf.Tensor,
    next_mask: tf.Tensor | None = None,
) -> tf.Tensor:
    """Let one table choose the next action and the other value it (van Hasselt et al., 2016).

    `reward` and `discount` are `[batch]`; the tables and the mask are `[batch, actions]`.
    """
    choice = tf.argmax(mask_values(next_q_selector, next_mask), axis=-1, output_type=tf.int32)
    return tf.stop_gradient(tf.add(reward, tf.multiply(discount, select(next_q, choice))))


def select(table: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """One entry of each row. Unlike a gather, this has a dense gradient that XLA fuses."""
    table = tf.convert_to_tensor(table, tf.float32)
    chosen = tf.equal(index[..., None], tf.range(table.shape[-1]))
    return tf.reduce_sum(tf.where(chosen, table, 0.0), axis=-1)


def huber(error: tf.Tensor, delta: float = 1.0) -> tf.Tensor:
    """Half the squared error within `delta` of zero, and linear beyond. Elementwise."""
    size = tf.abs(error)
    inner = tf.minimum(size, delta)
    return inner * (size - 0.5 * inner)
