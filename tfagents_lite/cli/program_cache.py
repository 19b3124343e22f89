"""Keeping XLA's compiled programs between commands, in the user's cache folder.

XLA trusts what it reads, and fails a call whose program it cannot write. So it gets a folder in
memory, and this module moves checked entries between that and the disk.
"""

import contextlib
import hashlib
import os
import platform
import re
import stat
import sys
from pathlib import Path

import platformdirs

from tfagents_lite.errors import StorageError
from tfagents_lite.files import atomic_write

VARIABLE = "TFAGENTS_LITE_CACHE"
MAX_BYTES = 256 * 2**20
# How many of one task's entries are read, newest first. Each is a few megabytes.
_MAX_LOADED = 16
_IN_MEMORY = "ram://tfagents-lite-programs"
_FLAGS = (
    f"--tf_xla_persistent_cache_directory={_IN_MEMORY} --tf_xla_persistent_cache_device_types=CPU"
)
_SUFFIX, _DIGEST_BYTES = ".program", 32
# The entries in memory that are on the disk too, and what is put before the names of new ones.
_on_disk: set[str] = set()
_prefix: str | None = None


def _folder() -> Path | None:
    """The cache, unless it is switched off. It holds machine code, so it must be private."""
    given = os.environ.get(VARIABLE, "").strip()
    if given.lower() in ("off", "0", "false", "no", "none"):
        return None
    folder = Path(given or platformdirs.user_cache_dir("tfagents-lite")).expanduser() / "programs"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    shared = sys.platform != "win32" and (
        status.st_uid != os.getuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    )
    return None if shared else folder


def enable() -> None:
    """Call between importing TensorFlow and using it."""
    import tensorflow as tf

    flags, version = os.environ.get("TF_XLA_FLAGS", ""), tf.__version__.split(".")[:2]
    with contextlib.suppress(OSError):
        if "persistent_cache" not in flags and tuple(map(int, version)) >= (2, 22) and _folder():
            os.environ["TF_XLA_FLAGS"] = f"{flags} {_FLAGS}".strip()


def _processor() -> list[str]:
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return [platform.node(), platform.machine()]
    return sorted(
        {*re.findall(r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", info.read_text())}
    )


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode(errors="replace") + content).digest()


def _newest_first(folder: Path, pattern: str) -> list[tuple[Path, int]]:
    """Files with their sizes, without any that another command has just removed."""
    found = []
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):
            found.append((path.stat(), path))
    return [(path, x.st_size) for x, path in sorted(found, key=lambda pair: -pair[0].st_mtime)]


def load(*task: object) -> None:
    """Give XLA the programs that earlier commands compiled for `task`, on a machine like this."""
    import tensorflow as tf

    global _prefix
    if _FLAGS not in os.environ.get("TF_XLA_FLAGS", "") or _prefix is not None:
        return
    with contextlib.suppress(OSError):
        build = tf.__version__, tf.__git_version__, tf.sysconfig.get_build_info()
        flags = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_XLA_FLAGS")]
        threads = tf.config.threading.get_intra_op_parallelism_threads(), os.cpu_count()
        _prefix = _digest(repr((task, build, flags, threads, _processor())), b"").hex()[:20] + "-"
        folder = _folder()
        for path, _ in (
            _newest_first(folder, f"{_prefix}*{_SUFFIX}")[:_MAX_LOADED] if folder else ()
        ):
            stored = path.read_bytes()
            digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if digest == _digest(path.name, content):
                name = path.stem.removeprefix(_prefix)
                with tf.io.gfile.GFile(f"{_IN_MEMORY}/{name}", "wb") as file:
                    file.write(content)
                _on_disk.add(name)
            else:
                path.unlink()


def save() -> None:
    """Store what has been compiled since, and remove the oldest entries beyond `MAX_BYTES`."""
    if _prefix is None:
        return
    import tensorflow as tf

    with contextlib.suppress(OSError, StorageError):
        if (folder := _folder()) is None:
            return
        for source in tf.io.gfile.glob(f"{_IN_MEMORY}/*.pb"):
            if (name := source.rpartition("/")[2]) not in _on_disk:
                with tf.io.gfile.GFile(source, "rb") as file:
                    content, path = file.read(), folder / f"{_prefix}{name}{_SUFFIX}"
                with atomic_write(path) as file:
                    file.write(_digest(path.name, content) + content)
                _on_disk.add(name)
        total = 0
        for path, size in _newest_first(folder, "*"):
            if (total := total + size) > MAX_BYTES:
                path.unlink(missing_ok=True)
