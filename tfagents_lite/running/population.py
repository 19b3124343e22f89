"""Playing one episode with each of many versions of a policy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compute.placement import Jit
from tfagents_lite.compute.relay import Relay
from tfagents_lite.compute.runner import Runner
from tfagents_lite.envs.batch import Envs, Observed, episode_steps, play_episodes
from tfagents_lite.envs.environment import FlatEnvironment, FlatStep, Tensors, unpack
from tfagents_lite.experience.generations import Generations, Played
from tfagents_lite.networks import unflatten
from tfagents_lite.ops import fold_key
from tfagents_lite.policies.actor import Actor
from tfagents_lite.spaces.task import NEXT_STATE, STATE, Memory, MemoryStates


def play_in_graph(
    actor: Actor,
    members: tf.Tensor,
    counted: int,
    envs: Sequence[FlatEnvironment],
    keys: Sequence[tf.Tensor],
    max_steps: int,
) -> tuple[Played, Any]:
    """Play `members`, which fill `envs` in order. Also returns the last step, and if it was sound.

    Envs with equal keys pose equal episodes. Only the first `counted` rows add to the moments.
    """
    policy = actor.policy
    weights = unflatten(members, policy.trainable_weights)
    sizes = [env.env.num_envs for env in envs]
    total = sum(sizes)
    counts = tf.cast(tf.range(total) < counted, tf.float32)

    def join(parts: Sequence[Any]) -> Any:
        return tf.nest.map_structure(lambda *xs: tf.concat(xs, axis=0), *parts)

    def body(time: Any, carry: Any, playing: Any, played: Played, _: Any) -> Any:
        states, seen, memory = carry
        fields = join(seen)
        chosen = actor.best(fields | memory, weights)
        actions = tf.split(chosen["action"], sizes)
        # The key's second word counts generations, so time goes into the first.
        results = [
            env.step(state, observation, action, fold_key(key, "step") + tf.stack([time, 0]))
            for env, state, observation, action, key in zip(
                envs, states, seen, actions, keys, strict=True
            )
        ]
        step = join([step for _, step in results])
        sound = (
            envs[0].sound(fields)
            & envs[0].sound(step.final, step.terminated)
            & tf.reduce_all(tf.math.is_finite(step.reward))
        )
        played = Played(
            played.returns + tf.cast(playing * step.reward, tf.float64),
            played.lengths + tf.cast(playing, tf.int64),
            played.moments + policy.preprocessor.moments(fields | memory, playing * counts),
        )
        states, seen = [state for state, _ in results], [part.observation for _, part in results]
        carry = states, seen, actor.carried(chosen, step.reward, step.ended)
        return time + 1, carry, playing * (1.0 - step.ended), played, (sound, fields, step)

    def unfinished(time: Any, carry: Any, playing: Any, played: Any, last: Any) -> Any:
        return (time < max_steps) & tf.reduce_any(playing > 0) & last[0]

    states, seen = map(
        list, zip(*(env.reset(key) for env, key in zip(envs, keys, strict=True)), strict=True)
    )
    fields, flags = join(seen), tf.zeros(total)
    nothing = Played(
        tf.zeros(total, tf.float64),
        tf.zeros(total, tf.int64),
        tf.zeros((3, policy.preprocessor.width), tf.float64),
    )
    last = (tf.constant(True), fields, FlatStep(fields, fields, flags, flags, flags))
    carry = states, seen, actor.initial_memory(total)
    start = (tf.constant(0), carry, tf.ones(total), nothing, last)
    time, _, _, played, last = tf.while_loop(unfinished, body, start, parallel_iterations=1)
    return played, (time, *last)


def play_in_envs(
    envs: Envs,
    act: Any,
    memory: Memory | None,
    rows: Sequence[int],
    counted: int,
    seeds: Sequence[int],
    max_steps: int,
    stop: Callable[[], bool] = lambda: False,
) -> Played:
    """Play the members `rows`. `act` takes the fields with each row's `member_` and `weight_`."""
    members = np.array(rows, np.int32)
    seen: list[np.ndarray] = []
    states = MemoryStates(memory, envs.size)

    def choose(turn: Observed) -> np.ndarray:
        member = members[turn.episode]
        rows = {
            "member_": member,
            "weight_": (turn.playing & (member < counted)).astype(np.float32),
        }
        result = states.keep(act(turn.observation | rows | states.field(turn.reward, turn.first)))
        seen[:] = [sum(seen, result["moments"])]
        return np.asarray(result["action"])

    returns, lengths, *_ = play_episodes(
        envs, choose, [seeds[row] for row in rows], max_steps, stop
    )
    return Played(returns, lengths, seen[0])


class BridgedPopulation:
    """`play_in_envs` for a whole population, as one XLA program that calls the envs."""

    def __init__(
        self, envs: Envs, generations: Generations, runner: Runner, any_thread: bool
    ) -> None:
        self._envs, self._generations, actions = envs, generations, envs.task.actions
        sent = tf.TensorSpec((envs.size, *actions.shape), actions.export_dtype)
        self._begun = False
        self._sizes = [envs.packed.size, *[envs.size] * 4, 1]
        self._relay = Relay(self._step, sent, sum(self._sizes), 1, True, any_thread)
        policy = generations.policy
        self._memory, moments = policy.memory, tf.zeros((3, policy.preprocessor.width), tf.float64)
        results = {"action": tf.zeros(sent.shape, sent.dtype)}
        if self._memory:
            results[NEXT_STATE] = tf.constant(self._memory.zeros(envs.size))
        self._start = (results, moments)
        self._program = runner.prepared("episodes", self._episodes, Jit.LOOP, *self._start)

    def _step(self, actions: np.ndarray) -> bytes:
        """The observations, each env's member, weight, reward and `first`, and if any plays on."""
        begun, self._begun = self._begun, True
        try:
            _, episode, playing, *last = self._game.send(actions if begun else None)
        except StopIteration as end:
            self._scores = end.value
            return bytes(4 * sum(self._sizes))
        counts = playing & (episode < self._generations.settings.population_size)
        return np.concatenate(
            [self._envs.packed, episode, counts, *last, [1]], dtype=np.float32
        ).tobytes()

    def _episodes(self, last: Tensors, moments: tf.Tensor) -> list[Any]:
        def body(more: tf.Tensor, last: Tensors, moments: tf.Tensor) -> Any:
            values, going = self._relay.call(last["action"], more)
            packed, member, weight, reward, first, more = tf.split(values, self._sizes)
            inputs = unpack(self._envs.task, self._envs.size, packed)
            inputs |= {"member_": tf.cast(member, tf.int32), "weight_": weight}
            if self._memory:
                inputs[STATE] = self._memory.carried(last[NEXT_STATE], reward, first)
            results = self._generations.member_step(inputs)
            # If the relay has said stop, it will want these very actions again.
            last = {name: tf.where(going > 0, results[name], x) for name, x in last.items()}
            return more[0], last, moments + results["moments"]

        start = (tf.constant(1.0), last, moments)
        _, *end = tf.while_loop(lambda more, *_: more > 0, body, start, parallel_iterations=1)
        return end

    def play(self, seeds: Sequence[int], max_steps: int, stop: Callable[[], bool]) -> Played:
        self._game, self._begun = episode_steps(self._envs, seeds, max_steps, stop), False
        carry: list[Any] = list(self._start)

        def program(_: int) -> None:
            carry[:] = self._program(*carry)

        self._relay.run(program)
        returns, lengths, *_ = self._scores
        return Played(returns, lengths, carry[1].numpy())
