"""Questions about a traced graph: whether it equals another, and what it holds."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

from tfagents_lite import bridge

_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# These hold only names, in which Keras and TensorFlow count what the process has made so far.
_NAMING = {"_class", "_gradient_op_type", "_user_specified_name", "_original_func_name"}
_GRADIENTS = {"forward_function_name", "backward_function_name"}


def _is_host_call(node: Any) -> bool:
    """Whether it is the library's call into Python, which finds its callee through an input."""
    return node.op in _PYTHON and node.name.rpartition("/")[2].startswith(bridge.NODE_NAME)


def _called(node: Any) -> list[str]:
    return [f.name for x in node.attr.values() for f in (x.func, *x.list.func) if f.name]


class Graph:
    """A concrete function's definition, with those of all that it calls."""

    def __init__(self, concrete: Any) -> None:
        self._main = concrete.function_def
        library = concrete.graph.as_graph_def().library.function
        self._functions = {function.signature.name: function for function in library}

    def _nodes(self) -> Iterator[Any]:
        for function in (self._main, *self._functions.values()):
            yield from function.node_def

    def calls_users_python(self) -> bool:
        """Whether it calls back into Python objects that it was traced with."""
        return any(node.op in _PYTHON and not _is_host_call(node) for node in self._nodes())

    def has_stateful_draws(self) -> bool:
        """Whether it has random ops that keep their state in their kernels."""
        return any("seed2" in node.attr for node in self._nodes())

    def has_nested_branch(self) -> bool:
        """Whether a branch holds another branch or a call, outside XLA."""

        def search(function: Any, branched: bool) -> bool:
            for node in function.node_def:
                if branched and node.op in _BRANCHES | _CALLS:
                    return True
                if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
                    continue
                inner = [self._functions[x] for x in _called(node) if x in self._functions]
                if any(search(x, branched or node.op in _BRANCHES) for x in inner):
                    return True
            return False

        return search(self._main, False)

    def digest(self) -> bytes:
        """A hash of all but the names. Graphs with the same one compute the same."""

        @functools.cache
        def of_name(name: str) -> bytes:
            return of(self._functions[name]) if name in self._functions else name.encode()

        def attributes(table: Any, *skipped: str) -> Iterator[Any]:
            for key in sorted(table.keys() - {*_NAMING, *_GRADIENTS, *skipped}):
                value = table[key]
                called = [f.name for f in (value.func, *value.list.func) if f.name]
                yield key, list(map(of_name, called)) or value.SerializeToString(deterministic=True)

        def of(function: Any) -> bytes:
            signature, nodes = function.signature, function.node_def
            numbers = {x.name: n for n, x in enumerate([*signature.input_arg, *nodes])}

            def edge(text: str) -> tuple[int, str]:
                name, _, output = text.removeprefix("^").partition(":")
                return numbers[name], output

            parts: list[Any] = [list(attributes(function.attr))]
            for number, argument in enumerate(signature.input_arg):
                shapes = list(attributes(function.arg_attr[number].attr))
                parts.append((argument.type, list(map(str, argument.handle_data)), shapes))
            for node in nodes:
                inputs = [edge(x) for x in node.input if x[0] != "^"]
                after = sorted(edge(x) for x in node.input if x[0] == "^")
                own = list(attributes(node.attr, *["token"] * _is_host_call(node)))
                parts.append((node.op, node.device, inputs, after, own))
            parts += [edge(function.ret[x.name]) for x in signature.output_arg]
            parts += sorted(map(edge, function.control_ret.values()))
            return hashlib.blake2b(repr(parts).encode()).digest()

        return of(self._main)
