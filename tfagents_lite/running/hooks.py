"""The hooks that `fit` calls, their order, and which Keras callbacks work with an agent."""

import enum
import importlib.util
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras

from tfagents_lite.errors import DependencyError, SettingsError
from tfagents_lite.optimizers import Optimizers

EPISODE_TAGS = ("train/return", "train/length", "train/success")
RATE_SETTERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_CHECKPOINT = "use tfl.callbacks.Checkpoint, and tfl.load to go on from what it saved"
_INSTEAD = {
    "BackupAndRestore": _CHECKPOINT,
    "ModelCheckpoint": _CHECKPOINT,
    "OrbaxCheckpoint": _CHECKPOINT,
    "ProgbarLogger": "use fit's own progress bar, with verbose=1",
    "SwapEMAWeights": "use the optimizer's use_ema and ema_overwrite_frequency",
    "TensorBoard": "use tfl.callbacks.TensorBoard",
}


class Stage(enum.IntEnum):
    """The order in which callbacks are called, whatever their order in the user's list."""

    SCORE = enum.auto()
    RECORD = enum.auto()
    USER = enum.auto()
    LOG = enum.auto()
    EXPORT = enum.auto()
    SAVE = enum.auto()
    LAST = enum.auto()


class Callback(keras.callbacks.Callback):
    """A Keras callback with the hooks that reinforcement learning adds."""

    stage = Stage.USER
    # The steps between its actions, if the user chose them. Epochs are made to fit.
    every: int | None = None
    tags: Sequence[str] = ()
    info_keys: Sequence[str] = ()
    # Whether it must run before the first epoch, since an earlier `fit` cut its work short.
    overdue = False
    # Whether it wants NaN for each tag that an epoch lacks.
    needs_all_tags = False

    def on_train_stop(self) -> None:
        """Called when training stops, before `on_train_end` may put older weights back."""

    def on_train_error(self) -> None:
        """Called in place of `on_train_stop` and `on_train_end` when an exception ends training."""

    def release(self) -> None:
        """Called however `fit` ends."""


class _SharedRate(Callback):
    """Moves every optimizer's rate, since Keras's callbacks know of one optimizer only."""

    def __init__(self, optimizers: Callable[[], Optimizers], setter: str) -> None:
        super().__init__()
        self._optimizers, self._setter = optimizers, setter
        optimizers().refuse_schedules(setter)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # A callback may have configured a schedule since.
        self._optimizers().refuse_schedules(self._setter)
        self._optimizers().follow(self.model.optimizer)

    on_epoch_end = on_epoch_begin


class Hooks:
    """The callbacks of one `fit`, in the order of their stages."""

    def __init__(self, callbacks: Any, optimizers: Callable[[], Optimizers]) -> None:
        given = _accepted(callbacks)
        if setters := [x for x in given if isinstance(x, RATE_SETTERS)]:
            given.append(_SharedRate(optimizers, type(setters[0]).__name__))
        self.all = sorted(given, key=lambda x: x.stage if isinstance(x, Callback) else Stage.USER)
        self.ours = [callback for callback in self.all if isinstance(callback, Callback)]
        self.info_keys = tuple(key for callback in self.ours for key in callback.info_keys)

    @property
    def tags(self) -> list[str]:
        """What ours can log. Some know that only once training has begun."""
        return [tag for callback in self.ours for tag in callback.tags]

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.all:
            getattr(callback, hook)(*arguments)

    def end_epoch(
        self, epoch: int, logs: dict[str, float], tags: Sequence[str], only_ours: bool = False
    ) -> None:
        """`tags` are those that the agent can log, whether or not it did in this epoch."""
        blank = dict.fromkeys([*EPISODE_TAGS, *tags, *self.tags], math.nan)
        for callback in self.ours if only_ours else self.all:
            # Keras's CSVLogger drops every key that its first row lacked.
            needs_columns = isinstance(callback, keras.callbacks.CSVLogger) or (
                isinstance(callback, Callback) and callback.needs_all_tags
            )
            callback.on_epoch_end(epoch, blank | logs if needs_columns else logs)

    def call_despite_errors(self, hook: str, error: BaseException | None = None) -> None:
        """Call `hook` on each of ours, even if some fail.

        Failures become notes on `error`. Without an `error`, the first of them is raised.
        """
        first = error
        for callback in self.ours:
            try:
                getattr(callback, hook)()
            except Exception as failure:
                if first is None:
                    first = failure
                elif str(failure) != str(first):
                    first.add_note(f"Then, as fit ended: {failure}")
        if first is not None and first is not error:
            raise first


