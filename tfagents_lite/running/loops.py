"""The compiled loop in this process: collect a rollout, learn from it, repeat."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.experience.base import Experience, Rollout
from tfagents_lite.experience.replay import Replay
from tfagents_lite.learner import Learner
from tfagents_lite.policy import Actor, extras_of
from tfagents_lite.programs import Traced
from tfagents_lite.running.relay import GO, STOP, UNDER_WAY
from tfagents_lite.running.sources import Carry, GymnasiumSource, TensorSource, first_fault
from tfagents_lite.settings import GradientSettings
from tfagents_lite.spaces.task import NEXT_STATE, Arrays
from tfagents_lite.values import Totals

# Outside XLA, an iteration of a graph loop costs as much as a small policy, so unroll short ones.
_UNROLL_UP_TO = 8


class NestVariables:
    """Keeps a nest of tensors between calls."""

    def __init__(self, start: Any) -> None:
        self._start = tf.nest.map_structure(tf.convert_to_tensor, start)

        def variable(x: tf.Tensor) -> tf.Variable:
            # A GPU cannot hold an int32 variable, and XLA cannot use one on another device.
            return tf.Variable(tf.cast(x, tf.int64) if x.dtype == tf.int32 else x, trainable=False)

        self.variables: Any = tf.nest.map_structure(variable, self._start)

    def read(self) -> Any:
        return tf.nest.map_structure(
            lambda kept, start: tf.cast(tf.convert_to_tensor(kept), start.dtype),
            self.variables,
            self._start,
        )

    def write(self, nest: Any) -> None:
        tf.nest.map_structure(
            lambda kept, x: kept.assign(tf.cast(x, kept.dtype)), self.variables, nest
        )


class CarryVariables(NestVariables):
    """Keeps a `Carry`, also in checkpoints."""

    def _named(self) -> tuple[Carry, Carry]:
        """Each leaf's name in a checkpoint, and its value."""
        carry = self.read()

        def names(prefix: str, part: Any) -> Any:
            count = len(tf.nest.flatten(part))
            return tf.nest.pack_sequence_as(part, [f"{prefix}/{index}" for index in range(count)])

        seen = {name: f"observation/{name}" for name in carry.observation}
        noise, memory = names("noise", carry.noise), names("memory", carry.memory)
        return Carry(names("env", carry.env), seen, "first/0", noise, memory), carry

    def snapshot(self) -> Arrays:
        pairs = zip(*map(tf.nest.flatten, self._named()), strict=True)
        return {name: x.numpy() for name, x in pairs}

    def load(self, saved: Arrays) -> bool:
        """Load `saved` if its shapes match, apart from the noise. Returns whether they did."""
        present = self.snapshot()
        mine, theirs = (
            {k: x.shape for k, x in arrays.items() if not k.startswith(("stream/", "noise/"))}
            for arrays in (present, saved)
        )
        if mine == theirs:
            present |= {
                k: x for k, x in saved.items() if k in present and x.shape == present[k].shape
            }
            self.write(tf.nest.map_structure(present.get, self._named()[0]))
        return mine == theirs


def only_if(condition: tf.Tensor, function: Callable[[], Any], result: Any = ()) -> Any:
    """The result of `function` if `condition` holds, and else `result`.

    It is a loop that runs at most once: unlike a branch, that never copies the replay.
    """

    def body(*_: Any) -> Any:
        made = function()
        return tf.constant(False), () if made is None else made

    start = (condition, result)
    return tf.while_loop(lambda pending, _: pending, body, start, parallel_iterations=1)[1]


