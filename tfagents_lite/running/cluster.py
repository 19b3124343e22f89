"""Joining a Ray cluster, or starting a private one."""

import atexit
import contextlib
import json
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from tfagents_lite.errors import WorkerError, import_extra

# Python finds the home folder by the first, or on Windows by the second.
_HOME_VARIABLES = ("HOME", "USERPROFILE")
_REAL_HOME = "TFAGENTS_LITE_REAL_HOME"
_users = 0
_private_home: tempfile.TemporaryDirectory[str] | None = None
_reaper: subprocess.Popen[bytes] | None = None
_ours = False


def _usual_token() -> Path:
    """The file that Ray itself would make on its first start."""
    path = Path.home() / ".ray" / "auth_token"
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
        path.write_text(secrets.token_hex(32), "utf-8")
    return path


def private_environment(home: Path) -> dict[str, str]:
    """Variables under which Ray stays on the loopback address and calls nobody.

    Even with usage reports off it asks the cloud metadata addresses where it is running,
    unless its home folder holds a cluster file.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", "utf-8")
    # A process reads Ray's access token once, so all its clusters must share the usual one.
    with contextlib.suppress(OSError):
        (home / ".ray").mkdir(mode=0o700)
        shutil.copy(_usual_token(), home / ".ray")
    return {
        **dict.fromkeys(_HOME_VARIABLES, str(home)),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        _REAL_HOME: json.dumps({name: os.environ.get(name) for name in _HOME_VARIABLES}),
    }


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def restore_home() -> None:
    """In a worker of a private cluster, give the user's env its usual home folder back."""
    _set_variables(json.loads(os.environ.pop(_REAL_HOME, "{}")))


@contextlib.contextmanager
def _globals_kept(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for a while, and undo what `ray.init` does to the process."""
    before = {name: os.environ.get(name) for name in variables}
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    os.environ.update(variables)
    try:
        yield
    finally:
        _set_variables(before)
        sys.excepthook = hook
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _agents(others: set[psutil.Process]) -> list[psutil.Process]:
    """Ray's agents: the children of the raylet that is not among the `others`."""
    agents = []
    for child in set(psutil.Process().children()) - others:
        with contextlib.suppress(psutil.Error):
            agents += child.children() if child.name().startswith("raylet") else []
    return agents


def connect() -> Any:
    """Returns the `ray` module, connected. Each call needs one of `disconnect`."""
    global _users, _private_home, _reaper, _ours
    if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        address = os.environ.get("RAY_ADDRESS") or "local"
        options: dict[str, Any] = {"configure_logging": False, "log_to_driver": False}
        variables = {}
        if address == "local":
            _private_home = tempfile.TemporaryDirectory(prefix="tfagents-lite-ray-")
            atexit.register(_private_home.cleanup)
            variables = private_environment(Path(_private_home.name))
            options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        others = set(psutil.Process().children())
        with _globals_kept(variables):
            try:
                import_extra("ray", "Training on workers", "ray").init(address, **options)
            except ConnectionError as error:
                raise WorkerError(f"Cannot reach the Ray cluster at {address}: {error}") from error
        if address == "local" and _private_home is not None:
            _reaper = _start_reaper(_agents(others), _private_home.name)
        _ours = True
    _users += 1
    return sys.modules["ray"]


def disconnect() -> None:
    """The last user ends a connection that was made here, and with it a private cluster."""
    global _users, _reaper, _ours
    _users -= 1
    if _ours and not _users:
        _ours = False
        with _globals_kept({}):
            sys.modules["ray"].shutdown()
        if _private_home is not None:
            _private_home.cleanup()
        if _reaper is not None:
            # A forked child may hold the pipe open, and there is nothing left to wait for.
            with _reaper:
                _reaper.kill()
            _reaper = None


def own_import_paths() -> list[str]:
    """Where the user's modules are. Each node has an installation of Python of its own."""
    library = Path(sysconfig.get_path("stdlib")).resolve()
    packages = [Path(x).resolve() for x in (*site.getsitepackages(), site.getusersitepackages())]
    return [
        str(path)
        for path in (Path(entry).resolve() for entry in sys.path)
        if path.exists() and not any(map(path.is_relative_to, [library, *packages]))
    ]


def is_given() -> bool:
    """Whether the user has connected to a cluster, or named one."""
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized() and not _ours
    return connected or bool(os.environ.get("RAY_ADDRESS"))


def is_private() -> bool:
    return _ours and (os.environ.get("RAY_ADDRESS") or "local") == "local"


def _start_reaper(processes: list[psutil.Process], folder: str) -> subprocess.Popen[bytes]:
    """Start a process that kills `processes` and removes `folder` when this one ends in any way.

    Ray ends most of its processes with the driver, but leaves its agents running.
    """
    command = [sys.executable, "-m", __name__, folder, *(str(x.pid) for x in processes)]
    # Its own session keeps the terminal's Ctrl-C from it.
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        cwd=Path(__file__).parents[2],
    )


def _reap(folder: Path, pids: list[int]) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(pid))
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil refuses if the id has passed to another process.
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
