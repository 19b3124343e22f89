"""Cutting a run into epochs for callbacks, and into calls short enough to interrupt."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from tfagents_lite.envs.episodes import StoppedError
from tfagents_lite.envs.host import Totals
from tfagents_lite.errors import DivergedError, SettingsError
from tfagents_lite.training import keras_callbacks, metrics
from tfagents_lite.training.history import History
from tfagents_lite.training.progress import Display
from tfagents_lite.values import whole_number

_SECONDS_PER_CALL = 0.25
_MOST_GROWTH = 16


class Callback(keras.callbacks.Callback):
    """A Keras callback with the hooks that reinforcement learning adds."""

    # Those that add logs run before Keras's and the user's, and those that store them after.
    _turn = 0
    _tags: Sequence[str] = ()
    _info_keys: Sequence[str] = ()
    # Whether it has work left from the epoch at which an earlier `fit` was stopped.
    _overdue = False

    def _store(self) -> None:
        """Called when training stops, before `on_train_end` may put older weights back."""

    def _rescue(self) -> None:
        """Called in place of `_store` and `on_train_end` when an exception ends training."""

    def _release(self) -> None:
        """Called however `fit` ends."""


def default_epoch(steps: int) -> int:
    """About a hundredth of `steps`, as a round number."""
    wanted = max(steps / 100, 1000)
    unit = 10 ** math.floor(math.log10(wanted))
    return int(max(m * unit for m in (1, 2, 5) if m * unit <= wanted))


def _wind_up(steps: Sequence[Callable[[], None]], error: BaseException | None = None) -> None:
    """Take every step. Failures never replace `error`; without one, the first is raised."""
    first = error
    for step in steps:
        try:
            step()
        except Exception as failure:
            if first is None:
                first = failure
            elif str(failure) != str(first):
                first.add_note(f"Then, as fit ended: {failure}")
    if first is not None and first is not error:
        raise first


class Fit:
    def __init__(
        self, agent: Any, last_step: int, callbacks: Any, verbose: Any, steps_per_epoch: Any
    ) -> None:
        self._agent, self._last, self._verbose = agent, last_step, verbose
        if verbose not in ("auto", 0, 1, 2):
            raise SettingsError(f"verbose is 'auto', 0, 1 or 2, not {verbose!r}.")
        given = keras_callbacks.accepted(callbacks)
        self._callbacks = sorted(given, key=lambda callback: getattr(callback, "_turn", 0))
        self._ours = [callback for callback in self._callbacks if isinstance(callback, Callback)]
        self._period = default_epoch(last_step - agent.steps)
        if steps_per_epoch is not None:
            self._period = whole_number("steps_per_epoch", steps_per_epoch)
        self._info_keys = tuple(key for callback in self._ours for key in callback._info_keys)
        self._steps, self._stride, self._calls = agent.steps, 1, 0
        self._score: float | None = None
        self._display: Display | None = None

    def _tell(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)

    def _report(self, text: str) -> None:
        if self._display is not None:
            self._display.note(text)

    def run(self) -> History:
        agent, history = self._agent, History()
        agent.stop_training = False
        self._tell("set_model", agent)
        self._tell(
            "set_params",
            {
                "epochs": -(-self._last // self._period),
                "steps_per_epoch": self._period,
                "last_step": self._last,
                "verbose": self._verbose,
                "callbacks": self._callbacks,
                "report": self._report,
            },
        )
        try:
            self._tell("on_train_begin", {})
            logs = self._train(history)
            self._tell("on_train_end", logs)
        except BaseException as error:
            _wind_up([callback._release for callback in self._ours], error)
            raise
        _wind_up([callback._release for callback in self._ours])
        return history

    def _train(self, history: History) -> dict[str, float]:
        """Run the epochs and store the agent. Returns the last epoch's logs."""
        agent = self._agent
        logs: dict[str, float] = {}
        if self._verbose:
            task = f"{type(agent).__name__} on {agent._world.name}"
            title = f"{task}, seed {agent.seed}, on {agent.device}"
            self._display = Display(title, agent.steps, self._last, plain=self._verbose == 2)
        try:
            if any(callback._overdue for callback in self._ours):
                logs = self._end_epoch((self._steps - 1) // self._period, {}, self._ours)
                history._add(self._steps, logs)
            while self._steps < self._last and not agent.stop_training:
                logs = self._epoch(self._steps // self._period)
                history._add(self._steps, logs)
            for callback in self._ours:
                callback._store()
        except DivergedError as error:
            # It is not saved, since that would push out a checkpoint that can still be trained.
            if not keras_callbacks.stops_on_nan(self._callbacks):
                raise
            warnings.warn(str(error), stacklevel=4)
        except BaseException as error:
            _wind_up([callback._rescue for callback in self._ours], error)
            raise
        finally:
            if self._display is not None:
                self._display.close()
        return logs

    def _epoch(self, epoch: int) -> dict[str, float]:
        agent = self._agent
        first = steps = self._steps
        end = min((epoch + 1) * self._period, self._last)
        totals: Totals = {}
        spent = 0.0
        self._tell("on_epoch_begin", epoch, {})
        while steps < end and not agent.stop_training:
            self._tell("on_train_batch_begin", self._calls, {})
            began = time.perf_counter()
            more: Totals = {}
            with contextlib.suppress(StoppedError):
                more = agent._advance(min(self._stride, end - steps), self._info_keys)
            self._steps = agent.steps
            elapsed, done, steps = time.perf_counter() - began, self._steps - steps, self._steps
            spent += elapsed
            self._pace(done, elapsed, steps)
            metrics.merge(totals, more)
            so_far = metrics.means(totals)
            self._score = so_far.get("train/return", self._score)
            if self._display is not None:
                self._display.show(steps, self._score)
            self._tell("on_train_batch_end", self._calls, so_far)
            self._calls += 1
        logs = metrics.means(totals) | agent._gauges(steps)
        if spent:
            logs["train/steps_per_second"] = (steps - first) / spent
        return self._end_epoch(epoch, logs, self._callbacks)

    def _end_epoch(
        self, epoch: int, logs: dict[str, float], callbacks: Sequence[keras.callbacks.Callback]
    ) -> dict[str, float]:
        logs = {"train/steps": self._steps, **logs}
        for callback in callbacks:
            needs_columns = isinstance(callback, keras.callbacks.CSVLogger) or getattr(
                callback, "_needs_all_tags", False
            )
            callback.on_epoch_end(epoch, self._with_all_tags(logs) if needs_columns else logs)
        return logs

    def _pace(self, done: int, elapsed: float, steps: int) -> None:
        """Size the next call by time. The result of training does not depend on it."""
        fitting = int(done * _SECONDS_PER_CALL / max(elapsed, 1e-6))
        self._stride = max(1, min(fitting, _MOST_GROWTH * max(done, self._stride // _MOST_GROWTH)))
        # Warm-up is far quicker than what follows, so it says nothing of the speed after it.
        warmup = getattr(self._agent.settings, "warmup_steps", 0)
        if steps - done <= warmup:
            self._stride = max(1, min(self._stride, warmup - steps))

    def _with_all_tags(self, logs: dict[str, float]) -> dict[str, float]:
        """Keras's CSVLogger drops every key that its first row lacked."""
        tags = ["train/return", "train/length", *self._agent._metrics.tags]
        tags += [tag for callback in self._ours for tag in callback._tags]
        return dict.fromkeys(tags, math.nan) | logs
