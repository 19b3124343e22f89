"""Training from steps, in the loop that fits the envs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfagents_lite.envs.environment import FlatEnvironment
from tfagents_lite.envs.pools import EnvPool
from tfagents_lite.errors import SettingsError
from tfagents_lite.experience.base import Experience
from tfagents_lite.experience.replay import Replay
from tfagents_lite.learner import Learner
from tfagents_lite.policy import Actor
from tfagents_lite.running.fit import EnvTrainer
from tfagents_lite.running.loops import LocalLoop, OverlappedLoop
from tfagents_lite.running.sources import GymnasiumSource, TensorSource, warn_of_new_episodes
from tfagents_lite.running.training_envs import TrainingEnvs
from tfagents_lite.settings import GradientSettings, ReplaySettings
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.state import StateDict, Stored, prefixed
from tfagents_lite.values import Totals

if TYPE_CHECKING:
    from tfagents_lite.running.workers import RemoteLoop, WorkerPool


class RolloutTrainer(EnvTrainer):
    """Runs a loop of whole rollouts, and keeps its episodes when the loop is traced anew."""

    def __init__(
        self,
        learner: Learner,
        actor: Actor,
        experience: Experience[GradientSettings],
        envs: TrainingEnvs,
        before_steps: Callable[[], int | None],
    ) -> None:
        """`before_steps` is called before each `advance`, and may return a limit on its steps."""
        super().__init__(learner, actor, experience, envs)
        self._experience, self.before_steps = experience, before_steps
        self._settings = experience.settings
        self._saved: Arrays = {}
        learner.programs.on_drop.append(self._drop_loop)

    def _rollouts_for(self, steps: int) -> int:
        self._envs.require_trainable()  # A callback may have called configure.
        steps = min(steps, self.before_steps() or steps)
        return -(-steps // (self._settings.num_envs * self._settings.rollout_length))

    def _drop_loop(self) -> None:
        """Keep the loop's episodes in `_saved`, for the next loop."""
        raise NotImplementedError


class StepTrainer(RolloutTrainer):
    """Chooses the loop that fits the envs of one agent."""

    _loop: "LocalLoop | RemoteLoop | None" = None

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        rollouts = self._rollouts_for(steps)
        self._loop = self._loop or self._make_loop()
        return self._loop.run(rollouts, info_keys)

    def _make_loop(self) -> "LocalLoop | RemoteLoop":
        settings, envs = self._settings, self._envs
        parts = self.learner, self._actor, self._experience
        if settings.workers:
            from tfagents_lite.running.workers import RemoteLoop

            loop = RemoteLoop(*parts, envs.maker)
            if self._saved:
                warn_of_new_episodes("episodes are not recorded on workers")
            return loop
        if envs.maker.tensor_env is not None:
            for name, column in self._experience.info_columns.items():
                what = column.needed_by or f"The column {name!r}"
                raise SettingsError(f"{what} needs a Gymnasium env: a TensorFlow env has no info.")
            env = FlatEnvironment(envs.maker.tensor_env.batched(settings.num_envs), envs.task)
            return LocalLoop(*parts, TensorSource(env, self.learner.key), self._saved)
        envs.stepped.watch_info = None
        envs.stepped.read_columns(self._experience.info_columns)
        if isinstance(settings, ReplaySettings) and settings.hindsight:
            envs.goals().watch(envs.stepped, settings.rollout_length)
        programs = self.learner.programs
        source = GymnasiumSource(envs.stepped, settings.rollout_length, programs, envs.any_thread)
        replay = self._experience
        if programs.plan.bridged and isinstance(replay, Replay) and replay.updates_first:
            return OverlappedLoop(self.learner, self._actor, replay, source, self._saved)
        return LocalLoop(*parts, source, self._saved)

    def pool(self) -> "EnvPool | WorkerPool":
        if not self._settings.workers:
            return super().pool()
        self._loop = self._loop or self._make_loop()
        assert not isinstance(self._loop, LocalLoop)
        return self._loop.pool

    def gauges(self) -> dict[str, float]:
        found = self._actor.exploration.gauges(int(self.learner.steps.numpy()))
        return found if isinstance(self._loop, LocalLoop | None) else found | self._loop.gauges()

    def mark_break(self) -> None:
        if self._loop is not None:
            self._loop.mark_break()
        elif "first/0" in self._saved:
            self._saved["first/0"] = np.ones(1, np.float32)

    def _drop_loop(self) -> None:
        if self._loop is not None:
            self._saved = self._loop.snapshot()
            if not isinstance(self._loop, LocalLoop):
                self._loop.pool.close()
            self._loop = None

    def state(self, replay: bool) -> StateDict:
        return prefixed(
            "running/loop", self._saved if self._loop is None else self._loop.snapshot()
        )

    def restore(self, stored: Stored) -> None:
        self._saved = stored.under("running/loop").arrays()
