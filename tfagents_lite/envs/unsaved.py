"""Stored `env_kwargs` with values that could not be stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfagents_lite.errors import SettingsError

# The key under which an `Unsaved` stands for all the kwargs.
ALL = "*"


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands in for a value that could not be stored."""

    reason: str


def require_saved(kwargs: Mapping[str, Any]) -> None:
    """Refuse to make an env from kwargs with gaps, since that would be another task."""
    lost = {key: value.reason for key, value in kwargs.items() if isinstance(value, Unsaved)}
    if ALL in lost:
        raise SettingsError(
            f"Training's env_kwargs could not be stored ({lost[ALL]}). Pass all env_kwargs again."
        )
    if lost:
        causes = ", ".join(f"{key!r} ({reason})" for key, reason in lost.items())
        example = ", ".join(f"{key!r}: ..." for key in lost)
        raise SettingsError(
            f"Of training's env_kwargs, {causes} could not be stored. "
            f"Pass env_kwargs again, as in env_kwargs={{{example}}}."
        )


def fill_in(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with the kwargs that a user has passed again."""
    return {key: value for key, value in stored.items() if key != ALL} | dict(given)
