"""Refuse a Keras backend other than TensorFlow, before Keras fails less clearly."""

import json
import os
import sys
from pathlib import Path

from tfagents_lite.errors import DependencyError


def _chosen_backend() -> str:
    if "keras" in sys.modules and hasattr(sys.modules["keras"], "backend"):
        return str(sys.modules["keras"].backend.backend())
    if os.environ.get("KERAS_BACKEND"):
        return os.environ["KERAS_BACKEND"]
    home = Path(os.environ.get("KERAS_HOME", Path.home() / ".keras"))
    try:
        return str(json.loads((home / "keras.json").read_text("utf-8"))["backend"])
    except (OSError, ValueError, KeyError):
        return "tensorflow"


def require_tensorflow_backend() -> None:
    backend = _chosen_backend()
    if backend != "tensorflow":
        raise DependencyError(
            f"tfagents_lite needs Keras's TensorFlow backend, but the backend is {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before Keras is first imported."
        )
