"""Which of Keras's callbacks work with an agent, and what to use in place of the others."""

import importlib.util
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import keras

from tfagents_lite.errors import DependencyError, SettingsError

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


def accepted(callbacks: Any) -> list[keras.callbacks.Callback]:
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
    # Only callbacks log tags of these two kinds.
    if tag.startswith(("val_", "eval/")) and not any(
        _may_log_anything(other) or tag in getattr(other, "tags", ()) for other in others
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
