"""Finding the layer that keeps a policy from being exported."""

import re
from typing import Any

from tfagents_lite.errors import ExportError
from tfagents_lite.networks import layers_in
from tfagents_lite.policies.policy import Policy
from tfagents_lite.serving.graphs import all_nodes

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def culprit(policy: Policy, node_name: str) -> str:
    names = {layer.name for layer in layers_in(policy)}
    for scope in reversed(node_name.split("/")[:-1]):
        # TensorFlow numbers a scope that it has seen before.
        for name in (re.sub(r"_\d+$", "", scope), scope):
            if name in names:
                return f"The layer {name!r}"
    return f"The op {node_name!r}"


def require_portable(policy: Policy, function: Any) -> None:
    graph = function.get_concrete_function().graph.as_graph_def()
    library = {f.signature.name: f for f in graph.library.function}

    def need(node: Any) -> str | None:
        if node.op in _PYTHON_OPS:
            return "calls back into Python, which a server does not have. Use TensorFlow ops"
        called = [library[a.func.name] for a in node.attr.values() if a.func.name in library]
        if any(
            "_XlaMustCompile" in x.attr and x.attr["_XlaMustCompile"].b for x in [node, *called]
        ):
            return (
                "needs XLA, which a stock server has switched off and other runtimes lack. Drop "
                "jit_compile, and avoid grouped or channels-first convolutions"
            )
        return next(filter(None, (need(inner) for f in called for inner in f.node_def)), None)

    for node in all_nodes(graph):
        if problem := need(node):
            raise ExportError(f"{culprit(policy, node.name)} {problem}.")
