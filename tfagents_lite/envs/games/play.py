"""Playing episodes of several agents. Each agent's turns go to a `Side`, which acts for it."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tfagents_lite.envs.games.records import Record
from tfagents_lite.envs.games.turns import Ledger, Turn, turns, uncollected
from tfagents_lite.errors import EnvError, SpaceError, UsageError
from tfagents_lite.ops import derive_seed
from tfagents_lite.spaces.fields import MASK, Field
from tfagents_lite.spaces.task import (
    NEXT_STATE,
    STATE,
    Arrays,
    Memory,
    Task,
    random_actions,
)

# The env's `state()` among a turn's fields, whose own names have no capitals.
ENV_STATE = "ENV_STATE"


def _as_bytes(field: Field, value: Any) -> bytes:
    # Beside a small game, `convert` is slow. Any flag that is out of range is caught later.
    if type(value) is np.ndarray and value.shape == field.frame_shape and field.watch is None:
        dtype = value.dtype
        if dtype is field.dtype or (field.binary and dtype.itemsize == 1):
            return value.tobytes()
        if field.dtype.kind == "f" and dtype.kind in "iub":
            return value.astype(field.dtype).tobytes()
    return field.convert(value, field.frame_shape).tobytes()


class Seat:
    """One agent in one episode, from its first turn to its last."""

    __slots__ = ("agent", "answer", "frames", "game", "seen", "side", "stream", "turn")
    turn: Turn

    def __init__(self, game: "Game", agent: str, side: "Side") -> None:
        self.game, self.agent, self.side = game, agent, side
        self.seen = b""
        """Its last turn's fields, as a row of its side's `record`."""
        self.answer = b""
        """What its side kept of its last action, such as the memory's state."""
        self.frames: dict[str, bytes] = {}
        self.stream: Any = None


class Side:
    """Plays some of the agents, in many games at once. A subclass writes `choose`."""

    def __init__(self, task: Task, with_state: bool = False) -> None:
        self.task, self.with_state = task, with_state
        parts = {field.name: (field.dtype, field.shape) for field in task.fields}
        self._state = None
        if with_state and task.group:
            self._state = Field(ENV_STATE, (), spaces.Box(-np.inf, np.inf, [task.group.state_size]))
            self._state.label = "state()"
            parts[ENV_STATE] = (self._state.dtype, self._state.shape)
        self.record = Record(parts)
        names = task.agent.names if task.agent else []
        self._ids = {name: np.float32(index).tobytes() for index, name in enumerate(names)}
        flags = task.mask.size if task.mask and task.masked else 0
        self._all_legal = b"\1" * flags + bytes(-flags % 4)
        self._unchecked: list[tuple[Seat, bytes]] = []

    def _mask(self, turn: Turn, in_observation: bool) -> bytes:
        """Its padded flags, or nothing if it has none."""
        holder, mask = turn.observation if in_observation else turn.info, self.task.mask
        found = holder.get(MASK) if holder else None
        if found is None or mask is None:
            return b""
        return _as_bytes(mask, found) + bytes(-mask.size % 4)

    def encode(self, seat: Seat, turn: Turn) -> bytes:
        """The turn's fields, as a row of `record`."""
        task, row, observation = self.task, b"", turn.observation
        if observation is None and turn.terminated:
            return seat.seen or bytes(self.record.dtype.itemsize)  # Nothing is learnt from it.
        for field in task.inputs:
            data = _as_bytes(field, field.find(observation) if field.path else observation)
            if field.stack > 1:
                older = seat.frames.get(field.name, data * field.stack)
                data = seat.frames[field.name] = older[len(data) :] + data
            row += data + bytes(-len(data) % 4)
        if (mask := task.mask) is not None:
            flags = b"" if turn.terminated else self._mask(turn, mask.in_observation)
            if flags and not task.masked:
                raise SpaceError("it gives an action mask, but the policy was made without")
            # A last turn is off-turn, where an env may allow nothing.
            if turn.terminated or (turn.truncated and not any(flags)):
                flags = self._all_legal
            if task.masked and not flags:
                raise SpaceError(f"it has no {MASK}, though others had")
            row += flags
        if task.agent:
            row += self._ids[seat.agent]
        if (state := self._state) is not None:
            row += (
                bytes(4 * state.size)
                if turn.state is None
                else _as_bytes(state, np.ravel(turn.state))
            )
        return row

    def see(self, seat: Seat, turn: Turn) -> None:
        """Take in any turn of a seat, its last one too."""
        seat.turn = turn
        seat.seen = self.encode(seat, turn)
        self._unchecked.append((seat, seat.seen))

    def check(self) -> None:
        """Refuse any bad value that `see` got. One pass over many turns is far quicker."""
        unchecked, self._unchecked = self._unchecked, []
        fields = self.record.arrays(b"".join([seen for _, seen in unchecked]))
        fault = self.task.fault(fields)
        if not fault and self._state and not (finite := np.isfinite(fields[ENV_STATE])).all():
            fault = int(finite.all(axis=1).argmin()), "state() is not finite"
        if fault:
            seat = unchecked[fault[0]][0]
            raise seat.game.error(fault[1], seat.agent)

    def fields(self, seats: Sequence[Seat]) -> Arrays:
        self.check()
        rows = self.record.arrays(b"".join([seat.seen for seat in seats]))
        return {name: np.array(x) for name, x in rows.items()}

    def choose(self, seats: Sequence[Seat], draw: int) -> np.ndarray:
        """An action for each seat, as a policy sends it. `draw` determines any randomness."""
        raise NotImplementedError

    def allows(self, seat: Seat, action: np.ndarray) -> bool:
        """Whether the seat's mask, if it has one, allows an action as a policy sends it."""
        mask, flags = self.task.mask, self.record.arrays(seat.seen).get(MASK)
        if mask is None or flags is None:
            return True
        index = self.task.actions.encode_rows(action.reshape(1, -1))[0][0, : len(mask.offsets)]
        return bool(flags[0, mask.offsets + index.astype(int)].all())

    def move(self, seats: Sequence[Seat], draw: int) -> None:
        """Choose each seat's action, and take it."""
        self.play(seats, self.choose(seats, draw))

    def play(self, seats: Sequence[Seat], actions: np.ndarray) -> None:
        taken, size = actions.tobytes(), actions[:1].nbytes
        for index, action in enumerate(self.task.actions.members(actions)):
            seat = seats[index]
            seat.game.actions += taken[index * size : (index + 1) * size]
            seat.game.play(action)


