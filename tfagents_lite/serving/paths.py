"""Handing folders to TensorFlow's file functions."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")
_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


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
