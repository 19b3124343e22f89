"""An export, opened by TF Serving's own loader. This needs only TensorFlow, of any recent version.

That loader is C++ `LoadSavedModel`, which TensorFlow's C API calls.

As a script it takes version folders, and prints `details` for each one's sample request.
"""

import ctypes
import functools
import json
import os
import sys
import weakref
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

JSON_DTYPES = {"float32", "float64", "int32", "int64", "uint8", "bool", "string"}


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


P = c_void_p
# Each function's result, and then its arguments.
FUNCTIONS = {
    "NewStatus": (P,),
    "GetCode": (c_int, P),
    "Message": (c_char_p, P),
    "DeleteStatus": (None, P),
    "NewGraph": (P,),
    "GraphOperationByName": (P, P, c_char_p),
    "DeleteGraph": (None, P),
    "NewBuffer": (ctypes.POINTER(Buffer),),
    "DeleteBuffer": (None, P),
    "NewSessionOptions": (P,),
    "DeleteSessionOptions": (None, P),
    "LoadSessionFromSavedModel": (P, P, P, c_char_p, P, c_int, P, P, P),
    "SessionRun": (None, P, P, P, P, c_int, P, P, c_int, P, c_int, P, P),
    "DeleteSession": (None, P, P),
    "AllocateTensor": (P, c_int, P, c_int, c_size_t),
    "TensorData": (P, P),
    "TensorByteSize": (c_size_t, P),
    "TensorType": (c_int, P),
    "NumDims": (c_int, P),
    "Dim": (c_int64, P, c_int),
    "DeleteTensor": (None, P),
}


@functools.cache
def c_api():
    library = ctypes.CDLL(str(min(Path(tf.__file__).parent.glob("libtensorflow_cc.*"))))
    for name, (result, *arguments) in FUNCTIONS.items():
        function = getattr(library, f"TF_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def with_status(function, *arguments):
    c = c_api()
    status = c.TF_NewStatus()
    result = function(*arguments, status)
    code, message = c.TF_GetCode(status), c.TF_Message(status).decode(errors="replace")
    c.TF_DeleteStatus(status)
    if code:
        raise tf.compat.v1.errors.exception_type_from_error_code(code)(None, None, message)
    return result


def to_tensor(array):
    c, dtype = c_api(), tf.as_dtype(array.dtype).as_datatype_enum
    shape = (c_int64 * array.ndim)(*array.shape)
    tensor = c.TF_AllocateTensor(dtype, shape, array.ndim, array.nbytes)
    ctypes.memmove(c.TF_TensorData(tensor), array.tobytes(), array.nbytes)
    return tensor


def to_array(tensor):
    c = c_api()
    content = ctypes.string_at(c.TF_TensorData(tensor), c.TF_TensorByteSize(tensor))
    shape = [c.TF_Dim(tensor, axis) for axis in range(c.TF_NumDims(tensor))]
    dtype = tf.as_dtype(c.TF_TensorType(tensor)).as_numpy_dtype
    return np.frombuffer(content, dtype).reshape(shape)


class Graph:
    def __init__(self, version):
        c, self.version = c_api(), Path(version)
        self.graph, options, meta = c.TF_NewGraph(), c.TF_NewSessionOptions(), c.TF_NewBuffer()
        weakref.finalize(self, c.TF_DeleteGraph, self.graph)
        source = os.fsencode(version), (c_char_p * 1)(b"serve"), 1
        try:
            self.session = with_status(
                c.TF_LoadSessionFromSavedModel, options, None, *source, self.graph, meta
            )
            self.meta = MetaGraphDef.FromString(ctypes.string_at(meta[0].data, meta[0].length))
        finally:
            c.TF_DeleteSessionOptions(options)
            c.TF_DeleteBuffer(meta)
        weakref.finalize(self, with_status, c.TF_DeleteSession, self.session)
        self.signatures = {k: v for k, v in self.meta.signature_def.items() if k[:2] != "__"}

    def find(self, tensors):
        places = [tensor.name.encode().split(b":") for tensor in tensors]
        operation = functools.partial(c_api().TF_GraphOperationByName, self.graph)
        return (Output * len(places))(*((operation(name), int(index)) for name, index in places))

    @functools.cached_property
    def python(self):
        """The server's loader has opened it, but strings go through Python's session."""
        session = tf.compat.v1.Session(graph=tf.Graph())
        with session.graph.as_default():
            tf.compat.v1.saved_model.load(session, ["serve"], str(self.version))
        return session

    def run(self, inputs, signature="serving_default"):
        """Like a server, and unlike Python's `Session.run`, this does not check shapes itself."""
        c, spec = c_api(), self.signatures[signature]
        given, wanted = dict(spec.inputs), dict(spec.outputs)
        if "spaces" in self.signatures:
            feeds = {tensor.name: inputs[name] for name, tensor in given.items()}
            return self.python.run({name: x.name for name, x in wanted.items()}, feeds)
        arrays = [
            np.array(inputs[k], tf.as_dtype(x.dtype).as_numpy_dtype) for k, x in given.items()
        ]
        tensors, results = (P * len(given))(*map(to_tensor, arrays)), (P * len(wanted))()
        feeds = self.find(given.values()), tensors, len(given)
        fetches = self.find(wanted.values()), results, len(wanted)
        try:
            with_status(c.TF_SessionRun, self.session, None, *feeds, *fetches, None, 0, None)
            return dict(zip(wanted, map(to_array, results), strict=True))
        finally:
            for tensor in [*tensors, *results]:
                c.TF_DeleteTensor(tensor)

    def columns(self, rows):
        """A request's `instances`, by input."""
        names = list(self.signatures["serving_default"].inputs)
        rows = [row if isinstance(row, dict) else {names[0]: row} for row in rows]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def sample_request(self):
        text = (self.version / "assets.extra" / "request.json").read_text()
        return self.columns(json.loads(text)["instances"])

    def faults(self):
        functions = list(self.meta.graph_def.library.function)
        nodes = [*self.meta.graph_def.node, *(n for f in functions for n in f.node_def)]
        found = [n.op for n in nodes if "PyFunc" in n.op or n.op.startswith("Xla")]
        parts = [
            x.attr["_XlaMustCompile"].b for x in nodes + functions if "_XlaMustCompile" in x.attr
        ]
        found += ["XLA"] * any(parts)
        for spec in self.signatures.values():
            for name, tensor in [*spec.inputs.items(), *spec.outputs.items()]:
                batched = [d.size for d in tensor.tensor_shape.dim[:1]] == [-1]
                if not batched or tf.as_dtype(tensor.dtype).name not in JSON_DTYPES:
                    found.append(name)
        return found


if __name__ == "__main__":
    graphs = [Graph(folder) for folder in sys.argv[1:]]
    for graph in graphs:
        for signature in graph.signatures:
            graph.run(graph.sample_request(), signature)
    replies = [graph.run(graph.sample_request(), "details") for graph in graphs]
    assert "tfagents_lite" not in sys.modules
    answers = [{name: x.tolist() for name, x in reply.items()} for reply in replies]
    print(json.dumps({"tensorflow": tf.__version__, "answers": answers}))