def repeat_rollouts(learner: Learner, one: Callable[[], tf.Tensor], count: tf.Tensor) -> tf.Tensor:
    """Call `one` up to `count` times, while it says that its rollout was valid. Returns that."""

    def unfinished(done: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        return (done < count) & valid & learner.metrics.all_finite()

    start = (tf.constant(0), tf.constant(True))
    return tf.while_loop(
        unfinished, lambda done, _: (done + 1, one()), start, parallel_iterations=1
    )[1]


def learning_step(
    learner: Learner, learn: Callable[..., None], one_program: bool
) -> Callable[..., None]:
    """`learn`, compiled by itself if the plan allows that and the loop around it is not."""
    if one_program or learner.programs.plan.jit < Jit.LEARNING:
        return learn
    return learner.programs.get("learn", learn, Jit.LEARNING)


class LocalLoop:
    """The loop in this process: one XLA program if it can be, or a graph around a compiled part."""

    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Experience[GradientSettings],
        source: TensorSource | GymnasiumSource,
        saved: Arrays,
    ) -> None:
        self._learner, self._actor, self._experience = learner, actor, experience
        self._source, settings = source, experience.settings
        self._num_envs, self._length = settings.num_envs, settings.rollout_length
        gymnasium, plan = isinstance(source, GymnasiumSource), learner.programs.plan
        one_program = plan.bridged if gymnasium else plan.jit == Jit.LOOP
        self._level = Jit.LOOP if one_program else None
        self._unroll = _UNROLL_UP_TO if gymnasium and not one_program else 1
        self._carry = CarryVariables(self._start())
        learner.programs.know("carry", dict(enumerate(tf.nest.flatten(self._carry.variables))))
        source.resume(
            saved, self._carry.variables if self._carry.load(saved) else None, self._steps
        )
        self._learn = learning_step(learner, self._learn_if_valid, one_program)

    @property
    def _steps(self) -> int:
        return int(self._learner.steps.numpy())

    def _start(self) -> Carry:
        actor, envs = self._actor, self._num_envs
        state, observation = self._source.start(self._steps)
        noise, memory = actor.initial_noise(envs), actor.initial_memory(envs)
        return Carry(state, observation, tf.ones(envs), noise, memory)

    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        """Collect and learn from up to `rollouts` rollouts. Returns the episodes' totals."""
        programs, source = self._learner.programs, self._source
        program = programs.get("loop", self._rollouts, self._level, source.inline)
        if isinstance(program, Traced):
            program.prepare(tf.constant(0))  # Here, since the relay may call it on another thread.
        if not source.in_sync:
            self._carry.write(self._start())

        def run_rest(done: int) -> bool:
            with self._learner.placement.scope():
                done += self._catch_up()
                return bool(program(tf.constant(rollouts - done)))

        if not source.run(run_rest, info_keys):
            # Nothing of the bad rollout was kept, so collecting again reproduces it.
            rollout = programs.get("collect", self._collect, self._level)()[0]
            arrays = tf.nest.map_structure(np.asarray, rollout)
            raise first_fault(self._actor.policy.task, arrays, self._steps // self._num_envs)
        return source.drain(self._carry.variables.env)

    def _catch_up(self) -> int:
        """Finish any rollout that the program had to leave. Returns how many that were."""
        return 0

    def _rollouts(self, count: tf.Tensor) -> tf.Tensor:
        return repeat_rollouts(self._learner, self._one_rollout, count)

    def _one_rollout(self) -> tf.Tensor:
        """Collect a rollout and learn from it. Returns whether it was valid."""
        rollout, carry, running = self._collect()
        valid = self._source.is_valid(rollout, running)
        self._learn(rollout, carry, valid)
        return valid

    def _learn_if_valid(self, rollout: Rollout, carry: Carry, valid: tf.Tensor) -> None:
        def learn() -> None:
            self._carry.write(carry)
            self._experience.count(rollout)
            self._experience.learn(rollout)

        only_if(valid, learn)

    def _rollout_specs(self, carry: Carry) -> Rollout:
        """Tensors or specs with the shape and dtype of one step's row."""
        seen, flag, one = carry.observation, carry.first, self._actor.action_spec
        action = tf.TensorSpec((self._num_envs, *one.shape), one.dtype)
        columns = {
            k: tf.TensorSpec((self._num_envs, *x)) for k, x in self._experience.columns.items()
        }
        return Rollout(seen, action, flag, flag, seen, flag, extras_of(carry.memory) | columns)

    def _collect(self) -> tuple[Rollout, Carry, tf.Tensor]:
        """The next rollout. No variable changes until it is known to be valid."""
        actor, length, steps = self._actor, self._length, self._learner.steps
        key = self._learner.key("collect", steps)
        draws = actor.draw(steps, length, self._num_envs, key)

        def advance(time: Any, carry: Carry, running: Any) -> tuple[Rollout, Carry, tf.Tensor]:
            seen = carry.observation
            drawn = tf.nest.map_structure(lambda x: tf.gather(x, time), draws)
            fields = seen | carry.memory
            action, results, noise = actor.explore(fields, carry.noise, carry.first, drawn)
            sent = results["action"]
            env, step, running = self._source.step(carry.env, seen, sent, key, time, running)
            outcome = step.reward, step.terminated
            extras = extras_of(carry.memory | results) | step.columns
            row = Rollout(seen, action, *outcome, step.final, carry.first, extras)
            memory = actor.carried(results, step.reward, step.ended)
            return row, Carry(env, step.observation, step.ended, noise, memory), running

        carry, running = self._carry.read(), tf.constant(GO)
        if length <= self._unroll or tf.executing_eagerly():
            rows = []
            for time in range(length):
                row, carry, running = advance(time, carry, running)
                rows.append(row)
            return tf.nest.map_structure(lambda *xs: tf.stack(xs), *rows), carry, running

        def body(time: tf.Tensor, arrays: Rollout, carry: Carry, running: tf.Tensor) -> Any:
            row, carry, running = advance(time, carry, running)
            arrays = tf.nest.map_structure(lambda array, x: array.write(time, x), arrays, row)
            return time + 1, arrays, carry, running

        arrays = tf.nest.map_structure(
            lambda x: tf.TensorArray(x.dtype, length, element_shape=x.shape),
            self._rollout_specs(carry),
        )
        start = (tf.constant(0), arrays, carry, running)
        _, arrays, carry, running = tf.while_loop(
            lambda time, *_: time < length, body, start, parallel_iterations=1
        )
        return tf.nest.map_structure(lambda array: array.stack(), arrays), carry, running

    def mark_break(self) -> None:
        """The next step does not follow from the last one that was stored."""
        self._carry.variables.first.assign(tf.ones(self._num_envs))

    def snapshot(self) -> Arrays:
        return self._carry.snapshot() | self._source.snapshot()


class OverlappedLoop(LocalLoop):
    """The bridged loop of a replay, which makes a rollout's updates before it stores the rollout.

    They can then run beside its last step, and do if the env is slow enough to gain. The result is
    the same either way, and the next action is chosen after them, as always.
    """

    def __init__(
        self, learner: Learner, actor: Actor, replay: Replay, source: GymnasiumSource, saved: Arrays
    ) -> None:
        super().__init__(learner, actor, replay, source, saved)
        self._replay, self._envs = replay, source
        carry = self._carry.read()
        rollout = tf.nest.map_structure(
            lambda x: tf.zeros((self._length, *x.shape), x.dtype), self._rollout_specs(carry)
        )
        # For a rollout whose updates are done, while its last step keeps the program waiting.
        self._left = NestVariables((rollout, carry))
        learner.programs.know("left", dict(enumerate(tf.nest.flatten(self._left.variables))))

    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        self._envs.relay.may_overlap = (
            bool(self._learner.updates.numpy()) and len(self._replay.buffer) > 0
        )
        return super().run(rollouts, info_keys)

    def _one_rollout(self) -> tf.Tensor:
        rollout, carry, signal = self._collect()

        def learn() -> tf.Tensor:
            self._replay.count(rollout)
            left = self._replay.make_updates(self._replay.settings.updates_per_rollout)
            # XLA orders by data alone, and this makes all that follows wait for the updates.
            return self._finish(rollout, carry, signal + tf.cast(left, tf.float32))

        return only_if(signal > STOP, learn, tf.constant(False))

    def _finish(self, rollout: Rollout, carry: Carry, signal: tf.Tensor) -> tf.Tensor:
        """Get the last step if it is under way, and store the rollout. Returns whether it could."""

        def with_last_step() -> tuple[Rollout, Carry, tf.Tensor]:
            step, answer = self._envs.call(
                tf.zeros(self._envs.sent.shape, self._envs.sent.dtype), signal
            )
            tf.cond(answer > STOP, lambda: None, lambda: self._left.write((rollout, carry)))

            def last(rows: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
                return tf.concat([rows[:-1], row[None]], axis=0)

            whole = rollout._replace(
                reward=last(rollout.reward, step.reward),
                terminated=last(rollout.terminated, step.terminated),
                next_observation=tf.nest.map_structure(last, rollout.next_observation, step.final),
                extras=rollout.extras
                | {k: last(rollout.extras[k], x) for k, x in step.columns.items()},
            )
            results = dict(zip([NEXT_STATE], carry.memory.values(), strict=False))
            memory = self._actor.carried(results, step.reward, step.ended)
            return (
                whole,
                Carry(carry.env, step.observation, step.ended, carry.noise, memory),
                answer,
            )

        whole, after, answer = tf.cond(
            signal > GO, with_last_step, lambda: (rollout, carry, signal)
        )

        def store() -> None:
            self._carry.write(after)
            self._replay.store(whole)

        only_if(answer > STOP, store)
        return answer > STOP

    def _catch_up(self) -> int:
        if not self._envs.relay.owes_result:
            return 0

        def finish() -> tf.Tensor:
            rollout, carry = self._left.read()
            return self._finish(rollout, carry, tf.constant(UNDER_WAY))

        return int(self._learner.programs.get("finish", finish, Jit.LOOP)())
