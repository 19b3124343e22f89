"""The learner's side of training on Ray workers. Only a run with `workers` imports this."""

import collections
import contextlib
import dataclasses
import itertools
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.processes import pickle_factory
from tfagents_lite.errors import WorkerError
from tfagents_lite.experience.base import Experience, Rollout
from tfagents_lite.experience.generations import EpisodeResults, Generations
from tfagents_lite.files import plain_path
from tfagents_lite.learner import Learner
from tfagents_lite.policy import Actor, Policy
from tfagents_lite.running import cluster
from tfagents_lite.running.worker import Worker, WorkerSetup
from tfagents_lite.settings import GradientSettings
from tfagents_lite.spaces.fields import InfoColumn
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.values import Totals, add_totals

_MAX_FAILURES = 3
# After this many good steps, a worker's count of failures in a row starts again.
_RECOVERED_AFTER = 1000
_START_SECONDS = 300.0
_POLL_SECONDS = 0.1
# How long free cores get to be reserved, and how often a worker without one asks again.
_CORE_SECONDS = 2.0
Specs = Sequence[Any]


def field_specs(policy: Policy) -> dict[str, tf.TensorSpec]:
    return {
        name: tf.TensorSpec((None, *x.shape[1:]), x.dtype) for name, x in policy.zeros(1).items()
    }


def _with_signature(function: Callable[..., Any], specs: Specs) -> Any:
    return tf.function(lambda *x: function(*x), input_signature=specs, autograph=False)


