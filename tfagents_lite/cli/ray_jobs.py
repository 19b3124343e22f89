"""Jobs as Ray tasks. Every node imports this, so it does not import TensorFlow."""

import math
import socket
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfagents_lite.cli import job
from tfagents_lite.distributed import cluster
from tfagents_lite.errors import WorkerError
from tfagents_lite.files import storage_errors

MOST_RUNS_PER_GPU = 4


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
    return job.wait(job.start(arguments, Path(log), cwd if Path(cwd).is_dir() else None))


def gpu_share(resources: Mapping[str, float], runs: int) -> float:
    """How much of a GPU each run takes: they spread evenly, and at most four share one."""
    at_once = max(min(runs, resources.get("CPU", 0)), 1)
    return 1 / min(math.ceil(at_once / max(resources.get("GPU", 0), 1)), MOST_RUNS_PER_GPU)


class RayJobs:
    def __init__(self, slots: int | None) -> None:
        self._ray, self._slots = cluster.connect(), slots
        self._task = self._ray.remote(num_cpus=1, max_retries=0)(_run_on_node)
        self._running: dict[Any, Path] = {}
        self._waits_for_gpu = False

    @property
    def slots(self) -> int:
        """By default one for each core. A cluster gets as many again, which can make it grow."""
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
