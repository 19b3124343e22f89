"""Starting TensorFlow in a process: the right Keras backend, no fork, and few collections."""

import gc
import json
import os
import sys
from pathlib import Path

from tfagents_lite.errors import DependencyError, UsageError

# Whether the package has run TensorFlow here, and whether anything had before a fork.
_used = _forked = False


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


def collect_garbage_rarely() -> None:
    """For a process of ours: importing and tracing make millions of objects, few in cycles."""
    gc.set_threshold(100_000)


def require_own_threads() -> None:
    """Call before running anything in TensorFlow."""
    global _used
    if _forked:
        raise UsageError(
            "This process was forked from one that had used TensorFlow, whose threads do not "
            "survive a fork, so it would hang. Spawn it instead, as with "
            "multiprocessing.get_context('spawn'), or fork before TensorFlow is first used."
        )
    _used = True


def _tensorflow_has_started() -> bool:
    """Whether TensorFlow has started. The only public sign is that it refuses new threads."""
    config = getattr(sys.modules.get("tensorflow"), "config", None)
    if config is None:
        return False
    threads = config.threading.get_inter_op_parallelism_threads()
    try:
        config.threading.set_inter_op_parallelism_threads(threads + 1)
    except RuntimeError:
        return True
    config.threading.set_inter_op_parallelism_threads(threads)
    return False


def _after_fork() -> None:
    global _forked
    _forked = _used or _tensorflow_has_started()


def watch_for_forks() -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_after_fork)
