"""Running commands of this package side by side, here or on Ray."""

import concurrent.futures
import contextlib
import math
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil
import tensorflow as tf

from tfagents_lite.cli.plan import Plan
from tfagents_lite.distributed import cluster

_MOST_RUNS_PER_GPU = 4


class Jobs(Protocol):
    """Each job is `python -m` with some arguments, known by the file that takes its output."""

    slots: int

    def start(self, arguments: Sequence[str], log: Path) -> None: ...

    def wait(self, timeout: float | None = None) -> dict[Path, bool]:
        """Once any has ended, whether each of those succeeded."""

    def close(self) -> None:
        """End the jobs that are left."""


def _command(arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", *arguments]


def local_slots(plan: Plan) -> int:
    """A job for each core that this process may use, but no more than can share a GPU."""
    usable = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none.
    cores = len(usable()) if usable else psutil.cpu_count() or 1
    on_cpu = str(plan.settings.get("device")).strip().lower().lstrip("/").startswith("cpu")
    shares_gpu = tf.config.list_physical_devices("GPU") and not on_cpu
    return min(cores, _MOST_RUNS_PER_GPU) if shares_gpu else cores


class LocalJobs:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._threads = concurrent.futures.ThreadPoolExecutor(slots)
        self._running: dict[
            concurrent.futures.Future[int], tuple[subprocess.Popen[bytes], Path]
        ] = {}

    def start(self, arguments: Sequence[str], log: Path) -> None:
        with log.open("ab") as file:
            process = subprocess.Popen(_command(arguments), stdout=file, stderr=file)
        self._running[self._threads.submit(process.wait)] = process, log

    def wait(self, timeout: float | None = None) -> dict[Path, bool]:
        ended, _ = concurrent.futures.wait(self._running, timeout, "FIRST_COMPLETED")
        return {self._running.pop(future)[1]: future.result() == 0 for future in ended}

    def close(self) -> None:
        for process, _ in self._running.values():
            process.terminate()
        self._threads.shutdown()


def _run(command: list[str], folder: str, log: str) -> int:
    """One job, in a process of its own that ends if its Ray worker does."""
    cluster.restore_home()
    with Path(log).open("ab") as file:
        return subprocess.run(command, cwd=folder, stdout=file, stderr=file, check=False).returncode


def gpu_share(resources: Mapping[str, float], runs: int) -> float:
    """How much of a GPU each run takes: they spread evenly, and at most four share one."""
    gpus = resources.get("GPU", 0)
    at_once = min(runs, resources.get("CPU", 1))
    return 1 / min(math.ceil(at_once / gpus), _MOST_RUNS_PER_GPU) if gpus else 0


class RayJobs:
    """Without `slots`, there is one for each of the cluster's cores."""

    def __init__(self, slots: int | None) -> None:
        self._ray = ray = cluster.connect()
        resources = ray.cluster_resources()
        self.slots = slots or max(1, int(resources.get("CPU", 1)))
        share = gpu_share(resources, self.slots)
        self._task = ray.remote(num_cpus=1, num_gpus=share, max_retries=0)(_run)
        self._running: dict[Any, Path] = {}

    def start(self, arguments: Sequence[str], log: Path) -> None:
        self._running[self._task.remote(_command(arguments), str(Path.cwd()), str(log))] = log

    def wait(self, timeout: float | None = None) -> dict[Path, bool]:
        ended = {}
        for handle in self._ray.wait(list(self._running), timeout=timeout)[0]:
            log = self._running.pop(handle)
            ended[log] = False
            with contextlib.suppress(self._ray.exceptions.RayError):
                ended[log] = self._ray.get(handle) == 0
        return ended

    def close(self) -> None:
        for handle in self._running:
            self._ray.cancel(handle)
        cluster.disconnect()


def run_all(jobs: Jobs, commands: Mapping[Path, Sequence[str]]) -> Iterator[tuple[Path, bool]]:
    """Run each command with its log, and tell of each as it ends."""
    waiting, running = list(commands.items()), 0
    while waiting or running:
        while waiting and running < jobs.slots:
            log, arguments = waiting.pop(0)
            jobs.start(arguments, log)
            running += 1
        ended = jobs.wait()
        running -= len(ended)
        yield from ended.items()
