"""Converting a policy's `details` to ONNX, with tf2onnx."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.errors import ExportError, FormatError
from tfagents_lite.policy import Policy
from tfagents_lite.serving.runtimes import (
    OnnxRuntime,
    distinct_names,
    foreign_nodes,
    import_onnx,
    parts_of,
)
from tfagents_lite.serving.signatures import (
    endpoints,
    export_spec,
    input_specs,
    layer_of_node,
    require_portable,
)

OPSET = 17
_WAY_OUT = "Write that layer with other ops, or export with format='savedmodel'."
_ROUNDING = "RoundTo"
# tf2onnx keeps the functions of the graph that it is converting in a global table.
_CONVERTING = threading.Lock()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """tf2onnx logs the failures that are raised here, and sets off one needless warning."""

    def wanted(record: logging.LogRecord) -> bool:
        return "serializing table_initializer" not in record.getMessage()

    logger, handler = logging.getLogger("tf2onnx"), logging.NullHandler()
    logger.addHandler(handler)
    tf.get_logger().addFilter(wanted)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        tf.get_logger().removeFilter(wanted)


def _hide_roundings(graph: tf.Graph, _: Any, nodes: list[Any]) -> list[Any]:
    """Rename casts to 16 bits, since tf2onnx drops one that is cast back.

    A `Sequential` that was built under mixed precision rounds its input in that way.
    """
    casts = {op.name: op.outputs[0].dtype for op in graph.get_operations() if op.type == "Cast"}
    for node in nodes:
        if node.type == "Cast" and casts.get(node.name) in (tf.float16, tf.bfloat16):
            node.type = _ROUNDING + casts[node.name].name.upper()
    return nodes


def _spelled_out(node: Any) -> list[Any]:
    """`node` in standard ops. tf2onnx lacks those behind GELU, CELU and symlog."""
    onnx = import_onnx()
    make = onnx.helper.make_node
    if node.op_type.startswith(_ROUNDING):
        dtype = onnx.TensorProto.DataType.Value(node.op_type.removeprefix(_ROUNDING))
        return [make("Cast", node.input, node.output, node.name, to=dtype)]
    if node.op_type not in ("Erfc", "Expm1", "Log1p"):
        return [node]
    x, inner, constant, one = node.input[0], *(f"{node.name}/{k}" for k in ("inner", "1", "one"))
    first, second = {
        "Erfc": (("Erf", [x]), ("Sub", [one, inner])),
        "Expm1": (("Exp", [x]), ("Sub", [inner, one])),
        "Log1p": (("Add", [x, one]), ("Log", [inner])),
    }[node.op_type]
    return [
        make("Constant", [], [constant], constant, value_float=1.0),
        make("CastLike", [constant, x], [one], one),
        make(*first, [inner], inner),
        make(*second, node.output, node.name),
    ]


def _spell_out_missing_ops(model: Any) -> None:
    # Innermost first, since rewriting a graph copies those inside it.
    for graph in reversed(list(parts_of(model, import_onnx().GraphProto))):
        nodes = [part for node in graph.node for part in _spelled_out(node)]
        graph.ClearField("node")
        graph.node.extend(nodes)


def _store_captures(model: Any, function: Any) -> None:
    """tf2onnx makes an input of each plain tensor that a layer holds."""
    held = function.captured_inputs
    placeholders = function.inputs[len(function.inputs) - len(held) :]
    values = {placeholder.name: x for placeholder, x in zip(placeholders, held, strict=True)}
    for declared in [x for x in model.graph.input if x.name in values]:
        model.graph.input.remove(declared)
        array = np.asarray(values[declared.name])
        model.graph.initializer.append(import_onnx().numpy_helper.from_array(array, declared.name))


def _declare_shapes(model: Any, shapes: dict[str, tf.TensorShape]) -> None:
    """tf2onnx gives each batch axis another name, and forgets some sizes."""
    for value in [*model.graph.input, *model.graph.output]:
        shape = value.type.tensor_type.shape
        shape.ClearField("dim")
        shape.dim.add(dim_param="batch")
        for size in shapes[value.name][1:]:
            shape.dim.add(dim_value=size)


def _convert(policy: Policy) -> Any:
    converter = import_onnx("tf2onnx.convert")
    details, specs = endpoints(policy, checked=False)["details"], input_specs(export_spec(policy))
    traced = tf.function(details, input_signature=specs)
    require_portable(policy, traced)
    # Traced shapes may have unknown sizes.
    outputs = policy.details(tf.nest.map_structure(tf.constant, policy.zeros(1)))
    names = distinct_names([spec.name for spec in specs], outputs)
    if any(old != new for old, new in names.items()):
        specs = [tf.TensorSpec(x.shape, x.dtype, names[x.name]) for x in specs]
        traced = tf.function(details, input_signature=specs)
    graph = traced.get_concrete_function().graph
    rewriters = [functools.partial(_hide_roundings, graph)]
    try:
        with _CONVERTING, _quietly():
            model, _ = converter.from_function(
                traced, specs, opset=OPSET, custom_rewriter=rewriters
            )
    except Exception as error:
        raise _failure(policy, [op.name for op in graph.get_operations()], error) from error
    _spell_out_missing_ops(model)
    if nodes := foreign_nodes(model):
        raise ExportError(
            f"{layer_of_node(policy, nodes[0].name)} uses {nodes[0].op_type}, which does not "
            f"convert to standard ONNX. {_WAY_OUT}"
        )
    _store_captures(model, traced.get_concrete_function())
    _declare_shapes(model, {k: x.shape for k, x in ({x.name: x for x in specs} | outputs).items()})
    return model


def _failure(policy: Policy, nodes: list[str], error: BaseException) -> ExportError:
    """Blame the layer of whichever node the converter's or the runtime's message names."""
    named = [name for name in nodes if "/" in name and name in str(error)]
    subject = layer_of_node(policy, max(named, key=len)) if named else "One of the policy's layers"
    cause = str(error).strip().rstrip(".")[-300:]
    return ExportError(f"{subject} does not convert to ONNX: {cause}. {_WAY_OUT}")


def write_onnx(policy: Policy, file: Path) -> OnnxRuntime:
    """Write the model, and open it as `tfl.load_policy` would."""
    import_onnx("onnxruntime")
    model = _convert(policy)
    file.write_bytes(model.SerializeToString())
    try:
        return OnnxRuntime(file)
    except FormatError as error:
        nodes = [node.name for node in parts_of(model, import_onnx().NodeProto)]
        raise _failure(policy, nodes, error.__cause__ or error) from error
