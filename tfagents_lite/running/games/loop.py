"""The compiled loop for a PettingZoo env: take turns in all the games, learn, repeat."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.envs.games.play import Seat
from tfagents_lite.programs import Traced
from tfagents_lite.running.games.learning import LearningSide
from tfagents_lite.running.games.match import Match
from tfagents_lite.running.loops import learning_step, only_if, repeat_rollouts
from tfagents_lite.running.relay import GO, STOP, Relay
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.values import Totals


class GameLoop:
    """Python holds all the state, since each agent's waits for its next turn.

    A round has `length + 1` exchanges. Each hands over the last answers and gets the next turns,
    but the first has no answers yet, and the last gets the rollout.
    """

    def __init__(self, match: Match, side: LearningSide, length: int, any_thread: bool) -> None:
        self._match, self._side, self._length = match, side, length
        self._seats: Sequence[Seat] = ()
        self._place, programs = 0, side.learner.programs
        plan = programs.plan
        self._answers = tf.TensorSpec((match.pool.size, side.answer.words))
        sizes = [match.pool.size * side.asked.words, side.rollout_words]
        how = (plan.bridged, any_thread, programs, plan.inline)
        self._relay = Relay(self._exchange, self._answers, sizes, length + 1, *how)
        programs.know("relay", dict(enumerate(self._relay.addresses)))

    def _exchange(self, answers: bytes) -> bytes:
        match, side, place = self._match, self._side, self._place
        self._place = (place + 1) % (self._length + 1)
        if place:
            match.play(side, self._seats, side.accept(self._seats, answers))
        self._seats = match.seats_of(side)
        return side.take() if place == self._length else side.ask(self._seats)

    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        """As `LocalLoop.run`."""
        match, side, learner = self._match, self._side, self._side.learner
        plan = learner.programs.plan
        level = Jit.LOOP if plan.bridged else None
        program = learner.programs.get("games", self._rollouts, level, plan.inline)
        if isinstance(program, Traced):
            program.prepare(tf.constant(0))  # Here, since the relay may call it on another thread.

        def run_rest() -> None:
            with learner.placement.scope():
                program(tf.constant(rollouts - self._relay.rounds))

        match.info_keys, self._place = info_keys, 0
        with match.dropped_on_error():
            if not match.games:
                match.start()
                for _ in range(side.lead):
                    match.play(side, match.seats_of(side))
            self._relay.run(run_rest)
        return match.drain()

    def snapshot(self) -> Arrays:
        return self._match.snapshot()

    def _rollouts(self, count: tf.Tensor) -> tf.Tensor:
        return repeat_rollouts(self._side.learner, self._one_rollout, count)

    def _one_rollout(self) -> tf.Tensor:
        side, learner = self._side, self._side.learner
        draws = side.draws(self._length, learner.key("collect", learner.steps))

        def turn(time: tf.Tensor, answers: tf.Tensor, signal: tf.Tensor) -> Any:
            asked, signal = self._relay.call(answers, signal)
            drawn = tf.nest.map_structure(lambda x: tf.gather(x, time), draws)
            return time + 1, side.explore(tf.reshape(asked, [-1, side.asked.words]), drawn), signal

        start = tf.constant(0), tf.zeros(self._answers.shape), tf.constant(GO)
        _, answers, signal = tf.while_loop(
            lambda time, *_: time < self._length, turn, start, parallel_iterations=1
        )
        rollout, signal = self._relay.call(answers, signal, kind=1)
        learn = learning_step(learner, self._learn_if_valid, learner.programs.plan.bridged)
        learn(rollout, signal > STOP)
        return signal > STOP

    def _learn_if_valid(self, rollout: tf.Tensor, valid: tf.Tensor) -> None:
        only_if(valid, lambda: self._side.learn(rollout))
