"""Scoring a policy on fresh episodes."""

import dataclasses
import secrets
import warnings
from collections.abc import Callable
from typing import Self

import numpy as np

from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.episodes import play
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.errors import SpaceError
from tfagents_lite.reporting.progress import EpisodeProgress, to_stderr
from tfagents_lite.seeds import derive_seed
from tfagents_lite.spaces.task import Arrays, Task
from tfagents_lite.values import whole_number

# Past the 27,000 steps at which Atari games stop themselves.
ENDLESS_AFTER = 30_000
_SIDE_BY_SIDE = 20

Act = Callable[[Arrays], np.ndarray]


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """The raw return and the length of each episode."""

    returns: np.ndarray
    lengths: np.ndarray

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        return (
            f"Evaluation(mean_return={self.mean_return:.2f}, std_return={self.std_return:.2f}, "
            f"episodes={len(self.returns)})"
        )


@dataclasses.dataclass(frozen=True)
class Best:
    """The agent at its best evaluation so far. `weights` are as `get_weights` gives them."""

    mean_return: float
    steps: int
    weights: list[np.ndarray] = dataclasses.field(repr=False)


def require_same_task(task: Task, maker: EnvMaker) -> Task:
    """The env's own task, which may hold its mask elsewhere, if the policy can act in it."""
    theirs = maker.task(task.frame_stack)
    difference = task.difference(theirs)
    if difference:
        maker.close()
        raise SpaceError(
            f"This policy was made for other spaces than {maker.name}'s: {difference}."
        )
    return theirs


class Evaluator:
    """Scores one policy, and keeps its envs between evaluations. It is a context manager."""

    def __init__(
        self,
        maker: EnvMaker,
        task: Task,
        act: Act,
        subprocess: bool = False,
        note: Callable[[Evaluation], None] = lambda result: None,
    ) -> None:
        self._maker, self._act, self._subprocess, self._note = maker, act, subprocess, note
        self._task = require_same_task(task, maker)
        self._envs: EnvBatch | None = None

    def run(
        self,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        stop: Callable[[], bool] = lambda: False,
        report: Callable[[str], None] = to_stderr,
    ) -> Evaluation:
        """As `Agent.evaluate`. It gives up if `stop()`, and gives `report` lines if it is slow."""
        episodes = whole_number("episodes", episodes)
        seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, least=0)
        limit = self._maker.time_limit or ENDLESS_AFTER
        if max_steps is not None:
            limit = whole_number("max_steps", max_steps)
        widest = 1000 if self._maker.tensor_env else _SIDE_BY_SIDE
        size = self._maker.fixed_size or min(episodes, widest)
        if self._envs is None or self._envs.size != size:
            self._release()
            self._envs = EnvBatch(self._maker.pool(size, self._subprocess), self._task)
        seeds = [derive_seed(seed, "evaluate", episode) for episode in range(episodes)]
        progress = EpisodeProgress("evaluating", episodes, report)
        returns, lengths, capped = play(
            self._envs, lambda seen, *_: self._act(seen), seeds, limit, stop, progress
        )
        if capped.any() and max_steps is None:
            warnings.warn(
                f"{capped.sum()} of {episodes} episodes had not ended after {limit:,} steps and "
                "were cut there. Pass max_steps to choose the cap.",
                stacklevel=3,
            )
        self._note(result := Evaluation(returns, lengths))
        return result

    def _release(self) -> None:
        if self._envs is not None:
            self._envs.pool.close()
            self._envs = None

    def close(self) -> None:
        self._release()
        self._maker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
