"""Agents that search among a policy's weights, a generation at a time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.agent.agent import Agent
from tfagents_lite.compute import metrics
from tfagents_lite.compute.placement import Jit
from tfagents_lite.envs.batch import Totals
from tfagents_lite.envs.tensors import FlatEnvironment, Tensors
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.ops.keys import stream_key
from tfagents_lite.running import loop, population
from tfagents_lite.running.evaluation import ENDLESS_AFTER
from tfagents_lite.running.population import Played
from tfagents_lite.seeds import derive_seed
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.state import State, Stored
from tfagents_lite.values import whole_number


class Generation(NamedTuple):
    """Each member's offset from the mean, `[population, weights]`, and its return."""

    noise: tf.Tensor
    returns: tf.Tensor


class SearchAgent(Agent):
    def _prepare(self) -> None:
        if len(self._placement.devices) > 1:
            raise SettingsError("A population is not split over replicas. Use workers for that.")
        rows = self.settings.population_size + self.settings.mean_episodes
        size = population.flatten(self.policy.trainable_weights).shape[0]
        # Derived from the rest, so kept in a closure where checkpoints do not look.
        self._members = functools.cache(lambda: self._blank((rows, size)))
        self._asked = False
        self._seen = np.zeros((3, self._preprocessor.width))
        self._pool: Any = None

    def _blank(self, shape: tuple[int, int]) -> tf.Variable:
        with tf.init_scope(), self._placement.scope():
            return tf.Variable(tf.zeros(shape), trainable=False)

    def _noise(self, key: tf.Tensor) -> tf.Tensor:
        """Each member's offset from the mean."""
        raise NotImplementedError

    def _draw(self) -> tf.Tensor:
        """Set this generation's members, followed by copies of the mean. Returns their noise."""
        noise = self._noise(stream_key(self._seed, "population", self._updates))
        mean = population.flatten(self.policy.trainable_weights)
        self._members().assign(mean + tf.pad(noise, [[0, self.settings.mean_episodes], [0, 0]]))
        return noise

    def _learn(self, noise: tf.Tensor, played: Played) -> None:
        size = self.settings.population_size
        returns = tf.cast(played.returns, tf.float32)
        self._steps.assign_add(tf.reduce_sum(played.lengths[:size]))
        self._update(Generation(noise, returns[:size]))
        # Only now, so that a whole generation is judged under the same statistics.
        self._preprocessor.adapt(played.moments)
        logs = {"train/return": returns[:size], "train/best_return": tf.reduce_max(returns[:size])}
        if returns.shape[0] > size:
            logs |= {
                "train/length": played.lengths[:size],
                "train/mean_policy_return": returns[size:],
            }
        self._metrics.add(logs)

    @property
    def _max_steps(self) -> int:
        return self.settings.max_episode_steps or self._world.maker.time_limit or ENDLESS_AFTER

    def _generation_in_graph(self) -> Any:
        settings, env = self.settings, self._world.maker.tensor_env
        assert env is not None
        halves = 2 if settings.mirrored else 1
        sizes = [settings.population_size // halves] * halves + [settings.mean_episodes]
        keys = [stream_key(self._seed, s, self._updates) for s in ["members"] * halves + ["mean"]]
        envs = [FlatEnvironment(env.batched(size), self._task) for size in sizes]
        noise = self._draw()
        played, last = population.play_in_graph(
            self.policy,
            self._members().value(),
            settings.population_size,
            envs,
            keys,
            self._max_steps,
        )
        self._placement.when(last[1], self._learn, noise, played)
        return last

    def _member_step(self, inputs: Tensors) -> Tensors:
        rows = tf.gather(self._members(), inputs["member_"])
        weights = population.unflatten(rows, self.policy.trainable_weights)
        return {
            "action": population.member_actions(self.policy, weights, inputs),
            "moments": self._preprocessor.moments(inputs, inputs["weight_"]),
        }

    def _act_as_members(self, inputs: Arrays) -> Arrays:
        return self._call("members", self._member_step, inputs)

    def _generation_on_host(self, info_keys: Sequence[str]) -> Any:
        settings = self.settings
        size, noise = settings.population_size, self._program("draw", self._draw, Jit.UPDATE)()
        distinct = size // 2 if settings.mirrored else size
        rows = range(size + settings.mean_episodes)
        seeds = [
            derive_seed(self._seed, "episode", self.updates, row % distinct if row < size else row)
            for row in rows
        ]
        if settings.workers:
            played, totals = self._remote().play(size, seeds, self._max_steps, info_keys)
        else:
            envs = self._world.envs
            envs.pool.info_keys = info_keys
            played = population.play_in_envs(
                envs,
                self._act_as_members,
                rows,
                size,
                seeds,
                self._max_steps,
                lambda: self.stop_training,
            )
            totals = envs.drain_info()
        self._program("learn", self._learn, Jit.UPDATE)(noise, Played(*map(tf.constant, played)))
        return totals

    def _remote(self) -> Any:
        from tfagents_lite.distributed.searching import RemotePopulation

        if self._pool is None:
            variables = [*self.policy.variables, self._members()]
            self._pool = RemotePopulation(
                self._member_step, variables, self._world.maker, self._task, self.settings
            )
        return self._pool

    def _advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        self._asked = False
        if self._world.maker.tensor_env is None:
            extra, totals = self._run(lambda: self._generation_on_host(info_keys))
            metrics.merge(totals, extra)
            return totals
        (time, sound, before, step), totals = self._run(
            lambda: self._program("generation", self._generation_in_graph, Jit.LOOP)()
        )
        if not sound:
            row = Rollout(before, step.reward, step.reward, step.terminated, step.final, step.ended)
            rollout = tf.nest.map_structure(lambda x: x.numpy()[None], row)
            raise loop.first_fault(self._task, rollout, int(time) - 1)
        return totals

    def ask(self) -> np.ndarray:
        """This generation's members, as rows of the policy's flattened trainable weights.

        Score each, with `act(..., member=i)` or in any other way, and then call `tell`.
        With `mirrored`, rows `i` and `i + population_size // 2` should face the same episode.
        """
        self._run(lambda: self._program("draw", self._draw, Jit.UPDATE)())
        self._asked = True
        return np.array(self._members().numpy()[: self.settings.population_size])

    def act(
        self,
        observation: Any,
        action_mask: Any = None,
        deterministic: bool = True,
        member: int | None = None,
    ) -> Any:
        """The mean policy's action, or after `ask` that of one `member`."""
        if member is None:
            return super().act(observation, action_mask, deterministic)
        if not self._asked:
            raise UsageError("There are no members until ask() is called.")
        if whole_number("member", member, least=0) >= self.settings.population_size:
            raise SettingsError(
                f"member must be below {self.settings.population_size}, not {member}."
            )
        fields = self._task.read(observation, action_mask, batched=False)
        row = {"member_": np.array([member], np.int32), "weight_": np.ones(1, np.float32)}
        result = self._act_as_members(fields | row)
        self._seen += result["moments"]
        self._draws += 1
        return self._task.actions.member(result["action"][0])

    def _explore_once(self, fields: Arrays) -> np.ndarray:
        raise UsageError(
            f"{type(self).__name__} explores with whole policies, not single actions. "
            "Call ask(), then act(observation, member=i), then tell(returns)."
        )

    def tell(self, returns: Sequence[float]) -> dict[str, float]:
        """Learn from the return of each member that `ask` gave. Returns the logs.

        Each `act(..., member=i)` counts as a step, and a round as at least one step per member.
        """
        size = self.settings.population_size
        self._notice_freezing()
        if not self._asked:
            raise UsageError("Call ask() before each tell().")
        scores = np.asarray(returns, np.float64)
        if scores.shape != (size,):
            raise SettingsError(
                f"tell needs {size} returns, one per member, not shape {scores.shape}."
            )
        usable = np.abs(scores) <= np.finfo(np.float32).max
        if not usable.all():
            raise SettingsError(f"Member {usable.argmin()}'s return is {scores[usable.argmin()]}.")
        lengths = np.zeros(size, np.int64)
        lengths[0] = steps = max(self._draws, size)
        played = Played(*map(tf.constant, (scores, lengths, self._seen)))

        def work() -> None:
            noise = self._program("draw", self._draw, Jit.UPDATE)()
            self._program("tell", self._learn, Jit.UPDATE)(noise, played)

        logs = metrics.means(self._run(work)[1])
        self._requested += steps
        self._asked, self._draws, self._seen = False, 0, np.zeros_like(self._seen)
        return logs

    def _state(self, replay: bool) -> State:
        return {"running/asked": np.array(self._asked), "running/seen": self._seen}

    def _restore(self, stored: Stored) -> None:
        self._seen = np.array(stored["running/seen"])
        # Members that were drawn under other settings cannot be drawn again.
        same = not stored.changed & {"seed", "population_size", "mirrored", "sigma", "env"}
        if stored["running/asked"] and same:
            self.ask()

    def _drop_programs(self) -> None:
        super()._drop_programs()
        self._call.traced.clear()
        self._stop_workers()

    def _stop_workers(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def close(self) -> None:
        self._stop_workers()
        super().close()
