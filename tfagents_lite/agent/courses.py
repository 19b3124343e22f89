"""What `fit`, `imitate` and `fit_offline` each give the one loop of epochs."""

import warnings
from collections.abc import Sequence

from tfagents_lite.agent.offline import Lesson
from tfagents_lite.agent.parts import Parts
from tfagents_lite.envs.batch import Totals
from tfagents_lite.errors import SettingsError


class Online:
    unit = "steps"

    def __init__(self, parts: Parts, steps: int) -> None:
        self._parts, self._offset = parts, parts.agent.offline_updates
        self.last = self._offset + parts.learner.requested + steps
        self._before = parts.agent.steps, parts.agent.updates

    @property
    def warmup(self) -> int:
        return int(self._offset + self._parts.experience.warmup_steps)

    def begin(self, info_keys: Sequence[str]) -> None:
        parts = self._parts
        if parts.envs.maker.tensor_env is not None and info_keys:
            raise SettingsError("info_keys needs a Gymnasium env: a TensorFlow env has no info.")
        if self.last > parts.agent.timeline_step:
            # A schedule may also run out during the warm-up.
            idle = parts.experience.warmup_steps - 1 if self.last > self.warmup else 0
            parts.learner.optimizers.refuse_spent_schedules(max(parts.agent.steps, idle))
        parts.envs.require_trainable()
        parts.learner.requested = self.last - self._offset

    def describe(self) -> tuple[str, str]:
        return f"on {self._parts.envs.title}", f", stepping envs {self._parts.describe_loop()}"

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        parts = self._parts
        parts.envs.require_trainable()  # A callback may have called configure.
        parts.own_loop.previous = {}
        cloning = parts.offline.go_online()
        return parts.trainer.advance(min(steps, cloning or steps), info_keys)

    def gauges(self) -> dict[str, float]:
        return self._parts.trainer.gauges(self._parts.agent.steps)

    def finish(self) -> None:
        agent, (steps, updates) = self._parts.agent, self._before
        agent.use_averages()
        if agent.steps > steps and agent.updates == updates and not agent.stop_training:
            warmup = self._parts.experience.warmup_steps
            cause = f": its first comes after warmup_steps={warmup:,}" if warmup else ""
            warnings.warn(
                f"{type(agent).__name__} made no update in these {agent.steps - steps:,} steps, "
                f"so it has learnt nothing from them yet{cause}. Train for longer"
                f"{', or lower that' if warmup else ''}.",
                stacklevel=5,
            )


class FromData:
    unit, warmup = "updates", 0

    def __init__(self, parts: Parts, lesson: Lesson, updates: int) -> None:
        self._parts, self._lesson = parts, lesson
        self.last = parts.agent.timeline_step + updates

    def begin(self, info_keys: Sequence[str]) -> None:
        if info_keys:
            raise SettingsError("info_keys needs an env: a dataset has no info.")
        parts, step = self._parts, self._parts.agent.timeline_step
        parts.offline.require_suitable(self._lesson)
        if self.last == step:
            return
        if self._lesson.validation_split is None:
            parts.learner.optimizers.refuse_spent_schedules(step)
        else:
            parts.offline.imitation.refuse_spent_schedule()

    def describe(self) -> tuple[str, str]:
        doing = "offline, from" if self._lesson.validation_split is None else "imitating"
        return f"{doing} {len(self._lesson.steps.dataset):,} logged steps", ""

    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        return self._parts.offline.advance(self._lesson, steps)

    def gauges(self) -> dict[str, float]:
        return self._parts.offline.gauges(self._lesson)

    def finish(self) -> None:
        if self._lesson.validation_split is None:
            self._parts.agent.use_averages()
        else:
            self._parts.offline.imitation.use_averages()
