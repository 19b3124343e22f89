"""`fit`: cutting a run into epochs for callbacks, and into calls short enough to interrupt.

A `Trainer` does the training. There is one for steps, generations, a dataset, a game and a team.
"""

import abc
import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tfagents_lite.compiling import Jit, inside_xla
from tfagents_lite.envs.environment import Environment
from tfagents_lite.envs.playing import StoppedError
from tfagents_lite.envs.pools import EnvPool
from tfagents_lite.errors import DivergedError, SettingsError
from tfagents_lite.experience.base import Experience
from tfagents_lite.learner import Learner
from tfagents_lite.policy import Actor
from tfagents_lite.running.hooks import (
    EPISODE_TAGS,
    Hooks,
    refuse_unlogged_monitors,
    stops_on_nan,
)
from tfagents_lite.running.reports import History, Progress, check_verbose
from tfagents_lite.running.training_envs import TrainingEnvs
from tfagents_lite.state import StateDict, Stored
from tfagents_lite.values import Totals, add_totals, means, whole_number

if TYPE_CHECKING:
    from tfagents_lite.running.workers import WorkerPool

_SECONDS_PER_CALL = 0.25
_MAX_GROWTH = 16


def default_epoch(steps: int, periods: Sequence[int | None] = ()) -> int:
    """About a hundredth of `steps`: a round number, or a divisor of the callbacks' `periods`."""
    wanted = max(steps / 100, 1000)
    unit = 10 ** math.floor(math.log10(wanted))
    usual = int(max(m * unit for m in (1, 2, 5) if m * unit <= wanted))
    given = [period for period in periods if period]
    if not given:
        return usual
    # If their common divisor is very small, follow the first period alone.
    period = math.gcd(*given) if 10 * math.gcd(*given) >= min(given) else given[0]
    least = -(-period // usual)
    return period // next((n for n in range(least, 4 * least) if period % n == 0), 1)


class Trainer(abc.ABC):
    """What `fit` trains with. Steps are counted as the agent's `timeline_step` counts them."""

    unit = "steps"

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    @property
    def warmup_end(self) -> int:
        """The step at which updates begin."""
        return 0

    @property
    def step(self) -> int:
        return self.learner.timeline_step

    @property
    def tags(self) -> list[str]:
        """What it can log beside `EPISODE_TAGS`, as far as that is known yet."""
        return self.learner.metrics.tags

    @abc.abstractmethod
    def last_step(self, count: int) -> int:
        """Where a run of `count` more steps ends."""

    @abc.abstractmethod
    def begin(self, last: int, info_keys: Sequence[str]) -> None:
        """Refuse a run to the step `last` if it cannot work."""

    @abc.abstractmethod
    def describe(self) -> tuple[str, str]:
        """For the first line that `fit` prints: what is trained on, and how."""

    @abc.abstractmethod
    def advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        """Train for about `steps` steps, inside `learner.run`. Returns the episodes' totals."""

    def title(self) -> str:
        (what, how), learner = self.describe(), self.learner
        return f"{learner.name} {what}, seed {learner.seed}, on {learner.placement}{how}"

    def run(self, steps: int, info_keys: Sequence[str]) -> Totals:
        """`advance`, with the totals of the updates too."""
        episodes, updates = self.learner.run(self.advance, steps, info_keys)
        add_totals(updates, episodes)
        return updates

    def settle(self) -> None:
        """Steps taken beyond a request count towards the next. Any not taken are dropped."""
        self.learner.requested = min(self.learner.requested, int(self.learner.steps.numpy()))

    def gauges(self) -> dict[str, float]:
        """Values that are logged as they stand, not averaged over an epoch."""
        return {}

    def finish(self, use_averages: Callable[[], object]) -> None:
        """Called when training ends. `use_averages` is the agent's method."""
        use_averages()

    def after_error(self) -> None:  # noqa: B027 - most trainers have nothing to stop
        """Called when an exception ends `fit`."""


class EnvTrainer(Trainer):
    """What the trainers of steps and of generations share."""

    def __init__(
        self, learner: Learner, actor: Actor, experience: Experience, envs: TrainingEnvs
    ) -> None:
        super().__init__(learner)
        self._actor, self._envs, self._warmup_steps = actor, envs, experience.warmup_steps

    @property
    def warmup_end(self) -> int:
        return int(self.learner.offline_updates.numpy()) + self._warmup_steps

    @property
    def _tensor_env(self) -> Environment | None:
        """The env as tensor code, if that is what training steps."""
        return self._envs.maker.tensor_env

    def last_step(self, count: int) -> int:
        return int(self.learner.offline_updates.numpy()) + self.learner.requested + count

    def begin(self, last: int, info_keys: Sequence[str]) -> None:
        learner = self.learner
        if self._tensor_env is not None and info_keys:
            raise SettingsError("info_keys needs a Gymnasium env: a TensorFlow env has no info.")
        if last > learner.timeline_step:
            # A schedule may also run out during the warm-up.
            idle = self._warmup_steps - 1 if last > self.warmup_end else 0
            learner.optimizers.refuse_zero_rates(max(int(learner.steps.numpy()), idle))
        self._envs.require_trainable()
        learner.requested = last - int(learner.offline_updates.numpy())

    def describe(self) -> tuple[str, str]:
        envs, plan = self._envs, self.learner.programs.plan
        if envs.settings.workers:
            how = f"on {envs.settings.workers} workers"
        elif self._tensor_env is not None:
            how = "inside the XLA program" if plan.jit == Jit.LOOP else "inside the graph"
        else:
            how = "through the XLA bridge" if plan.bridged else "through the fallback"
        return f"on {envs.title}", f", stepping envs {how}"

    def after_error(self) -> None:
        if self._envs.settings.workers:  # Leave no Ray process behind.
            self.learner.programs.drop()

    def access_envs(self, kind: str, name: str, values: Sequence[Any]) -> list[Any]:
        """What `agent.envs` calls: `EnvPool.access`, or "forget"."""
        envs = self._envs
        inside_xla.get_clear(self.learner.programs)
        if kind == "forget":
            envs.changes.forget(name)
            return []
        self.learner.notice_freezing()
        with self.learner.placement.scope():
            pool = self.pool()
        results = pool.access(kind, name, values)
        envs.note_access(kind, name, values)
        return results

    def pool(self) -> "EnvPool | WorkerPool":
        """The envs that it steps, or the Ray workers that hold them. It starts them if need be."""
        return self._envs.stepped.pool

    def mark_break(self) -> None:
        """Note that the envs' next step will not follow from the last one stored."""

    def state(self, replay: bool) -> StateDict:
        return {}

    def restore(self, stored: Stored) -> None:
        """Take what `state` gave."""


class FitAgent(Protocol):
    """What `fit` reads from an agent. Callbacks get the whole agent, as their `model`."""

    stop_training: bool

    @property
    def steps(self) -> int: ...

    @property
    def updates(self) -> int: ...

    def use_averages(self) -> bool: ...


class Fit:
    """One call of `fit`. `trainer` is a function, since a callback's `configure` replaces it."""

    def __init__(
        self,
        agent: FitAgent,
        trainer: Callable[[], Trainer],
        count: int,
        callbacks: Any,
        verbose: int | str,
        steps_per_epoch: int | None,
    ) -> None:
        check_verbose(verbose)
        self._agent, self._trainer, self._verbose = agent, trainer, verbose
        self._step, self._last = trainer().step, trainer().last_step(count)
        self._hooks = Hooks(callbacks, lambda: trainer().learner.optimizers)
        self._period = default_epoch(self._last - self._step, [x.every for x in self._hooks.ours])
        if steps_per_epoch is not None:
            self._period = whole_number("steps_per_epoch", steps_per_epoch)
        self._steps_per_call, self._calls = 1, 0
        self._score: float | None = None
        self._progress: Progress | None = None
        trainer().begin(self._last, self._hooks.info_keys)

    def run(self) -> History:
        agent, hooks, history = self._agent, self._hooks, History()
        logs: dict[str, float] = {}
        with self._callbacks_set_up():
            hooks.call("on_train_begin", {})
            with self._training():
                if any(callback.overdue for callback in hooks.ours):
                    logs, epoch = {"train/steps": self._step}, (self._step - 1) // self._period
                    hooks.end_epoch(epoch, logs, self._trainer().tags, True)
                    history.add(self._step, logs)
                while self._step < self._last and not agent.stop_training:
                    self._check_monitors(logs)
                    logs = self._epoch(self._step // self._period)
                    history.add(self._step, logs)
            hooks.call("on_train_end", logs)
        return history

    def _epoch(self, epoch: int) -> dict[str, float]:
        hooks, first = self._hooks, self._step
        end = min((epoch + 1) * self._period, self._last)
        totals: Totals = {}
        seconds = 0.0
        hooks.call("on_epoch_begin", epoch, {})
        while self._step < end and not self._agent.stop_training:
            hooks.call("on_train_batch_begin", self._calls, {})
            trainer, before, began = self._trainer(), self._step, time.perf_counter()
            steps = min(self._steps_per_call, end - before)
            with contextlib.suppress(StoppedError):
                add_totals(totals, trainer.run(steps, hooks.info_keys))
            self._step, elapsed = trainer.step, time.perf_counter() - began
            seconds += elapsed
            self._size_next_call(self._step - before, elapsed)
            so_far = means(totals)
            self._score = so_far.get("train/return", self._score)
            if self._progress is not None:
                self._progress.show(self._step, self._score)
            hooks.call("on_train_batch_end", self._calls, so_far)
            self._calls += 1
        trainer = self._trainer()
        logs = {"train/steps": self._step, **means(totals), **trainer.gauges()}
        if seconds:
            logs["train/steps_per_second"] = (self._step - first) / seconds
        hooks.end_epoch(epoch, logs, trainer.tags)
        shown = "eval/return" if trainer.unit == "updates" else "train/return"
        self._score = logs.get(shown, self._score)
        return logs

    def _size_next_call(self, done: int, elapsed: float) -> None:
        """Aim at `_SECONDS_PER_CALL`. The result of training does not depend on the size."""
        fitting = int(done * _SECONDS_PER_CALL / max(elapsed, 1e-6))
        size = min(fitting, _MAX_GROWTH * max(done, self._steps_per_call // _MAX_GROWTH))
        # Warm-up is far quicker than what follows, so it says nothing of the speed after it.
        if self._step - done <= (warmup_end := self._trainer().warmup_end):
            size = min(size, warmup_end - self._step)
        self._steps_per_call = max(1, size)

    def _check_monitors(self, logs: dict[str, float]) -> None:
        """The tags that an algorithm logs are known only once an update has been traced."""
        trainer, hooks = self._trainer(), self._hooks
        traced = not trainer.learner.programs.plan.eager
        if traced and any(tag.endswith("gradient_norm") for tag in logs):
            episodes = EPISODE_TAGS if trainer.unit == "steps" else ()
            tags = {*logs, *episodes, *trainer.tags, *hooks.tags}
            refuse_unlogged_monitors(hooks.all, tags)

    def _report(self, text: str) -> None:
        if self._progress is not None:
            self._progress.note(text)

    @contextlib.contextmanager
    def _callbacks_set_up(self) -> Iterator[None]:
        """Give the callbacks the agent, and release them however the run ends."""
        agent, hooks = self._agent, self._hooks
        agent.stop_training = False
        params = {
            "epochs": -(-self._last // self._period),
            "steps_per_epoch": self._period,
            "last_step": self._last,
            "verbose": self._verbose,
            "callbacks": hooks.all,
            "report": self._report,
        }
        hooks.call("set_model", agent)
        hooks.call("set_params", params)
        try:
            yield
        except BaseException as error:
            hooks.call_despite_errors("release", error)
            self._trainer().after_error()
            raise
        finally:
            self._trainer().settle()
        hooks.call_despite_errors("release")

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        """Show progress, and let the callbacks save the agent when training stops or fails."""
        agent, hooks, trainer = self._agent, self._hooks, self._trainer()
        steps, updates = agent.steps, agent.updates
        if self._verbose:
            title, plain = trainer.title(), self._verbose == 2
            self._progress = Progress(title, self._step, self._last, plain, trainer.unit)
        try:
            yield
            hooks.call_despite_errors("on_train_stop")
            self._trainer().finish(agent.use_averages)
            if agent.steps > steps and agent.updates == updates and not agent.stop_training:
                self._warn_of_no_update(agent.steps - steps)
        except DivergedError as error:
            # It is not saved, since that would push out a checkpoint that can still be trained.
            if not stops_on_nan(hooks.all):
                raise
            warnings.warn(str(error), stacklevel=5)
        except BaseException as error:
            hooks.call_despite_errors("on_train_error", error)
            raise
        finally:
            if self._progress is not None:
                self._progress.close()

    def _warn_of_no_update(self, steps: int) -> None:
        trainer = self._trainer()
        warmup = trainer.warmup_end - int(trainer.learner.offline_updates.numpy())
        cause = f": its first comes after warmup_steps={warmup:,}" if warmup else ""
        warnings.warn(
            f"{trainer.learner.name} made no update in these {steps:,} steps, so it has learnt "
            f"nothing from them yet{cause}. Train for longer{', or lower that' if warmup else ''}.",
            stacklevel=6,
        )
