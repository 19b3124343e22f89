"""Scoring a policy in a PettingZoo env: with its team, against an opponent, or for a rating."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from tfagents_lite.envs.games.play import FunctionSide, Game, RandomSide, Side, draws_from, waiting
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.playing import StoppedError
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.evaluation import (
    DEFAULT_MAX_STEPS,
    PARALLEL_EPISODES,
    Evaluation,
    Evaluator,
    warn_of_cut_episodes,
)
from tfagents_lite.running.reports import EpisodeProgress, to_stderr
from tfagents_lite.values import read_seed, whole_number

RANDOM = "random"


@runtime_checkable
class Plays(Protocol):
    """An agent, an export or a team."""

    def sides_in(
        self, maker: EnvMaker, agents: Sequence[str], deterministic: bool | None = None
    ) -> dict[str, Side]: ...


def is_random(policy: Any) -> bool:
    return isinstance(policy, str) and policy.strip().lower() == RANDOM


def sides_of(
    policy: Any, maker: EnvMaker, agents: Sequence[str], deterministic: bool | None = None
) -> dict[str, Side]:
    """The sides by which a fixed policy plays `agents`."""
    assert maker.survey is not None
    spaces = {agent: maker.survey.spaces_of([agent])[1] for agent in agents}
    if is_random(policy):
        return {agent: RandomSide(space) for agent, space in spaces.items()}
    if isinstance(policy, type) or not (isinstance(policy, Plays) or callable(policy)):
        raise SettingsError(
            f"{policy!r:.60} cannot play. Give 'random', an agent, an export, or a function from "
            "an observation to an action."
        )
    if isinstance(policy, Plays):
        return policy.sides_in(maker, agents, deterministic)
    return {agent: FunctionSide(space, policy) for agent, space in spaces.items()}


class Lineup(NamedTuple):
    """Who is scored, and who plays beside it."""

    policy: Plays
    groups: Sequence[Sequence[str]]
    """The agents of each of its networks."""
    competitive: bool
    others: Mapping[tuple[str, ...], Any]
    """The fixed policies of any other agents."""


def _mean_return(returns: Mapping[str, float], agents: Sequence[str]) -> float:
    return float(np.mean([returns[agent] for agent in agents if agent in returns] or 0.0))


def _outcome(ours: float, theirs: Sequence[float]) -> int:
    """1 if nobody got more and somebody got less, 0 if all got the same, and else -1."""
    return -1 if ours < max(theirs) else int(ours > min(theirs))


class GameEvaluator(Evaluator):
    """A policy that plays all the agents meets an opponent in each of their seats in turn."""

    def __init__(
        self,
        maker: EnvMaker,
        lineup: Lineup,
        opponent: Any,
        note: Callable[[Evaluation], None] = lambda result: None,
    ) -> None:
        assert maker.survey is not None
        super().__init__(maker, note)
        self.lineup, self.agents = lineup, maker.survey.agents
        self._pool: Any = None
        self._own = own = [agent for group in lineup.groups for agent in group]
        self._seats: Sequence[Sequence[str]] = [own]
        self._rivals = [agent for agent in self.agents if agent not in own]
        if opponent is None and lineup.competitive and not lineup.others:
            opponent = RANDOM
        self.self_play = opponent is not None and not self._rivals
        if self.self_play:
            self._seats = lineup.groups if lineup.groups[1:] else [[agent] for agent in own]
            self._rivals = own
        self.competitive = lineup.competitive or opponent is not None
        fixed = lineup.others if opponent is None else {tuple(self._rivals): opponent}
        try:
            if self.competitive and len(self.agents) < 2:
                raise SettingsError(f"{maker.title} has one agent, so it takes no opponent.")
            self._others = {k: x for group, y in fixed.items() for k, x in self._sides(y, group)}
            if missing := [agent for agent in self._rivals if agent not in self._others]:
                raise UsageError(
                    f"This policy does not play {missing[0]}. Give an opponent that does."
                )
            lineup.policy.sides_in(maker, own)
        except BaseException:
            maker.close()
            raise

    def _sides(self, policy: Any, agents: Sequence[str]) -> Any:
        return sides_of(policy, self._maker, agents).items()

    def run(
        self,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool | None = None,
        stop: Callable[[], bool] = lambda: False,
        report: Callable[[str], None] = to_stderr,
    ) -> Evaluation:
        result = self.against(None, episodes, seed, max_steps, deterministic, stop, report)
        if deterministic is None:
            self._note(result)
        return result

    def against(
        self,
        opponent: Any,
        episodes: int,
        seed: int | None,
        max_steps: int | None = None,
        deterministic: bool | None = None,
        stop: Callable[[], bool] = lambda: False,
        report: Callable[[str], None] = to_stderr,
    ) -> Evaluation:
        """`run`, with any `opponent` in the place of its own."""
        episodes, seed = whole_number("episodes", episodes), read_seed(seed)
        limit = DEFAULT_MAX_STEPS * len(self.agents)
        limit = limit if max_steps is None else whole_number("max_steps", max_steps)
        size = self._maker.fixed_size or min(episodes, PARALLEL_EPISODES)
        if self._pool is None or self._pool.size < size:
            self._release()
            self._pool = self._maker.pool(size)
        ours = self.lineup.policy.sides_in(self._maker, self._own, deterministic)
        others = self._others if opponent is None else dict(self._sides(opponent, self._rivals))
        seats = [self._seats[episode % len(self._seats)] for episode in range(episodes)]
        draws, options = draws_from(seed), self._maker.recipe.reset_options
        progress, steps, played = EpisodeProgress("evaluating", episodes, report), 0, []
        for wave in range(0, episodes, size):
            games = [
                Game(env, row, derive_seed(seed, "evaluate", wave + row), sides, options)
                for row, (env, own) in enumerate(
                    zip(self._pool.envs, seats[wave:][:size], strict=False)
                )
                for sides in [others | {agent: ours[agent] for agent in own}]
            ]
            while turns := waiting([game for game in games if game.steps < limit]):
                if stop():
                    raise StoppedError
                for side, theirs in turns.items():
                    side.move(theirs, next(draws))
                    steps += len(theirs)
                progress(wave + sum(game.seat is None for game in games), steps)
            played += [(x.returns_so_far(), x.steps, x.infos, x.seat is None) for x in games]
        returns, lengths, infos, ended = zip(*played, strict=True)
        if not all(ended) and max_steps is None:
            if self.competitive:
                raise UsageError(
                    f"A game had not ended after {limit:,} steps, so it has no winner. To judge "
                    "such games by their returns so far, pass max_steps."
                )
            warn_of_cut_episodes(ended.count(False), episodes, limit, stacklevel=4)
        last: list[Any] = [
            next((x[a] for a in own if a in x), {}) for x, own in zip(infos, seats, strict=True)
        ]
        return self._result(returns, seats, np.array(lengths), last)

    def _result(
        self,
        returns: Sequence[Mapping[str, float]],
        seats: Sequence[Sequence[str]],
        lengths: np.ndarray,
        infos: list[Any],
    ) -> Evaluation:
        scores, outcomes = [], []
        by_agent: dict[str, list[float]] = {agent: [] for agent in self.agents}
        for paid, own in zip(returns, seats, strict=True):
            scores.append(_mean_return(paid, own))
            outcomes.append(_outcome(scores[-1], [paid[x] for x in paid if x not in own] or [0.0]))
            for agent in paid.keys() & own if self.self_play else paid:
                by_agent[agent].append(paid[agent])
        means = {agent: float(np.mean(x)) for agent, x in by_agent.items() if x}
        won = np.array(outcomes) if self.competitive else None
        return Evaluation(np.array(scores), lengths, infos, won, means)

    def shown(
        self, episode: int, seed: int, deterministic: bool | None
    ) -> Iterator[tuple[Any, float]]:
        """Play one episode. Before each turn and after the last, yields the env and the return."""
        self._pool = self._pool or self._maker.pool(1)
        env, own = self._pool.envs[0], self._seats[episode % len(self._seats)]
        sides = self._others | self.lineup.policy.sides_in(self._maker, own, deterministic)
        seed = derive_seed(seed, "evaluate", episode)
        game = Game(env, 0, seed, sides, self._maker.recipe.reset_options)
        for draw in draws_from(seed):
            yield env, _mean_return(game.returns_so_far(), own)
            if (seat := game.seat) is None:
                return
            seat.side.move([seat], draw)

    def _release(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
