"""Running a SavedModel, ONNX or LiteRT export as its server would, with no Python objects."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError, Message
from tensorflow.core.protobuf import saved_model_pb2

from tfagents_lite.errors import FormatError, SpaceError, import_extra
from tfagents_lite.files import plain_path
from tfagents_lite.serving import graphs
from tfagents_lite.serving.card import ExportSpec, Specs
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.startup import require_own_threads

_INIT = "__saved_model_init_op"
_TELEMETRY_OFF = "ORT_DISABLE_TELEMETRY"
_NOT_BUILT_IN = ("CUSTOM", "DELEGATE", "STABLEHLO_CUSTOM_CALL")
_decoded = np.frompyfunc(lambda text: text.decode(errors="replace"), 1, 1)


class UnknownOpsError(FormatError):
    """An export would run ops that are not known to be free of effects."""

    ops: list[str]


class SavedModelRuntime:
    def __init__(self, folder: Path) -> None:
        require_own_threads()
        file = folder / "saved_model.pb"
        with plain_path(folder) as plain:
            try:
                meta = saved_model_pb2.SavedModel.FromString(file.read_bytes()).meta_graphs[0]
                self._signatures = meta.signature_def
                graph = self._import(meta, folder, plain)
            except FormatError:
                raise
            except (DecodeError, IndexError, ValueError, tf.errors.OpError) as error:
                raise FormatError(f"{file} is corrupt.") from error
            config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
            self._session = tf.compat.v1.Session(graph=graph, config=config)
            try:
                self._restore(meta)
            except (tf.errors.OpError, TypeError, ValueError) as error:
                self.close()
                raise FormatError(
                    f"The variables or assets in {folder} are missing or corrupt."
                ) from error

    def _import(self, meta: Any, folder: Path, plain: Path) -> tf.Graph:
        """Only what was checked is imported, so nothing else can run."""
        tensors = [asset.tensor_info for asset in meta.asset_file_def]
        for signature in self._signatures.values():
            tensors += [*signature.inputs.values(), *signature.outputs.values()]
        loading = [meta.saver_def.restore_op_name, meta.saver_def.filename_tensor_name]
        definition = graphs.needed_for(meta.graph_def, loading + [x.name for x in tensors])
        if ops := graphs.unknown_ops(definition):
            error = UnknownOpsError(f"{folder} is not just a policy: it uses {', '.join(ops)}.")
            error.ops = ops
            raise error
        graphs.confine_reads(definition, plain)
        graphs.draw_seeds(definition)
        graph = tf.Graph()
        with graph.as_default():
            tf.graph_util.import_graph_def(definition, name="")
        return graph

    def _restore(self, meta: Any) -> None:
        # Bare names, since `confine_reads` supplies the folders.
        assets = {asset.tensor_info.name: asset.filename for asset in meta.asset_file_def}
        source = {meta.saver_def.filename_tensor_name: "variables"}
        self._session.run(meta.saver_def.restore_op_name, assets | source)
        if _INIT in self._signatures:
            self._session.run(self._signatures[_INIT].outputs[_INIT].name, assets)

    @property
    def signatures(self) -> list[str]:
        return [name for name in self._signatures if name != _INIT]

    def fits(self, spec: ExportSpec) -> bool:
        """Whether the signatures that every export has take and give what `spec` says."""

        def described(tensor: Any) -> tuple[np.dtype, tuple[int, ...]]:
            shape = tuple(axis.size for axis in tensor.tensor_shape.dim[1:])
            return np.dtype(tf.as_dtype(tensor.dtype).as_numpy_dtype), shape

        return all(
            signature is not None
            and {name: described(x) for name, x in signature.inputs.items()} == spec.inputs
            and all(
                name in signature.outputs
                and tf.TensorShape(signature.outputs[name].tensor_shape).is_compatible_with(
                    (None, *shape)
                )
                for name, (_, shape) in spec.outputs.items()
            )
            for signature in map(self._signatures.get, ("serving_default", "details"))
        )

    def __call__(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        require_own_threads()
        spec = self._signatures[signature]
        feeds = {tensor.name: inputs[name] for name, tensor in spec.inputs.items()}
        try:
            outputs = self._session.run({k: x.name for k, x in spec.outputs.items()}, feeds)
        except tf.errors.InvalidArgumentError as error:
            raise SpaceError(
                f"The export refused this input: {error.message.strip()[-300:]}"
            ) from None
        return {k: _decoded(x) if x.dtype == object else x for k, x in outputs.items()}

    def close(self) -> None:
        self._session.close()


class ConvertedRuntime:
    """A model in one file, which cannot sample and has no checks of its own."""

    signatures = ("serving_default", "details")
    stored_signatures: tuple[str, ...]
    """The signatures that the file itself has."""
    inputs: Specs
    outputs: Specs

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self._open(file.read_bytes())
        except (FormatError, ImportError, OSError):
            raise
        except Exception as error:  # The runtimes' errors have no other base in common.
            raise FormatError(f"{file} is corrupt: {str(error).strip()[-300:]}") from error

    def _open(self, content: bytes) -> None:
        raise NotImplementedError

    def _invoke(self, signature: str, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def close(self) -> None:
        """The model holds only memory, which goes when it does."""

    def _refusal(self, cause: str) -> FormatError:
        return FormatError(f"{self.file} is not just a policy: it {cause}.")

    def input_names(self, names: list[str]) -> dict[str, str]:
        """What the model calls each of a task's inputs."""
        return {name: name for name in names}

    def fits(self, spec: ExportSpec) -> bool:
        """Whether the model takes and gives what `spec` says."""
        names = self.input_names(list(spec.inputs))
        inputs = {names[name]: x for name, x in spec.inputs.items()}
        return self.inputs == inputs and spec.outputs.items() <= self.outputs.items()

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        """What the model itself gives, unchecked."""
        names = self.input_names(list(inputs))
        try:
            return self._invoke(signature, {names[name]: x for name, x in inputs.items()})
        except Exception as error:
            cause = str(error).strip()[-300:]
            raise SpaceError(f"The export refused this input: {cause}") from None

    def __call__(self, signature: str, inputs: Arrays) -> Arrays:
        if len(next(iter(inputs.values()))):
            outputs = self.run("details", inputs)  # An action alone would hide an overflow.
        else:  # Some kernels fail on an empty batch.
            outputs = {k: np.zeros((0, *shape), kind) for k, (kind, shape) in self.outputs.items()}
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise SpaceError("The export refused this input: the policy overflowed on it.")
        return outputs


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


