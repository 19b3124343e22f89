"""A population's episodes, spread over workers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compute import metrics
from tfagents_lite.distributed.pool import WorkerPool, shares
from tfagents_lite.distributed.shipping import PolicyBundle, field_specs
from tfagents_lite.envs.batch import Totals
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.experience.generations import Played
from tfagents_lite.policies.policy import Policy


class RemotePopulation:
    """Each episode's seed belongs to its member, so it does not matter who plays it."""

    def __init__(
        self,
        act: Callable[..., Any],
        variables: Sequence[Any],
        maker: EnvMaker,
        policy: Policy,
        settings: Any,
    ) -> None:
        specs = field_specs(policy)
        specs |= {"member_": tf.TensorSpec((None,), tf.int32), "weight_": tf.TensorSpec((None,))}
        self._bundle = PolicyBundle({"act": (act, [specs])}, variables)
        sizes = shares(settings.num_envs, settings.workers)
        self.pool = WorkerPool(self._bundle, maker, policy, sizes, settings.worker_timeout)
        self._steps = 0

    def play(
        self, counted: int, seeds: Sequence[int], max_steps: int, info_keys: Sequence[str]
    ) -> tuple[Played, Totals]:
        weights = self.pool.share(self._bundle.values())
        dealt = [rows.tolist() for rows in np.array_split(np.arange(len(seeds)), self.pool.size)]
        for worker, rows in enumerate(filter(None, dealt)):
            self.pool.assign(
                worker, self._steps, "play", weights, info_keys, rows, counted, seeds, max_steps
            )
        parts, logs = zip(*self.pool.gather(), strict=True)
        returns, lengths, moments = zip(*parts, strict=True)
        totals: Totals = {"workers/replaced": (self.pool.replaced, 1)}
        for more in logs:
            metrics.merge(totals, more)
        self._steps = min(int(part.sum()) for part in lengths)
        return Played(np.concatenate(returns), np.concatenate(lengths), sum(moments)), totals

    def close(self) -> None:
        self.pool.close()
