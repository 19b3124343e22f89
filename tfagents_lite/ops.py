"""Pure batched maths and random keys. Each function runs eagerly, in a graph and under XLA."""

import hashlib
from typing import Any

import tensorflow as tf

__all__ = [
    "centered_ranks",
    "double_q_target",
    "fold_key",
    "gae",
    "huber",
    "linear_scan",
    "mask_values",
    "moving_average",
    "n_step_return",
    "normal_like",
    "pgpe_gradients",
    "project",
    "q_target",
    "select",
    "settling",
    "whole_batch",
]

Tensors = dict[str, tf.Tensor]
_UNROLL_UP_TO = 16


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


def linear_scan(values: tf.Tensor, factors: tf.Tensor, reverse: bool = False) -> tf.Tensor:
    """`out[t] = values[t] + factors[t] * out[t - 1]`, or with `out[t + 1]` if `reverse`."""
    zero = tf.zeros(values.shape[1:], values.dtype)
    if values.shape[0] > _UNROLL_UP_TO:
        return tf.scan(
            lambda total, row: row[0] + row[1] * total, (values, factors), zero, reverse=reverse
        )
    order = -1 if reverse else 1
    totals = [zero]
    for value, factor in zip(
        tf.unstack(values)[::order], tf.unstack(factors)[::order], strict=True
    ):
        totals.append(value + factor * totals[-1])
    return tf.stack(totals[1:][::order])


def gae(
    reward: tf.Tensor,
    value: tf.Tensor,
    next_value: tf.Tensor,
    terminated: tf.Tensor,
    truncated: tf.Tensor,
    gamma: Any,
    gae_lambda: Any,
) -> tf.Tensor:
    """Generalised advantage estimates (Schulman et al., 2016). All tensors are `[time, envs]`.

    `next_value` is the value of each step's true next observation. A truncation
    bootstraps from it, a termination does not, and neither looks past the episode's end.
    """
    reward, value, next_value, terminated, truncated = (
        tf.cast(x, tf.float32) for x in (reward, value, next_value, terminated, truncated)
    )
    td_error = reward + gamma * (1.0 - terminated) * next_value - value
    carry = gamma * gae_lambda * (1.0 - tf.maximum(terminated, truncated))
    return linear_scan(td_error, carry, reverse=True)


