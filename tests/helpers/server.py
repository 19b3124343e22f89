"""A stand-in for TF Serving's REST API, and a way to start the real server instead."""

import base64
import contextlib
import http.server
import json
import re
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict

from tests.helpers.graph import Graph


class RefusedError(Exception):
    pass


def as_json(name, values):
    if values.dtype != object:
        return values.tolist()
    if name.endswith("_bytes"):
        return [{"b64": base64.b64encode(x).decode()} for x in values]
    return [x.decode() for x in values]


def require_json_type(values, dtype):
    """Integers may fill floats, but not the other way round, and booleans are only booleans."""
    kinds = {"f": (int, float), "b": (bool,), "O": (str,)}
    allowed = kinds.get(np.dtype(dtype.as_numpy_dtype).kind, (int,))
    for value in tf.nest.flatten(values):
        if type(value) not in allowed:
            raise RefusedError(400, f"JSON Value: {value} is not of expected type: {dtype.name}")


def predict(graph, body):
    if ("instances" in body) == ("inputs" in body):
        raise RefusedError(400, "Exactly one of 'instances' and 'inputs' is needed")
    signature = body.get("signature_name", "serving_default")
    if signature not in graph.signatures:
        raise RefusedError(400, f'Serving signature name: "{signature}" not found')
    wanted = graph.signatures[signature].inputs
    given = graph.columns(body["instances"]) if "instances" in body else body["inputs"]
    given = given if isinstance(given, dict) else {next(iter(wanted)): given}
    for name, tensor in wanted.items():
        if name not in given:
            raise RefusedError(400, f"Missing named input: {name}")
        require_json_type(given[name], tf.as_dtype(tensor.dtype))
    try:
        outputs = {name: as_json(name, x) for name, x in graph.run(given, signature).items()}
    except (tf.errors.InvalidArgumentError, ValueError) as error:
        raise RefusedError(400, str(error)) from None
    if len(outputs) == 1:
        (reply,) = outputs.values()
    elif "instances" in body:
        reply = [
            dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)
        ]
    else:
        reply = outputs
    return {"predictions" if "instances" in body else "outputs": reply}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.clients.append(self.client_address)
        try:
            if server.mishaps:
                server.mishaps.pop(0)()
            match = re.fullmatch(r"/v1/models/(\w+)(?:/versions/(\d+))?(.*)", self.path)
            status, reply = 200, self.route(server.graph(match[1], match[2]), match[3], body)
        except RefusedError as error:
            status, reply = error.args[0], {"error": error.args[1]}
        content = json.dumps(reply).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = answer

    def route(self, graph, suffix, body):
        if suffix == ":predict":
            return predict(graph, json.loads(body))
        signatures = {
            name: MessageToDict(spec, preserving_proto_field_name=True)
            for name, spec in graph.meta.signature_def.items()
        }
        return {"metadata": {"signature_def": {"signature_def": signatures}}}

    def log_message(self, *arguments):
        pass


class StandIn(http.server.ThreadingHTTPServer):
    """Each of `mishaps` is called in place of the start of one request."""

    def __init__(self, base):
        super().__init__(("127.0.0.1", 0), Handler)
        self.base, self.graphs, self.clients, self.mishaps = Path(base), {}, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1/models/policy"

    def graph(self, name, version):
        newest = str(max(int(p.name) for p in self.base.iterdir() if p.name.isdigit()))
        if name != "policy" or version not in (None, newest):
            raise RefusedError(404, f"Servable not found for request: Latest({name})")
        if newest not in self.graphs:
            self.graphs[newest] = Graph(self.base / newest)
        return self.graphs[newest]


@contextlib.contextmanager
def stand_in(base):
    with StandIn(base) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            server.graphs.clear()  # A session that a daemon thread frees at exit aborts Python.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def real_server(base):
    port = free_port()
    flags = {"port": free_port(), "rest_api_port": port, "model_name": "policy"}
    flags |= {"model_base_path": Path(base).resolve()}
    server = subprocess.Popen(
        ["tensorflow_model_server", *(f"--{k}={v}" for k, v in flags.items())]
    )
    server.url = f"http://127.0.0.1:{port}/v1/models/policy"
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(server.url):
                break
            time.sleep(0.2)
        yield server
    finally:
        server.terminate()
        server.wait()
