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

    @property
    def mask_size(self) -> int:
        found = categories(self.space)
        return 0 if found is None else int(found[1].sum())


def wire_dtype(dtype: np.dtype) -> np.dtype:
    """An action's dtype in an export: its own, widened to one that JSON carries."""
    if dtype.kind != "f":
        return np.dtype(np.int64)
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _bounds(space: Any) -> np.ndarray:
    found = categories(space)
    low, high = (space.low, space.high) if found is None else (found[0], found[0] + found[1] - 1)
    return np.array([np.ravel(low), np.ravel(high)], np.float64)


def _declared_order(space: spaces.Space, path: paths.Path = ()) -> list[paths.Path]:
    """The discrete leaves in the order that `gymnasium.spaces.flatten` gives them."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [] if isinstance(space, spaces.Box) else [path]
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [leaf for key, part in parts for leaf in _declared_order(part, (*path, key))]


def _nested_dicts(by_path: Mapping[paths.Path, Any]) -> dict[Any, Any]:
    nest: dict[Any, Any] = {}
    for path, value in by_path.items():
        inner = nest
        for key in path[:-1]:
            inner = inner.setdefault(key, {})
        inner[path[-1]] = value
    return nest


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
        self._keys_sorted = _declared_order(space) == [x.path for x in self.discrete_parts]
        self.sorted_masks = False
        """Whether flat masks are known to follow the sorted keys, as in files without an order."""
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

    @property
    def takes_flat_masks(self) -> bool:
        """False if the declared and the sorted order differ: a flat mask could mean either."""
        return self._keys_sorted or self.sorted_masks

    def require_flat_masks(self) -> None:
        if not self.takes_flat_masks:
            declared = _declared_order(self.space)
            order = ", ".join(paths.label("action", path) for path in declared)
            example = _nested_dicts(dict.fromkeys(declared, ...))
            raise SpaceError(
                f"action_mask is flat, but the action's keys are not in sorted order ({order}), "
                "so it is unclear which flags belong to which part. Give a dict of masks, nested "
                f"as the action is: {str(example).replace('Ellipsis', '[...]')}"
            )

    def mask_pieces(self, mask: Any) -> list[Any] | None:
        """Each discrete part's flags if `mask` is nested as the action is, and else None."""
        plain = isinstance(mask, tuple) and all(map(np.isscalar, mask))
        if plain or not isinstance(mask, Mapping | tuple):
            self.require_flat_masks()
            return None
        pieces = []
        for part in self.discrete_parts:
            where = paths.label("action", part.path)
            try:
                flags = paths.follow(mask, part.path)
            except (LookupError, TypeError):
                raise SpaceError(
                    f"action_mask needs flags for each discrete part, and has none for {where}"
                ) from None
            # Gymnasium gives a MultiDiscrete's mask as one array per choice.
            own = list(flags) if isinstance(flags, tuple) else [flags]
            shape = () if isinstance(flags, tuple) else tuple(np.shape(flags))
            sizes = (math.prod(x) for x in (shape, shape[1:]) if None not in x)
            if shape and part.mask_size not in sizes:
                raise SpaceError(f"action_mask needs {part.mask_size} flags for {where}")
            pieces += own
        return pieces

    def split_mask(self, flags: np.ndarray) -> list[np.ndarray]:
        """Each discrete part's columns of a mask as the agent holds it."""
        ends = np.cumsum([part.mask_size for part in self.discrete_parts])
        return np.split(flags, ends[:-1], axis=-1)

    def nested_mask(self, flags: np.ndarray) -> dict[Any, Any]:
        """A mask as the agent holds it, as dicts by key and by a Tuple's index."""
        found = zip(self.discrete_parts, self.split_mask(flags), strict=True)
        return _nested_dicts({part.path: own for part, own in found})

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
