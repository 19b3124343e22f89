"""Self-play as one compiled program, in a game that is itself tensor code."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.envs.environment import Environment, FlatEnvironment, where_rows
from tfagents_lite.envs.jax_envs import PLAYER
from tfagents_lite.errors import EnvError
from tfagents_lite.experience.base import Rollout
from tfagents_lite.ops import Tensors, fold_key
from tfagents_lite.policy import extras_of
from tfagents_lite.running.games.learning import LearningSide
from tfagents_lite.running.games.match import return_tag
from tfagents_lite.running.loops import NestVariables, learning_step, only_if, repeat_rollouts
from tfagents_lite.running.sources import warn_of_new_episodes
from tfagents_lite.spaces.fields import AGENT
from tfagents_lite.spaces.task import NEXT_STATE, STATE, Arrays
from tfagents_lite.values import Totals


class Moves(NamedTuple):
    """Moves that wait for a rollout, as `[slots, games, ...]`.

    A `run` is one player's moves in one episode. A move is `open` until that player's next turn or
    the episode's end, and meanwhile gathers its `reward`.
    """

    taken: Any
    """What was seen, the action, and the extras."""
    run: tf.Tensor
    reward: tf.Tensor
    open: tf.Tensor
    terminated: tf.Tensor


class Games(NamedTuple):
    """The games in progress, with a row each."""

    state: Any
    observation: Tensors
    episode: tf.Tensor
    seats: Tensors
    """What each player keeps between its turns, as `[games, players, ...]`."""
    scores: tf.Tensor
    """Each player's return, the length, and 1: of this episode, and summed over all that ended."""


