"""Numbered version folders, which appear and disappear only whole."""

import contextlib
import errno
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from tfagents_lite.files import PARTIAL, partial_path, storage_errors, sync

MODEL_FILES = {"savedmodel": "saved_model.pb", "onnx": "model.onnx", "litert": "model.tflite"}
_ABANDONED_AFTER_SECONDS = 24 * 3600


def versions_in(base: Path) -> list[tuple[int, Path]]:
    """Whatever a server would take for a version, files and `007` included, lowest first."""
    numbered = (p for p in base.iterdir() if re.fullmatch(r"[+-]?[0-9]{1,19}", p.name))
    return sorted((int(path.name), path) for path in numbered if int(path.name) < 2**63)


@contextlib.contextmanager
def draft_in(base: Path) -> Iterator[Path]:
    """A folder that a server ignores, on the same file system as the versions."""
    draft = partial_path(base)
    try:
        with storage_errors(base):
            draft.mkdir(parents=True)
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path) -> Path:
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    while True:
        taken = [number for number, _ in versions_in(draft.parent)]
        target = draft.parent / str(max([0, *taken]) + 1)
        try:
            # Fails if another exporter got there first, since its folder is not empty.
            draft.rename(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
        else:
            sync(draft.parent)
            return target


def tidy(base: Path, keep: int | None) -> None:
    """Remove all but `keep` versions, and drafts that killed exporters left long ago."""
    folders = [path for _, path in versions_in(base) if path.is_dir()]
    for folder in folders[:-keep] if keep else []:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(partial_path(base)), ignore_errors=True)
    for draft in base.glob(f"{PARTIAL}*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(draft, ignore_errors=True)
