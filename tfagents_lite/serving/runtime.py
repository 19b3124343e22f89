"""Running a SavedModel as TF Serving does: by tensor name, with no Python objects restored."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from tfagents_lite.errors import FormatError, SpaceError
from tfagents_lite.serving import graphs
from tfagents_lite.serving.paths import plain_path
from tfagents_lite.serving.wire import Wire
from tfagents_lite.startup import require_own_threads

_INIT = "__saved_model_init_op"


class UnknownOpsError(FormatError):
    """An export would run ops that are not known to be free of effects."""

    ops: list[str]


class Runtime:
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
        definition = graphs.reached(meta.graph_def, loading + [x.name for x in tensors])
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

    def fits(self, wire: Wire) -> bool:
        """Whether the signatures that every export has take and give what `wire` says."""

        def described(tensor: Any) -> tuple[np.dtype, tuple[int, ...]]:
            shape = tuple(axis.size for axis in tensor.tensor_shape.dim[1:])
            return np.dtype(tf.as_dtype(tensor.dtype).as_numpy_dtype), shape

        return all(
            spec is not None
            and {name: described(x) for name, x in spec.inputs.items()} == wire.inputs
            and all(
                name in spec.outputs
                and tf.TensorShape(spec.outputs[name].tensor_shape).is_compatible_with(
                    (None, *shape)
                )
                for name, (_, shape) in wire.outputs.items()
            )
            for spec in map(self._signatures.get, ("serving_default", "details"))
        )

    def __call__(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        require_own_threads()
        spec = self._signatures[signature]
        feeds = {tensor.name: inputs[name] for name, tensor in spec.inputs.items()}
        try:
            return dict(self._session.run({k: x.name for k, x in spec.outputs.items()}, feeds))
        except tf.errors.InvalidArgumentError as error:
            raise SpaceError(
                f"The export refused this input: {error.message.strip()[-300:]}"
            ) from None

    def close(self) -> None:
        self._session.close()
