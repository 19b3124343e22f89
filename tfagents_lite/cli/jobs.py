"""Running commands of this package side by side, on this machine or on Ray.

Each job's process starts in this module, so it must not import TensorFlow. It gets its arguments
on a pipe, where other users cannot list them, and stops when the parent closes that pipe.
"""

import concurrent.futures
import contextlib
import json
import math
import os
import runpy
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

import psutil

from tfagents_lite.errors import WorkerError
from tfagents_lite.files import storage_errors
from tfagents_lite.running import cluster
from tfagents_lite.values import printable

if TYPE_CHECKING:
    from tfagents_lite.cli.plan import Plan

_LOG_TAIL_BYTES = 4096
MAX_RUNS_PER_GPU = 4


class Jobs(Protocol):
    """Each job is `python -m` with some arguments, known by the file that takes its output."""

    @property
    def slots(self) -> int:
        """How many jobs to have started at a time."""

    def start(self, arguments: Sequence[str], log: Path, gpu: bool | None) -> None:
        """With `gpu` None, the job takes a GPU if there is one."""

    def wait(self, timeout: float | None = None) -> dict[Path, bool]:
        """Wait for a job to end. Returns whether each one that has ended succeeded."""

    def close(self) -> None:
        """End the jobs that are left."""


def wants_gpu(plan: "Plan") -> bool | None:
    """None if the plan names no device."""
    device = str(plan.settings.get("device")).lower()
    return True if "gpu" in device else False if "cpu" in device else None


def failure(log: Path) -> str:
    """The last line that a failed job wrote, and where the rest is."""
    tail = log.read_bytes()[-_LOG_TAIL_BYTES:] if log.is_file() else b""
    last = tail.decode(errors="replace").strip().rpartition("\n")[2]
    return f"{printable(last[:300])} See {log}.".lstrip()


def local_slots(plan: "Plan") -> int:
    """A job for each core that this process may use, but no more than can share a GPU."""
    import tensorflow as tf

    usable = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none.
    cores = len(usable()) if usable else psutil.cpu_count() or 1
    shares_gpu = tf.config.list_physical_devices("GPU") and wants_gpu(plan) is not False
    return min(cores, MAX_RUNS_PER_GPU) if shares_gpu else cores


class LocalJobs:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._threads = concurrent.futures.ThreadPoolExecutor(slots)
        self._running: dict[
            concurrent.futures.Future[bool], tuple[subprocess.Popen[bytes], Path]
        ] = {}

    def start(self, arguments: Sequence[str], log: Path, gpu: bool | None) -> None:
        process = _start_job(arguments, log)
        self._running[self._threads.submit(_wait_for_job, process)] = process, log

    def wait(self, timeout: float | None = None) -> dict[Path, bool]:
        ended, _ = concurrent.futures.wait(self._running, timeout, "FIRST_COMPLETED")
        return {self._running.pop(future)[1]: future.result() for future in ended}

    def close(self) -> None:
        for process, _ in self._running.values():
            process.terminate()
        self._threads.shutdown()


def run_all(
    jobs: Jobs, commands: Mapping[Path, tuple[Sequence[str], bool | None]]
) -> Iterator[tuple[Path, bool]]:
    """Run each job from its arguments and `gpu`. Yields its log and its success as it ends."""
    waiting, running = list(commands.items()), 0
    while waiting or running:
        while waiting and running < jobs.slots:
            log, (arguments, gpu) = waiting.pop(0)
            jobs.start(arguments, log, gpu)
            running += 1
        ended = jobs.wait()
        running -= len(ended)
        yield from ended.items()


def _note(log: Path, line: str) -> None:
    with storage_errors(log), log.open("ab") as file:
        file.write(f"{line}\n".encode(errors="backslashreplace"))


