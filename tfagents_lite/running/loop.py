"""The loop that every gradient agent trains in: collect a rollout, learn from it, repeat."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.compute.compiling import InlineLoop, Traced
from tfagents_lite.envs.batch import Totals
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.stream import EpisodeStream
from tfagents_lite.envs.tensors import FlatEnvironment
from tfagents_lite.errors import EnvError
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.policies.actor import Actor
from tfagents_lite.running.collector import Carry, Collector, Draw, Explore
from tfagents_lite.running.sources import HostSource, TensorSource, WrongThreadError
from tfagents_lite.spaces.task import Arrays, Task


class Job(NamedTuple):
    """What a loop needs from an agent."""

    actor: Actor
    seed: int
    num_envs: int
    rollout_length: int
    steps: tf.Variable
    draw: Draw
    explore: Explore
    learn: Callable[[Rollout], None]
    healthy: Callable[[], tf.Tensor]

    @property
    def task(self) -> Task:
        return self.actor.policy.task


def warn_of_new_episodes(cause: str) -> None:
    warnings.warn(
        f"The saved episodes in progress cannot be continued: {cause}. Training goes on from "
        "new episodes, so it will not match an unbroken run exactly.",
        stacklevel=2,
    )


class Loop:
    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        """Collect and learn from up to `rollouts` rollouts. Returns the episodes' totals."""
        raise NotImplementedError

    def snapshot(self) -> Arrays:
        raise NotImplementedError

    def mark_break(self) -> None:
        """The next step does not follow from the last one that was stored."""

    def gauges(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        """Stop any processes that the loop started."""


class _LocalLoop(Loop):
    _collector: Collector

    def snapshot(self) -> Arrays:
        carry = self._collector.carry
        state = {f"observation/{name}": x.numpy() for name, x in carry.observation.items()}
        for name in ("env", "first", "noise"):
            parts = tf.nest.flatten(getattr(carry, name))
            state |= {f"{name}/{index}": x.numpy() for index, x in enumerate(parts)}
        return state

    def mark_break(self) -> None:
        first = self._collector.carry.first
        first.assign(tf.ones_like(first))

    def _load(self, saved: Arrays) -> bool:
        """Take the carry from `saved`, if it has this very layout. Noise may be of another kind."""
        present = _LocalLoop.snapshot(self)
        mine, theirs = (
            {k: x.shape for k, x in arrays.items() if not k.startswith(("stream/", "noise/"))}
            for arrays in (present, saved)
        )
        if mine != theirs:
            return False
        carry = self._collector.carry
        variables = [
            *carry.observation.values(),
            *tf.nest.flatten((carry.env, carry.first, carry.noise)),
        ]
        for variable, name in zip(variables, present, strict=True):
            variable.assign(saved.get(name, present[name]))
        return True


class TensorLoop(_LocalLoop):
    """A TensorFlow env and the learner as one function, which XLA can compile whole."""

    def __init__(
        self, job: Job, maker: EnvMaker, saved: Arrays | None, eager: bool, jit: bool
    ) -> None:
        assert maker.tensor_env is not None
        self._job = job
        self._env = FlatEnvironment(maker.tensor_env.batched(job.num_envs), job.task)
        self._source = TensorSource(self._env, job.seed)
        state, observation = self._source.start(int(job.steps.numpy()))
        start = Carry(
            state, observation, tf.ones(job.num_envs), job.actor.initial_state(job.num_envs)
        )
        self._collector = Collector(
            self._source, start, job.actor.action_spec(), job.rollout_length, job.seed
        )
        if saved and not self._load(saved):
            warn_of_new_episodes("they were played in another kind of env")
        self._source.drain(self._collector.carry.env)  # Saved episodes were logged already.
        self.program = self._rollouts if eager else Traced(self._rollouts, jit)
        self._collect_again = self._collect if eager else Traced(self._collect, jit)

    def _collect(self) -> tuple[Rollout, Carry]:
        job = self._job
        return self._collector.collect(job.draw, job.explore, job.steps)

    def _rollouts(self, count: tf.Tensor) -> tf.Tensor:
        def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rollout, carry = self._collect()
            sound = (
                self._env.sound(rollout.observation)
                & self._env.sound(rollout.next_observation, rollout.terminated)
                & tf.reduce_all(tf.math.is_finite(rollout.reward))
            )

            def accept(_: tf.Tensor) -> tuple[tf.Tensor]:
                self._collector.keep(carry)
                self._job.learn(rollout)
                return (tf.constant(False),)

            # A loop that runs at most once: unlike a branch, it never copies the replay.
            tf.while_loop(lambda pending: pending, accept, (sound,), parallel_iterations=1)
            return done + 1, sound

        def unfinished(done: tf.Tensor, sound: tf.Tensor) -> tf.Tensor:
            return (done < count) & sound & self._job.healthy()

        start = (tf.constant(0), tf.constant(True))
        return tf.while_loop(unfinished, body, start, parallel_iterations=1)[1]

    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        if not self.program(tf.constant(rollouts)):
            # Nothing of the bad rollout was kept, so collecting again reproduces it.
            rollout = tf.nest.map_structure(np.asarray, self._collect_again()[0])
            done = int(self._job.steps.numpy()) // self._job.num_envs
            raise first_fault(self._job.task, rollout, done)
        return self._source.drain(self._collector.carry.env)


def first_fault(task: Task, rollout: Rollout, done: int) -> EnvError:
    for time in range(len(rollout.reward)):
        step = tf.nest.map_structure(lambda x, time=time: x[time], rollout)
        unpaid = np.flatnonzero(~np.isfinite(step.reward))
        fault = task.fault(step.observation) or task.fault(step.next_observation, step.terminated)
        if fault is None and len(unpaid):
            fault = unpaid[0], f"reward is {step.reward[unpaid[0]]}, which is not a finite float32"
        if fault is not None:
            return EnvError(f"Env {fault[0]}, step {done + time + 1}: {fault[1]}.")
    return EnvError(
        f"After step {done} an env gave a value outside its space, and then did not again."
    )


class HostLoop(_LocalLoop):
    """Gymnasium envs, always stepped on the thread that calls `run`.

    With `inline`, the loop is a graph that calls back for each step. Otherwise the same
    code runs eagerly, around whatever the learner has traced.
    """

    def __init__(self, job: Job, stream: EpisodeStream, saved: Arrays | None, inline: bool) -> None:
        self._job, self._inline, self._stream, envs = job, inline, stream, stream.envs
        self._source = HostSource(job.task, job.num_envs)
        self._source.stream = self._stream
        self._start = Carry(
            (), envs.observation, tf.ones(job.num_envs), job.actor.initial_state(job.num_envs)
        )
        self._collector = Collector(
            self._source, self._start, job.actor.action_spec(), job.rollout_length, job.seed
        )
        self.program: InlineLoop | None = None
        if any(stream.episodes):  # They are still running, so there is nothing to replay.
            self._in_step = self._load(saved or {}) and "stream/dropped" not in (saved or {})
        else:
            self._in_step = self._resume(saved or {})

    def _resume(self, saved: Arrays) -> bool:
        stream = {k.removeprefix("stream/"): v for k, v in saved.items() if k.startswith("stream/")}
        cause: str | None = "they were played in another kind of env, or on workers"
        if self._load(saved) and stream:
            seen = {name: x.numpy() for name, x in self._collector.carry.observation.items()}
            cause = self._stream.restore(stream, seen, self._job.task.actions.wire_dtype)
            if "dropped" in stream:
                cause = "an error or an interruption had cut them short"
        else:
            # Past any number that an earlier episode can have had, so that no seed repeats.
            self._stream.episodes = [int(self._job.steps.numpy())] * self._job.num_envs
        if cause and saved:
            warn_of_new_episodes(cause)
        return cause is None

    def snapshot(self) -> Arrays:
        stream = self._stream.snapshot()
        if not self._in_step:
            stream = {k: v for k, v in stream.items() if not k.startswith("actions/")}
            stream["dropped"] = np.array(True)
        return super().snapshot() | {f"stream/{name}": x for name, x in stream.items()}

    def _rollout(self) -> tf.Tensor:
        job = self._job
        rollout, carry = self._collector.collect(job.draw, job.explore, job.steps)
        # Otherwise a counter, which needs no data, could move before an env has failed.
        with tf.control_dependencies([rollout.reward]):
            self._collector.keep(carry)
            job.learn(rollout)
        return job.healthy()

    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        self._stream.envs.pool.info_keys = info_keys
        if self._inline and self.program is None:
            self.program = InlineLoop(self._rollout)
        if not self._in_step:
            self._collector.keep(self._start._replace(observation=self._stream.start()))
        # If anything interrupts the rollout, the envs are ahead of the learner.
        self._in_step = False
        if self.program is None or not self._run_inline(self.program, rollouts):
            for _ in range(rollouts):
                if not self._rollout():
                    break
        self._in_step = True
        return self._stream.drain()

    def _run_inline(self, program: InlineLoop, rollouts: int) -> bool:
        self._source.thread = threading.get_ident()
        try:
            program(tf.constant(rollouts))
        except tf.errors.OpError as error:
            cause = self._source.cause_of(error)
        else:
            return True
        if not isinstance(cause, WrongThreadError):
            raise cause
        self._inline, self.program = False, None
        return False
