"""The games that training plays: their restarts, their logs, and resuming them exactly."""

import contextlib
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfagents_lite.envs.batch import MAX_RECORDED_STEPS, why_not_replayable
from tfagents_lite.envs.games.play import Game, Seat, Side, waiting
from tfagents_lite.envs.pools import SerialPool
from tfagents_lite.envs.wrappers import info_number
from tfagents_lite.errors import EnvError, SpaceError
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.games.learning import LearningSide
from tfagents_lite.running.sources import warn_of_new_episodes
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.state import Stored, prefixed
from tfagents_lite.values import Totals, add_totals

_MAX_IDLE_EPISODES = 1000


def return_tag(agent: str) -> str:
    return f"train/return/{agent}"


class Match:
    """A game in each env of a pool. `sides` has the side of each agent."""

    def __init__(
        self,
        pool: SerialPool,
        sides: Mapping[str, Side],
        seed: int,
        options: Mapping[str, Any] | None,
        exact_resume: bool | None,
        is_simulator: bool,
    ) -> None:
        self.pool, self.sides, self._seed, self._options = pool, dict(sides), seed, options
        self._replaying = exact_resume is not False, bool(exact_resume or is_simulator)
        self.games: list[Game] = []
        """Empty if they must `start`: at first, and after an error."""
        self.info_keys: Sequence[str] = ()
        self._episodes, self._draws, self._idle = [0] * pool.size, 0, 0
        self._first_draw = derive_seed(seed, "turns") << 31
        self._totals: Totals = {}

    @property
    def learners(self) -> list[LearningSide]:
        return [x for x in dict.fromkeys(self.sides.values()) if isinstance(x, LearningSide)]

    def _game(self, row: int) -> Game:
        seed = derive_seed(self._seed, "episode", row, self._episodes[row])
        with_state = any(side.with_state for side in self.sides.values())
        return Game(self.pool.envs[row], row, seed, self.sides, self._options, with_state)

    def _next_game(self, row: int) -> Game:
        while True:
            self._episodes[row] += 1
            self._idle += 1
            if self._idle > _MAX_IDLE_EPISODES + self.pool.size:
                raise EnvError(
                    f"No agent that learns had a turn in {_MAX_IDLE_EPISODES:,} episodes."
                )
            if (game := self._game(row)).seat is not None:
                return game

    def start(self) -> None:
        """Drop the episodes in progress and the steps that wait, and begin new ones."""
        self._idle = 0
        for side in self.learners:
            side.clear()
        self.games = list(map(self._next_game, range(self.pool.size)))

    @contextlib.contextmanager
    def dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.games = []
            raise

    def play(self, side: Side, seats: Sequence[Seat], actions: np.ndarray | None = None) -> None:
        """Take a turn of each seat, and restart the games that end. By default `side` chooses."""
        if actions is None:
            self._draws += 1
            actions = side.choose(seats, self._first_draw + self._draws)
        if isinstance(side, LearningSide):
            self._idle = 0
            if self.info_keys:
                self._log_infos(seat.turn.info for seat in seats)
        side.play(seats, actions)
        for seat in seats:
            if (game := seat.game).seat is None:
                self._log_episode(game)
                self.games[game.number] = self._next_game(game.number)
            elif game.steps > MAX_RECORDED_STEPS:
                game.actions.clear()

    def seats_of(self, side: Side) -> list[Seat]:
        """Let the other sides play, until `side` has the turn in every game."""
        while len((sides := waiting(self.games)).get(side, ())) < len(self.games):
            other = next(x for x in sides if x is not side)
            self.play(other, sides[other])
        return sides[side]

    def _log_infos(self, infos: Iterable[Any]) -> None:
        for info in infos:
            for key in self.info_keys:
                if (value := info_number(key, info or {})) is not None:
                    add_totals(self._totals, {f"info/{key}": (value, 1)})

    def _log_episode(self, game: Game) -> None:
        totals = {return_tag(agent): (x, 1.0) for agent, x in game.returns.items()}
        own = [agent for agent in game.returns if isinstance(self.sides[agent], LearningSide)]
        if own:
            totals["train/return"] = sum(game.returns[agent] for agent in own) / len(own), 1
        add_totals(self._totals, totals | {"train/length": (game.steps, 1)})
        if self.info_keys:
            self._log_infos(map(game.infos.get, own))

    def drain(self) -> Totals:
        totals, self._totals = self._totals, {}
        return totals

    def _seats(self) -> list[Seat]:
        return [seat for game in self.games for seat in game.seats.values()]

    def _fingerprint(self) -> str:
        digest = hashlib.sha256(repr([game.returns for game in self.games]).encode())
        for seat in self._seats():
            digest.update(seat.seen)
        return digest.hexdigest()

    def _acted(self, side: Side) -> list[Seat]:
        return [seat for seat in self._seats() if seat.side is side and seat.answer]

    def snapshot(self) -> Arrays:
        state = {"episodes": np.array(self._episodes), "draws": np.array(self._draws)}
        if not self.games:
            return state
        state["lengths"] = np.array([game.steps for game in self.games])
        if self._replaying[0] and state["lengths"].max() <= MAX_RECORDED_STEPS:
            for game in self.games:
                state[f"actions/{game.number}"] = np.frombuffer(bytes(game.actions), np.uint8)
            answers = [seat.answer for seat in self._seats()]
            state["answers"] = np.frombuffer(b"".join(answers), np.uint8)
            state["answer_sizes"] = np.array(list(map(len, answers)))
            state["fingerprint"] = np.array(self._fingerprint())
            for index, side in enumerate(self.learners):
                state |= prefixed(f"streams/{index}", side.snapshot(self._acted(side)))
        return state

    def resume(self, saved: Arrays, step: int) -> None:
        """Replay the games of a `snapshot`. If that fails they must `start`, with a warning."""
        if len(saved.get("episodes", ())) != self.pool.size:
            # Past any number that an earlier episode can have had, so that no seed repeats.
            self._episodes = [step] * self.pool.size
            cause = "they were played in other envs" if saved else None
        else:
            self._episodes, self._draws = saved["episodes"].tolist(), int(saved["draws"])
            cause = "an error or an interruption had cut them short"
            if "lengths" in saved:
                with self.dropped_on_error():
                    cause = why_not_replayable(saved, *self._replaying) or self._replay(saved)
        if cause:
            self.games = []
            warn_of_new_episodes(cause)

    def _replay(self, saved: Arrays) -> str | None:
        streams = [
            Stored(saved, {}).under(f"streams/{i}").arrays() for i in range(len(self.learners))
        ]
        if [str(x.get("layout")) for x in streams] != [side.layout for side in self.learners]:
            return "their steps were gathered under other settings"
        self.games = list(map(self._game, range(self.pool.size)))
        with contextlib.suppress(SpaceError, EnvError):
            for game in self.games:
                taken = saved[f"actions/{game.number}"].tobytes()
                while len(game.actions) < len(taken) and (seat := game.seat):
                    actions = seat.side.task.actions
                    size, start = math.prod(actions.shape), len(game.actions)
                    row = np.frombuffer(taken, actions.export_dtype, size, start)
                    if not seat.side.allows(seat, row):
                        break
                    seat.side.play([seat], row.reshape(1, *actions.shape))
        if self._fingerprint() != str(saved["fingerprint"]):
            return "the same seed and actions led the env somewhere else"
        answers = np.split(saved["answers"], np.cumsum(saved["answer_sizes"])[:-1])
        for seat, answer in zip(self._seats(), answers, strict=True):
            seat.answer = answer.tobytes()
        for side, state in zip(self.learners, streams, strict=True):
            side.restore(state, self._acted(side))
        return None

    def hand_over(self, old: LearningSide, new: LearningSide, keep: bool) -> None:
        """Let `new` play in the place of `old`, after `configure` has built the agent again."""
        self.sides |= {agent: new for agent, side in self.sides.items() if side is old}
        if new.layout != old.layout or not keep:
            self.games = []
        new.streams = old.streams
        for seat in self._seats():
            seat.side = self.sides[seat.agent]
