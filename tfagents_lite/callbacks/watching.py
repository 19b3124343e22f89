"""Callbacks that show a run: TensorBoard logs and videos."""

import json
import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.image.metadata import create_summary_metadata
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from tfagents_lite.callbacks.periodic import Logs, Periodic
from tfagents_lite.callbacks.scoring import Evaluate
from tfagents_lite.checkpoints.settings import readable
from tfagents_lite.envs.playing import StoppedError
from tfagents_lite.errors import SettingsError
from tfagents_lite.files import atomic_write, storage_errors
from tfagents_lite.running.hooks import Stage
from tfagents_lite.running.recording import Recorder, to_gif
from tfagents_lite.running.reports import EpisodeProgress
from tfagents_lite.values import printable, whole_number

_HISTOGRAMS_PER_RUN = 10
_VIDEOS_PER_RUN = 5


def _code(value: Any) -> str:
    """A Markdown code span that nothing in `value` can end."""
    text = printable(str(value)) if str(value).strip() else repr(value)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if len(fence) > 1 or text.endswith("\\") else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _folder_for(log_dir: Path, suffix: str) -> Path:
    """The first of `log_dir`, `log_dir/run-2` and so on that holds no other run's curves."""
    folder, number = log_dir, 1
    while names := [x.name for x in folder.glob("events.out.tfevents.*.tfagents_lite*")]:
        if any(name.endswith(suffix) for name in names):
            break
        number += 1
        folder = log_dir / f"run-{number}"
    return folder