def n_step_return(
    reward: tf.Tensor, terminated: tf.Tensor, truncated: tf.Tensor, gamma: Any
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Sum windows of `[n, batch]` steps, each up to the end of its first episode.

    Returns the discounted reward, the factor for the bootstrap value, and the index of
    the step whose next observation is to be valued. Each is `[batch]`.
    """
    rewards, terminals, cuts = (
        tf.unstack(tf.cast(x, tf.float32)) for x in (reward, terminated, truncated)
    )
    total, discount = rewards[0], gamma * (1.0 - terminals[0])
    running, last = tf.ones_like(total), tf.zeros_like(total)
    for step in range(1, len(rewards)):
        running *= 1.0 - tf.maximum(terminals[step - 1], cuts[step - 1])
        total += running * discount * rewards[step]
        discount *= tf.where(running > 0, gamma * (1.0 - terminals[step]), 1.0)
        last += running
    return total, discount, tf.cast(last, tf.int32)


def project(values: tf.Tensor, probabilities: tf.Tensor, atoms: tf.Tensor) -> tf.Tensor:
    """Share each value's probability between its two nearest atoms (Bellemare et al., 2017).

    `values` and `probabilities` are `[batch, n]`, and the result is `[batch, len(atoms)]`.
    A value beyond either end counts as that end.
    """
    atoms = tf.convert_to_tensor(atoms, tf.float32)
    spacing = (atoms[-1] - atoms[0]) / (atoms.shape[0] - 1)
    place = (tf.clip_by_value(values, atoms[0], atoms[-1]) - atoms[0]) / spacing
    # Dense, since XLA fuses this and would run a scatter one element at a time.
    distance = tf.abs(place[:, None] - tf.range(atoms.shape[0], dtype=tf.float32)[:, None])
    return tf.reduce_sum(tf.maximum(1.0 - distance, 0.0) * tf.expand_dims(probabilities, 1), -1)


def moving_average(average: tf.Tensor, value: tf.Tensor, rate: Any) -> tf.Tensor:
    """Move `average` the share `rate` of the way to `value`. A rate of 1 copies exactly."""
    average, value = tf.convert_to_tensor(average), tf.convert_to_tensor(value)
    if not value.dtype.is_floating or (not tf.is_tensor(rate) and rate == 1):
        return value
    if not tf.is_tensor(rate):
        return average + rate * (value - average)
    rate = tf.cast(rate, value.dtype)
    return tf.where(tf.equal(rate, 1), value, average + rate * (value - average))


def settling(updates: Any) -> tf.Tensor:
    """A share of the learning rate that falls from 1 to a tenth, so that noise averages out."""
    return tf.maximum(tf.math.rsqrt(1 + tf.cast(updates, tf.float32) / 1000), 0.1)


def centered_ranks(returns: tf.Tensor) -> tf.Tensor:
    """Replace `[population]` returns by ranks spread over [-0.5, 0.5].

    Ties share their mean rank, so a population that all scored alike gives zeros.
    """
    returns = tf.convert_to_tensor(returns)
    wins = tf.cast(tf.sign(returns[:, None] - returns[None, :]), tf.float32)
    return tf.reduce_sum(wins, axis=1) / (2.0 * max(returns.shape[0] - 1, 1))


def pgpe_gradients(
    noise: tf.Tensor, fitness: tf.Tensor, sigma: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Ascent directions for the mean and for sigma (Sehnke et al., 2010).

    `noise` is `[population, weights]`, each member's offset from the mean. `fitness` is
    `[population]`, less its baseline. Each result is `sigma ** 2` times the gradient of the
    expected fitness. With mirrored noise this is the paper's symmetric estimate.
    """
    noise, sigma = tf.convert_to_tensor(noise), tf.convert_to_tensor(sigma)
    weight = tf.convert_to_tensor(fitness)[:, None]
    return (
        tf.reduce_mean(weight * noise, axis=0),
        tf.reduce_mean(weight * (tf.square(noise) - tf.square(sigma)), axis=0) / sigma,
    )


def derive_seed(seed: int, *labels: str | int) -> int:
    """A 31-bit seed for one purpose. Hashing keeps neighbouring seeds' streams apart."""
    digest = hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


def stream_base(seed: int, stream: str) -> list[int]:
    return [derive_seed(seed, stream, 0), derive_seed(seed, stream, 1)]


def counted_key(base: Any, counter: Any) -> tf.Tensor:
    """The key of draw number `counter`. The random ops scramble it, so counting is enough."""
    words = tf.bitwise.right_shift(tf.cast(counter, tf.int64), tf.constant([32, 0], tf.int64))
    return tf.cast(words + base, tf.int32)


def stream_key(seed: int, stream: str, counter: Any) -> tf.Tensor:
    return counted_key(stream_base(seed, stream), counter)


def fold_key(key: tf.Tensor, label: str | int) -> tf.Tensor:
    """Derive another key from `key`. Give each random draw in an update its own label."""
    # A multiplier, so that folding two labels depends on their order.
    return tf.convert_to_tensor(key, tf.int32) * [69069, 1] + [derive_seed(0, label), 0]


def permutations(count: int, size: int, key: tf.Tensor) -> tf.Tensor:
    """`count` random orders of `range(size)`."""
    # A draw has 23 bits. Sorting one integer that holds it and its index is faster than argsort.
    draws = tf.cast(tf.random.stateless_uniform([count, size], key) * 2**23, tf.int64)
    packed = draws * size + tf.range(size, dtype=tf.int64)
    return tf.cast(-tf.math.top_k(-packed, size).values % size, tf.int32)


def whole_batch(rows: tf.Tensor) -> tf.Tensor:
    """`rows`, joined with those of the other replicas under a distribution strategy."""
    replica = tf.distribute.get_replica_context()
    return replica.all_gather(rows, axis=0) if replica.num_replicas_in_sync > 1 else rows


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
