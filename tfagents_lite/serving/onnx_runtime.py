"""Running an ONNX model that holds standard ops and its own weights, and nothing else."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Any

from google.protobuf.message import Message

from tfagents_lite.errors import import_extra
from tfagents_lite.serving.converted import Converted
from tfagents_lite.serving.wire import Specs
from tfagents_lite.spaces.task import Arrays

_TELEMETRY_OFF = "ORT_DISABLE_TELEMETRY"


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    """ONNX Runtime reports usage unless told not to as it starts. tf2onnx sets the log level."""
    before = {name: os.environ.get(name) for name in (_TELEMETRY_OFF, "TF_CPP_MIN_LOG_LEVEL")}
    os.environ.setdefault(_TELEMETRY_OFF, "1")
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def import_onnx(module: str = "onnx") -> Any:
    with _environment_kept():
        return import_extra(module, "The ONNX format", "onnx")


def distinct_names(inputs: list[str], outputs: Collection[str]) -> dict[str, str]:
    """ONNX has one namespace, so an input that is named like an output takes a prefix."""
    names = {name: name for name in inputs}
    for name in sorted(names.keys() & set(outputs)):
        while names[name] in {*inputs, *outputs}:
            names[name] = f"observation_{names[name]}"
    return names


def parts_of(message: Any, kind: type) -> Iterator[Any]:
    """Every message of one `kind`, however deep in subgraphs, attributes or functions."""
    if isinstance(message, kind):
        yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from parts_of(part, kind)


def foreign_nodes(model: Any) -> list[Any]:
    """The nodes whose op is not in the ONNX standard."""
    onnx = import_onnx()
    nodes = parts_of(model, onnx.NodeProto)
    return [node for node in nodes if node.domain or not onnx.defs.has(node.op_type)]


def _specs(values: Any) -> Specs:
    dtype_of = import_onnx().helper.tensor_dtype_to_np_dtype
    types = {value.name: value.type.tensor_type for value in values}
    return {
        name: (dtype_of(x.elem_type), tuple(axis.dim_value for axis in x.shape.dim[1:]))
        for name, x in types.items()
    }


class OnnxRuntime(Converted):
    stored_signatures = ("details",)

    def _open(self, content: bytes) -> None:
        onnx, runtime = import_onnx(), import_onnx("onnxruntime")
        model = onnx.ModelProto.FromString(content)
        if nodes := foreign_nodes(model):
            ops = sorted({f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes})
            raise self._refusal(f"uses {', '.join(ops)}")
        if any(x.data_location or x.external_data for x in parts_of(model, onnx.TensorProto)):
            raise self._refusal("reads weights from another file")
        # The runtime gets only what was checked. Metadata can hold options for the session.
        model.DiscardUnknownFields()
        model.ClearField("metadata_props")
        options = runtime.SessionOptions()
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Idle threads would otherwise take the cores from the envs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4  # Its errors are raised too.
        with _environment_kept():
            self._session = runtime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        self.inputs, self.outputs = _specs(model.graph.input), _specs(model.graph.output)

    def input_names(self, names: list[str]) -> dict[str, str]:
        return distinct_names(names, self.outputs)

    def _invoke(self, signature: str, inputs: Arrays) -> Arrays:
        names = list(self.outputs)
        return dict(zip(names, self._session.run(names, inputs), strict=True))