class PolicySide(Side):
    """An agent's policy or an export. `act` takes fields and a draw, as `Actor.act` does."""

    def __init__(
        self, task: Task, act: Callable[..., Arrays], memory: Memory | None, samples: bool
    ) -> None:
        super().__init__(task)
        self.act, self._memory, self._samples = act, memory, samples

    def choose(self, seats: Sequence[Seat], draw: int) -> np.ndarray:
        fields, memory = self.fields(seats), self._memory
        if memory:
            kept = b"".join([seat.answer or bytes(4 * memory.size) for seat in seats])
            state = np.frombuffer(kept, np.float32).reshape(len(seats), -1)
            reward, first = np.array([(x.turn.reward, not x.answer) for x in seats], np.float32).T
            fields[STATE] = memory.carried(state, reward, first)
        results = self.act(fields, draw if self._samples else None)
        for seat, state in zip(seats, results.get(NEXT_STATE, ()), strict=False):
            seat.answer = state.tobytes()
        return np.asarray(results["action"], self.task.actions.export_dtype)


class RandomSide(Side):
    """Takes any legal action. It reads only masks, so it takes any observation space."""

    def __init__(self, action_space: spaces.Space) -> None:
        task = Task(spaces.Discrete(1), action_space)
        super().__init__(Task(task.env_space, action_space, masked=task.mask is not None))
        self.masked: set[str] = set()
        """The agents whose `info` has had a mask."""

    def encode(self, seat: Seat, turn: Turn) -> bytes:
        keyed = isinstance(turn.observation, Mapping) and MASK in turn.observation
        flags = b"" if turn.terminated or turn.truncated else self._mask(turn, keyed)
        if flags and not keyed:
            self.masked.add(seat.agent)
        return bytes(4) + (flags or self._all_legal)

    def choose(self, seats: Sequence[Seat], draw: int) -> np.ndarray:
        return random_actions(self.task, self.fields(seats), np.random.default_rng(draw))


