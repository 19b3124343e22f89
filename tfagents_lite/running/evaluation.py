"""Scoring a policy on fresh episodes."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.games.play import draws_from
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.playing import Observed, play_episodes
from tfagents_lite.envs.wrappers import success_rate
from tfagents_lite.errors import SpaceError
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.reports import EpisodeProgress, to_stderr
from tfagents_lite.spaces.fields import InfoColumn
from tfagents_lite.spaces.task import Arrays, Group, Memory, MemoryStates, Task
from tfagents_lite.values import read_seed, score_text, whole_number

# For an env without a time limit. It is above the 27,000 steps at which Atari games end.
DEFAULT_MAX_STEPS = 30_000
PARALLEL_EPISODES = 20
COST = "cost"
# Shares of a limit on the cost: what a sum of float32s may be off by, and what luck may add.
_ROUNDING, _LUCK = 1e-6, 0.05


def excess_cost(cost: float | None, limit: float | None) -> float:
    """By how much `cost` is over any `limit`. One that was not measured is infinitely so."""
    if limit is None:
        return 0.0
    return np.inf if cost is None else max(cost - limit * (1 + _ROUNDING), 0.0)


def clearly_over(cost: float | None, limit: float | None) -> bool:
    return excess_cost(cost, limit) > _LUCK * (limit or 0)


class Acting(NamedTuple):
    """What evaluation needs from an agent or an export. `act` is as `Actor.act`."""

    act: Callable[[Arrays, int | None], Arrays]
    memory: Memory | None
    probability: Callable[[Arrays, np.ndarray], np.ndarray | None] | None = None
    """From fields and the env's actions, the chance that a sample is each, if that is known.

    A user's function has none.
    """


class Chooser:
    """Gives the next actions of several envs, and holds the policy's memory of their episodes."""

    def __init__(self, acting: Acting, envs: int, seed: int, deterministic: bool | None) -> None:
        self._act, self._states = acting.act, MemoryStates(acting.memory, envs)
        self._draws = None if deterministic or deterministic is None else draws_from(seed)
        self.fields: Arrays = {}
        """What the policy was last given."""

    def __call__(self, seen: Observed) -> np.ndarray:
        self.fields = seen.observation | self._states.field(seen.reward, seen.first)
        draw = None if self._draws is None else next(self._draws)
        return self._states.keep(self._act(self.fields, draw))["action"]


