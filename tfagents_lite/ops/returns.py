"""Returns and advantages over time-major tensors."""

import tensorflow as tf

_UNROLL_UP_TO = 16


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
    gamma: float,
    gae_lambda: float,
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
    reward: tf.Tensor, terminated: tf.Tensor, truncated: tf.Tensor, gamma: float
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
