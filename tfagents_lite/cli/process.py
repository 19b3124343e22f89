"""Process-wide choices, which only the command line may make."""

import contextlib
import ctypes
import gc
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from tfagents_lite.cli import program_cache
from tfagents_lite.startup import collect_garbage_rarely, require_tensorflow_backend

# Multiply-adds in one layer's forward pass, below which a second thread costs more than it saves.
_WORTH_THREADS = 8_000_000


def threads_for(hidden_units: Sequence[int], rows: int, images: bool = False) -> int:
    """How many threads TensorFlow should use within one op. Zero means all cores."""
    if images:
        return 0
    units = sorted(hidden_units)[-2:]
    return 0 if units and rows * units[0] * units[-1] >= _WORTH_THREADS else 1


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    """Hide what C++ code prints before its log level applies, unless the import fails."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        except BaseException:
            sink.seek(0)
            os.write(original, sink.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


def _has_nvidia_driver() -> bool:
    return any(map(os.path.exists, ("/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so")))


def _why_no_gpu() -> str:
    """TensorFlow's reason. It gives that once, at a log level that is off in this process."""
    code = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
    loud = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0"}
    said = subprocess.run([sys.executable, "-c", code], env=loud, capture_output=True, text=True)
    reasons = re.findall(r"(?im)\] (.*(?:cuda|cuinit|cudnn|dlopen|gpu).*)", said.stderr)
    return str(reasons[-1]) if reasons else "it gives no reason"


def explain_missing_gpu() -> None:
    """Say in one line why a machine with an NVIDIA driver is about to train on its CPU."""
    import tensorflow as tf

    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if _has_nvidia_driver() and not hidden and not tf.config.list_physical_devices("GPU"):
        print(
            f"TensorFlow cannot use this machine's GPU: {_why_no_gpu().rstrip('.')}. Install the "
            "'gpu' extra, or choose --set device=cpu.",
            file=sys.stderr,
        )


def _keep_freed_memory() -> None:
    """XLA frees its scratch memory after each call, and glibc would hand it back every time."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 256 * 2**20)


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def prepare_process(threads: int | None = None) -> None:
    """Import TensorFlow quietly, and let it take GPU memory only as it needs it."""
    require_tensorflow_backend()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not has_display():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    _keep_freed_memory()
    first = "tensorflow" not in sys.modules
    if first:
        collect_garbage_rarely()
    with _muted_stderr():
        import tensorflow as tf

        if first:
            gc.freeze()
            program_cache.enable()
        tf.get_logger().setLevel("ERROR")
        # Too late only if the caller has used TensorFlow already, and then its choices stand.
        with contextlib.suppress(RuntimeError):
            for gpu in tf.config.list_physical_devices("GPU"):
                tf.config.experimental.set_memory_growth(gpu, True)
    if threads is not None:
        set_threads(threads)


def set_threads(threads: int) -> None:
    import tensorflow as tf

    if "TF_NUM_INTRAOP_THREADS" not in os.environ:
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(threads)
