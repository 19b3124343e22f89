"""The side of an agent that learns: it explores, and turns each agent's turns into steps."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.envs.games.play import ENV_STATE, Seat, Side
from tfagents_lite.envs.games.records import Record
from tfagents_lite.envs.games.turns import Turn
from tfagents_lite.experience.base import Experience, Rollout
from tfagents_lite.experience.replay import Replay
from tfagents_lite.experience.rollouts import ACTED, ENV_STATES, Advantages
from tfagents_lite.experience.streams import Stream, Streams
from tfagents_lite.learner import Learner
from tfagents_lite.ops import Tensors
from tfagents_lite.policy import Actor, extras_of
from tfagents_lite.running.games.averaging import Averaging
from tfagents_lite.settings import GradientSettings
from tfagents_lite.spaces.task import NEXT_STATE, STATE, Arrays

# How many of each agent's steps wait for a replay, so that it gets long runs of one agent's.
_RESERVE = 16
_FLOAT = (np.float32, ())
_two_floats = struct.Struct("2f").pack


def _under(prefix: str, parts: Tensors) -> Tensors:
    return {k.removeprefix(prefix): x for k, x in parts.items() if k.startswith(prefix)}


class LearningSide(Side):
    """A step closes at its agent's next turn, with the rewards gathered since.

    Rows of three records cross into the graph and back. The actor is `asked` about a turn and gives
    an `answer`. Two turns with the answer between them are a `step`.
    """

    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Experience[GradientSettings],
        games: int,
        averaging: Averaging | None,
    ) -> None:
        task, head, memory = actor.policy.task, actor.policy.head, actor.policy.memory
        assert task.group is not None
        super().__init__(task, with_state=task.group.state_size > 0)
        self.agents, self._averaging = task.group.agents, averaging
        if isinstance(experience, Advantages) and head.stochastic:
            # A step may close after the next update, when the policy has moved on.
            actor = actor.with_column(ACTED, lambda x, mask, a: head.density(x, mask).log_prob(a))
        self.learner, self.actor, self._experience, self._games = learner, actor, experience, games
        state = {NEXT_STATE: (memory.size,), "extras/state": (memory.size,)} if memory else {}
        floats = state | {f"extras/{name}": x for name, x in actor.column_shapes.items()}
        floats |= {"noise": (actor.noise_size,)} if actor.noise_size else {}
        self.answer = Record(
            {
                "action": (task.actions.export_dtype, task.actions.shape),
                "held": (actor.action_spec.dtype.as_numpy_dtype, actor.action_spec.shape),
                **{name: (np.float32, shape) for name, shape in floats.items()},
            }
        )
        seen, answer = self.record.under("seen"), self.answer.under("answer")
        self.asked = Record(seen | answer | {"reward": _FLOAT, "first": _FLOAT})
        infos = {f"answer/extras/{k}": (np.float32, x.shape) for k, x in self._columns.items()}
        flags = {"reward": _FLOAT, "terminated": _FLOAT}
        self.step = Record(seen | answer | self.record.under("next") | flags | infos)
        self._size = experience.settings.num_envs, experience.settings.rollout_length
        self.rollout_words = self._size[0] * self._size[1] * (self.step.words + 1)
        self._reserve = _RESERVE * len(task.group.agents) * games * isinstance(experience, Replay)
        self.lead = len(task.group.agents) + self._reserve // games
        """How many actions a game must be ahead, for each round to end with a rollout ready."""
        self.streams = Streams(*self._size)

    @property
    def _columns(self) -> Any:
        return self._experience.info_columns

    @property
    def layout(self) -> str:
        """Equal for two sides if one can go on with the other's steps."""
        return repr((self.step.dtype, self._size, self._games))

    def clear(self) -> None:
        self.streams = Streams(*self._size)

    def see(self, seat: Seat, turn: Turn) -> None:
        before = seat.seen
        super().see(seat, turn)
        if seat.stream is not None:
            step = [before, seat.answer, seat.seen, _two_floats(turn.reward, turn.terminated)]
            step += [x.read(name, turn.info).tobytes() for name, x in self._columns.items()]
            self.streams.add(seat.stream, b"".join(step))

    def ask(self, seats: Sequence[Seat]) -> bytes:
        self.check()
        new = bytes(self.answer.dtype.itemsize) + _two_floats(0.0, 1.0)
        return b"".join(
            [
                x.seen + (x.answer + _two_floats(x.turn.reward, 0) if x.answer else new)
                for x in seats
            ]
        )

    def accept(self, seats: Sequence[Seat], answers: bytes) -> np.ndarray:
        """Keep each seat's answer. Returns the actions in them."""
        size = self.answer.dtype.itemsize
        for index, seat in enumerate(seats):
            seat.answer = answers[index * size : (index + 1) * size]
            seat.stream = seat.stream or Stream()
        return np.array(np.frombuffer(answers, self.answer.dtype, len(seats))["action"])

    def explore(self, asked: tf.Tensor, draws: Any) -> tf.Tensor:
        """The answers to some rows, as tensor code."""
        parts, memory = self.asked.unpack(asked), self.actor.policy.memory
        fields, first = _under("seen/", parts), parts["first"]
        if memory:
            fields[STATE] = memory.carried(parts[f"answer/{NEXT_STATE}"], parts["reward"], first)
        noise = parts.get("answer/noise", tf.zeros((asked.shape[0], 0)))
        results = self.actor.explore_flat(fields, noise, first, draws)
        extras = {f"extras/{name}": x for name, x in extras_of(fields | results).items()}
        return self.answer.pack(results | extras)

    def draws(self, length: int, key: tf.Tensor) -> Any:
        return self.actor.draw(self.learner.steps, length, self._games, key)

    def choose(self, seats: Sequence[Seat], draw: int) -> np.ndarray:
        def explore(asked: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
            draws = self.draws(1, self.learner.key("act", draw))
            return self.explore(asked, tf.nest.map_structure(lambda x: x[0], draws))

        rows = np.frombuffer(self.ask(seats), np.float32).reshape(len(seats), -1)
        program = self.learner.programs.get(f"turn_{self._games}", explore, None)
        padded = np.resize(rows, (self._games, self.asked.words))
        with self.learner.placement.scope():
            answers = program(tf.constant(padded), tf.constant(draw, tf.int64))
        return self.accept(seats, answers.numpy().tobytes())

    def take(self) -> bytes:
        """The next rollout, for `learn`."""
        self.check()
        steps, first = self.streams.take()
        return steps + first.tobytes()

    def learn(self, packed: tf.Tensor) -> None:
        """Count a rollout that `take` gave and learn from it, as tensor code."""
        envs, length = self._size
        steps, first = tf.split(packed, [envs * length * self.step.words, envs * length])
        parts = self.step.unpack(tf.transpose(tf.reshape(steps, [envs, length, -1]), [1, 0, 2]))
        seen, following = _under("seen/", parts), _under("next/", parts)
        extras = _under("answer/extras/", parts)
        if self.with_state:
            extras |= dict(
                zip(ENV_STATES, (seen.pop(ENV_STATE), following.pop(ENV_STATE)), strict=True)
            )
        outcome = parts["answer/held"], parts["reward"], parts["terminated"], following
        first = tf.transpose(tf.reshape(first, [envs, length]))
        self.learn_from(Rollout(seen, *outcome, first, extras))

    def learn_from(self, rollout: Rollout) -> None:
        self._experience.count(rollout)
        self._experience.learn(rollout)
        if self._averaging is not None:
            self._averaging.add(self._size[0] * self._size[1])

    def learn_from_ready(self) -> int:
        """Learn from each rollout that is ready, from Python. Returns how many steps that were."""
        steps, each = 0, self._size[0] * self._size[1]
        while self.streams.count >= each + self._reserve:
            program = self.learner.programs.get("learn_turns", self.learn, Jit.LEARNING)
            with self.learner.placement.scope():
                program(tf.constant(np.frombuffer(self.take(), np.float32)))
            steps += each
        return steps

    def snapshot(self, seats: Sequence[Seat]) -> Arrays:
        """`seats` are those of its own that have acted."""
        streams = self.streams.snapshot([seat.stream for seat in seats])
        return streams | {"layout": np.array(self.layout)}

    def restore(self, saved: Arrays, seats: Sequence[Seat]) -> None:
        self.clear()
        streams = self.streams.restore(saved, self.step.dtype.itemsize)
        for seat, stream in zip(seats, streams, strict=True):
            seat.stream = stream
