"""Where the loop's steps come from: a TensorFlow env, or Gymnasium envs behind a relay."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compute.relay import Relay
from tfagents_lite.envs.batch import EpisodeStream, Totals
from tfagents_lite.envs.environment import FlatEnvironment, FlatStep, Tensors, unpack
from tfagents_lite.errors import EnvError
from tfagents_lite.experience.base import Rollout
from tfagents_lite.ops import fold_key, stream_key
from tfagents_lite.spaces.task import Arrays, Task
from tfagents_lite.state import prefixed


def warn_of_new_episodes(cause: str) -> None:
    warnings.warn(
        f"The saved episodes in progress cannot be continued: {cause}. Training goes on from "
        "new episodes, so it will not match an unbroken run exactly.",
        stacklevel=2,
    )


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


class TensorSource:
    """A TensorFlow env, with its episodes counted and its values checked in the graph."""

    in_step, inline = True, False

    def __init__(self, env: FlatEnvironment, seed: int) -> None:
        self._env, self._seed, self._size = env, seed, env.env.num_envs
        self._drained = np.zeros(3)

    def start(self, step: int) -> tuple[Any, Tensors]:
        state, observation = self._env.reset(stream_key(self._seed, "start", step))
        # Per env: the running return and length, then finished episodes' totals and number.
        return (state, tf.zeros((5, self._size), tf.float64)), observation

    def resume(self, saved: Arrays, loaded: Any, step: int) -> None:
        if loaded is not None:
            self.drain(loaded.env)  # Those episodes were logged already.
        elif saved:
            warn_of_new_episodes("they were played in another kind of env")

    def step(
        self, state: Any, seen: Tensors, action: tf.Tensor, key: tf.Tensor, time: Any, going: Any
    ) -> tuple[Any, FlatStep, tf.Tensor]:
        own, counts = state
        key = fold_key(key, "env") + tf.stack([0, time * self._size])
        own, step = self._env.step(own, seen, action, key)
        reward, ended = (tf.cast(x, tf.float64) for x in (step.reward, step.ended))
        score, length, scores, lengths, episodes = tf.unstack(counts)
        score, length = score + reward, length + 1
        running = [score * (1 - ended), length * (1 - ended)]
        finished = [scores + score * ended, lengths + length * ended, episodes + ended]
        return (own, tf.stack(running + finished)), step, going

    def sound(self, rollout: Rollout, going: tf.Tensor) -> tf.Tensor:
        return (
            self._env.sound(rollout.observation)
            & self._env.sound(rollout.next_observation, rollout.terminated)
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

    def __init__(
        self, stream: EpisodeStream, length: int, in_xla: bool, any_thread: bool, inline: bool
    ) -> None:
        self._stream, self._envs, self.inline = stream, stream.envs, inline
        actions = self._envs.task.actions
        sent = tf.TensorSpec((self._envs.size, *actions.shape), actions.export_dtype)
        size = stream.result_size
        self._relay = Relay(stream.step_packed, sent, size, length, in_xla, any_thread, inline)
        self.in_step = False
        """Whether the envs are where the loop's carry says. If not, they must `start` again."""
        self._resumed = False

    def start(self, step: int) -> tuple[Any, Arrays]:
        seen = self._stream.start() if self._resumed else self._envs.observation
        self.in_step = self._resumed
        return (), {name: values.copy() for name, values in seen.items()}

    def resume(self, saved: Arrays, loaded: Any, step: int) -> None:
        self._resumed = True
        stream = {k.removeprefix("stream/"): v for k, v in saved.items() if k.startswith("stream/")}
        if any(self._stream.episodes):  # They are still running, so there is nothing to replay.
            self.in_step = loaded is not None and "dropped" not in stream
            return
        cause: str | None = "they were played in another kind of env, or on workers"
        if loaded is not None and stream:
            seen = {name: saved[f"observation/{name}"] for name in self._envs.observation}
            cause = self._stream.restore(stream, seen, self._envs.task.actions.export_dtype)
            if "dropped" in stream:
                cause = "an error or an interruption had cut them short"
        else:
            # Past any number that an earlier episode can have had, so that no seed repeats.
            self._stream.episodes = [step] * self._envs.size
        if cause and saved:
            warn_of_new_episodes(cause)
        self.in_step = cause is None

    def step(
        self, state: Any, seen: Tensors, action: tf.Tensor, key: tf.Tensor, time: Any, going: Any
    ) -> tuple[Any, FlatStep, tf.Tensor]:
        packed, going = self._relay.call(action, going)
        size, half = self._envs.size, self._envs.packed.size
        following, final, *signals = tf.split(packed, [half, half, size, size, size])
        fields = (unpack(self._envs.task, size, x) for x in (following, final))
        return state, FlatStep(*fields, *signals), going

    def sound(self, rollout: Rollout, going: tf.Tensor) -> tf.Tensor:
        return going > 0

    def run(self, program: Callable[[int], bool], info_keys: Sequence[str]) -> bool:
        self._envs.pool.info_keys = info_keys
        try:
            self._relay.run(program)
        except BaseException:
            self.in_step = not self._relay.touched  # Or the envs are ahead of the learner.
            raise
        return True

    def drain(self, state: Any) -> Totals:
        return self._stream.drain()

    def snapshot(self) -> Arrays:
        stream = self._stream.snapshot()
        if not self.in_step:
            stream = {k: v for k, v in stream.items() if not k.startswith("actions/")}
            stream["dropped"] = np.array(True)
        return prefixed("stream", stream)
