"""Scalars that are summed inside the compiled loop and read between calls."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.batch import Totals
from tfagents_lite.errors import UsageError

_SLOTS = 32
_FAILURES = "failures"


class Metrics:
    """A sum and a count per tag, in one variable, since each costs time at an XLA call."""

    def __init__(self) -> None:
        self._tags = [_FAILURES]
        self._totals = tf.Variable(
            tf.zeros((2, _SLOTS)),
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )

    def add(self, scalars: Mapping[str, Any]) -> None:
        self._tags += [tag for tag in scalars if tag not in self._tags]
        if len(self._tags) > _SLOTS:
            raise UsageError(f"An agent can log at most {_SLOTS - 1} values: {self._tags[1:]}.")
        change = tf.zeros((2, _SLOTS))
        for tag, value in scalars.items():
            slot = np.arange(_SLOTS) == self._tags.index(tag)
            pair = tf.where([[True], [False]], tf.reduce_mean(tf.cast(value, tf.float32)), 1.0)
            change = tf.where(slot, pair, change)
        if tf.distribute.in_cross_replica_context():
            tf.distribute.get_strategy().run(self._totals.assign_add, (change,))
        else:
            self._totals.assign_add(change)

    def add_update(self, finite: tf.Tensor, scalars: Mapping[str, Any]) -> None:
        self.add({_FAILURES: ~finite, **scalars})

    def healthy(self) -> tf.Tensor:
        return tf.equal(tf.convert_to_tensor(self._totals)[0, 0], 0.0)

    @property
    def tags(self) -> list[str]:
        return self._tags[1:]

    def drain(self) -> tuple[Totals, bool]:
        """The totals since the last call, and whether an update failed."""
        totals = self._totals.numpy()
        self._totals.assign(np.zeros_like(totals))
        pairs = dict(zip(self._tags, map(tuple, totals.T.tolist()), strict=False))
        return pairs, pairs.pop(_FAILURES)[0] > 0


def merge(totals: Totals, more: Totals) -> None:
    for tag, (total, count) in more.items():
        before = totals.get(tag, (0.0, 0.0))
        totals[tag] = (before[0] + total, before[1] + count)


def means(totals: Totals) -> dict[str, float]:
    return {tag: float(total / count) for tag, (total, count) in totals.items() if count}
