"""Atomic writes, folder locks, and paths that TensorFlow can read."""

import contextlib
import errno
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filelock

from tfagents_lite.errors import StorageError

PARTIAL = ".partial-"
_DESCRIPTORS = Path("/proc/self/fd")
_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


def sync(path: Path) -> None:
    """Force a file's contents, or a folder's list of names, onto the disk."""
    if os.name == "posix":
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def partial_path(folder: Path) -> Path:
    return folder / f"{PARTIAL}{uuid.uuid4().hex}"


def partials_in(folder: Path) -> list[Path]:
    """The unfinished files from `partial_path`, but no user's file with the same prefix."""
    found = folder.glob(f"{PARTIAL}*")
    return [x for x in found if re.fullmatch(r"[0-9a-f]{32}", x.name.removeprefix(PARTIAL))]


@contextlib.contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, StorageError):
            raise
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    draft = partial_path(path.parent)
    try:
        with storage_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            sync(path.parent)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Take a folder for one writer. The system frees it if the process dies."""
    lock = filelock.FileLock(folder / ".lock", thread_local=False)
    with storage_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise StorageError(f"Another run is writing to {folder}.") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """Another name for `folder` if TensorFlow might misread its own.

    TensorFlow takes a checkpoint's path both as a glob pattern and literally, so no escaping helps.
    """
    folder = folder.absolute()
    if re.fullmatch(r"[\w./: -]+", folder.as_posix(), re.ASCII) or os.name != "posix":
        yield folder
    elif _DESCRIPTORS.is_dir():  # This needs no writable folder with a plain name.
        handle = os.open(folder, os.O_PATH)
        try:
            yield _DESCRIPTORS / str(handle)
        finally:
            os.close(handle)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            link = Path(scratch, "link")
            link.symlink_to(folder)
            yield link


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """Raise a failed write as `OSError`. TensorFlow reports it as one of many other types."""
    try:
        yield
    except Exception as error:
        for number in _WRITE_FAILURES:
            if os.strerror(number) in f"{error} {error.__cause__ or ''}":
                raise OSError(number, os.strerror(number)) from error
        raise
