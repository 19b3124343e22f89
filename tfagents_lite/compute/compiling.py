"""Tracing functions once, and calling them cheaply."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}


def trace(function: Callable[..., Any], *arguments: Any, jit: bool = False) -> Any:
    return tf.function(function, jit_compile=jit, autograph=False).get_concrete_function(*arguments)


def _spec_of(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)


class Traced:
    """A function that is traced at its first call, and never again."""

    def __init__(self, function: Callable[..., Any], jit: bool) -> None:
        self._function, self._jit = function, jit
        self.concrete: Any = None

    def prepare(self, *arguments: Any) -> Any:
        if self.concrete is None:
            specs = tf.nest.map_structure(_spec_of, arguments)
            self.concrete = trace(self._function, *specs, jit=self._jit)
        return self.concrete

    def __call__(self, *arguments: Any) -> Any:
        return self.prepare(*arguments)(*arguments)


def _waits_within_a_branch(graph: tf.Graph) -> bool:
    """Whether a branch holds another branch or a call, outside XLA."""
    definition = graph.as_graph_def()
    bodies = {body.signature.name: body.node_def for body in definition.library.function}

    def search(nodes: Any, branched: bool) -> bool:
        for node in nodes:
            if branched and node.op in _BRANCHES | _CALLS:
                return True
            if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
                continue
            names = [f.name for x in node.attr.values() for f in (x.func, *x.list.func) if f.name]
            if any(
                search(bodies.get(name, ()), branched or node.op in _BRANCHES) for name in names
            ):
                return True
        return False

    return search(definition.node, False)


class Inline(Traced):
    """A traced function of one device and one result, which runs on the thread that calls it.

    Run so, a branch takes one of TensorFlow's threads, and a branch or call within it waits for
    another, for ever if there is none. A function with those runs as any `Traced` does.
    """

    _EXECUTOR = "SINGLE_THREADED_EXECUTOR"
    _inline = True

    def prepare(self, *arguments: Any) -> Any:
        if self.concrete is None and self._inline:
            with tf.experimental.function_executor_type(self._EXECUTOR):
                graph = super().prepare(*arguments).graph
            if _waits_within_a_branch(graph):
                self.concrete, self._inline = None, False
        return super().prepare(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        concrete = self.prepare(*arguments)
        if not self._inline:
            return concrete(*arguments)
        return tf.raw_ops.StatefulPartitionedCall(
            args=[*arguments, *concrete.captured_inputs],
            Tout=[concrete.outputs[0].dtype],
            f=concrete,
            executor_type=self._EXECUTOR,
        )[0]


class ArrayFunction:
    """A traced function from a dict of arrays to a dict of arrays.

    It is called through the raw op, which skips most of `tf.function`'s cost per call.
    """

    def __init__(self, function: Callable[..., Any], specs: dict[str, tf.TensorSpec]) -> None:
        self._names = sorted(specs)
        self._concrete = trace(function, specs)
        self._captured = self._concrete.captured_inputs
        self._outputs = sorted(self._concrete.structured_outputs)
        self._dtypes = [tensor.dtype for tensor in self._concrete.outputs]

    def __call__(self, arrays: dict[str, Any]) -> dict[str, Any]:
        inputs = [arrays[name] for name in self._names]
        results = tf.raw_ops.StatefulPartitionedCall(
            args=[*inputs, *self._captured], Tout=self._dtypes, f=self._concrete
        )
        return {name: x.numpy() for name, x in zip(self._outputs, results, strict=True)}


def repeat(count: Any, body: Callable[[], Any]) -> None:
    """Run a function that works on variables `count` times."""

    def step(done: tf.Tensor) -> tuple[tf.Tensor]:
        body()
        return (done + 1,)

    if isinstance(count, int) and count == 1:
        body()
    else:
        tf.while_loop(lambda done: done < count, step, (tf.constant(0),), parallel_iterations=1)
