"""A full disk gives one error, which names the place."""

import errno
import io
import traceback
from pathlib import Path

import pytest

from tests.helpers.agents import small, train
from tfagents_lite.callbacks import Checkpoint, TensorBoard, Video
from tfagents_lite.errors import StorageError

WRITERS = {
    "tensorboard": lambda agent: train(agent, 8, TensorBoard("full")),
    "video": lambda agent: train(agent, 8, Video("full", max_steps=2)),
    "checkpoint": lambda agent: train(agent, 16, Checkpoint("full", 8), steps_per_epoch=8),
    "plot": lambda agent: agent.fit(8, verbose=0).plot("full/curve.png"),
}


def refuse():
    raise OSError(errno.ENOSPC, "No space left on device")


class FullAtWrite(io.FileIO):
    def write(self, data):
        return refuse() if self.tell() + len(data) > 100 else super().write(data)


class FullAtClose(io.FileIO):
    """As on a network drive, which reports a failed write late."""

    def close(self):
        if not self.closed:
            super().close()
            refuse()


@pytest.mark.slow_after_first
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", [FullAtWrite, FullAtClose])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_is_one_storage_error(writer, kind, monkeypatch):
    def open_on_full_disk(path, mode="r", *arguments, usual=Path.open, **options):
        if "full" in path.parts and mode in ("wb", "xb"):
            return io.BufferedWriter(kind(path, mode))
        return usual(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.raises(StorageError, match=r"Cannot write full.*No space left") as caught:
        WRITERS[writer](small("A2C"))
    printed = "".join(traceback.format_exception(caught.value))
    assert printed.count("No space left") == 1, printed
    assert not list(Path("full").glob(".partial*"))
