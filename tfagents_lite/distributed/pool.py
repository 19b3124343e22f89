"""A set of Ray actors that keeps working when some of them do not."""

import contextlib
import dataclasses
import site
import sys
import sysconfig
import time
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfagents_lite.distributed import cluster
from tfagents_lite.distributed.shipping import PolicyBundle
from tfagents_lite.distributed.worker import Worker, WorkerSetup
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.processes import pickle_factory
from tfagents_lite.errors import WorkerError
from tfagents_lite.policies.policy import Policy

_MOST_FAILURES = 3
# A worker that has taken this many steps since it last failed was not failing for good.
_RECOVERED_AFTER = 1000
_START_SECONDS = 300.0
_POLL_SECONDS = 0.1
# How long free cores get to be reserved, and how often a worker without one asks again.
_CORE_SECONDS = 2.0


@dataclasses.dataclass
class _WorkerState:
    index: int
    actor: Any = None
    starting: Any = None
    job: Any = None
    request: tuple[Any, ...] = ()
    probe: Any = None
    progress: int = 0
    since: float = 0.0
    failures: int = 0
    good_steps: int = 0
    # On a shared cluster: a placement group that asks for a core, and whether the actor is in it.
    core: Any = None
    on_core: bool = False
    core_checked: float = 0.0


def _stop_all(ray: Any, workers: list[_WorkerState]) -> None:
    with contextlib.suppress(Exception):  # The cluster may be gone already.
        if ray.is_initialized():
            idle = [
                s.actor.close.remote() for s in workers if s.actor and not (s.job or s.starting)
            ]
            ray.wait(idle, num_returns=len(idle), timeout=1.0)
            for worker in filter(lambda worker: worker.actor, workers):
                ray.kill(worker.actor)
            for worker in filter(lambda worker: worker.core, workers):
                ray.util.remove_placement_group(worker.core)
    cluster.disconnect()


def _own_import_paths() -> list[str]:
    """Where the user's modules are. Each node has an installation of Python of its own."""
    library = Path(sysconfig.get_path("stdlib")).resolve()
    packages = [Path(x).resolve() for x in (*site.getsitepackages(), site.getusersitepackages())]
    return [
        str(path)
        for path in (Path(entry).resolve() for entry in sys.path)
        if path.exists() and not any(map(path.is_relative_to, [library, *packages]))
    ]


