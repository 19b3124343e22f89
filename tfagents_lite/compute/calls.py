"""Calling a policy from Python, on arrays."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compute.compiling import ArrayFunction
from tfagents_lite.compute.placement import Placement
from tfagents_lite.errors import UsageError
from tfagents_lite.networks import full_precision
from tfagents_lite.preprocessing import Tensors
from tfagents_lite.startup import require_own_threads


class _Holding(threading.local):
    variables = False
    """Whether this thread is inside a call from an XLA program, which holds its variables."""

    def refuse(self) -> None:
        if self.variables:
            raise UsageError("An env that uses an agent inside step needs env_thread='caller'.")


holding = _Holding()


class Calls:
    """Traces each function once per set of input names, for any batch size, in float32."""

    def __init__(self, placement: Placement, models: Sequence[keras.Layer], eager: bool) -> None:
        self._placement, self._models, self._eager = placement, models, eager
        self.traced: dict[tuple[str, ...], ArrayFunction] = {}

    def __call__(
        self, name: str, function: Callable[[Tensors], Tensors], arrays: dict[str, Any]
    ) -> dict[str, np.ndarray]:
        holding.refuse()
        require_own_threads()
        if self._eager:
            with full_precision(*self._models), tf.device(self._placement.device):
                results = function({key: tf.constant(x) for key, x in arrays.items()})
            return {key: x.numpy() for key, x in results.items()}
        signature = (name, *arrays)
        if signature not in self.traced:

            def placed(tensors: Tensors) -> Tensors:
                with tf.device(self._placement.device):
                    return function(tensors)

            specs = {
                key: tf.TensorSpec((None, *x.shape[1:]) if x.ndim else (), x.dtype)
                for key, x in arrays.items()
            }
            with full_precision(*self._models):
                self.traced[signature] = ArrayFunction(placed, specs)
        return self.traced[signature](arrays)
