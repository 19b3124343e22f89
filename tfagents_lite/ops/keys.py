"""Keys for stateless random ops: int32 pairs made from a seed, a stream and a counter."""

from typing import Any

import tensorflow as tf

from tfagents_lite.seeds import derive_seed


def stream_key(seed: int, stream: str, counter: Any) -> tf.Tensor:
    """The key of draw number `counter`. The random ops scramble it, so counting is enough."""
    counter = tf.cast(counter, tf.int64)
    words = tf.bitwise.right_shift(counter, tf.constant([32, 0], tf.int64))
    base = [derive_seed(seed, stream, 0), derive_seed(seed, stream, 1)]
    return tf.cast(words + base, tf.int32)


def fold_key(key: tf.Tensor, label: str | int) -> tf.Tensor:
    """Derive another key from `key`. Give each random draw in an update its own label."""
    # A multiplier, so that folding two labels depends on their order.
    return tf.convert_to_tensor(key, tf.int32) * [69069, 1] + [derive_seed(0, label), 0]


def normal_like(values: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Standard normal noise shaped like the batch `values`.

    Under a distribution strategy each replica gets its own rows of one draw, so that
    the update matches the one on a single device.
    """
    replica = tf.distribute.get_replica_context()
    shape = values.shape if values.shape.is_fully_defined() else tf.shape(values)
    if replica is None or replica.num_replicas_in_sync == 1:
        return tf.random.stateless_normal(shape, key)
    whole = tf.random.stateless_normal([replica.num_replicas_in_sync, *values.shape], key)
    return whole[replica.replica_id_in_sync_group]