def _accepted(callbacks: Any) -> list[keras.callbacks.Callback]:
    """What `fit` was given as a flat list. Raises for any that would fail or do nothing."""
    given = list(_flatten(callbacks))
    for callback in given:
        for name, advice in _INSTEAD.items():
            # Older releases of Keras lack some of these.
            if isinstance(callback, getattr(keras.callbacks, name, ())):
                raise SettingsError(f"Keras's {name} needs a Keras model; {advice}.")
        if isinstance(callback, keras.callbacks.EarlyStopping | keras.callbacks.ReduceLROnPlateau):
            _check_monitor(callback, given)
        if isinstance(callback, keras.callbacks.RemoteMonitor) and not importlib.util.find_spec(
            "requests"
        ):
            raise DependencyError("Keras's RemoteMonitor needs requests: pip install requests")
    return given


def refuse_rate_setters(callbacks: Any, advice: str) -> None:
    for callback in _flatten(callbacks):
        if isinstance(callback, RATE_SETTERS):
            raise SettingsError(f"{type(callback).__name__} moves one agent's rate. {advice}.")


def stops_on_nan(callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    """Whether a `TerminateOnNaN` asks for a diverged run to end without an error."""
    return any(
        isinstance(x, keras.callbacks.TerminateOnNaN) and not getattr(x, "raise_error", False)
        for x in callbacks
    )


def refuse_unlogged_monitors(callbacks: Sequence[Any], tags: Collection[str]) -> None:
    """Raise if a callback waits for a tag that is not among all those that a run can log."""
    if any(map(_may_log_anything, callbacks)):
        return
    for callback in callbacks:
        tag = getattr(callback, "monitor", None)
        if tag is not None and tag not in tags and not tag.startswith(("info/", "workers/")):
            raise SettingsError(
                f"{type(callback).__name__} watches {tag!r}, which nothing logs. "
                f"Use one of {', '.join(sorted(tags))}."
            )


def _flatten(callbacks: Any) -> Iterator[keras.callbacks.Callback]:
    single = isinstance(callbacks, keras.callbacks.Callback | type)
    for callback in [callbacks] if single else callbacks or []:
        if isinstance(callback, keras.callbacks.CallbackList):
            yield from _flatten(callback.callbacks)
        elif isinstance(callback, keras.callbacks.Callback):
            yield callback
        else:
            raise SettingsError(f"{callback!r} is not a keras.callbacks.Callback object.")


def _may_log_anything(callback: keras.callbacks.Callback) -> bool:
    known = type(callback).__module__.startswith(("keras.", "tfagents_lite."))
    return not known or isinstance(callback, keras.callbacks.LambdaCallback)


def _check_monitor(callback: Any, others: Sequence[keras.callbacks.Callback]) -> None:
    name, tag = type(callback).__name__, callback.monitor
    kind = "eval/return" if tag.startswith("eval/return/") else tag  # An agent's name follows.
    # Only callbacks log tags of these two kinds.
    if tag.startswith(("val_", "eval/")) and not any(
        _may_log_anything(other) or kind in getattr(other, "tags", ()) for other in others
    ):
        raise SettingsError(
            f"{name} watches {tag!r}, which nothing logs. Use monitor='train/return', or "
            "'eval/return' beside tfl.callbacks.Evaluate, with mode='max'."
        )
    if callback.mode == "auto" and tag.removeprefix("val_") != "loss":
        raise SettingsError(
            f"{name} cannot tell whether {tag!r} should rise or fall. "
            "Pass mode='max' for a return, or mode='min' for a loss."
        )
