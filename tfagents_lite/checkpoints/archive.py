"""The checkpoint file: an uncompressed zip of `manifest.json` and one `.npy` per array."""

import contextlib
import json
import math
import re
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pydantic

from tfagents_lite.checkpoints import upgrade
from tfagents_lite.envs.identity import Identity
from tfagents_lite.errors import FormatError, NotFoundError
from tfagents_lite.files import atomic_write
from tfagents_lite.state import LazyArray, StateDict, as_array

FORMAT = "tfagents_lite.checkpoint"
# Format 2 adds a table's schema, a game's agents, and teams. Any other is written as format 1.
VERSION = 2
_MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)\.tfl")


class BestScore(pydantic.BaseModel):
    mean_return: float
    steps: int
    mean_cost: float | None = None


class Manifest(pydantic.BaseModel):
    """A field with a default is one that older checkpoints lack."""

    agent: str
    versions: dict[str, str]
    seed: pydantic.NonNegativeInt
    steps: pydantic.NonNegativeInt
    env_id: str | None
    env_name: str | None
    task: dict[str, Any]
    settings: dict[str, Any]
    requested: int
    preset_steps: int | None
    draws: int
    diverged: bool
    replay: bool
    best: BestScore | None
    env_title: str | None = None
    env_identity: Identity | None = None
    env_attributes: dict[str, list[Any]] = {}
    """What `set_attr` has set, as `to_json` gives it."""
    env_changes: list[str] = []
    """The names of what else `agent.envs` has done, which could not be stored."""
    lineage: dict[str, int] = {}
    unscored_step: int | None = None
    setting_changes: list[dict[str, Any]] = []
    trainable: dict[str, bool] = {}
    without_weight_decay: list[str] = []
    assigned_rates: list[str] = []
    """The optimizers whose rate was set by hand beside a schedule."""


class DamagedError(FormatError):
    """A checkpoint is truncated or corrupt, so an older one is worth trying."""


def _write_array(entry: IO[bytes], array: np.ndarray | LazyArray) -> None:
    if isinstance(array, np.ndarray):
        np.lib.format.write_array(entry, array, allow_pickle=False)
        return
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(entry, header)
    for _, block in array.blocks():
        entry.write(block.tobytes())


def write_checkpoint(path: Path, manifest: Manifest, state: StateDict) -> None:
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in state.items():
            array = value if isinstance(value, LazyArray) else as_array(value)
            large = math.prod(array.shape) * array.dtype.itemsize > 2**30
            with archive.open(f"{name}.npy", "w", force_zip64=large) as entry:
                _write_array(entry, array)
        version = VERSION if manifest.task.keys() & {"schema", "group", "members"} else 1
        whole = {"format": FORMAT, "format_version": version, **manifest.model_dump()}
        archive.writestr(_MANIFEST, json.dumps(whole | {"arrays": list(state)}, indent=1))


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

    def checked_manifest(self) -> Manifest:
        try:
            return upgrade.manifest(Manifest.model_validate(self.manifest))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise DamagedError(
                f"{self.path} is corrupt: its manifest's {first['loc'][0]}: {first['msg'].lower()}."
            ) from None

    def state(self) -> StateDict:
        """Every array, unread until it is used."""
        with self._reading():
            return {name: self._rows(f"{name}.npy") for name in self.names}

    def _rows(self, name: str) -> LazyArray:
        with self._zip.open(name) as entry:
            np.lib.format.read_magic(entry)
            shape, transposed, dtype = np.lib.format.read_array_header_1_0(entry)
            start = entry.tell()
        if dtype.hasobject:
            raise ValueError(f"{name} holds Python objects, which would need allow_pickle")
        if start + math.prod(shape) * dtype.itemsize != self._zip.getinfo(name).file_size:
            raise ValueError(f"{name} is not as long as its header says")

        def read(rows: int) -> Iterator[np.ndarray]:
            with self._reading(), self._zip.open(name) as entry:
                entry.read(start)
                if transposed:
                    yield np.frombuffer(entry.read(), dtype).reshape(shape[::-1]).T
                while content := entry.read(rows * math.prod(shape[1:]) * dtype.itemsize):
                    yield np.frombuffer(content, dtype).reshape(-1, *shape[1:])

        return LazyArray(shape, dtype, read)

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


class Lineage:
    """Which runs an agent descends from, so that it can tell its own files from another run's.

    Building or loading an agent starts a branch. `ancestors` has the step where each one ended.
    """

    def __init__(self, ancestors: Mapping[str, int] | None = None) -> None:
        self._ancestors, self._branch = dict(ancestors or {}), uuid.uuid4().hex[:12]

    def at(self, step: int) -> dict[str, int]:
        """The lineage to store at `step`. A loaded agent adds its branch once it has trained."""
        trained = step > max(self._ancestors.values(), default=-1)
        return self._ancestors | ({self._branch: step} if trained else {})

    def includes(self, manifest: Manifest, step: int) -> bool:
        """Whether a checkpoint holds an earlier state of the agent, which is now at `step`."""
        mine = self.at(step)
        return all(end <= mine.get(branch, -1) for branch, end in manifest.lineage.items())

    @property
    def run_id(self) -> str:
        """An id shared by all agents that descend from one. Empty if the first had no lineage."""
        first = next(iter(self._ancestors), self._branch)
        return "" if first.startswith(upgrade.INFERRED) else first