def _pick(table: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
    """From `[slots, games, ...]`, each game's own `[count, games]` slots."""
    games = table.shape[1]
    return tf.gather(tf.reshape(table, [-1, *table.shape[2:]]), slots * games + tf.range(games))


class CompiledGameLoop:
    """As `GameLoop`, with no Python between rollouts.

    Players take turns in any order, so the number of moves that close in a rollout varies. Each
    game therefore stays a few moves ahead, which is room for all the open ones.
    """

    def __init__(
        self, game: Environment, side: LearningSide, size: Sequence[int], saved: Arrays
    ) -> None:
        (games, self._length), self._side = size, side
        self._env, self._players = game.batched(games), len(side.agents)
        self._checks = FlatEnvironment(self._env, side.task)
        learner, memory = side.learner, side.actor.policy.memory
        self._one_program = learner.programs.plan.jit == Jit.LOOP
        sizes = {"noise": side.actor.noise_size, NEXT_STATE: memory.size if memory else 0}
        seats = {name: tf.zeros((games, self._players, size)) for name, size in sizes.items()}
        seats |= {name: tf.zeros((games, self._players)) for name in ("reward", "acted")}
        scores = tf.zeros((2, games, self._players + 2), tf.float64)
        begun = self._env.reset(learner.key("start", learner.steps))
        start = Games(*begun, tf.zeros(games, tf.int32), seats, scores)
        draws = tf.nest.map_structure(lambda x: x[0], side.draws(1, tf.constant([0, 0])))
        row = Moves(self._choose(start, draws)[0], start.episode, *tf.zeros((3, games)))
        waiting = tf.nest.map_structure(lambda x: tf.zeros((side.lead, *x.shape), x.dtype), row)
        # After the moves: how many of their slots are filled, and the last run learnt from.
        self._kept = NestVariables((start, waiting, 0, start.episode - 1))
        learner.programs.know("games", self._variables)
        if [(k, x.shape) for k, x in saved.items()] == [
            (k, tuple(x.shape)) for k, x in self._variables.items()
        ]:
            for name, variable in self._variables.items():
                variable.assign(saved[name])
        elif saved:
            warn_of_new_episodes("they were played under other settings")
        self._drained = self._totals()

    @property
    def _variables(self) -> dict[str, tf.Variable]:
        return {f"games/{i}": x for i, x in enumerate(tf.nest.flatten(self._kept.variables))}

    def snapshot(self) -> Arrays:
        return {name: x.numpy() for name, x in self._variables.items()}

    def _totals(self) -> np.ndarray:
        return np.asarray(self._kept.variables[0].scores.numpy()[1].sum(axis=0))

    def run(self, rollouts: int, info_keys: Sequence[str]) -> Totals:
        """As `LocalLoop.run`."""
        learner = self._side.learner
        level = Jit.LOOP if self._one_program else None
        repeated = functools.partial(repeat_rollouts, learner, self._one_rollout)
        if not learner.programs.get("games", repeated, level)(tf.constant(rollouts)):
            raise EnvError(
                f"After step {learner.steps.numpy():,} the game gave a value that is not finite, "
                "left a player no legal action, or was truncated. A Pgx game of several players "
                "must end by termination, since only the mover has a last observation."
            )
        totals = self._totals()
        (*returns, length, episodes), self._drained = totals - self._drained, totals
        each = {
            return_tag(k): (x, episodes) for k, x in zip(self._side.agents, returns, strict=True)
        }
        both = {"train/return": (np.mean(returns), episodes), "train/length": (length, episodes)}
        return each | both

    def _choose(self, games: Games, draws: Any) -> tuple[Any, Tensors]:
        """The next move of each game, and the actor's results."""
        actor, seen = self._side.actor, games.observation
        fields = {
            x.name: tf.cast(seen[PLAYER] if x.name == AGENT else x.find(seen), x.dtype)
            for x in self._side.task.fields
        }
        seat = {k: tf.gather(x, seen[PLAYER], batch_dims=1) for k, x in games.seats.items()}
        first, state = 1 - seat["acted"], {}
        if memory := actor.policy.memory:
            state = {STATE: memory.carried(seat[NEXT_STATE], seat["reward"], first)}
        results = actor.explore_flat(fields | state, seat["noise"], first, draws)
        return (fields, results["held"], extras_of(state | results)), results

    def _play(self, games: Games, results: Tensors, key: tf.Tensor) -> tuple[Games, Any]:
        state, step = self._env.step(games.state, results["action"], key)
        mover = tf.equal(games.observation[PLAYER][:, None], tf.range(self._players))
        kept = {k: results[k][:, None] for k in ("noise", NEXT_STATE) if k in results}
        seats = games.seats | {
            name: tf.where(mover[..., None], x, games.seats[name]) for name, x in kept.items()
        }
        seats["reward"] = tf.where(mover, 0.0, seats["reward"]) + step.reward
        seats["acted"] = tf.where(
            step.terminated[:, None], 0.0, tf.where(mover, 1.0, seats["acted"])
        )
        ones = tf.ones_like(games.scores[0, :, :1])
        present = games.scores[0, :, :-1] + tf.concat([tf.cast(step.reward, tf.float64), ones], 1)
        present, zeros = tf.concat([present, ones], axis=1), tf.zeros_like(games.scores[0])
        ended = where_rows(step.terminated, [zeros, present], [present, zeros])
        scores = tf.stack([ended[0], games.scores[1] + ended[1]])
        episode = games.episode + tf.cast(step.terminated, tf.int32)
        return Games(state, step.observation, episode, seats, scores), step

    def _fill(self, games: Games, waiting: Moves, filled: tf.Tensor) -> tuple[Games, Moves, Any]:
        """Play until a rollout's moves have joined those that wait. Also says if all were valid."""
        learner, slots = self._side.learner, self._length + self._side.lead
        key = learner.key("collect", learner.steps)
        draws = self._side.draws(slots, key)

        def turn(slot: tf.Tensor, games: Games, moves: Moves, valid: tf.Tensor) -> Any:
            taken, results = self._choose(games, tf.nest.map_structure(lambda x: x[slot], draws))
            run = games.episode * self._players + games.observation[PLAYER]
            games, step = self._play(games, results, fold_key(key, "env") + tf.stack([0, slot]))
            here = tf.equal(tf.range(slots), slot)[:, None]
            runs = tf.where(here, run, moves.run)
            is_open = tf.where(here, 1.0, tf.where(tf.equal(runs, run), 0.0, moves.open))
            whose = tf.one_hot(runs % self._players, self._players)
            reward = moves.reward + is_open * tf.reduce_sum(whose * step.reward, axis=-1)
            closed = is_open * tf.cast(step.terminated, tf.float32)
            taken = tf.nest.map_structure(lambda array, x: array.write(slot, x), moves.taken, taken)
            moves = Moves(taken, runs, reward, is_open - closed, moves.terminated + closed)
            return slot + 1, games, moves, valid & ~tf.reduce_any(step.truncated)

        def padded(x: tf.Tensor) -> tf.Tensor:
            return tf.concat([x, tf.zeros((self._length, *x.shape[1:]), x.dtype)], axis=0)

        def array(x: tf.Tensor) -> tf.TensorArray:
            return tf.TensorArray(x.dtype, slots, element_shape=x.shape[1:]).unstack(x)

        moves = tf.nest.map_structure(padded, waiting)
        moves = moves._replace(taken=tf.nest.map_structure(array, moves.taken))
        start = filled, games, moves, tf.constant(True)
        _, games, moves, valid = tf.while_loop(
            lambda slot, *_: slot < slots, turn, start, parallel_iterations=1
        )
        taken = tf.nest.map_structure(
            lambda array, like: tf.ensure_shape(array.stack(), (slots, *like.shape[1:])),
            moves.taken,
            waiting.taken,
        )
        valid &= self._checks.is_valid(taken[0]) & tf.reduce_all(tf.math.is_finite(moves.reward))
        return games, moves._replace(taken=taken), valid

    def _split(self, moves: Moves, last_run: tf.Tensor) -> tuple[Rollout, Moves, tf.Tensor]:
        """A rollout of closed moves in long runs, the moves that are left, and its last runs."""
        players, slots = self._players, moves.run.shape[0]
        index = tf.range(slots)[:, None]

        def order_by(rank: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.sort(tf.transpose(rank * slots + index)) % slots)

        # Older episodes come first, and within one, the player whose run the last rollout ended in.
        episode = moves.run // players - tf.reduce_min(moves.run // players, axis=0)
        in_runs = order_by(episode * players + (moves.run - last_run) % players)
        places = order_by(tf.cast(_pick(moves.open, in_runs), tf.int32))
        used, left = tf.split(places, [self._length, slots - self._length])
        # A move that closed without an end is followed in that order by the same player's next.
        following = used + 1 - tf.cast(_pick(moves.terminated, _pick(in_runs, used)), tf.int32)

        def at(nest: Any, chosen: tf.Tensor) -> Any:
            return tf.nest.map_structure(lambda x: _pick(x, _pick(in_runs, chosen)), nest)

        (seen, action, extras), run, reward, _, terminated = at(moves, used)
        first = tf.not_equal(run, tf.concat([last_run[None], run[:-1]], axis=0))
        after = at(moves.taken[0], following)
        rollout = Rollout(
            seen, action, reward, terminated, after, tf.cast(first, "float32"), extras
        )
        return rollout, at(moves, left), run[-1]

    def _one_rollout(self) -> tf.Tensor:
        games, waiting, filled, last_run = self._kept.read()
        games, moves, valid = self._fill(games, waiting, filled)
        rollout, waiting, last_run = self._split(moves, last_run)
        learn = learning_step(self._side.learner, self._learn_if_valid, self._one_program)
        learn(rollout, (games, waiting, tf.constant(self._side.lead), last_run), valid)
        return valid

    def _learn_if_valid(self, rollout: Rollout, kept: Any, valid: tf.Tensor) -> None:
        def learn() -> None:
            self._kept.write(kept)
            self._side.learn_from(rollout)

        only_if(valid, learn)
