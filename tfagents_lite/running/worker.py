"""What runs inside a Ray actor: some envs, and a copy of the policy.

TensorFlow is imported late, so that its log level and threads can be set first.
"""

import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfagents_lite.envs.pools import SerialPool
from tfagents_lite.files import plain_path
from tfagents_lite.running.cluster import restore_home
from tfagents_lite.spaces.fields import InfoColumn
from tfagents_lite.spaces.task import Memory, MemoryStates, Task
from tfagents_lite.values import Totals


class WorkerSetup(NamedTuple):
    """All that a worker is told when it starts."""

    paths: list[str]
    factory: bytes
    ask_for_mask: bool
    task: Task
    memory: Memory | None
    files: Mapping[str, bytes]
    # How many envs each worker has.
    sizes: list[int]
    seed: int
    noise_size: int
    info_columns: Mapping[str, InfoColumn]


class LoadedBundle:
    """A `PolicyBundle` as a worker runs it."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        import tensorflow as tf

        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                (Path(folder) / name).parent.mkdir(exist_ok=True)
                (Path(folder) / name).write_bytes(content)
            with plain_path(Path(folder)) as plain:
                self._module = tf.saved_model.load(str(plain))

    def assign(self, values: Sequence[np.ndarray]) -> None:
        self("assign", *values)

    def __call__(self, name: str, *arguments: Any) -> Any:
        import tensorflow as tf

        # The concrete function skips the search for a matching trace.
        (function,) = getattr(self._module, name).concrete_functions
        results = function(*tf.nest.map_structure(tf.constant, arguments))
        return tf.nest.map_structure(np.asarray, results)


class Worker:
    def start(self, setup: WorkerSetup, index: int, episodes: int, changes: Sequence[Any]) -> None:
        """Make the envs of worker `index`, whose episodes are numbered on from `episodes`."""
        restore_home()
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        sys.path += [path for path in setup.paths if path not in sys.path]
        import tensorflow as tf

        from tfagents_lite.envs.batch import Envs

        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        self._policy = LoadedBundle(setup.files)
        make, size = pickle.loads(setup.factory), setup.sizes[index]
        pool = SerialPool([make() for _ in range(size)], setup.ask_for_mask, owned=True)
        self._envs = Envs(pool, setup.task, sum(setup.sizes[:index]), setup.seed)
        self._envs.read_columns(setup.info_columns)
        self._envs.episodes = [episodes] * size
        self._first: np.ndarray | None = None
        self._noise = np.zeros((size, setup.noise_size), np.float32)
        self._memory, self._states = setup.memory, MemoryStates(setup.memory, size)
        self._reward = np.zeros(size, np.float32)
        for change in changes:
            self.access(*change)

    def access(self, kind: str, name: str, values: Sequence[Any]) -> list[Any]:
        rows = range(self._envs.first_env, self._envs.first_env + self._envs.size)
        return self._envs.pool.access(kind, name, [values[row % len(values)] for row in rows])

    def run(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def collect(
        self, weights: Sequence[np.ndarray], step: int, length: int, info_keys: Sequence[str]
    ) -> tuple[tuple[Any, ...], Totals]:
        """The fields of one rollout, with these envs' share of the draws for `step`."""
        from tfagents_lite.policy import extras_of

        envs = self._envs
        envs.log_info(info_keys)
        self._policy.assign(weights)
        if self._first is None:
            self._envs.start_training()
            self._first = np.ones(envs.size, np.float32)
        mine = range(envs.first_env, envs.first_env + envs.size)
        rows = []
        drawn = self._policy("draw", np.int64(step))
        for time in range(length):
            seen, first = {k: x.copy() for k, x in envs.observation.items()}, self._first
            own = [x[time].take(mine, axis=0, mode="wrap") for x in drawn]
            state = self._states.field(self._reward, first)
            results = self._states.keep(
                self._policy("explore", seen | state, self._noise, first, own)
            )
            _, final, signals = self._envs.training_arrays(results["action"])
            self._noise, (self._reward, terminated, self._first) = results["noise"], signals.T
            extras = extras_of(state | results) | {k: x.copy() for k, x in envs.columns.items()}
            rows.append((seen, results["held"], self._reward, terminated, final, first, extras))
        return tuple(map(_stack, zip(*rows, strict=True))), self._envs.drain()

    def play(
        self, weights: Sequence[np.ndarray], info_keys: Sequence[str], *arguments: Any
    ) -> tuple[Any, Totals]:
        """Play some members of a population."""
        from tfagents_lite.running.generations import play_in_envs

        self._envs.log_info(info_keys)
        self._policy.assign(weights)
        act = functools.partial(self._policy, "act")
        played = play_in_envs(self._envs, act, self._memory, *arguments)
        return played, self._envs.drain()

    def steps_taken(self) -> int:
        return sum(self._envs.steps) if hasattr(self, "_envs") else 0

    def close(self) -> None:
        self._envs.pool.close()


def _stack(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    return np.stack(parts)
