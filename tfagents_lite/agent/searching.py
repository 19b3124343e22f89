"""Training from generations: playing a population's episodes wherever the envs are."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfagents_lite.agent.envs import AgentEnvs
from tfagents_lite.compute import metrics
from tfagents_lite.compute.placement import Jit
from tfagents_lite.envs.batch import Totals
from tfagents_lite.envs.environment import FlatEnvironment
from tfagents_lite.experience import Generations, Rollout
from tfagents_lite.experience.generations import Played
from tfagents_lite.learning.learner import Learner
from tfagents_lite.ops import derive_seed, stream_key
from tfagents_lite.policies.actor import Actor
from tfagents_lite.running import population
from tfagents_lite.running.evaluation import ENDLESS_AFTER
from tfagents_lite.running.sources import first_fault
from tfagents_lite.state import State, Stored


class SearchTrainer:
    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Generations,
        envs: AgentEnvs,
        stop: Callable[[], bool],
    ) -> None:
        self._learner, self._actor, self._experience, self._envs = learner, actor, experience, envs
        self._settings, self._stop = learner.settings, stop
        self._remote: Any = None
        self._local: population.BridgedPopulation | None = None
        learner.runner.on_drop.append(self._drop)

    @property
    def _max_steps(self) -> int:
        return self._settings.max_episode_steps or self._envs.maker.time_limit or ENDLESS_AFTER

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        """Play one generation and learn from it, however many `steps` are left."""
        learner, self._experience.asked = self._learner, False
        if self._envs.maker.tensor_env is None:
            extra, totals = learner.run(lambda: self._generation_in_envs(info_keys))
            metrics.merge(totals, extra)
            return totals
        (time, sound, before, step), totals = learner.run(
            lambda: learner.runner.program("generation", self._generation_in_graph, Jit.LOOP)()
        )
        if not sound:
            row = Rollout(before, step.reward, step.reward, step.terminated, step.final, step.ended)
            rollout = tf.nest.map_structure(lambda x: x.numpy()[None], row)
            raise first_fault(self._envs.task, rollout, int(time) - 1)
        return totals

    def _generation_in_graph(self) -> Any:
        settings, learner, env = self._settings, self._learner, self._envs.maker.tensor_env
        assert env is not None
        size, halves = settings.population_size, 2 if settings.mirrored else 1
        sizes = [size // halves] * halves + [settings.mean_episodes]
        streams = ["members"] * halves + ["mean"]
        keys = [stream_key(learner.seed, stream, learner.updates) for stream in streams]
        envs = [FlatEnvironment(env.batched(rows), self._envs.task) for rows in sizes]
        noise, members = self._experience.draw(), self._experience.members.value()
        played, last = population.play_in_graph(
            self._actor, members, size, envs, keys, self._max_steps
        )
        learner.placement.when(last[1], self._experience.learn_from, noise, played)
        return last

    def _generation_in_envs(self, info_keys: Sequence[str]) -> Totals:
        settings, learner, experience = self._settings, self._learner, self._experience
        noise = learner.runner.program("draw", experience.draw, Jit.UPDATE)()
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
            envs = self._envs.batch
            envs.pool.info_keys = info_keys
            if learner.runner.can_call_python():
                played = self._bridged().play(seeds, self._max_steps, self._stop)
            else:
                policy = experience.act_as_members, experience.policy.memory
                played = population.play_in_envs(
                    envs, *policy, rows, size, seeds, self._max_steps, self._stop
                )
            totals = envs.drain_info()
        learn = learner.runner.program("learn", experience.learn_from, Jit.UPDATE)
        learn(noise, Played(*map(tf.constant, played)))
        return totals

    def _bridged(self) -> population.BridgedPopulation:
        self._local = self._local or population.BridgedPopulation(
            self._envs.batch, self._experience, self._learner.runner, self._envs.any_thread
        )
        return self._local

    def _workers(self) -> Any:
        from tfagents_lite.distributed.searching import RemotePopulation

        if self._remote is None:
            experience, envs = self._experience, self._envs
            variables = [*experience.policy.variables, experience.members]
            self._remote = RemotePopulation(
                experience.member_step, variables, envs.maker, experience.policy, self._settings
            )
        return self._remote

    def worker_pool(self) -> Any:
        return self._workers().pool

    def _drop(self) -> None:
        self._local = None
        if self._remote is not None:
            self._remote.close()
            self._remote = None

    def gauges(self, steps: int) -> dict[str, float]:
        return {}

    def mark_break(self) -> None:
        """A generation has no steps that others could follow from."""

    def state(self) -> State:
        return {}

    def restore(self, stored: Stored) -> None:
        """Between generations no episode is in progress."""
