"""The REST API of TF Serving."""

import json
import re
from typing import Any

import numpy as np
import tensorflow as tf
import urllib3
from tensorflow.core.framework import types_pb2

from tfagents_lite.errors import ServerError, SettingsError

_URL = re.compile(r"https?://[^/\s]+(/\S*)?/v1/models/[^/:\s]+(/(versions|labels)/[^/:\s]+)?", re.I)
_TRY_AGAIN = (429, 502, 503, 504)


def _dtype(tensor: dict[str, Any]) -> np.dtype:
    return np.dtype(tf.as_dtype(types_pb2.DataType.Value(tensor["dtype"])).as_numpy_dtype)


class Server:
    """One served model. Requests share a connection, and are safe to retry."""

    def __init__(self, url: str, timeout: float, retries: int) -> None:
        # urllib3 does not send these, and they must not show in an error.
        url = re.sub(r"(?<=://)[^/\s]*@", "", url, count=1)
        self.url = url.strip().rstrip("/").removesuffix(":predict").removesuffix("/metadata")
        if not _URL.fullmatch(self.url):
            raise SettingsError(
                f"{url} is not a model's address, such as http://localhost:8501/v1/models/NAME."
            )
        retry = urllib3.Retry(
            total=retries,
            redirect=False,
            allowed_methods=None,
            status_forcelist=_TRY_AGAIN,
            backoff_factor=0.1,
            backoff_max=5,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        self._pool = urllib3.PoolManager(timeout=timeout, retries=retry)
        metadata = self._request("/metadata")
        try:
            self._signatures = metadata["metadata"]["signature_def"]["signature_def"]
            self.inputs = {
                name: (
                    _dtype(tensor),
                    tuple(int(d["size"]) for d in tensor["tensor_shape"]["dim"][1:]),
                )
                for name, tensor in self._signatures["details"]["inputs"].items()
            }
            self.outputs = list(self._signatures["serving_default"]["outputs"])
        except (KeyError, TypeError, ValueError):
            raise ServerError(
                f"The model at {self.url} was not exported by tfagents_lite."
            ) from None

    @property
    def signatures(self) -> list[str]:
        return [name for name in self._signatures if not name.startswith("__")]

    def _request(self, suffix: str, body: Any = None) -> Any:
        try:
            method = "GET" if body is None else "POST"
            reply = self._pool.request(method, self.url + suffix, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise ServerError(f"No answer from {self.url}: {cause}") from error
        try:
            content = json.loads(reply.data)
        except ValueError:
            content = None
        if reply.status != 200 or not isinstance(content, dict):
            text = reply.data.decode(errors="replace")[:300]
            said = content.get("error", text) if isinstance(content, dict) else text
            raise ServerError(f"{self.url} answered {reply.status}: {said}")
        return content

    def __call__(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        body = {"signature_name": signature, "inputs": {k: x.tolist() for k, x in inputs.items()}}
        specs = self._signatures[signature]["outputs"]
        try:
            outputs = self._request(":predict", body)["outputs"]
            # The server drops the name of a lone output.
            named = outputs if isinstance(outputs, dict) else dict.fromkeys(specs, outputs)
            # Printed with fewer digits, the lowest float32 can read back as minus infinity.
            with np.errstate(over="ignore"):
                arrays = {name: np.array(named[name], _dtype(spec)) for name, spec in specs.items()}
            return {k: np.nan_to_num(x, nan=np.nan) for k, x in arrays.items()}
        except (KeyError, TypeError, ValueError) as error:
            raise ServerError(
                f"{self.url} gave a reply that does not fit its signature."
            ) from error

    def close(self) -> None:
        self._pool.clear()
