"""Callbacks that write the agent to disk."""

import contextlib
import os
import time
import warnings
from pathlib import Path
from typing import Literal

import numpy as np

from tfagents_lite.callbacks.periodic import Logs, Periodic
from tfagents_lite.callbacks.scoring import Evaluate
from tfagents_lite.checkpoints.archive import Archive, DamagedError, checkpoint_name, checkpoints_in
from tfagents_lite.envs.playing import StoppedError
from tfagents_lite.errors import FormatError, SettingsError, StorageError
from tfagents_lite.files import lock_folder, partials_in, storage_errors
from tfagents_lite.running.hooks import Stage
from tfagents_lite.values import whole_number

_MIN_SECONDS = 30.0
_MAX_SHARE_OF_TIME = 0.02


class Checkpoint(Periodic):
    """Save the agent now and then, and when `fit` ends. `tfl.load(directory)` takes the newest.

    It also saves when an exception ends `fit`, unless the agent has diverged.

    Args:
        directory: Where to write. One that holds another run's checkpoints is refused.
        every: Steps between saves. By default it goes by time: every 30 seconds, or less
            often if saving would take over 2% of the run.
        keep: How many checkpoints to keep. Two leave one to fall back on.
        replay: Whether to include the replay. Without it a run cannot resume exactly.
    """

    stage = Stage.SAVE

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every: int | None = None,
        keep: int = 2,
        replay: bool = True,
    ) -> None:
        super().__init__(every)
        self.directory, self.keep, self.replay = Path(directory), whole_number("keep", keep), replay
        self._held = contextlib.ExitStack()
        self._next_time, self._saved = 0.0, -1

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        self._held.enter_context(lock_folder(self.directory))
        self._next_time, self._saved = time.monotonic() + _MIN_SECONDS, -1
        for steps, path in checkpoints_in(self.directory):
            if steps:  # A start that failed at its first step should not block the next.
                self._require_replaceable(steps, path)
        with storage_errors(self.directory):
            for draft in filter(Path.is_file, partials_in(self.directory)):
                draft.unlink(missing_ok=True)

    def _is_own(self, path: Path) -> bool:
        """Whether a file holds an earlier state of this agent."""
        try:
            with contextlib.closing(Archive(path)) as archive:
                return self._lineage.includes(archive.checked_manifest(), self.model.timeline_step)
        except (FormatError, OSError):
            return False

    def _require_replaceable(self, steps: int, path: Path) -> None:
        if not path.is_file() or self._is_own(path) or _is_damaged(path):
            return
        later = steps > self.model.timeline_step
        what = "a later checkpoint than this agent" if later else "a checkpoint of another run"
        raise StorageError(
            f"{self.directory} holds {what}, {path.name}. "
            "Load that one to go on, or choose another directory."
        )

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self._due(self.every) if self.every else time.monotonic() >= self._next_time:
            self.on_train_stop()

    def on_train_stop(self) -> None:
        steps, began = self.model.timeline_step, time.monotonic()
        weights = self.model.named_weights().values()
        if not all(np.isfinite(w.numpy()).all() for w in weights if w.trainable):
            warnings.warn(
                f"Step {steps:,} is not saved in {self.directory}: some weights are not finite.",
                stacklevel=2,
            )
        elif self._new_changes() or steps != self._saved:
            path = self.directory / checkpoint_name(steps)
            self._require_replaceable(steps, path)
            self.model.save(path, self.replay)
            self._saved = steps
            own = [path for _, path in checkpoints_in(self.directory) if self._is_own(path)]
            with storage_errors(self.directory):
                for path in own[self.keep :]:
                    path.unlink(missing_ok=True)
        now = time.monotonic()
        self._next_time = now + max(_MIN_SECONDS, (now - began) / _MAX_SHARE_OF_TIME)

    def on_train_error(self) -> None:
        steps = self.model.timeline_step
        path = self.directory / checkpoint_name(steps)
        changed = any(change["step"] == steps for change in self._setting_changes)
        # Keep one that was saved before the error, since it can continue the episodes in progress.
        if changed or not path.is_file() or _is_damaged(path):
            self.on_train_stop()

    def release(self) -> None:
        self._held.close()


def _is_damaged(path: Path) -> bool:
    try:
        with contextlib.closing(Archive(path)) as archive:
            archive.verify()
    except FormatError as error:
        return isinstance(error, DamagedError)  # A file of a newer format is not damaged.
    return False


class Export(Periodic):
    """Publish the policy during training, for a server that watches `base_path`.

    Args:
        base_path: As in `Agent.export`.
        every: Steps between exports. By default there is one, when `fit` ends.
        best: Publish the best policy that `Evaluate` has seen, and only when it has changed.
        keep: As in `Agent.export`.
        format: As in `Agent.export`.
    """

    stage = Stage.EXPORT

    def __init__(
        self,
        base_path: str | os.PathLike[str],
        every: int | None = None,
        best: bool = False,
        keep: int | None = None,
        format: Literal["savedmodel", "onnx", "litert"] = "savedmodel",
    ) -> None:
        super().__init__(every)
        self.base_path, self.best, self.format = base_path, best, format
        self.keep = None if keep is None else whole_number("keep", keep)
        self.path: Path | None = None
        """The newest version that this callback has published."""
        self._published: tuple[int, float | None] | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        self._scorers = [x for x in self.params["callbacks"] if isinstance(x, Evaluate)]
        if self.best and not self._scorers:
            raise SettingsError("Export(best=True) needs an Evaluate callback beside it.")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.every and self._due(self.every):
            self._publish()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._publish()

    def _publish(self) -> None:
        agent = self.model
        if self.best and not any(scorer.has_scored_best() for scorer in self._scorers):
            try:
                self._scorers[-1].rescore_best()
            except StoppedError:
                return
        best = agent.best if self.best else None
        version = (agent.timeline_step, None) if best is None else (best.steps, best.mean_return)
        if version != self._published:
            with contextlib.nullcontext() if best is None else agent.using_best():
                self.path = agent.export(self.base_path, self.format, self.keep)
            self._published = version
