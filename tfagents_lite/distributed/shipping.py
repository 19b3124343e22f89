"""Sending a policy to workers as a traced graph.

A worker thus needs neither the user's model classes nor the agent's, and whatever
can be traced can be sent.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.files import plain_path
from tfagents_lite.policies.policy import Policy

Specs = Sequence[Any]


def field_specs(policy: Policy) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec((None, *x.shape[1:]), x.dtype) for name, x in policy.zeros(1).items()
    }


def _fixed(function: Callable[..., Any], specs: Specs) -> Any:
    return tf.function(lambda *x: function(*x), input_signature=specs, autograph=False)


class PolicyBundle:
    """Functions, and the variables whose values must follow them."""

    def __init__(
        self, functions: Mapping[str, tuple[Callable[..., Any], Specs]], variables: Sequence[Any]
    ) -> None:
        self._variables = [v.value if isinstance(v, keras.Variable) else v for v in variables]
        module = tf.Module()
        module.shipped = list(self._variables)
        for name, (function, specs) in functions.items():
            setattr(module, name, _fixed(function, specs))
        module.assign = _fixed(
            self._assign, [tf.TensorSpec(v.shape, v.dtype) for v in self._variables]
        )
        with tempfile.TemporaryDirectory() as name:
            with plain_path(Path(name)) as plain:
                tf.saved_model.save(module, str(plain), signatures={})
            files = (path for path in Path(name).rglob("*") if path.is_file())
            self.files = {path.relative_to(name).as_posix(): path.read_bytes() for path in files}
        self._read = tf.function(self._read_all, autograph=False).get_concrete_function()

    def _assign(self, *values: tf.Tensor) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)

    def _read_all(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(variable) for variable in self._variables]

    def values(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self._read()]


class LoadedBundle:
    """The other end of a `PolicyBundle`."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                (Path(folder) / name).parent.mkdir(exist_ok=True)
                (Path(folder) / name).write_bytes(content)
            with plain_path(Path(folder)) as plain:
                self._module = tf.saved_model.load(str(plain))

    def assign(self, values: Sequence[np.ndarray]) -> None:
        self("assign", *values)

    def __call__(self, name: str, *arguments: Any) -> Any:
        # The concrete function skips the search for a matching trace.
        (function,) = getattr(self._module, name).concrete_functions
        results = function(*tf.nest.map_structure(tf.constant, arguments))
        return tf.nest.map_structure(np.asarray, results)
