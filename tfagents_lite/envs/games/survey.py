"""What a PettingZoo env is like: its agents' spaces, and what a little random play shows."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from tfagents_lite.envs.games.play import Game, RandomSide, draws_from
from tfagents_lite.envs.games.turns import moves_at_once, turns
from tfagents_lite.errors import EnvError, SettingsError, SpaceError

_EPISODES, _STEPS_EACH, _STEPS = 24, 500, 4000
# Returns are opposed if their sum keeps less than this of their variance.
_CANCELLED = 0.25
# So are two agents whose rewards change with a lower correlation, over enough rounds.
_OPPOSED, _ENOUGH_ROUNDS = -0.4, 100


def _varied(table: np.ndarray) -> np.ndarray:
    return table[:, table.std(axis=0) > 1e-9 * np.abs(table).max()]


def _move_against_each_other(episodes: Iterable[Mapping[str, list[float]]]) -> bool:
    """From each agent's reward in each round. Changes leave out the slow costs of each alone."""
    rounds = (np.array(list(zip(*x.values(), strict=False))[1:]) for x in episodes)
    changes = [row for table in rounds if len(table) for row in np.diff(table, axis=0)]
    if len(changes) < _ENOUGH_ROUNDS or (varied := _varied(np.array(changes))).shape[1] < 2:
        return False
    return bool(np.corrcoef(varied.T).min() < _OPPOSED)


class Survey:
    """Each fact is found when it is first needed, since that may play episodes in `env`."""

    def __init__(self, env: Any, name: str, options: Mapping[str, Any] | None) -> None:
        self._env, self._name, self._options = env, name, options
        given = list(getattr(env, "possible_agents", ()))
        self.agents = tuple(map(str, given))
        if not given or len(set(self.agents)) < len(given):
            raise EnvError(f"{name}.possible_agents must name each of its agents, once.")
        self.spaces = {str(x): (env.observation_space(x), env.action_space(x)) for x in given}
        for agent, pair in self.spaces.items():
            if not all(isinstance(space, gymnasium.Space) for space in pair):
                raise EnvError(
                    f"The spaces of {agent} in {name} are not Gymnasium's: {pair!r:.80}."
                )

    def spaces_of(self, agents: Sequence[str]) -> tuple[gymnasium.Space, gymnasium.Space]:
        """The observation and action spaces that `agents` share."""
        for agent in agents:
            if agent not in self.spaces:
                raise SpaceError(
                    f"{self._name} has no agent {agent}. It has {', '.join(self.agents):.200}."
                )
            pairs = zip(self.spaces[agents[0]], self.spaces[agent], strict=True)
            for kind, (first, other) in zip(("observation", "action"), pairs, strict=True):
                if first != other:
                    raise SpaceError(
                        f"One policy cannot play both {agents[0]} and {agent}, whose {kind} spaces "
                        f"are {first} and {other}. Give each its own, with tfl.Team(env, "
                        f"{{{agents[0]!r}: tfl.PPO, {agent!r}: tfl.PPO}})."
                    )
        return self.spaces[agents[0]]

    def _random_play(self, sides: Mapping[str, RandomSide]) -> Iterator[Game]:
        """Yields the game at its start and after each step."""
        left, draws = _STEPS, draws_from(0)
        for seed in range(_EPISODES):
            yield (game := Game(self._env, 0, seed, sides, self._options, checked=True))
            while (seat := game.seat) and game.steps < _STEPS_EACH:
                seat.side.move([seat], next(draws))
                yield game
            if (left := left - game.steps) <= 0:
                return

    def _random_sides(self) -> dict[str, RandomSide]:
        return {agent: RandomSide(space) for agent, (_, space) in self.spaces.items()}

    def masks_in_info(self, agents: Sequence[str]) -> bool:
        """Whether the first turn of any of `agents` has one."""
        sides = self._random_sides()
        for game in self._random_play(sides):
            if game.seat is not None and game.seat.agent in agents:
                return bool(sides[game.seat.agent].masked)
        return False

    @functools.cached_property
    def competitive(self) -> bool:
        """Whether one agent's gain is another's loss."""
        games: dict[Game, dict[str, list[float]]] = {}
        returns = {}
        for game in self._random_play(self._random_sides()):
            returns[game] = game.returns_so_far()
            if game not in games:
                games[game] = {agent: [] for agent in self.agents}
            if game.seat is not None:
                games[game][game.seat.agent].append(game.seat.turn.reward)
        in_turn = not moves_at_once(self._env)
        if not in_turn and _move_against_each_other(games.values()):
            return True
        table = np.array([[x.get(agent, 0.0) for agent in self.agents] for x in returns.values()])
        if (varied := _varied(table)).shape[1] > 1:
            return bool(varied.sum(axis=1).var() < _CANCELLED * varied.var(axis=0).sum())
        if table.any():
            return not table.sum(axis=1).any()
        # Chess is mostly drawn at random, and is told by its strict turns.
        paid = any(any(rewards) for each in games.values() for rewards in each.values())
        return bool(in_turn and not paid and self.agents[1:])

    @functools.cached_property
    def state_size(self) -> int:
        try:
            state = next(turns(self._env, 0, self._options, defaultdict(float), True)).state
            return int(np.asarray(state, np.float32).size)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise SettingsError(
                f"central_critic needs {self._name}.state() to give an array of numbers: {error}"
            ) from None
