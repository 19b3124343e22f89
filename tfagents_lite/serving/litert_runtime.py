"""Running a LiteRT model that holds built-in ops and its own weights, and nothing else."""

import threading
from typing import Any

import numpy as np

from tfagents_lite.errors import import_extra
from tfagents_lite.serving.converted import Converted
from tfagents_lite.serving.wire import Specs
from tfagents_lite.spaces.task import Arrays

_NOT_BUILT_IN = ("CUSTOM", "DELEGATE", "STABLEHLO_CUSTOM_CALL")


def import_litert(module: str) -> Any:
    return import_extra(f"ai_edge_litert.{module}", "The LiteRT format", "litert")


def _specs(details: dict[str, Any]) -> Specs:
    return {k: (np.dtype(x["dtype"]), tuple(x["shape"][1:].tolist())) for k, x in details.items()}


class LiteRtRuntime(Converted):
    stored_signatures = Converted.signatures

    def _open(self, content: bytes) -> None:
        self._require_self_contained(content)
        interpreter = import_litert("interpreter").Interpreter(model_content=content)
        self._runners = {name: interpreter.get_signature_runner(name) for name in self.signatures}
        self.inputs = _specs(self._runners["details"].get_input_details())
        self.outputs = _specs(self._runners["details"].get_output_details())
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