def shares(total: int, workers: int) -> list[int]:
    """`total` in parts that differ by at most one."""
    return [(total + index) // workers for index in reversed(range(workers))]


class WorkerPool:
    """Each worker has at most one job. If the worker fails, its replacement gets the job again.

    On a shared cluster each worker asks for a core, which makes an autoscaler add nodes. Until
    it has one it runs without, since a worker that waits on a slow simulator needs none.
    """

    def __init__(
        self,
        bundle: PolicyBundle,
        maker: EnvMaker,
        policy: Policy,
        sizes: list[int],
        timeout: float,
        seed: int = 0,
        noise_size: int = 0,
        steps: int = 0,
    ) -> None:
        self.size, self._timeout, self._steps = len(sizes), timeout, steps
        factory = pickle_factory(maker.factory)
        setup = WorkerSetup(
            _own_import_paths(),
            factory,
            maker.ask_for_mask,
            policy.task,
            policy.memory,
            bundle.files,
            sizes,
            seed,
            noise_size,
        )
        maker.close()
        self._changes = maker.changes
        self.replaced = self._restarts = 0
        self._workers = [_WorkerState(index) for index in range(self.size)]
        self._ray = cluster.connect()
        self.close = weakref.finalize(self, _stop_all, self._ray, self._workers)
        self._setup = self._ray.put(setup)
        # A second thread answers `steps_taken`, which tells a slow worker from a hung one.
        self._class = self._ray.remote(num_cpus=0, concurrency_groups={"probe": 1})(Worker)
        self._reserve_cores(self._workers)
        for worker in self._workers:
            self._start(worker)

    def _reserve_cores(self, workers: list[_WorkerState]) -> None:
        if cluster.is_private():
            return
        for worker in workers:
            if worker.core:
                self._ray.util.remove_placement_group(worker.core)
            worker.core = self._ray.util.placement_group([{"CPU": 1}])
        deadline = time.monotonic() + _CORE_SECONDS
        while time.monotonic() < deadline and not all(map(self._has_core, workers)):
            time.sleep(_POLL_SECONDS)

    def _has_core(self, worker: _WorkerState) -> bool:
        worker.core_checked = time.monotonic()
        describe = self._ray.util.placement_group_table
        return worker.core is not None and describe(worker.core)["state"] == "CREATED"

    def _restart(self, worker: _WorkerState) -> None:
        self._ray.kill(worker.actor)
        self._restarts += 1
        self._start(worker)

    def _start(self, worker: _WorkerState) -> None:
        worker.on_core = self._has_core(worker)
        in_group = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        worker.actor = self._class.options(
            num_cpus=int(worker.on_core),
            scheduling_strategy=in_group(worker.core) if worker.on_core else "SPREAD",
        ).remote()
        worker.job, worker.probe, worker.progress = None, None, 0
        # Number its episodes past any that were played before, so that no seed repeats.
        episodes = self._steps + (self._restarts << 40)
        worker.starting = worker.actor.start.remote(
            self._setup, worker.index, episodes, self._changes
        )
        worker.since, worker.good_steps = time.monotonic(), 0

    def idle(self) -> list[int]:
        """The workers that could start on a job at once."""
        return [worker.index for worker in self._workers if not (worker.request or worker.starting)]

    def access(self, kind: str, name: str, values: Sequence[Any]) -> list[Any]:
        """As `EnvPool.access`. Each worker first finishes the job that it has."""
        calls = [worker.actor.access.remote(kind, name, values) for worker in self._workers]
        try:
            parts = self._ray.get(calls, timeout=_START_SECONDS + self._timeout)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError as error:
            raise WorkerError(f"A worker did not answer about {name}: {error}") from None
        return [result for part in parts for result in part]

    def share(self, value: Any) -> Any:
        return self._ray.put(value)

    def assign(self, index: int, steps: int, method: str, *arguments: Any) -> None:
        """Give a worker a job of about `steps` env steps."""
        worker = self._workers[index]
        worker.request = (steps, method, arguments)
        due = time.monotonic() - worker.core_checked > _CORE_SECONDS
        if due and not worker.on_core and self._has_core(worker):
            self._ray.wait([worker.actor.close.remote()], timeout=1.0)
            self._restart(worker)
        self._begin(worker)

    def _begin(self, worker: _WorkerState) -> None:
        if worker.request and not worker.starting:
            worker.job = worker.actor.run.remote(worker.request[1], *worker.request[2])
            worker.since = time.monotonic()

    def finished(self, block: bool = True) -> dict[int, Any]:
        """The results that have come in, by worker. It may be empty even with `block`."""
        waiting = {s.starting or s.job: s for s in self._workers if s.starting or s.job}
        if block:
            self._ray.wait(list(waiting), timeout=_POLL_SECONDS)
        ready, _ = self._ray.wait(list(waiting), num_returns=len(waiting), timeout=0)
        results = {}
        for handle, worker in waiting.items():
            if handle not in ready:
                self._check_progress(worker)
                continue
            try:
                result = self._ray.get(handle)
            except self._ray.exceptions.RayError as error:
                self._replace(worker, str(error))
                continue
            if worker.starting:
                worker.starting = None
                self._begin(worker)
            else:
                results[worker.index] = result
                worker.good_steps += worker.request[0]
                worker.job, worker.request = None, ()
        return results

    def _check_progress(self, worker: _WorkerState) -> None:
        silent = time.monotonic() - worker.since
        if worker.starting:
            if silent > _START_SECONDS:
                self._replace(
                    worker, f"It did not start within {_START_SECONDS:g} s. Is the cluster full?"
                )
        elif silent > self._timeout / 2:
            if worker.probe is None:
                worker.probe = worker.actor.steps_taken.options(concurrency_group="probe").remote()
            with contextlib.suppress(self._ray.exceptions.RayError):
                progress, worker.probe = self._ray.get(worker.probe, timeout=_POLL_SECONDS), None
                if progress != worker.progress:
                    worker.progress, worker.since = progress, time.monotonic()
            if time.monotonic() - worker.since > self._timeout:
                self._replace(
                    worker, f"It took no step for {self._timeout:g} s, the worker_timeout."
                )

    def _replace(self, worker: _WorkerState, cause: str) -> None:
        worker.failures = 1 if worker.good_steps >= _RECOVERED_AFTER else worker.failures + 1
        if worker.failures >= _MOST_FAILURES:
            self.close()
            raise WorkerError(
                f"Worker {worker.index} failed {_MOST_FAILURES} times running. Last:\n{cause}"
            )
        warnings.warn(
            f"Worker {worker.index} is being replaced: {cause.strip().splitlines()[-1]}",
            stacklevel=2,
        )
        self.replaced += 1
        self._reserve_cores([worker])  # Anew, since its node may be gone.
        self._restart(worker)

    def gather(self) -> list[Any]:
        """Wait for every worker's job."""
        results: dict[int, Any] = {}
        while any(worker.request for worker in self._workers):
            results |= self.finished()
        return [results[index] for index in sorted(results)]
