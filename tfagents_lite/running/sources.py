"""Where the loop's steps come from: a TensorFlow env, or Gymnasium envs through the relay."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.environment import FlatEnvironment, FlatStep, unpack
from tfagents_lite.errors import EnvError
from tfagents_lite.experience.base import Rollout
from tfagents_lite.ops import Tensors, fold_key
from tfagents_lite.programs import Programs
from tfagents_lite.running.relay import STOP, Relay
from tfagents_lite.spaces.task import Arrays, Task
from tfagents_lite.state import prefixed
from tfagents_lite.tunables import Keys
from tfagents_lite.values import Totals


class Carry(NamedTuple):
    """What one step of the loop hands to the next. `first` is 1 at an episode's start."""

    env: Any
    observation: Tensors
    first: tf.Tensor
    noise: Any
    memory: Tensors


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
        self.inline = plan.inline
        self.sent = sent = tf.TensorSpec((envs.size, *actions.shape), actions.export_dtype)
        self._sizes = [envs.packed.size] * 2 + [envs.size] * 3
        self._sizes += [values.size for values in envs.columns.values()]
        self.relay = Relay(
            envs.training_step,
            sent,
            [sum(self._sizes)],
            length,
            plan.bridged,
            any_thread,
            programs,
            self.inline,
        )
        programs.know("relay", dict(enumerate(self.relay.addresses)))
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