def _onnx_specs(values: Any) -> Specs:
    dtype_of = import_onnx().helper.tensor_dtype_to_np_dtype
    types = {value.name: value.type.tensor_type for value in values}
    return {
        name: (dtype_of(x.elem_type), tuple(axis.dim_value for axis in x.shape.dim[1:]))
        for name, x in types.items()
    }


class OnnxRuntime(ConvertedRuntime):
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
        self.inputs, self.outputs = _onnx_specs(model.graph.input), _onnx_specs(model.graph.output)

    def input_names(self, names: list[str]) -> dict[str, str]:
        return distinct_names(names, self.outputs)

    def _invoke(self, signature: str, inputs: Arrays) -> Arrays:
        names = list(self.outputs)
        return dict(zip(names, self._session.run(names, inputs), strict=True))


def import_litert(module: str) -> Any:
    return import_extra(f"ai_edge_litert.{module}", "The LiteRT format", "litert")


def _litert_specs(details: dict[str, Any]) -> Specs:
    return {k: (np.dtype(x["dtype"]), tuple(x["shape"][1:].tolist())) for k, x in details.items()}


class LiteRtRuntime(ConvertedRuntime):
    stored_signatures = ConvertedRuntime.signatures

    def _open(self, content: bytes) -> None:
        self._require_self_contained(content)
        interpreter = import_litert("interpreter").Interpreter(model_content=content)
        self._runners = {name: interpreter.get_signature_runner(name) for name in self.signatures}
        self.inputs = _litert_specs(self._runners["details"].get_input_details())
        self.outputs = _litert_specs(self._runners["details"].get_output_details())
        self._lock = threading.Lock()

    def _require_self_contained(self, content: bytes) -> None:
        schema = import_litert("schema_py_generated")
        if not schema.Model.ModelBufferHasIdentifier(content, 0):
            raise ValueError("it is no LiteRT model")
        model = schema.Model.GetRootAs(content)
        refused = {getattr(schema.BuiltinOperator, name) for name in _NOT_BUILT_IN}
        for code in map(model.OperatorCodes, range(model.OperatorCodesLength())):
            if {code.BuiltinCode(), code.DeprecatedBuiltinCode()} & refused:
                name = (code.CustomCode() or b"").decode(errors="replace")
                raise self._refusal(f"uses the custom op {name!r:.60}")
        # Older releases of LiteRT know no external buffers, and so cannot read them.
        for count in ("ExternalBufferGroupsLength", "ExternalBuffersLength"):
            if hasattr(model, count) and getattr(model, count)():
                raise self._refusal("reads weights from another file")

    def _invoke(self, signature: str, inputs: Arrays) -> Arrays:
        with self._lock:  # An interpreter has one set of buffers.
            return dict(self._runners[signature](**inputs))
