"""Running commands of this package side by side."""

import concurrent.futures
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import psutil
import tensorflow as tf

from tfagents_lite.cli import job
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.ray_jobs import MOST_RUNS_PER_GPU
from tfagents_lite.values import printable

_LOG_TAIL_BYTES = 4096


class Jobs(Protocol):
    """Each job is `python -m` with some arguments, known by the file that takes its output."""

    @property
    def slots(self) -> int:
        """How many jobs to have started at a time."""

    def start(self, arguments: Sequence[str], log: Path, gpu: bool | None) -> None:
        """With `gpu` None, the job takes a GPU if there is one."""

    def wait(self, timeout: float | None = None) -> dict[Path, bool]:
        """Once any has ended, whether each of those succeeded."""

    def close(self) -> None:
        """End the jobs that are left."""


def wants_gpu(plan: Plan) -> bool | None:
    """None if the plan names no device."""
    device = str(plan.settings.get("device")).lower()
    return True if "gpu" in device else False if "cpu" in device else None


def failure(log: Path) -> str:
    """The last line that a failed job wrote, and where the rest is."""
    tail = log.read_bytes()[-_LOG_TAIL_BYTES:] if log.is_file() else b""
    last = tail.decode(errors="replace").strip().rpartition("\n")[2]
    return f"{printable(last[:300])} See {log}.".lstrip()


def local_slots(plan: Plan) -> int:
    """A job for each core that this process may use, but no more than can share a GPU."""
    usable = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none.
    cores = len(usable()) if usable else psutil.cpu_count() or 1
    shares_gpu = tf.config.list_physical_devices("GPU") and wants_gpu(plan) is not False
    return min(cores, MOST_RUNS_PER_GPU) if shares_gpu else cores


class LocalJobs:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._threads = concurrent.futures.ThreadPoolExecutor(slots)
        self._running: dict[
            concurrent.futures.Future[bool], tuple[subprocess.Popen[bytes], Path]
        ] = {}

    def start(self, arguments: Sequence[str], log: Path, gpu: bool | None) -> None:
        process = job.start(arguments, log)
        self._running[self._threads.submit(job.wait, process)] = process, log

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
    """Run a job for each log, from its arguments and `gpu`, and tell of each as it ends."""
    waiting, running = list(commands.items()), 0
    while waiting or running:
        while waiting and running < jobs.slots:
            log, (arguments, gpu) = waiting.pop(0)
            jobs.start(arguments, log, gpu)
            running += 1
        ended = jobs.wait()
        running -= len(ended)
        yield from ended.items()
