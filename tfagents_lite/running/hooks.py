"""The hooks that `fit` calls, and the order in which callbacks get them."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from tfagents_lite.running import keras_callbacks

EPISODE_TAGS = ("train/return", "train/length", "train/success")


class Callback(keras.callbacks.Callback):
    """A Keras callback with the hooks that reinforcement learning adds."""

    # Those that add logs run before Keras's and the user's, and those that store them after.
    turn = 0
    # The steps between its actions, if the user chose them. Epochs are made to fit.
    every: int | None = None
    tags: Sequence[str] = ()
    info_keys: Sequence[str] = ()
    # Whether it has work left from the epoch at which an earlier `fit` was stopped.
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

    def __init__(self, parts: Any, setter: str) -> None:
        super().__init__()
        self._parts, self._setter = parts, setter
        parts.learner.optimizers.refuse_schedules(setter)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # A callback may have configured a schedule since.
        self._parts.learner.optimizers.refuse_schedules(self._setter)
        self._parts.learner.optimizers.follow(self.model.optimizer)

    on_epoch_end = on_epoch_begin


class Hooks:
    """The callbacks of one `fit`, in their turns."""

    def __init__(self, callbacks: Any, parts: Any) -> None:
        given = keras_callbacks.accepted(callbacks)
        if setters := [x for x in given if isinstance(x, keras_callbacks.RATE_SETTERS)]:
            given.append(_SharedRate(parts, type(setters[0]).__name__))
        self.all = sorted(given, key=lambda x: x.turn if isinstance(x, Callback) else 0)
        self.ours = [callback for callback in self.all if isinstance(callback, Callback)]
        self.tags = [tag for callback in self.ours for tag in callback.tags]
        self.info_keys = tuple(key for callback in self.ours for key in callback.info_keys)

    def tell(self, hook: str, *arguments: Any) -> None:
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

    def wind_up(self, hook: str, error: BaseException | None = None) -> None:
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
