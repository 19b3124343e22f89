"""How a table's columns become a task's spaces: its numbers, categories and action labels."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

_TRUTHS = (("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0"))


def category_key(value: Any) -> str:
    """What a category or a label is known by, whatever its letter case and outer spaces."""
    try:
        if value is None or value is np.ma.masked or value != value:
            return ""
    except TypeError:  # pandas' NA is neither equal nor unequal to itself.
        return ""
    return (value.decode() if isinstance(value, bytes) else str(value)).strip().lower()


def codes_of(values: Sequence[Any], start: int = 0) -> dict[str, int]:
    """Each value's place, by its key and by other spellings: 3 is also 3.0, and true is yes."""
    exact = {category_key(x): code for code, x in enumerate(values, start)}
    truths = all(key in _TRUTHS[0] + _TRUTHS[1] for key in exact)
    others: dict[str, int] = {}
    for key, code in exact.items():
        if truths:
            others |= dict.fromkeys(_TRUTHS[key in _TRUTHS[1]], code)
        elif whole := re.fullmatch(r"(-?\d{1,18})(\.0+)?", key):
            others |= dict.fromkeys((f"{int(whole[1])}", f"{int(whole[1])}.0"), code)
    return others | exact


@dataclasses.dataclass(frozen=True)
class Numbers:
    """An observed column of numbers, in which `fill` stands for a blank.

    If it is `flagged`, a second number beside each says whether it was blank.
    """

    name: str
    fill: float
    flagged: bool = False
    wide: bool = False
    """Whether it is held in float64, since float32 would blur it."""

    @property
    def space(self) -> spaces.Box:
        dtype = np.float64 if self.wide else np.float32
        return spaces.Box(-np.inf, np.inf, (1 + self.flagged,), dtype)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """From floats with NaN for a blank."""
        blank = np.isnan(values)
        columns = [np.where(blank, self.fill, values), blank][: 1 + self.flagged]
        return np.stack(columns, axis=1, dtype=self.space.dtype)

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        return np.where(encoded[:, 1] > 0, np.nan, encoded[:, 0]) if self.flagged else encoded[:, 0]


@dataclasses.dataclass(frozen=True)
class Categories:
    """An observed column of text or booleans. Code 0 is a blank, and code 1 is `values[0]`."""

    name: str
    values: tuple[str, ...]

    @property
    def space(self) -> spaces.Discrete:
        return spaces.Discrete(len(self.values) + 1)

    @functools.cached_property
    def codes(self) -> dict[str, int]:
        """By `category_key`."""
        return codes_of(self.values, 1)

    def encode(self, values: Any) -> np.ndarray:
        """An unseen category counts as a blank."""
        return np.array([self.codes.get(category_key(x), 0) for x in values], np.int32)

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        return np.array([None, *self.values], object)[encoded]


@dataclasses.dataclass(frozen=True)
class ActionColumn:
    """With `labels`, which are all of one type, the action is an index into them.

    Without, the column's number is the action itself.
    """

    name: str
    labels: tuple[str | bool | int | float, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Schema:
    """The observation is a Dict by column name. So is an action of several columns."""

    observation: tuple[Numbers | Categories, ...]
    action: tuple[ActionColumn, ...]

    @property
    def observation_space(self) -> spaces.Dict:
        return spaces.Dict({column.name: column.space for column in self.observation})

    def describe(self) -> dict[str, Any]:
        """As JSON values."""
        return dict(json.loads(json.dumps(dataclasses.asdict(self))))

    @classmethod
    def rebuild(cls, description: Any) -> "Schema":
        """Raises `LookupError`, `TypeError` or `ValueError` if the description is damaged."""
        observation = [
            Categories(x["name"], _distinct(x["values"], str)) if "values" in x else Numbers(**x)
            for x in description["observation"]
        ]
        action = [
            ActionColumn(x["name"], x["labels"] and _distinct(x["labels"], str, bool, int, float))
            for x in description["action"]
        ]
        for x in observation:
            if isinstance(x, Numbers) and not math.isfinite(x.fill):
                raise ValueError(f"the column {x.name!r} is filled with {x.fill}")
        return cls(tuple(observation), tuple(action))


def _distinct(values: Any, *kinds: type) -> tuple[Any, ...]:
    found = set(map(type, values))
    if not isinstance(values, list | tuple) or len(found) > 1 or not found <= {*kinds}:
        raise TypeError(f"{values!r:.60} is no list of categories or labels")
    if len(set(values)) < len(values):
        raise ValueError(f"{values!r:.60} has a value twice")
    return tuple(values)
