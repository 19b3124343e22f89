"""The one loop of training: collect a rollout, learn from it, repeat."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.compute.placement import Jit
from tfagents_lite.compute.runner import Runner
from tfagents_lite.envs.batch import Totals
from tfagents_lite.experience.base import Rollout, extras_of
from tfagents_lite.ops import stream_key
from tfagents_lite.policies.actor import Actor
from tfagents_lite.running.carry import Carry, KeptCarry
from tfagents_lite.running.sources import GymnasiumSource, TensorSource, first_fault
from tfagents_lite.spaces.task import Arrays

# Outside XLA, a graph loop costs as much per turn as a small policy does.
_UNROLL_UP_TO = 8


class Job(NamedTuple):
    """What a loop needs from an agent."""

    actor: Actor
    learn: Callable[[Rollout], None]
    healthy: Callable[[], tf.Tensor]
    steps: tf.Variable
    seed: int
    num_envs: int
    rollout_length: int

    def draws_at(self, step: Any) -> tuple[Any, tf.Tensor]:
        """The random numbers and the key of the rollout that starts at `step`."""
        step, key = tf.convert_to_tensor(step), stream_key(self.seed, "collect", step)
        offsets = np.arange(self.rollout_length * self.num_envs).reshape(-1, self.num_envs, 1)
        return self.actor.draw(step + offsets, key), key


class Loop:
    """With `whole`, it is one XLA program. Otherwise it is a graph around a compiled learner."""

    def __init__(
        self,
        job: Job,
        source: TensorSource | GymnasiumSource,
        runner: Runner,
        whole: bool,
        saved: Arrays,
    ) -> None:
        self._job, self._source, self._runner = job, source, runner
        self._unroll = _UNROLL_UP_TO if isinstance(source, GymnasiumSource) and not whole else 1
        self._carry = KeptCarry(job.actor.policy.task, self._start())
        source.resume(
            saved, self._carry.variables if self._carry.load(saved) else None, self._steps
        )
        self._level = Jit.LOOP if whole else None
        self._accept = self._learn_if_sound
        if not whole and runner.jit >= Jit.LEARNING:
            self._accept = runner.program("learn", self._learn_if_sound, Jit.LEARNING)

    @property
    def _steps(self) -> int:
        return int(self._job.steps.numpy())

    def _start(self) -> Carry:
        actor, envs = self._job.actor, self._job.num_envs
        state, observation = self._source.start(self._steps)
        noise, memory = actor.initial_noise(envs), actor.initial_memory(envs)
        return Carry(state, observation, tf.ones(envs), noise, memory)

    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        """Collect and learn from up to `rollouts` rollouts. Returns the episodes' totals."""
        program = self._runner.prepared(
            "loop", self._rollouts, self._level, tf.constant(0), inline=self._source.inline
        )
        if not self._source.in_step:
            start = self._start()
            self._carry.write(start._replace(observation=self._carry.join(start.observation)))
        if not self._source.run(
            lambda done: bool(program(tf.constant(rollouts - done))), info_keys
        ):
            # Nothing of the bad rollout was kept, so collecting again reproduces it.
            rollout = self._runner.program("collect", self._collect, self._level)()[0]
            task, done = self._job.actor.policy.task, self._steps // self._job.num_envs
            raise first_fault(task, tf.nest.map_structure(np.asarray, rollout), done)
        return self._source.drain(self._carry.variables.env)

    def _rollouts(self, count: tf.Tensor) -> tf.Tensor:
        def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rollout, carry, going = self._collect()
            sound = self._source.sound(rollout, going)
            self._accept(rollout, carry, sound)
            return done + 1, sound

        def unfinished(done: tf.Tensor, sound: tf.Tensor) -> tf.Tensor:
            return (done < count) & sound & self._job.healthy()

        start = (tf.constant(0), tf.constant(True))
        return tf.while_loop(unfinished, body, start, parallel_iterations=1)[1]

    def _learn_if_sound(self, rollout: Rollout, carry: Carry, sound: tf.Tensor) -> None:
        def learn(_: tf.Tensor) -> tuple[tf.Tensor]:
            self._carry.write(carry)
            self._job.learn(rollout)
            return (tf.constant(False),)

        # A loop that runs at most once: unlike a branch, it never copies the replay.
        tf.while_loop(lambda pending: pending, learn, (sound,), parallel_iterations=1)

    def _collect(self) -> tuple[Rollout, Carry, tf.Tensor]:
        """The next rollout. No variable changes until it is known to be sound."""
        rollout, carry, going = self._collect_joined()
        before, after = map(self._carry.split, (rollout.observation, rollout.next_observation))
        return rollout._replace(observation=before, next_observation=after), carry, going

    def _collect_joined(self) -> tuple[Rollout, Carry, tf.Tensor]:
        job, length, kept = self._job, self._job.rollout_length, self._carry
        draws, key = job.draws_at(job.steps)

        def advance(time: Any, carry: Carry, going: Any) -> tuple[Rollout, Carry, tf.Tensor]:
            seen = kept.split(carry.observation)
            drawn = tf.nest.map_structure(lambda x: tf.gather(x, time), draws)
            fields = seen | carry.memory
            action, results, noise = job.actor.explore(fields, carry.noise, carry.first, drawn)
            sent = results["action"]
            env, step, going = self._source.step(carry.env, seen, sent, key, time, going)
            final, following = kept.join(step.final), kept.join(step.observation)
            paid, extras = (step.reward, step.terminated), extras_of(carry.memory)
            row = Rollout(carry.observation, action, *paid, final, carry.first, extras)
            memory = job.actor.carried(results, step.reward, step.ended)
            return row, Carry(env, following, step.ended, noise, memory), going

        carry, going = self._carry.read(), tf.constant(1.0)
        if length <= self._unroll or tf.executing_eagerly():
            rows = []
            for time in range(length):
                row, carry, going = advance(time, carry, going)
                rows.append(row)
            return tf.nest.map_structure(lambda *xs: tf.stack(xs), *rows), carry, going

        def body(time: tf.Tensor, arrays: Rollout, carry: Carry, going: tf.Tensor) -> Any:
            row, carry, going = advance(time, carry, going)
            arrays = tf.nest.map_structure(lambda array, x: array.write(time, x), arrays, row)
            return time + 1, arrays, carry, going

        seen, flag, one = carry.observation, carry.first, job.actor.action_spec
        action = tf.TensorSpec((job.num_envs, *one.shape), one.dtype)
        arrays = tf.nest.map_structure(
            lambda x: tf.TensorArray(x.dtype, length, element_shape=x.shape),
            Rollout(seen, action, flag, flag, seen, flag, extras_of(carry.memory)),
        )
        start = (tf.constant(0), arrays, carry, going)
        _, arrays, carry, going = tf.while_loop(
            lambda time, *_: time < length, body, start, parallel_iterations=1
        )
        return tf.nest.map_structure(lambda array: array.stack(), arrays), carry, going

    def mark_break(self) -> None:
        """The next step does not follow from the last one that was stored."""
        self._carry.variables.first.assign(tf.ones(self._job.num_envs))

    def snapshot(self) -> Arrays:
        return self._carry.snapshot() | self._source.snapshot()
