"""Cutting a stored graph down to what will run, so that all of that can be checked."""

import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorflow.core.framework import graph_pb2

from tfagents_lite.serving.allowed_ops import ALLOWED, READERS


def all_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _called(attributes: Any) -> Iterator[str]:
    for value in attributes.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield function.name
            yield from _called(function.attr)


def reached(graph: Any, roots: Iterable[str]) -> Any:
    """A copy with only what the ops or tensors `roots` need. Called functions are kept whole."""
    nodes = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    kept = graph_pb2.GraphDef(versions=graph.versions)
    names = list(roots)
    while names:
        if (node := nodes.pop(names.pop().lstrip("^").partition(":")[0], None)) is not None:
            kept.node.append(node)
            names += node.input
            if "_class" in node.attr:  # The nodes that it must share a device with.
                names += [x.decode().removeprefix("loc:@") for x in node.attr["_class"].list.s]
    callers = list(kept.node)
    while callers:
        for name in _called(callers.pop().attr):
            if (function := functions.pop(name, None)) is not None:
                kept.library.function.append(function)
                callers += function.node_def
    return kept


def unknown_ops(graph: Any) -> list[str]:
    """The ops that might have an effect."""
    # TensorFlow can also run an op that is named where a function is expected.
    functions = {function.signature.name for function in graph.library.function}
    named = {name for node in all_nodes(graph) for name in _called(node.attr)} - functions
    return sorted(named | ({node.op for node in all_nodes(graph)} - ALLOWED))


def confine_reads(graph: Any, folder: Path) -> None:
    """Make each op that reads a file look for it in `folder`, whatever path it is given."""
    bodies = [(graph.node, ""), *((f.node_def, ":output:0") for f in graph.library.function)]
    for nodes, output in bodies:
        for reader in [node for node in nodes if node.op in READERS]:
            index, subfolder = READERS[reader.op]
            path = nodes.add(name=f"{reader.name}/confined", op="StaticRegexReplace")
            path.input.append(reader.input[index])
            path.attr["pattern"].s = rb"^(\C*[/\\])?"
            path.attr["rewrite"].s = os.fsencode(f"{folder / subfolder}/".replace("\\", "\\\\"))
            path.attr["replace_global"].b = False
            reader.input[index] = path.name + output


def draw_seeds(graph: Any) -> None:
    """Give `sample` the random seeds that TensorFlow would, but will not under op determinism."""
    for node in all_nodes(graph):
        if node.op == "RandomUniformInt" and not (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed"].i, node.attr["seed2"].i = secrets.randbits(63), secrets.randbits(63)
