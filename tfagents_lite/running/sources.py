"""Where the loop's steps come from: a TensorFlow env, or Gymnasium envs behind a bridge."""

import re
import threading
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.batch import Totals
from tfagents_lite.envs.stream import EpisodeStream
from tfagents_lite.envs.tensors import FlatEnvironment, Step, Tensors
from tfagents_lite.ops.keys import stream_key
from tfagents_lite.spaces.task import Task


class TensorSource:
    """A TensorFlow env, with its episodes counted in the graph."""

    def __init__(self, env: FlatEnvironment, seed: int) -> None:
        self.env, self._seed = env, seed
        self._drained = np.zeros(3)

    def start(self, step: int) -> tuple[Any, Tensors]:
        state, observation = self.env.reset(stream_key(self._seed, "start", step))
        # Per env: the running return and length, then finished episodes' totals and number.
        return (state, tf.zeros((5, self.env.env.num_envs), tf.float64)), observation

    def step(
        self, state: Any, observation: Tensors, action: tf.Tensor, key: tf.Tensor
    ) -> tuple[Any, Step]:
        own, counts = state
        own, step = self.env.step(own, observation, action, key)
        reward, ended = (tf.cast(x, tf.float64) for x in (step.reward, step.ended))
        score, length, scores, lengths, episodes = tf.unstack(counts)
        score, length = score + reward, length + 1
        running = [score * (1 - ended), length * (1 - ended)]
        finished = [scores + score * ended, lengths + length * ended, episodes + ended]
        return (own, tf.stack(running + finished)), step

    def drain(self, state: Any) -> Totals:
        totals = state[1].numpy()[2:].sum(axis=1)
        (scores, lengths, episodes), self._drained = totals - self._drained, totals
        return {"train/return": (scores, episodes), "train/length": (lengths, episodes)}


class WrongThreadError(Exception):
    """TensorFlow called the bridge on another thread. The env has not been touched."""


class HostSource:
    """Gymnasium envs, reached from the graph through `tf.numpy_function`."""

    def __init__(self, task: Task, num_envs: int) -> None:
        self.stream: EpisodeStream | None = None
        self.thread = threading.get_ident()
        self._failure: BaseException | None = None
        self._names = [field.name for field in task.fields]
        fields = [tf.TensorSpec((num_envs, *f.shape), f.dtype) for f in task.fields]
        self._specs = [*fields, *fields, *[tf.TensorSpec((num_envs,))] * 3]
        # TensorFlow spends longer on each array that Python returns than a small env does on
        # a step. So all that share a dtype cross as one.
        self._by_dtype: dict[tf.DType, list[int]] = {}
        for index, spec in enumerate(self._specs):
            self._by_dtype.setdefault(spec.dtype, []).append(index)

    def _step(self, action: np.ndarray) -> list[np.ndarray]:
        assert self.stream is not None
        observation, final, signals = self.stream.step(action)
        return [*observation.values(), *final.values(), *signals.T]

    def _unpack(self, packed: list[tf.Tensor]) -> list[tf.Tensor]:
        parts: dict[int, tf.Tensor] = {}
        for vector, indices in zip(packed, self._by_dtype.values(), strict=True):
            sizes = [self._specs[index].shape.num_elements() for index in indices]
            vector.set_shape([sum(sizes)])
            parts |= dict(zip(indices, tf.split(vector, sizes), strict=True))
        return [
            parts[index] if spec.shape.rank == 1 else tf.reshape(parts[index], spec.shape)
            for index, spec in enumerate(self._specs)
        ]

    def _step_for_graph(self, action: np.ndarray) -> list[np.ndarray]:
        try:
            if threading.get_ident() != self.thread:
                raise WrongThreadError
            parts = self._step(action)
            return [np.concatenate([parts[i] for i in x], None) for x in self._by_dtype.values()]
        except BaseException as error:
            self._failure = error
        # TensorFlow would wrap the real error, and logs every other kind than this one.
        raise StopIteration

    def cause_of(self, error: tf.errors.OpError) -> BaseException:
        """The Python exception that stopped the graph, if there was one."""
        failure, self._failure = self._failure, None
        if failure is not None:
            return failure
        # A signal's handler can run in TensorFlow's own frame, just outside the bridge.
        if "KeyboardInterrupt" in error.message:
            return KeyboardInterrupt()
        if match := re.search(r"SystemExit: (\d*)", error.message):
            return SystemExit(int(match[1]) if match[1] else None)
        return error

    def step(
        self, state: Any, observation: Tensors, action: tf.Tensor, key: tf.Tensor
    ) -> tuple[Any, Step]:
        if tf.executing_eagerly():
            parts = list(map(tf.constant, self._step(action.numpy())))
        else:
            parts = self._unpack(
                tf.numpy_function(self._step_for_graph, [action], list(self._by_dtype))
            )
        half = len(self._names)
        following, final = (
            dict(zip(self._names, x, strict=True)) for x in (parts[:half], parts[half:-3])
        )
        return state, Step(following, final, *parts[-3:])
