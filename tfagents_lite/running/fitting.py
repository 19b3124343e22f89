"""Cutting a run into epochs for callbacks, and into calls short enough to interrupt."""

import contextlib
import math
import time
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from tfagents_lite.compute import metrics
from tfagents_lite.envs.batch import StoppedError, Totals
from tfagents_lite.errors import DivergedError, SettingsError
from tfagents_lite.running.hooks import (
    EPISODE_TAGS,
    Callback,
    Hooks,
    refuse_unlogged_monitors,
    stops_on_nan,
)
from tfagents_lite.running.reports import Display, History
from tfagents_lite.startup import require_own_threads
from tfagents_lite.values import whole_number

__all__ = ["Callback", "Fit", "default_epoch"]

_SECONDS_PER_CALL = 0.25
_MOST_GROWTH = 16


def default_epoch(steps: int, periods: Sequence[int | None] = ()) -> int:
    """About a hundredth of `steps`: a round number, or a divisor of the callbacks' `periods`."""
    wanted = max(steps / 100, 1000)
    unit = 10 ** math.floor(math.log10(wanted))
    usual = int(max(m * unit for m in (1, 2, 5) if m * unit <= wanted))
    given = [period for period in periods if period]
    if not given:
        return usual
    # If they have next to nothing in common, the first decides.
    period = math.gcd(*given) if 10 * math.gcd(*given) >= min(given) else given[0]
    least = -(-period // usual)
    return period // next((n for n in range(least, 4 * least) if period % n == 0), 1)


class Course(Protocol):
    """What is trained on. It counts as the agent's `timeline_step` does, and ends at `last`."""

    last: int
    unit: str

    @property
    def warmup(self) -> int: ...
    def begin(self, info_keys: Sequence[str]) -> None: ...
    def describe(self) -> tuple[str, str]: ...
    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals: ...
    def gauges(self) -> dict[str, float]: ...
    def finish(self) -> None: ...


class Fit:
    """One call of `fit`. `configure` may replace the members of `parts` between any two calls."""

    def __init__(
        self, parts: Any, course: Course, callbacks: Any, verbose: Any, steps_per_epoch: Any
    ) -> None:
        require_own_threads()
        self._parts, self._agent, self._verbose = parts, parts.agent, verbose
        self._course, self._last, first = course, course.last, parts.agent.timeline_step
        parts.learner.require_health("train on")
        parts.learner.optimizers.refuse_assigned_rates()
        if parts.models.objection:
            raise SettingsError(f"{parts.models.objection} That takes a new agent.")
        if verbose not in ("auto", 0, 1, 2):
            raise SettingsError(f"verbose is 'auto', 0, 1 or 2, not {verbose!r}.")
        self._hooks = Hooks(callbacks, parts)
        self._period = default_epoch(self._last - first, [x.every for x in self._hooks.ours])
        if steps_per_epoch is not None:
            self._period = whole_number("steps_per_epoch", steps_per_epoch)
        self._steps, self._stride, self._calls = first, 1, 0
        self._score: float | None = None
        self._display: Display | None = None

    def _report(self, text: str) -> None:
        if self._display is not None:
            self._display.note(text)

    def run(self) -> History:
        parts, agent, hooks, history = self._parts, self._agent, self._hooks, History()
        self._course.begin(hooks.info_keys)
        parts.experience.before_policy_changes()
        parts.score, agent.stop_training = None, False
        hooks.tell("set_model", agent)
        hooks.tell(
            "set_params",
            {
                "epochs": -(-self._last // self._period),
                "steps_per_epoch": self._period,
                "last_step": self._last,
                "verbose": self._verbose,
                "callbacks": hooks.all,
                "report": self._report,
            },
        )
        try:
            hooks.tell("on_train_begin", {})
            logs = self._train(history)
            hooks.tell("on_train_end", logs)
        except BaseException as error:
            hooks.wind_up("release", error)
            if parts.settings.workers:  # Leave no Ray process behind.
                parts.learner.runner.drop_programs()
            raise
        finally:
            # What was asked for but not done is forgotten; what was done in excess is credited.
            parts.learner.requested = min(parts.learner.requested, agent.steps)
        hooks.wind_up("release")
        return history

    def _train(self, history: History) -> dict[str, float]:
        """Run the epochs and store the agent. Returns the last epoch's logs."""
        agent, hooks = self._agent, self._hooks
        logs: dict[str, float] = {}
        if self._verbose:
            what, how = self._course.describe()
            title = f"{type(agent).__name__} {what}, seed {agent.seed}, on {agent.device}{how}"
            plain = self._verbose == 2
            self._display = Display(title, self._steps, self._last, plain, self._course.unit)
        try:
            if any(callback.overdue for callback in hooks.ours):
                logs, epoch = {"train/steps": self._steps}, (self._steps - 1) // self._period
                hooks.end_epoch(epoch, logs, self._parts.learner.metrics.tags, only_ours=True)
                history.add(self._steps, logs)
            while self._steps < self._last and not agent.stop_training:
                self._check_monitors(logs)
                logs = self._epoch(self._steps // self._period)
                history.add(self._steps, logs)
            hooks.wind_up("on_train_stop")
            self._course.finish()
        except DivergedError as error:
            # It is not saved, since that would push out a checkpoint that can still be trained.
            if not stops_on_nan(hooks.all):
                raise
            warnings.warn(str(error), stacklevel=4)
        except BaseException as error:
            hooks.wind_up("on_train_error", error)
            raise
        finally:
            if self._display is not None:
                self._display.close()
        return logs

    def _check_monitors(self, logs: dict[str, float]) -> None:
        """What an algorithm logs is known only once an update of it has been traced."""
        learner, hooks = self._parts.learner, self._hooks
        if not learner.runner.eager and any(tag.endswith("gradient_norm") for tag in logs):
            episodes = EPISODE_TAGS if self._course.unit == "steps" else ()
            tags = {*logs, *episodes, *learner.metrics.tags, *hooks.tags}
            refuse_unlogged_monitors(hooks.all, tags)

    def _epoch(self, epoch: int) -> dict[str, float]:
        agent, hooks = self._agent, self._hooks
        first = steps = self._steps
        end = min((epoch + 1) * self._period, self._last)
        totals: Totals = {}
        spent = 0.0
        hooks.tell("on_epoch_begin", epoch, {})
        while steps < end and not agent.stop_training:
            hooks.tell("on_train_batch_begin", self._calls, {})
            began = time.perf_counter()
            more: Totals = {}
            with contextlib.suppress(StoppedError):
                more = self._course.advance(min(self._stride, end - steps), hooks.info_keys)
            self._steps = agent.timeline_step
            elapsed, done, steps = time.perf_counter() - began, self._steps - steps, self._steps
            spent += elapsed
            self._pace(done, elapsed, steps)
            metrics.merge(totals, more)
            so_far = metrics.means(totals)
            self._score = so_far.get("train/return", self._score)
            if self._display is not None:
                self._display.show(steps, self._score)
            hooks.tell("on_train_batch_end", self._calls, so_far)
            self._calls += 1
        logs = {"train/steps": steps, **metrics.means(totals), **self._course.gauges()}
        if spent:
            logs["train/steps_per_second"] = (steps - first) / spent
        hooks.end_epoch(epoch, logs, self._parts.learner.metrics.tags)
        if self._course.unit == "updates":
            self._score = logs.get("eval/return", self._score)
        return logs

    def _pace(self, done: int, elapsed: float, steps: int) -> None:
        """Size the next call by time. The result of training does not depend on it."""
        fitting = int(done * _SECONDS_PER_CALL / max(elapsed, 1e-6))
        self._stride = max(1, min(fitting, _MOST_GROWTH * max(done, self._stride // _MOST_GROWTH)))
        # Warm-up is far quicker than what follows, so it says nothing of the speed after it.
        warmup = self._course.warmup
        if steps - done <= warmup:
            self._stride = max(1, min(self._stride, warmup - steps))