class PolicyBundle:
    """Traced functions for a worker, and their variables. It needs none of the user's classes."""

    def __init__(
        self, functions: Mapping[str, tuple[Callable[..., Any], Specs]], variables: Sequence[Any]
    ) -> None:
        self._variables = [v.value if isinstance(v, keras.Variable) else v for v in variables]
        module = tf.Module()
        module.shipped = list(self._variables)
        for name, (function, specs) in functions.items():
            setattr(module, name, _with_signature(function, specs))
        module.assign = _with_signature(
            self._assign, [tf.TensorSpec(v.shape, v.dtype) for v in self._variables]
        )
        with tempfile.TemporaryDirectory() as name:
            with plain_path(Path(name)) as plain:
                tf.saved_model.save(module, str(plain), signatures={})
            files = (path for path in Path(name).rglob("*") if path.is_file())
            self.files = {path.relative_to(name).as_posix(): path.read_bytes() for path in files}
        self._read = tf.function(self._read_all, autograph=False).get_concrete_function()

    def _assign(self, *values: tf.Tensor) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)

    def _read_all(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(variable) for variable in self._variables]

    def values(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self._read()]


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
        info_columns: Mapping[str, InfoColumn] | None = None,
    ) -> None:
        self.size, self._timeout, self._steps = len(sizes), timeout, steps
        factory = pickle_factory(maker.factory)
        setup = WorkerSetup(
            cluster.own_import_paths(),
            factory,
            maker.ask_for_mask,
            policy.task,
            policy.memory,
            bundle.files,
            sizes,
            seed,
            noise_size,
            info_columns or {},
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
        if worker.failures >= _MAX_FAILURES:
            self.close()
            raise WorkerError(
                f"Worker {worker.index} failed {_MAX_FAILURES} times running. Last:\n{cause}"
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


class _Piece(NamedTuple):
    """One worker's rollout: its number for that worker, and the version of its policy."""

    worker: int
    serial: int
    version: int
    rollout: Rollout


def _exploring_bundle(actor: Actor, learner: Learner, length: int, num_envs: int) -> PolicyBundle:
    def drawn(step: Any) -> Any:
        return actor.draw(step, length, num_envs, learner.key("collect", step))

    example = drawn(tf.constant(0, tf.int64))

    def explore(fields: Any, noise: tf.Tensor, first: tf.Tensor, draws: list[tf.Tensor]) -> Any:
        return actor.explore_flat(fields, noise, first, tf.nest.pack_sequence_as(example, draws))

    specs = [
        field_specs(actor.policy),
        tf.TensorSpec((None, actor.noise_size)),
        tf.TensorSpec((None,)),
        [tf.TensorSpec((None, *x.shape[2:]), x.dtype) for x in tf.nest.flatten(example)],
    ]
    draw = (lambda step: tf.nest.flatten(drawn(step)), [tf.TensorSpec((), tf.int64)])
    variables = [*actor.policy.variables, learner.key.variable]
    variables += [] if actor.exploration.model is None else actor.exploration.model.variables
    variables += learner.tunables.variables().values()
    return PolicyBundle({"draw": draw, "explore": (explore, specs)}, variables)


class RemoteLoop:
    """The learner joins several workers' pieces into one rollout of all the envs.

    With `staleness` None the workers move in step with it. Otherwise they run ahead, and it
    takes the oldest pieces whoever made them. A piece is dropped if the learner has taken
    more than `staleness` rollouts since its policy was sent out.
    """

    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Experience[GradientSettings],
        maker: EnvMaker,
    ) -> None:
        def learn(rollout: Rollout) -> None:
            experience.count(rollout)
            experience.learn(rollout)

        settings, staleness = experience.settings, experience.staleness
        self._learner, self._staleness, self._length = learner, staleness, settings.rollout_length
        self._learn = learner.programs.get("learn", learn, Jit.LEARNING)
        self._rollout_steps = settings.num_envs * self._length
        self._bundle = _exploring_bundle(actor, learner, self._length, settings.num_envs)
        self._started = int(learner.steps.numpy())
        self._sizes = shares(settings.num_envs, settings.workers)
        self._width = settings.workers
        if staleness is not None:
            # Any piece must fit any lane, also after a resume with another number of workers.
            size = next(n for n in itertools.count(self._sizes[0]) if settings.num_envs % n == 0)
            self._sizes, self._width = [size] * settings.workers, settings.num_envs // size
        self.pool = WorkerPool(
            self._bundle,
            maker,
            actor.policy,
            self._sizes,
            settings.worker_timeout,
            learner.seed,
            actor.noise_size,
            self._started,
            experience.info_columns,
        )
        self._queue: collections.deque[_Piece] = collections.deque()
        self._version = self._dropped = 0
        self._turns = [-1] * self._width
        self._serials = [0] * settings.workers
        self._sent_at = [0] * settings.workers
        # The piece that last filled each lane, which is one piece's columns of the rollout.
        self._lanes: list[tuple[int, int] | None] = [None] * self._width
        self._weights: Any = None

    def snapshot(self) -> Arrays:
        return {"on_workers": np.array(True)}

    def mark_break(self) -> None:
        self._lanes = [None] * self._width

    def _send(self, worker: int, info_keys: Sequence[str]) -> None:
        if self._weights is None:
            self._weights = self.pool.share(self._bundle.values())
        # Ahead of the learner, each piece still needs a step count of its own for its draws.
        lane = worker % self._width
        turn = max(self._version, self._turns[lane] + 1)
        self._turns[lane], self._sent_at[worker] = turn, self._version
        step = self._started + turn * self._rollout_steps
        length = self._length
        size = self._sizes[worker] * length
        self.pool.assign(worker, size, "collect", self._weights, step, length, info_keys)

    def _receive(self, results: dict[int, Any], totals: Totals) -> None:
        for worker, (fields, episodes) in results.items():
            self._serials[worker] += 1
            self._queue.append(
                _Piece(worker, self._serials[worker], self._sent_at[worker], Rollout(*fields))
            )
            add_totals(totals, episodes)

    def _fill(self, totals: Totals, info_keys: Sequence[str]) -> None:
        """Wait until the queue holds a whole rollout."""
        pool = self.pool
        if self._staleness is None:
            for worker in range(pool.size):
                self._send(worker, info_keys)
            self._receive(dict(enumerate(pool.gather())), totals)
            return
        block = False
        while True:
            self._receive(pool.finished(block), totals)
            fresh = [p for p in self._queue if self._version - p.version <= self._staleness]
            self._dropped += len(self._queue) - len(fresh)
            self._queue = collections.deque(fresh)
            # Room for one rollout to learn from, and one more unless that would be too stale.
            room = self._width * min(self._staleness + 1, 2) - len(self._queue)
            for worker in pool.idle()[: max(room, 0)]:
                self._send(worker, info_keys)
            if len(self._queue) >= self._width:
                return
            block = True

    def _assemble(self, pieces: list[_Piece]) -> Rollout:
        """Put each piece after its predecessor if it can be, and otherwise mark a break."""
        placed: dict[int, _Piece] = {}
        for piece in pieces:
            if (piece.worker, piece.serial - 1) in self._lanes:
                placed[self._lanes.index((piece.worker, piece.serial - 1))] = piece
        strays = [p for p in pieces if not any(p is q for q in placed.values())]
        free = [lane for lane in range(len(pieces)) if lane not in placed]
        for lane, piece in zip(free, strays, strict=True):
            first = piece.rollout.first.copy()
            first[0] = 1.0
            placed[lane] = piece._replace(rollout=piece.rollout._replace(first=first))
        ordered = [placed[lane] for lane in range(len(pieces))]
        self._lanes = [(piece.worker, piece.serial) for piece in ordered]
        return Rollout(
            *tf.nest.map_structure(
                lambda *x: tf.constant(np.concatenate(x, axis=1)), *(p.rollout for p in ordered)
            )
        )

    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        totals: Totals = {}
        self._weights = None  # A callback may have changed them.
        for _ in range(rollouts):
            self._fill(totals, info_keys)
            waiting = len(self._queue)
            pieces = [self._queue.popleft() for _ in range(self._width)]
            age = sum(self._version - piece.version for piece in pieces)
            add_totals(
                totals, {"workers/queue": (waiting, 1), "workers/staleness": (age, len(pieces))}
            )
            self._learn(self._assemble(pieces))
            self._version, self._weights = self._version + 1, None
            if not self._learner.metrics.all_finite():
                break
        return totals

    def gauges(self) -> dict[str, float]:
        updates, steps = (int(x.numpy()) for x in (self._learner.updates, self._learner.steps))
        return {
            "workers/replaced": self.pool.replaced,
            "workers/dropped": self._dropped,
            "workers/updates_per_step": updates / max(steps, 1),
        }


class RemotePopulation:
    """Plays a population on workers. Seeds go with members, so any split gives one result."""

    def __init__(self, generations: Generations, maker: EnvMaker) -> None:
        policy, settings = generations.policy, generations.settings
        specs = field_specs(policy)
        specs |= {"member_": tf.TensorSpec((None,), tf.int32), "weight_": tf.TensorSpec((None,))}
        variables = [*policy.variables, generations.members]
        self._bundle = PolicyBundle({"act": (generations.member_step, [specs])}, variables)
        sizes = shares(settings.num_envs, settings.workers)
        self.pool = WorkerPool(self._bundle, maker, policy, sizes, settings.worker_timeout)
        self._steps = 0

    def play(
        self, counted: int, seeds: Sequence[int], max_steps: int, info_keys: Sequence[str]
    ) -> tuple[EpisodeResults, Totals]:
        weights = self.pool.share(self._bundle.values())
        dealt = [rows.tolist() for rows in np.array_split(np.arange(len(seeds)), self.pool.size)]
        for worker, rows in enumerate(filter(None, dealt)):
            self.pool.assign(
                worker, self._steps, "play", weights, info_keys, rows, counted, seeds, max_steps
            )
        parts, logs = zip(*self.pool.gather(), strict=True)
        returns, lengths, moments = zip(*parts, strict=True)
        totals: Totals = {"workers/replaced": (self.pool.replaced, 1)}
        for more in logs:
            add_totals(totals, more)
        self._steps = min(int(part.sum()) for part in lengths)
        return EpisodeResults(
            np.concatenate(returns), np.concatenate(lengths), sum(moments)
        ), totals
