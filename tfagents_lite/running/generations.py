"""Training from generations: one episode with each of many versions of a policy."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Jit
from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.environment import FlatEnvironment, FlatStep, unpack
from tfagents_lite.envs.playing import Observed, episode_steps, play_episodes
from tfagents_lite.envs.pools import EnvPool
from tfagents_lite.experience.base import Rollout
from tfagents_lite.experience.generations import EpisodeResults, Generations
from tfagents_lite.learner import Learner
from tfagents_lite.networks import unflatten
from tfagents_lite.ops import Tensors, derive_seed, fold_key
from tfagents_lite.policy import Actor
from tfagents_lite.programs import Traced
from tfagents_lite.running.evaluation import DEFAULT_MAX_STEPS
from tfagents_lite.running.fit import EnvTrainer
from tfagents_lite.running.relay import Relay
from tfagents_lite.running.sources import first_fault
from tfagents_lite.running.training_envs import TrainingEnvs
from tfagents_lite.spaces.task import NEXT_STATE, STATE, Arrays, Memory, MemoryStates
from tfagents_lite.values import Totals

if TYPE_CHECKING:
    from tfagents_lite.running.workers import RemotePopulation, WorkerPool


def play_in_graph(
    actor: Actor,
    members: tf.Tensor,
    counted: int,
    envs: Sequence[FlatEnvironment],
    keys: Sequence[tf.Tensor],
    max_steps: int,
) -> tuple[EpisodeResults, Any]:
    """Play `members`, which fill `envs` in order. Also returns the last step, and if it was valid.

    Envs with equal keys give equal episodes. Only the first `counted` rows add to the moments.
    """
    policy = actor.policy
    weights = unflatten(members, policy.trainable_weights)
    sizes = [env.env.num_envs for env in envs]
    total = sum(sizes)
    counts = tf.cast(tf.range(total) < counted, tf.float32)

    def join(parts: Sequence[Any]) -> Any:
        return tf.nest.map_structure(lambda *xs: tf.concat(xs, axis=0), *parts)

    def body(time: Any, carry: Any, playing: Any, played: EpisodeResults, _: Any) -> Any:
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
        valid = (
            envs[0].is_valid(fields)
            & envs[0].is_valid(step.final, step.terminated)
            & tf.reduce_all(tf.math.is_finite(step.reward))
        )
        played = EpisodeResults(
            played.returns + tf.cast(playing * step.reward, tf.float64),
            played.lengths + tf.cast(playing, tf.int64),
            played.moments + policy.preprocessor.moments(fields | memory, playing * counts),
        )
        states, seen = [state for state, _ in results], [part.observation for _, part in results]
        carry = states, seen, actor.carried(chosen, step.reward, step.ended)
        return time + 1, carry, playing * (1.0 - step.ended), played, (valid, fields, step)

    def unfinished(time: Any, carry: Any, playing: Any, played: Any, last: Any) -> Any:
        return (time < max_steps) & tf.reduce_any(playing > 0) & last[0]

    states, seen = map(
        list, zip(*(env.reset(key) for env, key in zip(envs, keys, strict=True)), strict=True)
    )
    fields, flags = join(seen), tf.zeros(total)
    nothing = EpisodeResults(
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
    act: Callable[[Arrays], Arrays],
    memory: Memory | None,
    rows: Sequence[int],
    counted: int,
    seeds: Sequence[int],
    max_steps: int,
    stop: Callable[[], bool] = lambda: False,
) -> EpisodeResults:
    """Play the members `rows`. `act` takes the fields with each row's `member_` and `weight_`."""
    members = np.array(rows, np.int32)
    moments: list[np.ndarray] = []
    states = MemoryStates(memory, envs.size)

    def choose(seen: Observed) -> np.ndarray:
        member = members[seen.episode]
        rows = {
            "member_": member,
            "weight_": (seen.playing & (member < counted)).astype(np.float32),
        }
        result = states.keep(act(seen.observation | rows | states.field(seen.reward, seen.first)))
        moments[:] = [sum(moments, result["moments"])]
        return np.asarray(result["action"])

    returns, lengths, *_ = play_episodes(
        envs, choose, [seeds[row] for row in rows], max_steps, stop
    )
    return EpisodeResults(returns, lengths, moments[0])