class TensorBoard(Periodic):
    """Write every epoch's logs, the settings and their changes, histograms and `Video`'s GIFs.

    A resumed run continues its curves, replacing whatever was logged after its checkpoint.

    Args:
        log_dir: One folder per run. If it holds another run's curves, they stay, and this run
            writes to the subfolder `run-2`, `run-3` and so on.
        info_keys: Keys of a Gymnasium env's `info` to log, as `info/KEY`: the mean over the
            steps that had the key.
        histograms_every: Steps between weight histograms, or 0 for none. The default gives ten.
    """

    stage = Stage.LOG

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "runs",
        info_keys: Sequence[str] = (),
        histograms_every: int | None = None,
    ) -> None:
        super().__init__(histograms_every or None)
        self._unseen: set[str] = set()
        self.log_dir = Path(log_dir)
        self._histograms = histograms_every != 0
        self.info_keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        self.tags = tuple(f"info/{key}" for key in self.info_keys)
        self._writer: Any = None

    def _write(self, step: int, **content: Any) -> None:
        with storage_errors(self.log_dir):
            self._writer.write(
                Event(wall_time=time.time(), step=step, **content).SerializeToString()
            )
            self._writer.flush()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        agent, self._unseen, self._epochs = self.model, set(self.tags), 0
        evaluated = any(isinstance(x, Evaluate) for x in self.params["callbacks"])
        self._score = "eval/return" if evaluated else "train/return"
        with storage_errors(self.log_dir):
            suffix = f".tfagents_lite.{self._lineage.run_id}".rstrip(".")
            folder = _folder_for(self.log_dir, suffix)
            folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads a run's files in the order of their names.
            name = f"events.out.tfevents.{time.time():.6f}{suffix}"
            self._writer = RecordWriter((folder / name).open("xb"))
        self._write(0, file_version="brain.Event:2")
        # Tells TensorBoard to forget what an earlier process logged beyond this step.
        self._write(agent.timeline_step + 1, session_log=SessionLog(status=SessionLog.START))
        values = agent.describe() | readable(agent.get_config(redacted=True))
        for name, value in values.items():
            if not isinstance(value, bool | int | float):
                values[name] = printable(value) if isinstance(value, str) else json.dumps(value)
        trial = printable("/".join(folder.parts[-2:]))
        self._write(agent.timeline_step, summary=hparams_pb(values, trial_id=trial))
        self._write_changes([x for x in self._setting_changes if x["step"] == agent.timeline_step])

    def _write_changes(self, changes: Sequence[dict[str, Any]]) -> None:
        for change in changes:
            text = f"{_code(change['before'])} to {_code(change['after'])}"
            self._write(change["step"], summary=text_pb(f"settings/{change['setting']}", text))

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self.on_train_stop()
        self._unseen, self._epochs = self._unseen - logs.keys(), self._epochs + 1
        summary = Summary()
        if self._score in logs:  # The HParams page sorts its columns by name.
            summary.value.add(tag="episode/return", simple_value=logs[self._score])
        for tag, value in logs.items():
            if tag != "train/steps" and np.ndim(value) == 0:
                summary.value.add(tag=tag, simple_value=float(value))
        if self._histograms and self._due(max(1, self.params["last_step"] // _HISTOGRAMS_PER_RUN)):
            for name, weight in self.model.named_weights().items():
                if weight.trainable and not name.startswith(("target_", "mean")):
                    histogram = histogram_pb(f"weights/{name}_{weight.name}", np.asarray(weight))
                    summary.MergeFromString(histogram.SerializeToString())
        self._write(self.model.timeline_step, summary=summary)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._unseen and self._epochs:
            keys = ", ".join(sorted(repr(tag.removeprefix("info/")) for tag in self._unseen))
            warnings.warn(f"No step's info had {keys}, so nothing was logged for it.", stacklevel=2)

    def on_train_stop(self) -> None:
        self._write_changes(self._new_changes())

    on_train_error = on_train_stop

    def add_gif(self, tag: str, gif: bytes) -> None:
        width, height = (str(int.from_bytes(gif[at : at + 2], "little")).encode() for at in (6, 8))
        summary = Summary()
        summary.value.add(
            tag=tag,
            metadata=create_summary_metadata(None, None),
            tensor=make_tensor_proto(np.array([width, height, gif], object)),
        )
        self._write(self.model.timeline_step, summary=summary)

    def release(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with storage_errors(self.log_dir):
                writer.close()


def _write_new(folder: Path, stem: str, gif: bytes) -> None:
    """Another run's recording of the same step stays, and this one gets a numbered name."""
    path, number = folder / f"{stem}.gif", 1
    with storage_errors(folder):
        while path.exists():
            if path.is_file() and path.read_bytes() == gif:
                return
            number += 1
            path = folder / f"{stem}-{number}.gif"
    with atomic_write(path) as file:
        file.write(gif)


class Video(Periodic):
    """Record an episode as a GIF, into a folder and into any `TensorBoard` callback beside it.

    Args:
        directory: Where to write `step-N.gif`. It may be left out if TensorBoard is to show them.
        every: Steps between recordings. The default gives five.
        env: Where to play. By default a new copy of the agent's env, or a twin's original.
        max_steps: Cuts the episode.
    """

    stage = Stage.RECORD

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        every: int | None = None,
        env: Any = None,
        max_steps: int = 500,
    ) -> None:
        super().__init__(every)
        self.directory = None if directory is None else Path(directory)
        self.env, self.max_steps = env, whole_number("max_steps", max_steps)
        self._recorder: Recorder | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        self._boards = [x for x in self.params["callbacks"] if isinstance(x, TensorBoard)]
        if self.directory is None and not self._boards:
            raise SettingsError("Video needs a directory, or a TensorBoard callback beside it.")
        self._open()

    def _open(self) -> Recorder:
        self.release()
        self._recorder = self.model.recorder(self.env)
        return self._recorder

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self._due(max(1, self.params["last_step"] // _VIDEOS_PER_RUN)):
            return
        agent = self.model
        outdated = any([self._new_changes(), self._envs_changed()])
        recorder = self._open() if outdated or self._recorder is None else self._recorder
        try:
            gif = to_gif(self._frames(recorder), recorder.fps)
        except StoppedError:
            return
        for board in self._boards:
            board.add_gif("eval/episode", gif)
        if self.directory is not None:
            _write_new(self.directory, f"step-{agent.timeline_step:012d}", gif)

    def _frames(self, recorder: Recorder) -> Iterator[Any]:
        agent, progress = self.model, EpisodeProgress("recording", 1, self.params["report"])
        frames = recorder.frames(1, agent.seed, self.max_steps)
        for steps, frame in enumerate(frames):
            if agent.stop_training:
                raise StoppedError
            progress(0, steps)
            yield frame

    def release(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.close()
