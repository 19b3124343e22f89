"""Running jobs side by side, in processes on this machine or on Ray.

A process does one job after another, so that it imports and compiles once. It starts in this
module, which must not import TensorFlow. It gets its jobs on a pipe, where other users cannot
list their arguments, and stops when the parent closes that pipe.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import io
import math
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, cast

import psutil

from tfagents_lite.errors import WorkerError
from tfagents_lite.files import storage_errors
from tfagents_lite.running import cluster
from tfagents_lite.running.pickling import pickled
from tfagents_lite.startup import collect_garbage_rarely

MAX_RUNS_PER_GPU = 4
_THREADS = "TFAGENTS_LITE_JOB_THREADS"
_TAIL_BYTES = 4096
_EXIT_SECONDS = 10
# TensorFlow never frees what it has compiled, so a process is replaced once it has grown by this.
_MAX_GROWTH = 2**30


@dataclasses.dataclass(eq=False)
class Job:
    work: Callable[[], Any]
    log: Path | None = None
    """Takes what it prints. On a cluster, every node must see this file."""
    gpu: bool | None = None
    """With None, it takes a GPU if there is one."""
    group: Hashable = None
    """Jobs of one group can use the same compiled programs."""


class Outcome(NamedTuple):
    """The value is the job's result, or else the end of what it printed."""

    succeeded: bool
    value: Any


class Jobs(Protocol):
    @property
    def slots(self) -> int:
        """How many jobs to have started at a time."""

    def start(self, job: Job) -> None: ...

    def wait(self, timeout: float | None = None) -> dict[Job, Outcome]:
        """Wait for a job to end. Returns all that have."""

    def close(self) -> None:
        """End the jobs that are left, and their processes."""


def wants_gpu(device: Any) -> bool | None:
    """From the setting `device`. None if it names none."""
    return True if "gpu" in str(device).lower() else False if "cpu" in str(device).lower() else None


def _cores() -> int:
    usable = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none.
    return len(usable()) if usable else psutil.cpu_count() or 1


def job_threads() -> int:
    """A job's share of the cores. Outside a job it is 0, which TensorFlow takes for all."""
    return int(os.environ.get(_THREADS, 0))


def open_jobs(slots: int | None, most: int, gpu: bool | None, ray: bool = False) -> Jobs:
    """Jobs on Ray if that is asked for or a cluster is given, and otherwise one for each core."""
    if ray or cluster.is_given():
        return RayJobs(slots)
    import tensorflow as tf

    shares_gpu = gpu is not False and tf.config.list_physical_devices("GPU")
    usual = min(_cores(), MAX_RUNS_PER_GPU) if shares_gpu else _cores()
    return LocalJobs(max(min(slots or usual, most), 1))