class BridgedPopulation:
    """`play_in_envs` for a whole population, as one XLA program that calls the envs."""

    def __init__(
        self, envs: Envs, generations: Generations, learner: Learner, any_thread: bool
    ) -> None:
        self._envs, self._generations, actions = envs, generations, envs.task.actions
        self._sent = sent = tf.TensorSpec((envs.size, *actions.shape), actions.export_dtype)
        self._begun = False
        self._sizes = [envs.packed.size, *[envs.size] * 4, 1]
        self._relay = Relay(
            self._step, sent, [sum(self._sizes)], 1, True, any_thread, learner.programs
        )
        policy = generations.policy
        self._memory, moments = policy.memory, tf.zeros((3, policy.preprocessor.width), tf.float64)
        results = {"action": tf.zeros(sent.shape, sent.dtype)}
        if self._memory:
            results[NEXT_STATE] = tf.constant(self._memory.zeros(envs.size))
        self._start = (results, moments)
        learner.programs.know("relay", dict(enumerate(self._relay.addresses)))
        self._placement = learner.placement
        self._program = cast(Traced, learner.programs.get("episodes", self._episodes, Jit.LOOP))
        self._program.prepare(*self._start)

    def _step(self, taken: bytes) -> bytes:
        """The observations, each env's member, weight, reward and `first`, and 1 to go on."""
        begun, self._begun = self._begun, True
        actions = np.frombuffer(taken, self._sent.dtype.as_numpy_dtype).reshape(self._sent.shape)
        try:
            _, episode, playing, *last = self._episodes_in_play.send(actions if begun else None)
        except StopIteration as end:
            self._scores = end.value
            return bytes(4 * sum(self._sizes))
        counts = playing & (episode < self._generations.settings.population_size)
        return np.concatenate(
            [self._envs.packed, episode, counts, *last, [1]], dtype=np.float32
        ).tobytes()

    def _episodes(self, last: Tensors, moments: tf.Tensor) -> list[Any]:
        def body(more: tf.Tensor, last: Tensors, moments: tf.Tensor) -> Any:
            values, running = self._relay.call(last["action"], more)
            packed, member, weight, reward, first, more = tf.split(values, self._sizes)
            inputs = unpack(self._envs.task, self._envs.size, packed)
            inputs |= {"member_": tf.cast(member, tf.int32), "weight_": weight}
            if self._memory:
                inputs[STATE] = self._memory.carried(last[NEXT_STATE], reward, first)
            results = self._generations.member_step(inputs)
            # After a stop the program is run again, and must send the same actions.
            last = {name: tf.where(running > 0, results[name], x) for name, x in last.items()}
            return more[0], last, moments + results["moments"]

        start = (tf.constant(1.0), last, moments)
        _, *end = tf.while_loop(lambda more, *_: more > 0, body, start, parallel_iterations=1)
        return end

    def play(
        self, seeds: Sequence[int], max_steps: int, stop: Callable[[], bool]
    ) -> EpisodeResults:
        self._episodes_in_play = episode_steps(self._envs, seeds, max_steps, stop)
        self._begun = False
        carry: list[Any] = list(self._start)

        def program() -> None:
            with self._placement.scope():
                carry[:] = self._program(*carry)

        self._relay.run(program)
        returns, lengths, *_ = self._scores
        return EpisodeResults(returns, lengths, carry[1].numpy())


class GenerationTrainer(EnvTrainer):
    """Plays each generation wherever the envs are: in the graph, in this process or on workers."""

    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Generations,
        envs: TrainingEnvs,
        stop: Callable[[], bool],
    ) -> None:
        super().__init__(learner, actor, experience, envs)
        self._experience, self._settings, self._stop = experience, experience.settings, stop
        self._remote: RemotePopulation | None = None
        self._local: BridgedPopulation | None = None
        learner.programs.on_drop.append(self._drop)

    @property
    def _max_steps(self) -> int:
        return self._settings.max_episode_steps or self._envs.maker.time_limit or DEFAULT_MAX_STEPS

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        """Play one generation and learn from it, however many `steps` are left."""
        self._envs.require_trainable()  # A callback may have called configure.
        self._experience.asked = False
        if self._envs.maker.tensor_env is None:
            return self._generation_in_envs(info_keys)
        program = self.learner.programs.get("generation", self._generation_in_graph, Jit.LOOP)
        time, valid, before, step = program()
        if not valid:
            row = Rollout(before, step.reward, step.reward, step.terminated, step.final, step.ended)
            rollout = tf.nest.map_structure(lambda x: x.numpy()[None], row)
            raise first_fault(self._envs.task, rollout, int(time) - 1)
        return {}

    def _generation_in_graph(self) -> Any:
        settings, learner, env = self._settings, self.learner, self._envs.maker.tensor_env
        assert env is not None
        size, halves = settings.population_size, 2 if settings.mirrored else 1
        sizes = [size // halves] * halves + [settings.mean_episodes]
        streams = ["members"] * halves + ["mean"]
        keys = [learner.key(stream, learner.updates) for stream in streams]
        envs = [FlatEnvironment(env.batched(rows), self._envs.task) for rows in sizes]
        noise, members = self._experience.draw(), self._experience.members.value()
        played, last = play_in_graph(self._actor, members, size, envs, keys, self._max_steps)
        learner.placement.when(last[1], self._experience.learn_from, noise, played)
        return last

    def _generation_in_envs(self, info_keys: Sequence[str]) -> Totals:
        settings, learner, experience = self._settings, self.learner, self._experience
        noise = learner.programs.get("draw", experience.draw, Jit.UPDATE)()
        size, number = settings.population_size, int(learner.updates.numpy())
        distinct = size // 2 if settings.mirrored else size
        rows = range(size + settings.mean_episodes)
        seeds = [
            derive_seed(learner.seed, "episode", number, row % distinct if row < size else row)
            for row in rows
        ]
        if settings.workers:
            played, totals = self._workers().play(size, seeds, self._max_steps, info_keys)
        else:
            envs = self._envs.stepped
            envs.log_info(info_keys)
            if learner.programs.plan.bridged:
                played = self._bridged().play(seeds, self._max_steps, self._stop)
            else:
                policy = experience.act_as_members, experience.policy.memory
                played = play_in_envs(envs, *policy, rows, size, seeds, self._max_steps, self._stop)
            totals = envs.drain()
        learn = learner.programs.get("learn", experience.learn_from, Jit.UPDATE)
        learn(noise, EpisodeResults(*map(tf.constant, played)))
        return totals

    def _bridged(self) -> BridgedPopulation:
        self._local = self._local or BridgedPopulation(
            self._envs.stepped, self._experience, self.learner, self._envs.any_thread
        )
        return self._local

    def _workers(self) -> "RemotePopulation":
        from tfagents_lite.running.workers import RemotePopulation

        if self._remote is None:
            self._remote = RemotePopulation(self._experience, self._envs.maker)
        return self._remote

    def pool(self) -> "EnvPool | WorkerPool":
        return self._workers().pool if self._envs.settings.workers else super().pool()

    def _drop(self) -> None:
        self._local = None
        if self._remote is not None:
            self._remote.pool.close()
            self._remote = None
