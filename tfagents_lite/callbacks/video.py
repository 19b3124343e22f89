"""Recording episodes during training."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from tfagents_lite.callbacks.periodic import Logs, Periodic
from tfagents_lite.callbacks.tensorboard import TensorBoard
from tfagents_lite.envs.batch import StoppedError
from tfagents_lite.errors import SettingsError
from tfagents_lite.files import atomic_write, storage_errors
from tfagents_lite.reporting.progress import EpisodeProgress
from tfagents_lite.running.recording import Recorder, to_gif
from tfagents_lite.values import whole_number

_VIDEOS_PER_RUN = 5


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

    turn = -1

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
        return cast(Recorder, self._recorder)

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
