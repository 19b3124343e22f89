"""Training from steps: collect a rollout, learn from it, repeat."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.environment import FlatEnvironment, FlatStep, unpack
from tfagents_lite.errors import EnvError, SettingsError
from tfagents_lite.experience.base import Experience, Rollout
from tfagents_lite.experience.replay import Replay
from tfagents_lite.learner import Learner
from tfagents_lite.ops import Tensors, fold_key
from tfagents_lite.policy import Actor, extras_of
from tfagents_lite.programs import Programs, Traced
from tfagents_lite.running.fit import EnvTrainer
from tfagents_lite.running.relay import GO, STOP, UNDER_WAY, Relay
from tfagents_lite.running.training_envs import TrainingEnvs
from tfagents_lite.settings import GradientSettings, ReplaySettings
from tfagents_lite.spaces.task import NEXT_STATE, Arrays, Task
from tfagents_lite.state import StateDict, Stored, prefixed
from tfagents_lite.tunables import Keys
from tfagents_lite.values import Totals

if TYPE_CHECKING:
    from tfagents_lite.running.workers import RemoteLoop, WorkerPool

# Outside XLA, an iteration of a graph loop costs as much as a small policy, so unroll short ones.
_UNROLL_UP_TO = 8


class Carry(NamedTuple):
    """What one step of the loop hands to the next. `first` is 1 at an episode's start."""

    env: Any
    observation: Tensors
    first: tf.Tensor
    noise: Any
    memory: Tensors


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


def warn_of_new_episodes(cause: str) -> None:
    warnings.warn(
        f"The saved episodes in progress cannot be continued: {cause}. Training goes on from "
        "new episodes, so it will not match an unbroken run exactly.",
        stacklevel=2,
    )


def first_fault(task: Task, rollout: Rollout, done: int) -> EnvError:
    """Name the first bad value in a rollout that began after `done` steps of each env."""
    for time in range(len(rollout.reward)):
        step = tf.nest.map_structure(lambda x, time=time: x[time], rollout)
        not_finite = np.flatnonzero(~np.isfinite(step.reward))
        fault = task.fault(step.observation) or task.fault(step.next_observation, step.terminated)
        if fault is None and len(not_finite):
            row = not_finite[0]
            fault = row, f"reward is {step.reward[row]}, which is not a finite float32"
        if fault is not None:
            return EnvError(f"Env {fault[0]}, step {done + time + 1}: {fault[1]}.")
    return EnvError(
        f"After step {done} an env gave a value outside its space, and then did not again."
    )


class TensorSource:
    """A TensorFlow env, with its episodes counted and its values checked in the graph."""

    in_sync, inline = True, False

    def __init__(self, env: FlatEnvironment, key: Keys) -> None:
        self._env, self._key, self._size = env, key, env.env.num_envs
        self._drained = np.zeros(3)

    def start(self, step: int) -> tuple[Any, Tensors]:
        state, observation = self._env.reset(self._key("start", step))
        # Per env: the running return and length, then finished episodes' totals and number.
        return (state, tf.zeros((5, self._size), tf.float64)), observation

    def resume(self, saved: Arrays, loaded: Carry | None, step: int) -> None:
        if loaded is not None:
            self.drain(loaded.env)  # Those episodes were logged already.
        elif saved:
            warn_of_new_episodes("they were played in another kind of env")

    def step(
        self, state: Any, seen: Tensors, action: tf.Tensor, key: tf.Tensor, time: Any, running: Any
    ) -> tuple[Any, FlatStep, tf.Tensor]:
        own, counts = state
        key = fold_key(key, "env") + tf.stack([0, time * self._size])
        own, step = self._env.step(own, seen, action, key)
        reward, ended = (tf.cast(x, tf.float64) for x in (step.reward, step.ended))
        score, length, scores, lengths, episodes = tf.unstack(counts)
        score, length = score + reward, length + 1
        unfinished = [score * (1 - ended), length * (1 - ended)]
        finished = [scores + score * ended, lengths + length * ended, episodes + ended]
        return (own, tf.stack(unfinished + finished)), step, running

    def is_valid(self, rollout: Rollout, running: tf.Tensor) -> tf.Tensor:
        return (
            self._env.is_valid(rollout.observation)
            & self._env.is_valid(rollout.next_observation, rollout.terminated)
            & tf.reduce_all(tf.math.is_finite(rollout.reward))
        )

    def run(self, program: Callable[[int], bool], info_keys: Sequence[str]) -> bool:
        return program(0)

    def drain(self, state: Any) -> Totals:
        totals = state[1].numpy()[2:].sum(axis=1)
        (scores, lengths, episodes), self._drained = totals - self._drained, totals
        return {"train/return": (scores, episodes), "train/length": (lengths, episodes)}

    def snapshot(self) -> Arrays:
        return {}


