"""Distributions of returns over evenly spaced atoms."""

import tensorflow as tf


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
