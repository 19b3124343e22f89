"""How a table's columns become a task's spaces: its numbers, categories and action labels."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces


def category_key(value: Any) -> str:
    """What a category or a label is known by, whatever its letter case and outer spaces."""
    return "" if value is None or value != value else str(value).strip().lower()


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

    def encode(self, values: Any) -> np.ndarray:
        """An unseen category counts as a blank."""
        codes = {category_key(x): code for code, x in enumerate(self.values, 1)}
        return np.array([codes.get(category_key(x), 0) for x in values], np.int32)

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
        return dataclasses.asdict(self)

    @classmethod
    def rebuild(cls, description: Any) -> "Schema":
        observation = [
            Categories(x["name"], tuple(x["values"])) if "values" in x else Numbers(**x)
            for x in description["observation"]
        ]
        action = [
            ActionColumn(x["name"], x["labels"] and tuple(x["labels"]))
            for x in description["action"]
        ]
        return cls(tuple(observation), tuple(action))