class _Costs:
    """Sums each episode's `info["cost"]`. An env may set it only in the steps that have one."""

    def __init__(self, envs: Envs, episodes: int, choose: Chooser) -> None:
        self._envs, self._choose = envs, choose
        self._totals, self._seen = np.zeros(episodes), False

    def choose(self, seen: Observed) -> np.ndarray:
        self._last = seen
        return self._choose(seen)

    def add(self, rows: Iterable[int]) -> None:
        for row in rows:
            if COST in (info := self._envs.infos[row] or {}) and self._last.playing[row]:
                self._seen = True
                try:
                    cost = float(InfoColumn().read(COST, info))
                except SpaceError:  # The env means something else by that name.
                    cost = np.nan
                self._totals[self._last.episode[row]] += cost

    @property
    def totals(self) -> np.ndarray | None:
        return self._totals if self._seen and np.isfinite(self._totals).all() else None


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """The raw return and the length of each episode, and its last `info`.

    With several agents, a return is the mean of those that the policy played.
    """

    returns: np.ndarray
    lengths: np.ndarray
    infos: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    outcomes: np.ndarray | None = None
    """Against an opponent: 1 for each win, 0 for a draw and -1 for a loss."""
    agent_returns: dict[str, float] = dataclasses.field(default_factory=dict)
    """Each agent's mean return. Where seats alternate, it is the policy's in that seat."""
    costs: np.ndarray | None = None
    """Each episode's total of `info["cost"]`, if the env gives that as a number."""

    def _share(self, outcome: int) -> float | None:
        return None if self.outcomes is None else float(np.mean(self.outcomes == outcome))

    @property
    def wins(self) -> float | None:
        """The share of games in which no other agent got more, and one got less."""
        return self._share(1)

    @property
    def draws(self) -> float | None:
        """The share of games in which all got the same. Each share is None without an opponent."""
        return self._share(0)

    @property
    def losses(self) -> float | None:
        return self._share(-1)

    @property
    def success_rate(self) -> float | None:
        """The share of episodes whose `is_success` or `success` was true; None if none had it."""
        return success_rate(self.infos)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def mean_cost(self) -> float | None:
        """The mean of `costs`, or None without them."""
        return None if self.costs is None else float(self.costs.mean())

    @property
    def std_return(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        mean = score_text(self.mean_return)
        std = score_text(self.std_return)
        names = ("mean_cost", "success_rate", "wins", "draws", "losses")
        shares = {x: getattr(self, x) for x in names}
        more = "".join(f", {k}={score_text(x)}" for k, x in shares.items() if x is not None)
        return (
            f"Evaluation(mean_return={mean}, std_return={std}{more}, episodes={len(self.returns)})"
        )


@dataclasses.dataclass(frozen=True)
class Best:
    """The agent at its best evaluation so far. `weights` are as `get_weights` gives them."""

    mean_return: float
    steps: int
    weights: list[np.ndarray] = dataclasses.field(repr=False)
    mean_cost: float | None = None


def require_same_task(task: Task, maker: EnvMaker, group: Group | None = None) -> Task:
    """The env's own task, which may hold its mask elsewhere, if the policy can act in it."""
    theirs = maker.task(task.frame_stack, task.masked, group or task.group)
    if task.actions.nesting and theirs.actions.nesting:
        theirs.actions.nesting.sorted_masks = task.actions.nesting.sorted_masks
    difference = task.difference(theirs)
    if difference:
        maker.close()
        raise SpaceError(
            f"This policy was made for other spaces than {maker.name}'s: {difference}."
        )
    return theirs.widened(task.wide)


def warn_of_cut_episodes(count: int, episodes: int, limit: int, stacklevel: int) -> None:
    warnings.warn(
        f"{count} of {episodes} episodes had not ended after {limit:,} steps and were cut there. "
        "Pass max_steps to choose the cap.",
        stacklevel=stacklevel + 1,
    )


class Evaluator:
    """Scores one policy, and keeps its envs between evaluations. It is a context manager."""

    competitive = self_play = False

    def __init__(self, maker: EnvMaker, note: Callable[[Evaluation], None]) -> None:
        self._maker, self._note = maker, note

    @property
    def has_info(self) -> bool:
        return self._maker.tensor_env is None

    def run(
        self,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool | None = None,
        stop: Callable[[], bool] = lambda: False,
        report: Callable[[str], None] = to_stderr,
    ) -> Evaluation:
        """As `Agent.evaluate`. It gives up if `stop()`, and gives `report` lines if it is slow."""
        raise NotImplementedError

    def _release(self) -> None:
        """Close the envs that `run` has made."""
        raise NotImplementedError

    def close(self) -> None:
        self._release()
        self._maker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class EnvEvaluator(Evaluator):
    """For an env of one agent."""

    def __init__(
        self,
        maker: EnvMaker,
        task: Task,
        acting: Acting,
        subprocess: bool = False,
        note: Callable[[Evaluation], None] = lambda result: None,
    ) -> None:
        super().__init__(maker, note)
        self._acting, self._subprocess = acting, subprocess
        self._task = require_same_task(task, maker)
        self._envs: Envs | None = None

    def run(
        self,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool | None = None,
        stop: Callable[[], bool] = lambda: False,
        report: Callable[[str], None] = to_stderr,
    ) -> Evaluation:
        episodes = whole_number("episodes", episodes)
        seed = read_seed(seed)
        limit = self._maker.time_limit or DEFAULT_MAX_STEPS
        if max_steps is not None:
            limit = whole_number("max_steps", max_steps)
        max_envs = 1000 if self._maker.tensor_env else PARALLEL_EPISODES
        size = self._maker.fixed_size or min(episodes, max_envs)
        if self._envs is None or self._envs.size != size:
            self._release()
            self._envs = Envs(self._maker.pool(size, self._subprocess), self._task)
            self._envs.pool.whole_info = self._envs.pool.only_scores = True
        seeds = [derive_seed(seed, "evaluate", episode) for episode in range(episodes)]
        progress = EpisodeProgress("evaluating", episodes, report)
        costs = _Costs(self._envs, episodes, Chooser(self._acting, size, seed, deterministic))
        returns, lengths, capped, infos = play_episodes(
            self._envs, costs.choose, seeds, limit, stop, progress, costs.add
        )
        if capped.any() and max_steps is None:
            warn_of_cut_episodes(capped.sum(), episodes, limit, stacklevel=3)
        result = Evaluation(returns, lengths, infos, costs=costs.totals)
        if deterministic or deterministic is None:
            self._note(result)
        return result

    def _release(self) -> None:
        if self._envs is not None:
            self._envs.pool.close()
            self._envs = None
