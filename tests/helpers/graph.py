"""An export, run as TF Serving runs it. This needs only TensorFlow, of any recent version.

As a script it takes version folders, and prints `details` for each one's sample request.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

JSON_DTYPES = {"float32", "float64", "int32", "int64", "uint8", "bool"}


class Graph:
    def __init__(self, version):
        self.version = Path(version)
        self.session = tf.compat.v1.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            self.meta = tf.compat.v1.saved_model.load(self.session, ["serve"], str(version))
        self.signatures = {k: v for k, v in self.meta.signature_def.items() if k[:2] != "__"}

    def run(self, inputs, signature="serving_default"):
        """Like a server, and unlike `Session.run`, this does not check shapes itself."""
        spec = self.signatures[signature]
        names, outputs = list(spec.inputs), list(spec.outputs)
        options = CallableOptions()
        options.feed.extend(spec.inputs[name].name for name in names)
        options.fetch.extend(spec.outputs[name].name for name in outputs)
        feeds = [
            np.array(inputs[n], tf.as_dtype(spec.inputs[n].dtype).as_numpy_dtype) for n in names
        ]
        return dict(
            zip(outputs, self.session._make_callable_from_options(options)(*feeds), strict=True)
        )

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
