"""The checkpoint file: an uncompressed zip of `manifest.json` and one `.npy` per array."""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite.errors import FormatError, NotFoundError
from tfagents_lite.files import atomic_write

FORMAT = "tfagents_lite.checkpoint"
VERSION = 1
_MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)\.tfl")


class DamagedError(FormatError):
    """A checkpoint is truncated or corrupt, so an older one is worth trying."""


def write(path: Path, manifest: dict[str, Any], arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        names = []
        for name, array in arrays:
            names.append(name)
            with archive.open(f"{name}.npy", "w", force_zip64=array.nbytes > 2**30) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
        whole = {"format": FORMAT, "format_version": VERSION, **manifest, "arrays": names}
        archive.writestr(_MANIFEST, json.dumps(whole, indent=1))


class Archive:
    """An open checkpoint. Every read is checked against the zip's CRC."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise NotFoundError(f"There is no checkpoint at {path}.")
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                begun = b"PK\x03\x04".startswith(file.read(4))
            raise DamagedError(
                f"{path} is {'truncated' if begun else 'corrupt, or not a checkpoint'}."
            )
        with self._reading():
            self._zip = zipfile.ZipFile(path)
            if _MANIFEST not in self._zip.namelist():
                raise DamagedError(f"{path} is corrupt, or not a checkpoint: it has no manifest.")
            self.manifest: dict[str, Any] = json.loads(self._zip.read(_MANIFEST))
            if self.manifest["format"] != FORMAT:
                raise FormatError(f"{path} is not a tfagents_lite checkpoint.")
            if self.manifest["format_version"] > VERSION:
                raise FormatError(
                    f"{path} has the newer format {self.manifest['format_version']}, and this "
                    f"release reads up to {VERSION}. Upgrade tfagents_lite."
                )
            self.names: list[str] = self.manifest["arrays"]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FormatError:
            raise
        except Exception as error:
            # Damage to a zip's headers surfaces as nearly any kind of exception.
            raise DamagedError(f"{self.path} is corrupt: {error}.") from error

    def __getitem__(self, name: str) -> np.ndarray:
        with self._reading(), self._zip.open(f"{name}.npy") as entry:
            array = np.lib.format.read_array(entry, allow_pickle=False)
            if entry.read(1):  # Also reaches the end, which is where the CRC is checked.
                raise ValueError(f"{name} is longer than its header says")
            return array

    def verify(self) -> None:
        with self._reading():
            if broken := self._zip.testzip():
                raise ValueError(f"{broken} fails its checksum")

    def close(self) -> None:
        self._zip.close()


def checkpoint_name(steps: int) -> str:
    return f"step-{steps:012d}.tfl"


def checkpoints_in(folder: Path) -> list[tuple[int, Path]]:
    """Each numbered checkpoint with its step count, newest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("step-*.tfl"))
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)
