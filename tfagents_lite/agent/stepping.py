"""Training from rollouts: choosing the loop that fits the envs, and keeping it between calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.agent.envs import AgentEnvs
from tfagents_lite.compute import metrics
from tfagents_lite.compute.placement import Jit
from tfagents_lite.envs.batch import Totals
from tfagents_lite.envs.environment import FlatEnvironment
from tfagents_lite.experience import Experience, Rollout
from tfagents_lite.learning.learner import Learner
from tfagents_lite.policies.actor import Actor
from tfagents_lite.running.loop import Job, Loop
from tfagents_lite.running.sources import GymnasiumSource, TensorSource
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.state import State, Stored, prefixed

_SATURATED = 0.99


class StepTrainer:
    def __init__(
        self, learner: Learner, actor: Actor, experience: Experience, envs: AgentEnvs
    ) -> None:
        self._learner, self._actor, self._experience, self._envs = learner, actor, experience, envs
        self._settings: Any = learner.settings
        self.loop: Any = None
        self._saved: Arrays = {}
        learner.runner.on_drop.append(self._drop_loop)

    def _learn(self, rollout: Rollout) -> None:
        if self._envs.task.actions.choices is None:
            saturated = tf.abs(rollout.action) > _SATURATED
            self._learner.metrics.add({"train/action_saturation": saturated})
        self._experience.receive(rollout)

    def _make_loop(self) -> Any:
        settings, learner, maker = self._settings, self._learner, self._envs.maker
        runner, sizes = learner.runner, (settings.num_envs, settings.rollout_length)
        job = Job(
            self._actor, self._learn, learner.metrics.healthy, learner.steps, learner.seed, *sizes
        )
        if settings.workers:
            from tfagents_lite.distributed.collecting import RemoteLoop

            job = job._replace(learn=runner.program("learn", self._learn, Jit.LEARNING))
            return RemoteLoop(job, maker, self._saved, settings, self._experience.staleness)
        if maker.tensor_env is not None:
            env = FlatEnvironment(maker.tensor_env.batched(settings.num_envs), self._envs.task)
            whole = runner.jit == Jit.LOOP
            return Loop(job, TensorSource(env, learner.seed), runner, whole, self._saved)
        whole, stream = runner.can_call_python(), self._envs.stream(learner.seed)
        stream.envs.watch_info = None
        if getattr(settings, "goals_per_real", 0):
            learner.goals().watch(stream.envs, settings.rollout_length)
        inline = runner.eager or (learner.placement.on_host and not whole)
        source = GymnasiumSource(
            stream, settings.rollout_length, whole, self._envs.any_thread, inline
        )
        return Loop(job, source, runner, whole, self._saved)

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        """Train for `steps` steps, rounded up to whole rollouts."""
        rollouts = -(-steps // (self._settings.num_envs * self._settings.rollout_length))

        def work() -> Totals:
            self.loop = self.loop or self._make_loop()
            return self.loop.run(rollouts, info_keys)

        episodes, totals = self._learner.run(work)
        metrics.merge(totals, episodes)
        return totals

    def worker_pool(self) -> Any:
        self.loop = self.loop or self._make_loop()
        return self.loop.pool

    def gauges(self, steps: int) -> dict[str, float]:
        """Values that are logged as they stand, not averaged over an epoch."""
        found = self._actor.exploration.gauges(steps)
        if self.loop is None or not self._settings.workers:
            return found
        ratio = int(self._learner.updates.numpy()) / max(steps, 1)
        return found | self.loop.gauges() | {"workers/updates_per_step": ratio}

    def mark_break(self) -> None:
        """The envs' next step will not follow from the last one stored."""
        if self.loop is not None:
            self.loop.mark_break()
        elif "first/0" in self._saved:
            self._saved["first/0"] = np.ones(1, np.float32)

    def _drop_loop(self) -> None:
        if self.loop is not None:
            self._saved = self.loop.snapshot()
            if self._settings.workers:
                self.loop.close()
            self.loop = None

    def state(self) -> State:
        return prefixed("running/loop", self._saved if self.loop is None else self.loop.snapshot())

    def restore(self, stored: Stored) -> None:
        self._saved = stored.under("running/loop").arrays()
