"""A set of Ray actors that keeps working when some of them do not."""

import contextlib
import dataclasses
import sys
import time
import warnings
import weakref
from pathlib import Path
from typing import Any

from tfagents_lite.distributed import cluster
from tfagents_lite.distributed.shipping import Parcel
from tfagents_lite.distributed.worker import Brief, Worker
from tfagents_lite.envs.origin import Origin
from tfagents_lite.envs.processes import pickle_factory
from tfagents_lite.errors import WorkerError
from tfagents_lite.spaces.task import Task

_STRIKES = 3
# A worker that has taken this many steps since it last failed was not failing for good.
_RECOVERED_AFTER = 1000
_START_SECONDS = 300.0
_POLL_SECONDS = 0.1


@dataclasses.dataclass
class _Seat:
    index: int
    actor: Any = None
    starting: Any = None
    job: Any = None
    request: tuple[Any, ...] = ()
    pulse: Any = None
    progress: int = 0
    since: float = 0.0
    strikes: int = 0
    good_steps: int = 0


def _dismiss(ray: Any, seats: list[_Seat]) -> None:
    with contextlib.suppress(Exception):  # The cluster may be gone already.
        if ray.is_initialized():
            idle = [s.actor.close.remote() for s in seats if s.actor and not (s.job or s.starting)]
            ray.wait(idle, num_returns=len(idle), timeout=1.0)
            for seat in filter(lambda seat: seat.actor, seats):
                ray.kill(seat.actor)
    cluster.disconnect()


def shares(total: int, workers: int) -> list[int]:
    """`total` in parts that differ by at most one."""
    return [(total + index) // workers for index in reversed(range(workers))]


class Crew:
    """Each worker has at most one job. If the worker fails, its replacement gets the job again."""

    def __init__(
        self,
        parcel: Parcel,
        origin: Origin,
        task: Task,
        sizes: list[int],
        timeout: float,
        seed: int = 0,
        noise_size: int = 0,
        steps: int = 0,
    ) -> None:
        self.size, self._timeout, self._steps = len(sizes), timeout, steps
        paths = [str(Path(path).resolve()) for path in sys.path]
        factory = pickle_factory(origin.factory)
        brief = Brief(
            paths, factory, origin.ask_for_mask, task, parcel.files, sizes, seed, noise_size
        )
        origin.close()
        self.replaced, self._watches = 0, task.watches
        self._seats = [_Seat(index) for index in range(self.size)]
        self._ray = cluster.connect()
        self.close = weakref.finalize(self, _dismiss, self._ray, self._seats)
        self._brief = self._ray.put(brief)
        # Workers that wait on slow simulators need no core each, so a small machine may hold many.
        cores = self._ray.cluster_resources().get("CPU", 0)
        share = 0 if cluster.is_private() else min(1.0, int(10 * cores / self.size) / 20)
        # A second thread answers `steps_taken`, which tells a slow worker from a hung one.
        self._class = self._ray.remote(
            num_cpus=share, scheduling_strategy="SPREAD", concurrency_groups={"pulse": 1}
        )(Worker)
        for seat in self._seats:
            self._hire(seat)

    def _hire(self, seat: _Seat) -> None:
        seat.actor, seat.job, seat.pulse, seat.progress = self._class.remote(), None, None, 0
        # Number its episodes past any that were played before, so that no seed repeats.
        episodes = self._steps + (self.replaced << 40)
        seat.starting = seat.actor.start.remote(self._brief, seat.index, episodes)
        seat.since, seat.good_steps = time.monotonic(), 0

    def idle(self) -> list[int]:
        """The workers that could start on a job at once."""
        return [seat.index for seat in self._seats if not (seat.request or seat.starting)]

    def share(self, value: Any) -> Any:
        return self._ray.put(value)

    def assign(self, index: int, steps: int, method: str, *arguments: Any) -> None:
        """Give a worker a job of about `steps` env steps."""
        self._seats[index].request = (steps, method, arguments)
        self._begin(self._seats[index])

    def _begin(self, seat: _Seat) -> None:
        if seat.request and not seat.starting:
            seat.job = seat.actor.run.remote(seat.request[1], *seat.request[2])
            seat.since = time.monotonic()

    def finished(self, block: bool = True) -> dict[int, Any]:
        """The results that have come in, by worker. It may be empty even with `block`."""
        waiting = {s.starting or s.job: s for s in self._seats if s.starting or s.job}
        if block:
            self._ray.wait(list(waiting), timeout=_POLL_SECONDS)
        ready, _ = self._ray.wait(list(waiting), num_returns=len(waiting), timeout=0)
        results = {}
        for handle, seat in waiting.items():
            if handle not in ready:
                self._check_pulse(seat)
                continue
            try:
                result = self._ray.get(handle)
            except self._ray.exceptions.RayError as error:
                self._replace(seat, str(error))
                continue
            if seat.starting:
                seat.starting = None
                self._begin(seat)
            else:
                results[seat.index], findings = result
                for name, finding in findings.items():
                    self._watches[name].report(finding)
                seat.good_steps += seat.request[0]
                seat.job, seat.request = None, ()
        return results

    def _check_pulse(self, seat: _Seat) -> None:
        silent = time.monotonic() - seat.since
        if seat.starting:
            if silent > _START_SECONDS:
                self._replace(
                    seat, f"It did not start within {_START_SECONDS:g} s. Is the cluster full?"
                )
        elif silent > self._timeout / 2:
            if seat.pulse is None:
                seat.pulse = seat.actor.steps_taken.options(concurrency_group="pulse").remote()
            with contextlib.suppress(self._ray.exceptions.RayError):
                progress, seat.pulse = self._ray.get(seat.pulse, timeout=_POLL_SECONDS), None
                if progress != seat.progress:
                    seat.progress, seat.since = progress, time.monotonic()
            if time.monotonic() - seat.since > self._timeout:
                self._replace(seat, f"It took no step for {self._timeout:g} s, the worker_timeout.")

    def _replace(self, seat: _Seat, cause: str) -> None:
        seat.strikes = 1 if seat.good_steps >= _RECOVERED_AFTER else seat.strikes + 1
        self._ray.kill(seat.actor)
        if seat.strikes >= _STRIKES:
            self.close()
            raise WorkerError(
                f"Worker {seat.index} failed {_STRIKES} times running. The last time:\n{cause}"
            )
        warnings.warn(
            f"Worker {seat.index} is being replaced: {cause.strip().splitlines()[-1]}", stacklevel=2
        )
        self.replaced += 1
        self._hire(seat)

    def gather(self) -> list[Any]:
        """Wait for every worker's job."""
        results: dict[int, Any] = {}
        while any(seat.request for seat in self._seats):
            results |= self.finished()
        return [results[index] for index in sorted(results)]
