"""Datasets as the command line names them: an `.npz` file, or a Minari id."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.datasets import minari
from tfagents_lite.errors import SettingsError, StorageError
from tfagents_lite.files import atomic_write, storage_errors

# The name and the fingerprint of the data that a run last trained on.
_FINGERPRINT = ".data"


def _is_file(name: str) -> bool:
    if name.lower().endswith(".npz"):
        return True
    if not re.fullmatch(r"[\w/-]+-v\d+", name):
        raise SettingsError(
            f"{name} is neither an .npz file nor a Minari id such as shop/rule-v0. For a table, "
            "use tfl.Dataset.from_arrays(...).save('log.npz')."
        )
    return False


def lasting_name(name: str) -> str:
    """One that also holds in another working folder."""
    return str(Path(name).expanduser().resolve()) if _is_file(name) else name


def read(name: str, observation_keys: Sequence[Any] | None) -> "tfl.Dataset":
    return (
        tfl.Dataset.load(Path(name).expanduser())
        if _is_file(name)
        else tfl.Dataset.from_minari(name, observation_keys=observation_keys)
    )


def require_free(name: str) -> None:
    if not _is_file(name):
        minari.require_free(name)
    elif Path(name).expanduser().exists():
        raise StorageError(f"{name} exists, and record never overwrites. Choose another --out.")


def write(dataset: "tfl.Dataset", name: str) -> None:
    dataset.save(Path(name).expanduser()) if _is_file(name) else dataset.to_minari(name)


def has_changed(folder: Path, name: str, fingerprint: str) -> bool:
    """Whether the data under this name differs from what the runs in `folder` last used."""
    path = folder / _FINGERPRINT
    with storage_errors(path):
        known = path.read_text("utf-8", "replace") if path.is_file() else ""
    known_fingerprint, _, known_name = known.partition(" ")
    return known_name == lasting_name(name) and known_fingerprint != fingerprint


def note_use(folder: Path, name: str, fingerprint: str) -> None:
    with atomic_write(folder / _FINGERPRINT) as file:
        file.write(f"{fingerprint} {lasting_name(name)}".encode(errors="replace"))