def _run_on_node(arguments: list[str], cwd: str, log: str, first_line: str) -> bool:
    """One job, under the node's own Python. `first_line` shows that the folder is shared."""
    cluster.restore_home()
    if not (Path(log).is_file() and first_line.encode() in Path(log).read_bytes()):
        raise WorkerError(
            f"The node {socket.gethostname()} does not share the folder {Path(log).parent}. Give "
            "--out a folder that all of the cluster's machines mount at the same path."
        )
    # Without that folder, the job starts where Ray has put any files of its runtime_env.
    return _wait_for_job(_start_job(arguments, Path(log), cwd if Path(cwd).is_dir() else None))


def gpu_share(resources: Mapping[str, float], runs: int) -> float:
    """How much of a GPU each run takes: they spread evenly, and at most four share one."""
    at_once = max(min(runs, resources.get("CPU", 0)), 1)
    return 1 / min(math.ceil(at_once / max(resources.get("GPU", 0), 1)), MAX_RUNS_PER_GPU)


class RayJobs:
    def __init__(self, slots: int | None) -> None:
        self._ray, self._slots = cluster.connect(), slots
        self._task = self._ray.remote(num_cpus=1, max_retries=0)(_run_on_node)
        self._running: dict[Any, Path] = {}
        self._waits_for_gpu = False

    @property
    def slots(self) -> int:
        """By default one per core, or two on a shared cluster, so that an autoscaler adds nodes."""
        if self._slots is not None:
            return self._slots
        cores = max(1, int(self._ray.cluster_resources().get("CPU", 0)))
        return cores if cluster.is_private() else 2 * cores

    def _gpus(self, gpu: bool | None) -> float:
        resources = self._ray.cluster_resources()
        if gpu is False or not (resources.get("GPU") or (gpu and not cluster.is_private())):
            return 0
        if not (resources.get("GPU") or self._waits_for_gpu):
            self._waits_for_gpu = True
            print("The cluster has no GPU, so the runs wait for a node with one.", flush=True)
        return gpu_share(resources, self.slots)

    def start(self, arguments: Sequence[str], log: Path, gpu: bool | None) -> None:
        first_line = f"Job {uuid.uuid4().hex}"
        _note(log, first_line)
        task = self._task.options(num_gpus=self._gpus(gpu))
        self._running[task.remote(list(arguments), str(Path.cwd()), str(log), first_line)] = log

    def wait(self, timeout: float | None = None) -> dict[Path, bool]:
        ended = {}
        for handle in self._ray.wait(list(self._running), timeout=timeout)[0]:
            log = self._running.pop(handle)
            try:
                ended[log] = self._ray.get(handle)
            except self._ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), WorkerError):
                    raise cause from None
                ended[log] = False
                _note(log, f"Ray could not finish the job: {error}")
        return ended

    def close(self) -> None:
        for handle in self._running:
            self._ray.cancel(handle)
        cluster.disconnect()


def _start_job(
    arguments: Sequence[str], log: Path, cwd: str | None = None
) -> subprocess.Popen[bytes]:
    """Run `python -m` with these arguments, for as long as the process's `stdin` stays open."""
    command = [sys.executable, "-m", "tfagents_lite.cli.jobs", str(log)]
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=file, stderr=file, cwd=cwd
        )
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # Its log says why it has ended already.
        process.stdin.write(json.dumps(list(arguments)).encode() + b"\n")
    return process


def _wait_for_job(process: subprocess.Popen[bytes]) -> bool:
    """Whether the job succeeded. If the wait is interrupted, the job ends."""
    assert process.stdin is not None
    with process.stdin:
        return process.wait() == 0


def _end_when_closed(pipe: IO[bytes]) -> None:
    pipe.read()
    this = psutil.Process()
    for process in [*this.children(recursive=True), this]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _run_job() -> None:
    # Moved off the standard input, which an env or its simulator may read.
    pipe = os.fdopen(os.dup(0), "rb", buffering=0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.argv = json.loads(pipe.readline())
    threading.Thread(target=_end_when_closed, args=(pipe,), daemon=True).start()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_job()
