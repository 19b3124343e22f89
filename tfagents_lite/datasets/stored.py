"""A dataset's file: an `.npz` of its arrays, with a JSON header that says how they nest."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite.datasets.columns import Table
from tfagents_lite.errors import FormatError, NotFoundError, SettingsError, StorageError
from tfagents_lite.files import atomic_write, storage_errors
from tfagents_lite.spaces.description import describe, rebuild

FORMAT_VERSION = 1
_SPACES = ("observation_space", "action_space")
_DAMAGE = (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)
_KINDS: dict[str, Any] = {"table": Table, "dict": dict, "tuple": lambda x: tuple(dict(x).values())}


def require_name(path: Path) -> None:
    if path.suffix.lower() != ".npz":
        raise SettingsError(f"Cannot write a dataset to {path.name}: end the name in .npz.")


def _refuse_foreign(path: Path) -> None:
    """An `.npz` of the user's own is often where the dataset's arrays came from."""
    with storage_errors(path):
        if not (path.is_file() and path.stat().st_size):
            return
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                json.loads(str(arrays["header"]))["columns"]
        except _DAMAGE:
            raise StorageError(
                f"{path} exists and is not from Dataset.save, so it is left alone. "
                "Choose another name, or remove it."
            ) from None


def _key_to_json(key: Any) -> Any:
    if isinstance(key, tuple):
        return list(map(_key_to_json, key))
    key = key.item() if isinstance(key, np.number | np.bool_) else key
    return key if isinstance(key, str | int | float | None) else str(key)


def _key_from_json(key: Any) -> Any:
    return tuple(map(_key_from_json, key)) if isinstance(key, list) else key


def write(values: Mapping[str, Any], path: Path) -> Path:
    require_name(path)
    _refuse_foreign(path)
    arrays: dict[str, Any] = {}

    def outline(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            arrays[name := str(len(arrays))] = column
            return name
        pairs = column.items() if isinstance(column, dict) else enumerate(column)
        parts = [[_key_to_json(key), outline(part)] for key, part in pairs]
        return [type(column).__name__.lower(), parts]

    given = {name: x for name, x in values.items() if x is not None}
    header = {
        "format_version": FORMAT_VERSION,
        "columns": {name: outline(x) for name, x in given.items() if name not in _SPACES},
        "spaces": {
            name: describe(x, ordered=name == "action_space")
            for name, x in given.items()
            if name in _SPACES
        },
    }
    with atomic_write(path) as file:
        np.savez(file, header=json.dumps(header), **arrays)
    return path


def read(path: Path) -> dict[str, Any]:
    """The arguments of `Dataset.from_arrays`."""

    def column(outline: Any) -> Any:
        if isinstance(outline, str):
            return arrays[outline]
        return _KINDS[outline[0]]([(_key_from_json(key), column(part)) for key, part in outline[1]])

    if not path.is_file():
        raise NotFoundError(f"There is no dataset at {path}.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            header = json.loads(str(arrays["header"]))
            if header["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer version of tfagents_lite made it")
            found = {name: column(outline) for name, outline in header["columns"].items()}
            return found | {name: rebuild(space) for name, space in header["spaces"].items()}
    except _DAMAGE as error:
        raise FormatError(f"{path} is not a whole file from Dataset.save: {error}.") from None
