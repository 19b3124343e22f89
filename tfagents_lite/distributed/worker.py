"""What runs inside a Ray actor: some envs, and a copy of the policy."""

import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfagents_lite.distributed.cluster import restore_home
from tfagents_lite.envs.groups import SerialGroup
from tfagents_lite.envs.host import Host, Totals
from tfagents_lite.envs.stream import Stream
from tfagents_lite.spaces.task import Task


class Brief(NamedTuple):
    """All that a worker is told when it starts."""

    paths: list[str]
    factory: bytes
    ask_for_mask: bool
    task: Task
    files: Mapping[str, bytes]
    # How many envs each worker has.
    sizes: list[int]
    seed: int
    noise_size: int


class Worker:
    def start(self, brief: Brief, index: int, episodes: int) -> None:
        """Make the envs of worker `index`, whose episodes are numbered on from `episodes`."""
        restore_home()
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        sys.path += [path for path in brief.paths if path not in sys.path]
        import tensorflow as tf

        from tfagents_lite.distributed.shipping import Unpacked

        tf.config.set_visible_devices([], "GPU")
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        self._policy = Unpacked(brief.files)
        make, size = pickle.loads(brief.factory), brief.sizes[index]
        group = SerialGroup([make() for _ in range(size)], brief.ask_for_mask, owned=True)
        self._host = Host(group, brief.task, first_env=sum(brief.sizes[:index]))
        self._stream = Stream(self._host, brief.seed, record=False)
        self._stream.episodes = [episodes] * size
        self._first: np.ndarray | None = None
        self._noise = np.zeros((size, brief.noise_size), np.float32)

    def run(self, method: str, *arguments: Any) -> tuple[Any, dict[str, str]]:
        """Do one job. Nobody sees a worker's warnings, so its findings go back with the result."""
        result = getattr(self, method)(*arguments)
        return result, {name: x.finding for name, x in self._host.task.watches.items() if x.finding}

    def collect(
        self, weights: Sequence[np.ndarray], step: int, info_keys: Sequence[str]
    ) -> tuple[tuple[Any, ...], Totals]:
        """The fields of one rollout, with these envs' share of the draws for `step`."""
        host = self._host
        host.group.info_keys = info_keys
        self._policy.assign(weights)
        if self._first is None:
            self._stream.start()
            self._first = np.ones(host.size, np.float32)
        mine = range(host.first_env, host.first_env + host.size)
        rows = []
        for draws in zip(*self._policy("draw", np.int64(step)), strict=True):
            seen, first = host.observation, self._first
            own = [x.take(mine, axis=0, mode="wrap") for x in draws]
            action, sent, self._noise = self._policy("explore", seen, self._noise, first, own)
            _, final, signals = self._stream.step(sent)
            rows.append((seen, action, signals[:, 0], signals[:, 1], final, first))
            self._first = signals[:, 2]
        return tuple(map(_stack, zip(*rows, strict=True))), self._stream.drain()

    def play(
        self, weights: Sequence[np.ndarray], info_keys: Sequence[str], *arguments: Any
    ) -> tuple[Any, Totals]:
        """Play some members of a population."""
        from tfagents_lite.running.population import play_on_host

        self._host.group.info_keys = info_keys
        self._policy.assign(weights)
        played = play_on_host(self._host, lambda inputs: self._policy("act", inputs), *arguments)
        return played, self._host.drain_info()

    def steps_taken(self) -> int:
        return sum(self._host.steps) if hasattr(self, "_host") else 0

    def close(self) -> None:
        self._host.group.close()


def _stack(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    return np.stack(parts)
