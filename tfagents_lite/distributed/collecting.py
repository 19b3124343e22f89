"""The training loop with its collection on workers."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.compute import metrics
from tfagents_lite.distributed.pool import WorkerPool, shares
from tfagents_lite.distributed.shipping import PolicyBundle, field_specs
from tfagents_lite.envs.batch import Totals
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.experience.base import Rollout
from tfagents_lite.running.loop import Job
from tfagents_lite.running.sources import warn_of_new_episodes
from tfagents_lite.spaces.task import Arrays


class _Piece(NamedTuple):
    """One worker's rollout. `serial` counts its rollouts, and `version` dates its policy."""

    worker: int
    serial: int
    version: int
    rollout: Rollout


def _pack(job: Job) -> PolicyBundle:
    def drawn(step: Any) -> Any:
        return job.draws_at(step)[0]

    example = drawn(tf.constant(0, tf.int64))

    def explore(fields: Any, noise: tf.Tensor, first: tf.Tensor, draws: list[tf.Tensor]) -> Any:
        return job.actor.explore_flat(
            fields, noise, first, tf.nest.pack_sequence_as(example, draws)
        )

    specs = [
        field_specs(job.actor.policy),
        tf.TensorSpec((None, job.actor.noise_size)),
        tf.TensorSpec((None,)),
        [tf.TensorSpec((None, *x.shape[2:]), x.dtype) for x in tf.nest.flatten(example)],
    ]
    draw = (lambda step: tf.nest.flatten(drawn(step)), [tf.TensorSpec((), tf.int64)])
    return PolicyBundle({"draw": draw, "explore": (explore, specs)}, job.actor.policy.variables)


class RemoteLoop:
    """The learner joins several workers' pieces into one rollout of all the envs.

    With `staleness` None the workers move in step with it. Otherwise they run ahead, and it
    takes the oldest pieces whoever made them. A piece is dropped if the learner has taken
    more than `staleness` rollouts since its policy was sent out.
    """

    def __init__(
        self,
        job: Job,
        maker: EnvMaker,
        saved: Arrays | None,
        settings: Any,
        staleness: int | None,
    ) -> None:
        self._job, self._staleness = job, staleness
        self._rollout_steps = job.num_envs * job.rollout_length
        self._bundle = _pack(job)
        self._started = int(job.steps.numpy())
        self._sizes = shares(job.num_envs, settings.workers)
        self._width = settings.workers
        if staleness is not None:
            # Any piece must fit any lane, also after a resume with another number of workers.
            size = next(n for n in itertools.count(self._sizes[0]) if job.num_envs % n == 0)
            self._sizes, self._width = [size] * settings.workers, job.num_envs // size
        self.pool = WorkerPool(
            self._bundle,
            maker,
            job.actor.policy,
            self._sizes,
            settings.worker_timeout,
            job.seed,
            job.actor.noise_size,
            self._started,
        )
        self._queue: collections.deque[_Piece] = collections.deque()
        self._version = self._dropped = 0
        self._turns = [-1] * self._width
        self._serials = [0] * settings.workers
        self._sent_at = [0] * settings.workers
        # The piece that last filled each lane, which is one piece's columns of the rollout.
        self._lanes: list[tuple[int, int] | None] = [None] * self._width
        self._weights: Any = None
        if saved:
            warn_of_new_episodes("episodes are not recorded on workers")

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
        length = self._job.rollout_length
        size = self._sizes[worker] * length
        self.pool.assign(worker, size, "collect", self._weights, step, length, info_keys)

    def _receive(self, results: dict[int, Any], totals: Totals) -> None:
        for worker, (fields, episodes) in results.items():
            self._serials[worker] += 1
            self._queue.append(
                _Piece(worker, self._serials[worker], self._sent_at[worker], Rollout(*fields))
            )
            metrics.merge(totals, episodes)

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
            metrics.merge(
                totals, {"workers/queue": (waiting, 1), "workers/staleness": (age, len(pieces))}
            )
            self._job.learn(self._assemble(pieces))
            self._version, self._weights = self._version + 1, None
            if not self._job.healthy():
                break
        return totals

    def gauges(self) -> dict[str, float]:
        return {"workers/replaced": self.pool.replaced, "workers/dropped": self._dropped}

    def close(self) -> None:
        self.pool.close()
