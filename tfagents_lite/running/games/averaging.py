"""A policy that plays with the average of its recent weights, while training moves the latest."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfagents_lite.learner import Learner
from tfagents_lite.policy import Policy
from tfagents_lite.state import StateDict, Stored


class Averaging:
    """Rivals that learn circle around an equilibrium, and the average lies near the centre.

    The policy holds the average, except inside `training`. So whatever acts, scores, saves or
    exports gets it, and no algorithm needs to know.
    """

    def __init__(self, learner: Learner, policy: Policy) -> None:
        weights = [*policy.encoder.weights, *policy.network.weights, *policy.head.weights]
        self._learner, self._weights = learner, [x for x in weights if "float" in x.dtype]
        self._mean = learner.placement.unreplicated(
            lambda: [tf.Variable(np.array(x), trainable=False) for x in self._weights]
        )
        self._latest = [np.array(x) for x in self._weights]
        learner.programs.know("average", dict(enumerate(self._mean)))

    def add(self, steps: int) -> None:
        """Take in the weights after a rollout of `steps`, as tensor code."""
        share, total = self._learner.tunables.averaging, tf.cast(self._learner.steps, tf.float32)
        rate = steps / (steps + share * (total - steps))
        for mean, weight in zip(self._mean, self._weights, strict=True):
            mean.assign_add(tf.cast(rate, mean.dtype) * (weight.value - mean))

    def state(self) -> StateDict:
        variables = {f"mean/{index}": x for index, x in enumerate(self._mean)}
        return variables | {f"latest/{index}": x for index, x in enumerate(self._latest)}

    def restore(self, stored: Stored) -> None:
        if stored:
            stored.assign({f"mean/{index}": x for index, x in enumerate(self._mean)})
            self._latest = list(stored.under("latest").arrays().values())

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        for weight, mean, latest in zip(self._weights, self._mean, self._latest, strict=True):
            if np.array_equal(weight, mean):
                weight.assign(latest)
            else:  # The user has set it since, and training goes on from there.
                mean.assign(weight.value)
        try:
            yield
        finally:
            self._latest = [np.array(x) for x in self._weights]
            for weight, mean in zip(self._weights, self._mean, strict=True):
                weight.assign(mean)
