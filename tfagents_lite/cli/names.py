"""Envs and datasets as the command line names them. It must not import TensorFlow at its top."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.cli.tables import is_table, read_table
from tfagents_lite.errors import EnvError, SettingsError, StorageError
from tfagents_lite.files import atomic_write, storage_errors

# The name and the fingerprint of the data that a run last trained on.
_FINGERPRINT = ".data"


def imports_code(name: str) -> bool:
    """Whether the name of an env is a module's or a file's, and no registered id."""
    return ":" in name or name.strip().endswith(".py")


def _import_file(path: Path) -> ModuleType:
    import cloudpickle

    if not path.is_file():
        raise EnvError(f"There is no file {path}.")
    name = f"tfagents_lite_env_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # As for a script.
    spec.loader.exec_module(module)
    # Other processes cannot import it by that name.
    cloudpickle.register_pickle_by_value(module)
    return module


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise EnvError(f"Cannot import {name!r}: {error}.") from None


def resolve_wrappers(given: Any, trusted: bool) -> list[Any]:
    """The wrappers, with each `module:Name` imported if the command line itself named it."""
    from tfagents_lite.envs.wrappers import checked_wrappers

    wrappers = checked_wrappers(given)
    for wrapper in wrappers:
        if wrapper.is_own and trusted:
            wrapper.make = resolve_env(wrapper["wrapper"])
    return wrappers


def resolve_env(name: str) -> Any:
    """An id as it is, or the class or function of `package.module:Name` or `file.py:Name`."""
    import gymnasium

    if not imports_code(name):
        return name.strip()
    source, _, attribute = (part.strip() for part in name.rpartition(":"))
    if not source or not attribute:
        raise EnvError(f"Name the env's class or function too, as in {name.strip(' :')}:MyEnv.")
    module = (
        _import_file(Path(source).expanduser())
        if source.endswith(".py")
        else _import_module(source)
    )
    if hasattr(module, attribute):
        return getattr(module, attribute)
    if attribute in gymnasium.registry:
        return attribute
    defined = [
        k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
    ]
    raise EnvError(f"{source} has no {attribute!r}. It defines: {', '.join(defined) or 'nothing'}.")


def _is_file(name: str) -> bool:
    if name.lower().endswith(".npz") or is_table(name):
        return True
    if not re.fullmatch(r"[\w/-]+-v\d+", name):
        raise SettingsError(
            f"{name} is neither an .npz file nor a Minari id such as shop/rule-v0. A table's name "
            "must end in .csv, .tsv or .parquet."
        )
    return False


def absolute_name(name: str) -> str:
    """A file's absolute path, or a Minari id as it is."""
    return str(Path(name).expanduser().resolve()) if _is_file(name) else name


def read_data(
    name: str, observation_keys: Sequence[Any] | None, columns: Mapping[str, Any]
) -> "tfl.Dataset":
    if is_table(name):
        return read_table(name, columns)
    return (
        tfl.Dataset.load(Path(name).expanduser())
        if _is_file(name)
        else tfl.Dataset.from_minari(name, observation_keys=observation_keys)
    )


def require_new_data(name: str) -> None:
    from tfagents_lite.experience import minari

    if is_table(name):
        raise SettingsError(f"record cannot write the table {name}. End the name in .npz.")
    if not _is_file(name):
        minari.require_free(name)
    elif Path(name).expanduser().exists():
        raise StorageError(f"{name} exists, and record never overwrites. Choose another --out.")


def write_data(dataset: "tfl.Dataset", name: str) -> None:
    dataset.save(Path(name).expanduser()) if _is_file(name) else dataset.to_minari(name)


def data_has_changed(folder: Path, name: str, fingerprint: str) -> bool:
    """Whether the data under this name differs from what the runs in `folder` last used."""
    path = folder / _FINGERPRINT
    with storage_errors(path):
        known = path.read_text("utf-8", "replace") if path.is_file() else ""
    known_fingerprint, _, known_name = known.partition(" ")
    return known_name == absolute_name(name) and known_fingerprint != fingerprint


def note_data_use(folder: Path, name: str, fingerprint: str) -> None:
    with atomic_write(folder / _FINGERPRINT) as file:
        file.write(f"{fingerprint} {absolute_name(name)}".encode(errors="replace"))