class GymnasiumSource:
    """Gymnasium envs, whose values are checked in Python as they arrive."""

    def __init__(self, envs: Envs, length: int, programs: Programs, any_thread: bool) -> None:
        self._envs, actions, plan = envs, envs.task.actions, programs.plan
        self.inline = plan.eager or (plan.placement.on_host and not plan.bridged)
        """Whether the loop runs on the calling thread."""
        self.sent = sent = tf.TensorSpec((envs.size, *actions.shape), actions.export_dtype)
        self._sizes = [envs.packed.size] * 2 + [envs.size] * 3
        self._sizes += [values.size for values in envs.columns.values()]
        self.relay = Relay(
            envs.training_step,
            sent,
            sum(self._sizes),
            length,
            plan.bridged,
            any_thread,
            programs,
            self.inline,
        )
        programs.know("relay", {"address": self.relay.address})
        self.in_sync = False
        """Whether the envs are where the loop's carry says. If not, they must `start` again."""
        self._resumed = False

    def start(self, step: int) -> tuple[Any, Arrays]:
        seen = self._envs.start_training() if self._resumed else self._envs.observation
        self.in_sync = self._resumed
        return (), {name: values.copy() for name, values in seen.items()}

    def resume(self, saved: Arrays, loaded: Carry | None, step: int) -> None:
        self._resumed = True
        stream = {k.removeprefix("stream/"): v for k, v in saved.items() if k.startswith("stream/")}
        if any(self._envs.episodes):  # They are still running, so there is nothing to replay.
            self.in_sync = loaded is not None and "dropped" not in stream
            return
        cause: str | None = "they were played in another kind of env, or on workers"
        if loaded is not None and stream:
            seen = {name: saved[f"observation/{name}"] for name in self._envs.observation}
            cause = self._envs.restore(stream, seen, self._envs.task.actions.export_dtype)
            if "dropped" in stream:
                cause = "an error or an interruption had cut them short"
        else:
            # Past any number that an earlier episode can have had, so that no seed repeats.
            self._envs.episodes = [step] * self._envs.size
        if cause and saved:
            warn_of_new_episodes(cause)
        self.in_sync = cause is None

    def step(
        self, state: Any, seen: Tensors, action: tf.Tensor, key: tf.Tensor, time: Any, running: Any
    ) -> tuple[Any, FlatStep, tf.Tensor]:
        return state, *self.call(action, running)

    def call(self, action: tf.Tensor, after: tf.Tensor) -> tuple[FlatStep, tf.Tensor]:
        packed, signal = self.relay.call(action, after)
        envs = self._envs
        following, final, reward, terminated, ended, *more = tf.split(packed, self._sizes)
        following, final = (unpack(envs.task, envs.size, x) for x in (following, final))
        pairs = zip(envs.columns.items(), more, strict=True)
        columns = {name: tf.reshape(x, like.shape) for (name, like), x in pairs}
        return FlatStep(following, final, reward, terminated, ended, columns), signal

    def is_valid(self, rollout: Rollout, running: tf.Tensor) -> tf.Tensor:
        return running > STOP

    def run(self, program: Callable[[int], bool], info_keys: Sequence[str]) -> bool:
        self._envs.log_info(info_keys)
        try:
            self.relay.run(lambda: program(self.relay.rounds))
        except BaseException:
            # The carry lacks any steps of the dropped rollout, so new episodes must start.
            self.in_sync = not self.relay.has_stepped
            raise
        return True

    def drain(self, state: Any) -> Totals:
        return self._envs.drain()

    def snapshot(self) -> Arrays:
        stream = self._envs.snapshot()
        if not self.in_sync:
            stream = {k: v for k, v in stream.items() if not k.startswith("actions/")}
            stream["dropped"] = np.array(True)
        return prefixed("stream", stream)


