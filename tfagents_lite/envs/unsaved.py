"""Gaps in stored arguments, where a value could not or must not be stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfagents_lite.errors import SettingsError

# The key under which an `Unsaved` stands for all the kwargs.
ALL = "*"


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands in for a value that was not stored."""

    reason: str

    def __repr__(self) -> str:
        return {SECRET: "<secret>", TEXT: "<text>"}.get(self, "<custom>")


SECRET = Unsaved("it is a secret")
TEXT = Unsaved("an export holds no text of your own")


def gaps(arguments: Mapping[Any, Any]) -> dict[tuple[Any, ...], Unsaved]:
    """Each gap, by the keys that lead to it through nested dicts."""
    found: dict[tuple[Any, ...], Unsaved] = {}
    for key, value in arguments.items():
        if isinstance(value, Unsaved):
            found[key,] = value
        elif isinstance(value, dict):
            found |= {(key, *path): gap for path, gap in gaps(value).items()}
    return found


def _example(arguments: Mapping[Any, Any]) -> str:
    """The gaps alone, as a dict to type."""
    keys = dict.fromkeys(path[0] for path in gaps(arguments))
    inner = {k: _example(arguments[k]) if isinstance(arguments[k], dict) else "..." for k in keys}
    return "{" + ", ".join(f"{key!r}: {text}" for key, text in inner.items()) + "}"


def describe_gaps(arguments: Mapping[Any, Any]) -> str:
    names = {".".join(map(str, path)): gap for path, gap in gaps(arguments).items()}
    return ", ".join(f"{name!r} ({gap.reason})" for name, gap in names.items())


def require_saved(arguments: Mapping[str, Any], setting: str = "env_kwargs") -> None:
    """Refuse to make an env from arguments with gaps, since that would be another task."""
    if isinstance(lost := arguments.get(ALL), Unsaved):
        raise SettingsError(
            f"Training's {setting} could not be stored ({lost.reason}). Pass all {setting} again."
        )
    if causes := describe_gaps(arguments):
        raise SettingsError(
            f"Of training's {setting}, {causes} could not be stored. "
            f"Pass {setting} again, as in {setting}={_example(arguments)}."
        )


def fill_in(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with the arguments that a user has passed again. A dict with gaps is merged."""
    filled = {key: value for key, value in stored.items() if key != ALL}
    for key, value in given.items():
        old = filled.get(key)
        merge = isinstance(old, dict) and isinstance(value, dict) and gaps(old)
        filled[key] = fill_in(filled[key], value) if merge else value
    return filled


def only_fills_gaps(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether `given` holds some of the values that `stored` lacks, and nothing else."""
    return bool(given) and all(
        isinstance(old := stored.get(key), Unsaved)
        or (isinstance(old, dict) and isinstance(value, dict) and only_fills_gaps(old, value))
        for key, value in given.items()
    )
