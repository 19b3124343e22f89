"""Datasets as the command line names them: an `.npz` file, or a Minari id."""

import re
import warnings
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.cli.plan import Plan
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


def read(name: str) -> "tfl.Dataset":
    return (
        tfl.Dataset.load(Path(name).expanduser())
        if _is_file(name)
        else tfl.Dataset.from_minari(name)
    )


def require_free(name: str) -> None:
    if _is_file(name) and Path(name).expanduser().exists():
        raise StorageError(f"{name} exists, and record never overwrites. Choose another --out.")


def write(dataset: "tfl.Dataset", name: str) -> None:
    dataset.save(Path(name).expanduser()) if _is_file(name) else dataset.to_minari(name)


def note_use(run: Path, plan: Plan, dataset: "tfl.Dataset", agent: Any) -> None:
    """Warn if the data under this name is not what the run began with."""
    path, steps = run / _FINGERPRINT, agent.acting_on(dataset)[0]
    with storage_errors(path):
        known = path.read_text("utf-8", "replace") if path.is_file() else ""
    fingerprint, _, name = known.partition(" ")
    if name == plan.data and fingerprint != steps.fingerprint:
        warnings.warn(f"{name} has changed, so the run goes on with other data.", stacklevel=1)
    with atomic_write(path) as file:
        file.write(f"{steps.fingerprint} {plan.data}".encode())
