"""Estimates for search in parameter space."""

import tensorflow as tf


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
