"""Running a SavedModel as TF Serving does: by tensor name, with no Python objects restored."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from tfagents_lite.errors import FormatError, SpaceError

PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_FILE_OPS = {"ReadFile", "WriteFile", "MatchingFiles", "PrintV2", "Save", "SaveSlices"}
_INIT = "__saved_model_init_op"


def all_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


class Runtime:
    def __init__(self, folder: Path) -> None:
        try:
            model = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
            meta = model.meta_graphs[0]
        except (DecodeError, IndexError) as error:
            raise FormatError(f"{folder / 'saved_model.pb'} is corrupt.") from error
        if unsafe := {node.op for node in all_nodes(meta.graph_def)} & (PYTHON_OPS | _FILE_OPS):
            raise FormatError(
                f"{folder} is not just a policy: it uses {', '.join(sorted(unsafe))}."
            )
        self._signatures = meta.signature_def
        graph = tf.Graph()
        with graph.as_default():
            tf.graph_util.import_graph_def(meta.graph_def, name="")
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        try:
            self._restore(folder, meta)
        except tf.errors.OpError as error:
            raise FormatError(f"The variables in {folder} are missing or corrupt.") from error

    def _restore(self, folder: Path, meta: meta_graph_pb2.MetaGraphDef) -> None:
        assets = {
            a.tensor_info.name: str(folder / "assets" / a.filename) for a in meta.asset_file_def
        }
        source = {meta.saver_def.filename_tensor_name: str(folder / "variables" / "variables")}
        self._session.run(meta.saver_def.restore_op_name, assets | source)
        if _INIT in self._signatures:
            self._session.run(self._signatures[_INIT].outputs[_INIT].name, assets)

    @property
    def signatures(self) -> list[str]:
        return [name for name in self._signatures if name != _INIT]

    def __call__(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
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