class FunctionSide(RandomSide):
    """A function of the raw observation, which may also take `action_mask` and `agent_id`."""

    def __init__(self, action_space: spaces.Space, function: Callable[..., Any]) -> None:
        super().__init__(action_space)
        self._function, self._wanted = function, inspect.signature(function).parameters

    def choose(self, seats: Sequence[Seat], draw: int) -> np.ndarray:
        actions, masks = self.task.actions, self.fields(seats).get(MASK, [None] * len(seats))
        rows = []
        for seat, flags in zip(seats, masks, strict=True):
            mask = None if flags is None else actions.given_mask(flags.astype(np.int8))
            known = {MASK: mask, "agent_id": seat.turn.agent}
            given = {name: x for name, x in known.items() if name in self._wanted}
            action = self._function(seat.turn.observation, **given)
            rows.append(actions.sent_row(action))
            if not self.allows(seat, rows[-1]):
                raise UsageError(
                    f"The function that plays {seat.agent} chose {action!r:.60}, which its {MASK} "
                    "does not allow."
                )
        return np.array(rows)


class Game:
    """One episode in one env. `seat` has the turn, and is None once the episode is over."""

    def __init__(
        self,
        env: Any,
        number: int,
        seed: int,
        sides: Mapping[str, Side],
        options: Mapping[str, Any] | None,
        with_state: bool = False,
        checked: bool = False,
    ) -> None:
        """`number` is the env's, for messages."""
        self.number, self.sides, self.steps = number, sides, 0
        self.seats: dict[Any, Seat] = {}
        self.seat: Seat | None = None
        self.returns: dict[str, float] = {}
        """What each agent's turns have brought."""
        self.infos: dict[str, Mapping[str, Any]] = {}
        """Each agent's last."""
        self.actions = bytearray()
        """All that were taken, from which the episode can be replayed."""
        self._env = env
        self._ledger: Ledger = defaultdict(float)
        try:
            self._turns = turns(env, seed, options, self._ledger, with_state, checked)
        except SpaceError as error:
            raise self.error(error) from None
        self._advance(None)

    def error(self, problem: Any, agent: str | None = None) -> EnvError:
        whose = f", {agent}" if agent else ""
        return EnvError(f"Env {self.number}, step {self.steps} of an episode{whose}: {problem}.")

    def returns_so_far(self) -> dict[str, float]:
        """`returns`, with the rewards that wait for the next turns of the agents off turn."""
        returns = dict(self.returns)
        if self.seat is not None:
            for agent, reward in uncollected(self._env, self._ledger).items():
                if agent != self.seat.turn.agent:
                    returns[str(agent)] = returns.get(str(agent), 0.0) + reward
        return returns

    def play(self, action: Any) -> None:
        """Take the action of `seat`, and go on to the next agent that must act."""
        self.steps += 1
        self._advance(action)

    def _advance(self, action: Any) -> None:
        seat = self.seat = None
        try:
            while True:
                turn = self._turns.send(action)
                seat = self.seats.get(turn.agent) or self._join(turn.agent)
                seat.side.see(seat, turn)
                self.returns[seat.agent] += turn.reward
                if not (turn.terminated or turn.truncated):
                    self.seat = seat
                    return
                self.infos[seat.agent] = dict(turn.info or {})
                del self.seats[turn.agent]
                seat = action = None
        except StopIteration:
            pass
        except SpaceError as error:
            raise self.error(error, seat.agent if seat else None) from None

    def _join(self, agent: Any) -> Seat:
        name = str(agent)
        if name not in self.sides:
            raise SpaceError(f"{name} is not among possible_agents")
        self.returns.setdefault(name, 0.0)
        seat = self.seats[agent] = Seat(self, name, self.sides[name])
        return seat


def waiting(games: Sequence[Game]) -> dict[Side, list[Seat]]:
    """The seats that have the turn, by their sides."""
    found: dict[Side, list[Seat]] = {}
    for game in games:
        if game.seat is not None:
            found.setdefault(game.seat.side, []).append(game.seat)
    return found


def draws_from(seed: int) -> Iterator[int]:
    return itertools.count(derive_seed(seed, "draws") << 31)
