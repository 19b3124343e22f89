"""A dataset's file: an `.npz` of its arrays, with a JSON header that says how they nest."""

import functools
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite.errors import FormatError, NotFoundError, SettingsError, StorageError
from tfagents_lite.experience import tables
from tfagents_lite.experience.tables import Table
from tfagents_lite.files import atomic_write, storage_errors
from tfagents_lite.spaces.description import describe, rebuild
from tfagents_lite.spaces.schema import Schema

OPTIONAL = ("probabilities", "times")
# Format 2 adds `extras`, and 3 `probabilities`, `times` and a schema. A dataset is written in the
# oldest format that holds it.
FORMAT_VERSION = 3
SPACES = ("observation_space", "action_space")
_DAMAGE = (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)
_KINDS: dict[str, Any] = {"table": Table, "dict": dict, "tuple": lambda x: tuple(dict(x).values())}


def _require_npz(path: Path) -> None:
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
    _require_npz(path)
    _refuse_foreign(path)
    arrays: dict[str, Any] = {}

    @tables.once
    def stored(column: np.ndarray) -> str:
        arrays[name := str(len(arrays))] = column
        return name

    def outline(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return stored(column)
        pairs = column.items() if isinstance(column, dict) else enumerate(column)
        parts = [[_key_to_json(key), outline(part)] for key, part in pairs]
        return [type(column).__name__.lower(), parts]

    given = {name: x for name, x in values.items() if x is not None}
    if not given["extras"]:
        del given["extras"]
    newest = bool(given.keys() & {"schema", *OPTIONAL})
    # These lie outside "columns", where a reader of an older format does not look.
    notes, roles = {}, given.pop("roles", {})
    if "contexts" in given:
        notes["contexts"] = stored(given.pop("contexts"))
    if "schema" in given:
        notes |= {"schema": given.pop("schema").describe(), "roles": dict(roles)}
    header = {
        "format_version": FORMAT_VERSION if newest else 2 if "extras" in given else 1,
        **notes,
        "columns": {name: outline(x) for name, x in given.items() if name not in SPACES},
        "spaces": {
            name: describe(x, ordered=name == "action_space")
            for name, x in given.items()
            if name in SPACES
        },
    }
    with atomic_write(path) as file:
        np.savez(file, header=json.dumps(header), **arrays)
    return path


def read(path: Path) -> dict[str, Any]:
    """The fields of a `Dataset`."""
    array = functools.cache(lambda name: arrays[name])

    def column(outline: Any) -> Any:
        if isinstance(outline, str):
            return array(outline)
        return _KINDS[outline[0]]([(_key_from_json(key), column(part)) for key, part in outline[1]])

    if not path.is_file():
        raise NotFoundError(f"There is no dataset at {path}.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            header = json.loads(str(arrays["header"]))
            if header["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer version of tfagents_lite made it")
            found = {name: column(outline) for name, outline in header["columns"].items()}
            if "contexts" in header:
                found["contexts"] = array(header["contexts"])
            if "schema" in header:
                found |= {"schema": Schema.rebuild(header["schema"]), "roles": {**header["roles"]}}
            for name in found.keys() & {"times", "contexts"}:
                if found[name].shape != (len(found["rewards"]),):
                    raise ValueError(f"its {name} are not one for each step")
            return found | {name: rebuild(space) for name, space in header["spaces"].items()}
    except _DAMAGE as error:
        raise FormatError(f"{path} is not a whole file from Dataset.save: {error}.") from None
