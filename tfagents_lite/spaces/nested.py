"""A Dict or Tuple action as one row of numbers: first the discrete parts, then the Boxes."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import SpaceError
from tfagents_lite.spaces import paths
from tfagents_lite.spaces.description import categories


class Part(NamedTuple):
    """A leaf of the action: its name in an export, and its columns in the row."""

    name: str
    path: paths.Path
    space: Any
    columns: slice

    @property
    def wire_dtype(self) -> np.dtype:
        return wire_dtype(np.dtype(self.space.dtype))


def wire_dtype(dtype: np.dtype) -> np.dtype:
    """An action's dtype in an export: its own, widened to one that JSON carries."""
    if dtype.kind != "f":
        return np.dtype(np.int64)
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _bounds(space: Any) -> np.ndarray:
    found = categories(space)
    low, high = (space.low, space.high) if found is None else (found[0], found[0] + found[1] - 1)
    return np.array([np.ravel(low), np.ravel(high)], np.float64)


class Nesting:
    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        found = sorted(paths.leaves(space, "action"), key=lambda x: isinstance(x[1], spaces.Box))
        sizes = [math.prod(leaf.shape or ()) for _, leaf in found]
        if not (sizes and all(sizes)):
            raise SpaceError(f"The action space {space} is empty, or has an empty part.")
        names = paths.identifiers([("action", *path) for path, _ in found])
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self.parts = [
            Part(name, *leaf, slice(*span))
            for name, leaf, span in zip(names, found, spans, strict=True)
        ]
        self.discrete_parts = [x for x in self.parts if not isinstance(x.space, spaces.Box)]
        count = sum(sizes[: len(self.discrete_parts)])
        low, high = np.concatenate([_bounds(part.space) for part in self.parts], axis=1)
        dtype = self._float_dtype()
        self.choices = self.levels = None
        """The discrete parts as one MultiDiscrete, and the others as one Box, if there are any."""
        if count:
            first, last = (x[:count].astype(np.int64) for x in (low, high))
            self.choices = spaces.MultiDiscrete(last - first + 1, start=first)
        if count < len(low):
            self.levels = spaces.Box(
                low[count:].astype(dtype), high[count:].astype(dtype), None, dtype
            )
        self.flat: spaces.Space = (
            self.choices
            if self.choices is not None and self.levels is None
            else spaces.Box(low.astype(dtype), high.astype(dtype), None, dtype)
        )

    def _float_dtype(self) -> Any:
        """One that holds every part exactly."""
        wide = any(part.space.dtype == np.float64 for part in self.parts)
        for part in (x for x in self.parts if x.space.dtype.kind != "f"):
            largest = np.abs(_bounds(part.space)).max()
            if largest >= 2**53:
                where = paths.label("action", part.path)
                raise SpaceError(f"{where} has integers beyond 2**53: {part.space}. Narrow it.")
            wide |= largest > 2**24
        return np.float64 if wide else np.float32

    def nest(self, named: Mapping[str, Any]) -> Any:
        by_path = {part.path: named[part.name] for part in self.parts}
        return paths.nest(self.space, by_path.__getitem__)

    def member(self, row: np.ndarray) -> Any:
        def value(part: Part) -> Any:
            values = row[part.columns].reshape(part.space.shape)
            if isinstance(part.space, spaces.Discrete):
                return int(values)
            whole = part.space.dtype.kind != "f"
            return np.array(np.rint(values) if whole else values, part.space.dtype)

        return self.nest({part.name: value(part) for part in self.parts})

    def row(self, action: Any) -> np.ndarray:
        """Undo `member`. A part that is missing or misshapen becomes NaN."""
        row = np.full(self.parts[-1].columns.stop, np.nan)
        for part in self.parts:
            try:
                row[part.columns] = np.reshape(
                    paths.follow(action, part.path), len(row[part.columns])
                )
            except (LookupError, TypeError, ValueError):
                continue
        return row

    def join(self, named: Mapping[str, np.ndarray]) -> np.ndarray:
        """A batch of each part, by name, as rows."""
        tables = [named[x.name].reshape(-1, math.prod(x.space.shape)) for x in self.parts]
        return np.concatenate(tables, axis=1).astype(self.flat.dtype)