def run_all(jobs: Jobs, todo: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
    """Yields each job as it ends. A slot stays with one group for as long as that has jobs."""
    waiting: dict[Hashable, collections.deque[Job]] = collections.defaultdict(collections.deque)
    for job in todo:
        waiting[job.group].append(job)
    running: collections.Counter[Hashable] = collections.Counter()
    freed: list[Hashable] = []
    while waiting or running.total():
        while waiting and running.total() < jobs.slots:
            if not freed or (group := freed.pop()) not in waiting:
                group = max(waiting, key=lambda x: len(waiting[x]) / (1 + running[x]))
            jobs.start(waiting[group].popleft())
            running[group] += 1
            if not waiting[group]:
                del waiting[group]
        for job, outcome in jobs.wait().items():
            running[job.group] -= 1
            freed.append(job.group)
            yield job, outcome


def _request(job: Job) -> bytes:
    return pickle.dumps((cluster.own_import_paths(), pickled(job.work)))


class _Runner:
    """A process for jobs, which is started when it is needed, and again after a job has failed."""

    def __init__(self, threads: int) -> None:
        self._threads, self._first_size = threads, 0
        self._process: subprocess.Popen[bytes] | None = None
        self.group: Hashable = None

    def prepare(self, cwd: str | None = None) -> None:
        if self._process is not None and self._process.poll() is not None:
            self.close()
        if self._process is None:
            self._process, self._first_size = (
                subprocess.Popen(
                    [sys.executable, "-m", "tfagents_lite.running.jobs"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    cwd=cwd,
                    env=os.environ | {_THREADS: str(self._threads)},
                ),
                0,
            )

    def run(self, work: bytes, log: Path | None) -> Outcome:
        process = self._process
        assert process is not None and process.stdin and process.stdout
        with tempfile.TemporaryDirectory(prefix="tfagents-lite-job-") as scratch:
            output, outcome = log or Path(scratch, "output"), Outcome(False, None)
            try:
                pickle.dump((work, str(output)), process.stdin)
                process.stdin.flush()
                outcome = Outcome(*pickle.load(process.stdout))
                size = psutil.Process(process.pid).memory_info().rss
                self._first_size = self._first_size or size
            except (OSError, EOFError, pickle.UnpicklingError, psutil.Error):
                size = 0  # The process has died, and its output may say why.
            if not outcome.succeeded or size > self._first_size + _MAX_GROWTH:
                self.close()
            if outcome.succeeded:
                return outcome
            tail = output.read_bytes()[-_TAIL_BYTES:] if output.is_file() else b""
            return Outcome(False, tail.decode(errors="replace").strip())

    def stop(self) -> None:
        """Ask it to end. A run saves first."""
        if (process := self._process) is not None:
            process.terminate()

    def close(self, busy: bool = False) -> None:
        """Unless it is `busy`, it exits in good order, so that the user's files are flushed."""
        process, self._process = self._process, None
        if process is not None and process.stdin:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                if not busy:
                    pickle.dump(None, process.stdin)
                    process.stdin.flush()
                    process.wait(_EXIT_SECONDS)
            with contextlib.suppress(OSError):
                process.communicate()


class LocalJobs:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._threads = concurrent.futures.ThreadPoolExecutor(slots)
        self._idle = [_Runner(max(_cores() // slots, 1)) for _ in range(slots)]
        self._running: dict[concurrent.futures.Future[Outcome], tuple[Job, _Runner]] = {}

    def start(self, job: Job) -> None:
        work = _request(job)
        runner = next((x for x in self._idle if x.group == job.group), self._idle[0])
        runner.prepare()
        self._idle.remove(runner)
        runner.group = job.group
        self._running[self._threads.submit(runner.run, work, job.log)] = job, runner

    def wait(self, timeout: float | None = None) -> dict[Job, Outcome]:
        ended = {}
        for future in concurrent.futures.wait(self._running, timeout, "FIRST_COMPLETED")[0]:
            job, runner = self._running.pop(future)
            self._idle.insert(0, runner)
            ended[job] = future.result()
        return ended

    def close(self) -> None:
        busy = [runner for _, runner in self._running.values()]
        for runner in busy:
            runner.stop()
        concurrent.futures.wait(self._running)
        with self._threads:
            list(self._threads.map(_Runner.close, [*self._idle, *busy]))


def _note(log: Path, line: str) -> None:
    with storage_errors(log), log.open("ab") as file:
        file.write(f"{line}\n".encode(errors="backslashreplace"))


# Ray keeps a worker for later tasks, and with it this runner's process.
_node_runner = _Runner(threads=1)


def _run_on_node(work: bytes, cwd: str, log: Path | None, first_line: str) -> Outcome:
    """One job, under the node's own Python. `first_line` shows that the log's folder is shared."""
    cluster.restore_home()
    if log and not (log.is_file() and first_line.encode() in log.read_bytes()):
        raise WorkerError(
            f"The node {socket.gethostname()} does not share the folder {log.parent}. Give "
            "--out a folder that all of the cluster's machines mount at the same path."
        )
    try:
        # Without that folder, the job starts where Ray has put any files of its runtime_env.
        _node_runner.prepare(cwd if Path(cwd).is_dir() else None)
        return _node_runner.run(work, log)
    except BaseException:  # It was cancelled.
        _node_runner.close(busy=True)
        raise


def _task(*arguments: Any) -> Outcome:
    # Ray sends this function by value, which would copy a runner that it named.
    from tfagents_lite.running import jobs

    return jobs._run_on_node(*arguments)  # noqa: SLF001


def gpu_share(resources: Mapping[str, float], runs: int) -> float:
    """How much of a GPU each run takes: they spread evenly, and at most four share one."""
    at_once = max(min(runs, resources.get("CPU", 0)), 1)
    return 1 / min(math.ceil(at_once / max(resources.get("GPU", 0), 1)), MAX_RUNS_PER_GPU)


class RayJobs:
    def __init__(self, slots: int | None) -> None:
        self._ray, self._slots = cluster.connect(), slots
        self._task = self._ray.remote(num_cpus=1, max_retries=0)(_task)
        self._running: dict[Any, Job] = {}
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

    def start(self, job: Job) -> None:
        first_line = f"Job {uuid.uuid4().hex}"
        if job.log:
            _note(job.log, first_line)
        task = self._task.options(num_gpus=self._gpus(job.gpu))
        self._running[task.remote(_request(job), str(Path.cwd()), job.log, first_line)] = job

    def wait(self, timeout: float | None = None) -> dict[Job, Outcome]:
        ended = {}
        for handle in self._ray.wait(list(self._running), timeout=timeout)[0]:
            job = self._running.pop(handle)
            try:
                ended[job] = self._ray.get(handle)
            except self._ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), WorkerError):
                    raise cause from None
                ended[job] = Outcome(False, f"Ray could not finish the job: {error}")
                if job.log:
                    _note(job.log, ended[job].value)
        return ended

    def close(self) -> None:
        for handle in self._running:
            self._ray.cancel(handle)
        cluster.disconnect()


def _read_jobs(pipe: IO[bytes], jobs: "queue.SimpleQueue[tuple[bytes, str] | None]") -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            jobs.put(pickle.load(pipe))
    this = psutil.Process()
    for process in [*this.children(recursive=True), this]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _redirect(path: str, mode: str, *descriptors: int) -> None:
    with Path(path).open(mode) as file:
        for descriptor in descriptors:
            os.dup2(file.fileno(), descriptor)


def _serve() -> None:
    # Moved off the standard streams, which an env or its simulator may use.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    _redirect(os.devnull, "r+b", 0, 1, 2)
    cast(io.TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    collect_garbage_rarely()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    jobs: queue.SimpleQueue[tuple[bytes, str] | None] = queue.SimpleQueue()
    threading.Thread(target=_read_jobs, args=(requests, jobs), daemon=True).start()
    for request, log in iter(jobs.get, None):
        paths, work = pickle.loads(request)
        sys.path += [path for path in paths if path not in sys.path]
        _redirect(log, "ab", 1, 2)
        try:
            reply = pickle.dumps((True, pickle.loads(work)()))
        except SystemExit as stop:
            print(stop.code if isinstance(stop.code, str) else "", file=sys.stderr)
            reply = pickle.dumps((False, None))
        except Exception:
            traceback.print_exc()
            reply = pickle.dumps((False, None))
        replies.write(reply)
        replies.flush()
    gc.freeze()  # Exiting would otherwise search all of TensorFlow's objects for cycles.


if __name__ == "__main__":
    _serve()