def _only_if(condition: tf.Tensor, function: Callable[[], Any], result: Any = ()) -> Any:
    """The result of `function` if `condition` holds, and else `result`.

    It is a loop that runs at most once: unlike a branch, that never copies the replay.
    """

    def body(*_: Any) -> Any:
        made = function()
        return tf.constant(False), () if made is None else made

    start = (condition, result)
    return tf.while_loop(lambda pending, _: pending, body, start, parallel_iterations=1)[1]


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
        self._learn: Callable[..., None] = self._learn_if_valid
        if not one_program and plan.jit >= Jit.LEARNING:
            self._learn = learner.programs.get("learn", self._learn_if_valid, Jit.LEARNING)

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
        def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return done + 1, self._one_rollout()

        def unfinished(done: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
            return (done < count) & valid & self._learner.metrics.all_finite()

        start = (tf.constant(0), tf.constant(True))
        return tf.while_loop(unfinished, body, start, parallel_iterations=1)[1]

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

        _only_if(valid, learn)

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

        return _only_if(signal > STOP, learn, tf.constant(False))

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

        _only_if(answer > STOP, store)
        return answer > STOP

    def _catch_up(self) -> int:
        if not self._envs.relay.owes_result:
            return 0

        def finish() -> tf.Tensor:
            rollout, carry = self._left.read()
            return self._finish(rollout, carry, tf.constant(UNDER_WAY))

        return int(self._learner.programs.get("finish", finish, Jit.LOOP)())


class StepTrainer(EnvTrainer):
    """Chooses the loop that fits the envs, and keeps its episodes when the loop is traced anew."""

    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Experience[GradientSettings],
        envs: TrainingEnvs,
        before_steps: Callable[[], int | None],
    ) -> None:
        """`before_steps` is called before each `advance`, and may return a limit on its steps."""
        super().__init__(learner, actor, experience, envs)
        self._experience, self._before_steps = experience, before_steps
        self._settings = experience.settings
        self._loop: LocalLoop | RemoteLoop | None = None
        self._saved: Arrays = {}
        learner.programs.on_drop.append(self._drop_loop)

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        self._envs.require_trainable()  # A callback may have called configure.
        steps = min(steps, self._before_steps() or steps)
        rollouts = -(-steps // (self._settings.num_envs * self._settings.rollout_length))
        self._loop = self._loop or self._make_loop()
        return self._loop.run(rollouts, info_keys)

    def _make_loop(self) -> "LocalLoop | RemoteLoop":
        settings, envs = self._settings, self._envs
        parts = self.learner, self._actor, self._experience
        if settings.workers:
            from tfagents_lite.running.workers import RemoteLoop

            loop = RemoteLoop(*parts, envs.maker)
            if self._saved:
                warn_of_new_episodes("episodes are not recorded on workers")
            return loop
        if envs.maker.tensor_env is not None:
            for name in self._experience.info_columns:
                raise SettingsError(
                    f"The column {name!r} needs a Gymnasium env: a TensorFlow env has no info."
                )
            env = FlatEnvironment(envs.maker.tensor_env.batched(settings.num_envs), envs.task)
            return LocalLoop(*parts, TensorSource(env, self.learner.key), self._saved)
        envs.stepped.watch_info = None
        envs.stepped.read_columns(self._experience.info_columns)
        if isinstance(settings, ReplaySettings) and settings.hindsight:
            envs.goals().watch(envs.stepped, settings.rollout_length)
        programs = self.learner.programs
        source = GymnasiumSource(envs.stepped, settings.rollout_length, programs, envs.any_thread)
        replay = self._experience
        if programs.plan.bridged and isinstance(replay, Replay) and replay.updates_first:
            return OverlappedLoop(self.learner, self._actor, replay, source, self._saved)
        return LocalLoop(*parts, source, self._saved)

    def worker_pool(self) -> "WorkerPool":
        self._loop = self._loop or self._make_loop()
        assert not isinstance(self._loop, LocalLoop)
        return self._loop.pool

    def gauges(self) -> dict[str, float]:
        found = self._actor.exploration.gauges(int(self.learner.steps.numpy()))
        return found if isinstance(self._loop, LocalLoop | None) else found | self._loop.gauges()

    def mark_break(self) -> None:
        if self._loop is not None:
            self._loop.mark_break()
        elif "first/0" in self._saved:
            self._saved["first/0"] = np.ones(1, np.float32)

    def _drop_loop(self) -> None:
        if self._loop is not None:
            self._saved = self._loop.snapshot()
            if not isinstance(self._loop, LocalLoop):
                self._loop.pool.close()
            self._loop = None

    def state(self, replay: bool) -> StateDict:
        return prefixed(
            "running/loop", self._saved if self._loop is None else self._loop.snapshot()
        )

    def restore(self, stored: Stored) -> None:
        self._saved = stored.under("running/loop").arrays()
