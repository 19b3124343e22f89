"""Sampling in proportion to priority, in logarithmic time."""

import tensorflow as tf

from tfagents_lite.ops import select

_BRANCHES = 16


class SumTree:
    """Each level holds the sums of `_BRANCHES` entries of the level below."""

    def __init__(self, size: int) -> None:
        self.levels: list[tf.Variable] = []
        while not self.levels or size > 1:
            size = -(-size // _BRANCHES)
            self.levels.append(tf.Variable(tf.zeros((size, _BRANCHES)), trainable=False))

    def set(self, index: tf.Tensor, priority: tf.Tensor) -> None:
        # Sums are recomputed, not adjusted, so that rounding errors cannot pile up.
        for level in self.levels:
            parent = index // _BRANCHES
            level.scatter_nd_update(tf.stack([parent, index % _BRANCHES], axis=1), priority)
            index, priority = parent, tf.reduce_sum(tf.gather(level, parent), axis=1)

    def clear(self, index: tf.Tensor, chosen: tf.Tensor) -> None:
        """Zero the priority of those of `index` where `chosen` is true."""
        siblings = tf.gather(self.levels[0], index // _BRANCHES)
        self.set(index, tf.where(chosen, 0.0, select(siblings, index % _BRANCHES)))

    def sample(self, count: int, key: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Draw `count` indices, and return them with their priorities."""
        draws = tf.random.stateless_uniform([len(self.levels), count, 1], key)
        index = tf.zeros(count, tf.int32)
        slots = tf.range(_BRANCHES)
        for level, draw in zip(self.levels[::-1], tf.unstack(draws), strict=True):
            children = tf.gather(level, index)
            ends = tf.cumsum(children, axis=1)
            # The last child that starts at or below the draw, and never an empty one.
            starts = tf.concat([tf.zeros((count, 1)), ends[:, :-1]], axis=1)
            reached = (starts <= draw * ends[:, -1:]) & (children > 0)
            child = tf.reduce_max(tf.where(reached, slots, 0), axis=1)
            index = index * _BRANCHES + child
        return index, tf.reduce_sum(
            tf.where(tf.equal(child[:, None], slots), children, 0.0), axis=1
        )
