"""Poker from OpenSpiel as a PettingZoo env, its exploitability, and other players of games."""

import functools
import random
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import BaseParallelWrapper


class Poker(AECEnv):
    """Each player sees its information state. Shimmy's wrapper is several times slower."""

    episodes = 0
    """How many have begun, in all copies."""

    def __init__(self, name: str) -> None:
        import pyspiel

        self.game, self.metadata = pyspiel.load_game(name), {"name": name}
        self.possible_agents = [f"player_{index}" for index in range(self.game.num_players())]
        self._random = random.Random()
        self._actions = spaces.Discrete(self.game.num_distinct_actions())
        self._observations = spaces.Dict(
            observation=spaces.Box(0, 1, [self.game.information_state_tensor_size()]),
            action_mask=spaces.MultiBinary(self.game.num_distinct_actions()),
        )

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observations

    def action_space(self, agent: str) -> spaces.Space:
        return self._actions

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        Poker.episodes += 1
        self._random.seed(seed)
        self._state = self.game.new_initial_state()
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, x) for x in (0.0, 0.0, False, False)
        )
        self.infos = {agent: {} for agent in self.agents}
        self._deal()

    def _deal(self) -> None:
        while self._state.is_chance_node():
            self._state.apply_action(self._random.choice(self._state.legal_actions()))
        if self._state.is_terminal():
            self.rewards = dict(zip(self.agents, self._state.returns(), strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        else:
            self.agent_selection = self.agents[self._state.current_player()]

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        return _seen(self._state, self.possible_agents.index(agent))

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
        else:
            self._state.apply_action(action)
            self._deal()


class Muted(BaseParallelWrapper):
    """The speaker always says the same."""

    def step(self, actions: dict[str, Any]) -> Any:
        return self.env.step(actions | {"speaker_0": 0})


def _seen(state: Any, player: int) -> dict[str, np.ndarray]:
    legal = state.legal_actions_mask(player) or [0] * state.num_distinct_actions()
    mask = np.array(legal, np.int8)
    seen = np.array(state.information_state_tensor(player), np.float32)
    return {"observation": seen, "action_mask": mask}


def exploitability(name: str, policy: Any) -> float:
    """Half of NashConv, for the probabilities with which `policy` plays."""
    import pyspiel
    from open_spiel.python.policy import TabularPolicy, python_policy_to_pyspiel_policy

    table = TabularPolicy(game := pyspiel.load_game(name))
    players = [state.current_player() for state in table.states]
    seen = list(map(_seen, table.states, players))
    chances = policy.predict(seen, agent_id=[f"player_{x}" for x in players])["probabilities"]
    table.action_probability_array = chances / chances.sum(axis=1, keepdims=True, dtype=float)
    return pyspiel.exploitability(game, python_policy_to_pyspiel_policy(table))


_LINES = [*np.arange(9).reshape(3, 3), *np.arange(9).reshape(3, 3).T, [0, 4, 8], [2, 4, 6]]


def _after(board: tuple[int, ...], square: int) -> tuple[int, ...]:
    """The board as the other player then sees it."""
    return tuple(-1 if index == square else -mark for index, mark in enumerate(board))


def _has_lost(board: tuple[int, ...]) -> bool:
    return any(all(board[index] == -1 for index in line) for line in _LINES)


@functools.cache
def move_values(board: tuple[int, ...]) -> dict[int, int]:
    """Each free square's worth under best play, to the player who is 1 on `board`."""
    found = {}
    for square in (index for index, mark in enumerate(board) if not mark):
        after = _after(board, square)
        found[square] = 1 if _has_lost(after) else -max(move_values(after).values(), default=0)
    return found


def _best_moves(board: tuple[int, ...]) -> list[int]:
    values = move_values(board)
    return [x for x in values if values[x] == max(values.values())]


def minimax(generator: np.random.Generator, observation: Any) -> int:
    """Any of the best moves of tic-tac-toe."""
    planes = observation["observation"].reshape(9, 2)
    return int(generator.choice(_best_moves(tuple((planes[:, 0] - planes[:, 1]).tolist()))))


def chance_of_losing(policy: Any) -> float:
    """To `minimax`, summed over every line of play, as the mean of both seats."""

    def chances(board: tuple[int, ...]) -> dict[int, float]:
        marks = np.array(board)
        planes = np.stack([marks == 1, marks == -1], -1).reshape(3, 3, 2)
        seen = {"observation": planes.astype(np.int8), "action_mask": (marks == 0).astype(np.int8)}
        seat = f"player_{np.count_nonzero(marks) % 2 + 1}"
        found = policy.predict([seen], agent_id=[seat])["probabilities"][0]
        return {square: float(chance) for square, chance in enumerate(found) if chance}

    @functools.cache
    def lost(board: tuple[int, ...], to_move: bool) -> float:
        if _has_lost(board):
            return float(to_move)
        if all(board):
            return 0.0
        best = _best_moves(board)
        moves = chances(board) if to_move else dict.fromkeys(best, 1 / len(best))
        return sum(chance * lost(_after(board, x), not to_move) for x, chance in moves.items())

    return (lost((0,) * 9, True) + lost((0,) * 9, False)) / 2


def _has_four(own: np.ndarray) -> bool:
    # One bit a cell, with a spare column so that lines do not wrap.
    bits = int.from_bytes(np.packbits(own, axis=1).tobytes(), "big")
    return any((pairs := bits & bits >> n) & pairs >> 2 * n for n in (1, 7, 8, 9))


def two_ply(generator: np.random.Generator, observation: Any) -> int:
    """A winning move of Connect Four, or else any after which the opponent has none."""
    own, other = np.moveaxis(observation["observation"].astype(bool), -1, 0)

    def moves(mine: np.ndarray, theirs: np.ndarray) -> dict[int, np.ndarray]:
        free = 5 - (mine | theirs).sum(axis=0)
        cells = np.arange(42).reshape(6, 7)
        return {x: mine | (cells == 7 * free[x] + x) for x in range(7) if free[x] >= 0}

    mine = moves(own, other)
    wins = [column for column, board in mine.items() if _has_four(board)]
    safe = [x for x, board in mine.items() if not any(map(_has_four, moves(other, board).values()))]
    return int(generator.choice(wins or safe or list(mine)))
