"""What an action space asks of a policy. A Dict or Tuple action is one flat row."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import SpaceError
from tfagents_lite.spaces.description import (
    KeyPath,
    categories,
    identifiers,
    label,
    nest_like,
    space_leaves,
    unsupported,
    value_at_path,
)

MAX_JOINT_ACTIONS = 65_536
FLOAT32_MAX = float(np.finfo(np.float32).max)


class UnfitActionsError(SpaceError):
    """A head cannot act in a space. The agent puts its own name before `need`."""

    def __init__(self, need: str) -> None:
        super().__init__(f"This head {need}")
        self.need = need


class Actions:
    """An action space, flattened.

    Inside the agent a discrete action is a zero-based index for each of `size` choices, and
    a continuous one is `size` floats in which each finite range runs from -1 to 1. A Dict or
    a Tuple is treated as its `nesting.flat`, until it reaches an env or an export.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.nesting = Nesting(space) if isinstance(space, spaces.Dict | spaces.Tuple) else None
        space = self.nesting.flat if self.nesting else space
        found = categories(space)
        if found is None and not isinstance(space, spaces.Box):
            raise unsupported(space, "action")
        self.shape: tuple[int, ...] = tuple(space.shape or ())
        self.dtype = np.dtype(space.dtype)
        self.size = math.prod(self.shape)
        self.discrete = found is not None
        self.binary = isinstance(space, spaces.MultiBinary)
        self.single = isinstance(space, spaces.Discrete)
        self.integer_box = not self.discrete and self.dtype.kind in "iu"
        if self.size == 0:
            raise SpaceError(f"The action space {space} is empty.")
        if found is not None:
            self.starts, self.counts = (part.ravel() for part in found)
            self.mask_size = int(self.counts.sum())
            self.joint_size = math.prod(self.counts.tolist())
        elif isinstance(space, spaces.Box):
            self.low, self.high = (x.astype(np.float64).ravel() for x in (space.low, space.high))
            self.bounded = self.high / 2 - self.low / 2 < FLOAT32_MAX / 2
            low, high = (np.where(self.bounded, x, 0.0) for x in (self.low, self.high))
            self.center = (low + high) / 2
            self.radius = np.where(self.bounded, (high - low) / 2, 1.0)
        self.halves: tuple[Actions, Actions] | None = None
        """The discrete parts and the continuous ones, if it has both."""
        if (
            self.nesting
            and self.nesting.discrete_part is not None
            and self.nesting.continuous_part is not None
        ):
            self.halves = Actions(self.nesting.discrete_part), Actions(self.nesting.continuous_part)

    @property
    def discrete_part(self) -> "Actions | None":
        """All that is discrete, which is what a mask is about."""
        return self.halves[0] if self.halves else self if self.discrete else None

    @property
    def continuous_part(self) -> "Actions | None":
        """All that is continuous."""
        return self.halves[1] if self.halves else None if self.discrete else self

    @property
    def network_size(self) -> int:
        """How many numbers an actor gives: one per mean, per switch or per category."""
        return self.mask_size if self.discrete and not self.binary else self.size

    @property
    def feature_size(self) -> int:
        """How many numbers a past action is to a network: one per category or per float."""
        return (self.discrete_part.mask_size if self.discrete_part else 0) + (
            self.continuous_part.size if self.continuous_part else 0
        )

    @property
    def export_dtype(self) -> np.dtype:
        """The dtype in which a policy gives its action."""
        return export_dtype(self.dtype)

    def joint_table(self) -> np.ndarray:
        """Row `j` holds the choices of joint action `j`. The first choice changes slowest."""
        return np.stack(np.unravel_index(np.arange(self.joint_size), tuple(self.counts)), axis=-1)

    def _require_one_kind(self, kind: str) -> None:
        if self.halves:
            raise UnfitActionsError(
                f"needs all parts of an action to be {kind}, but {self.space} has discrete and "
                "continuous ones. Use PPO, A2C, PGPE or IQL, which take any mix."
            )

    def require_discrete(self) -> None:
        self._require_one_kind("discrete")
        if not self.discrete:
            raise UnfitActionsError(
                f"needs discrete actions, but the action space is {self.space}. "
                "Use DDPG, TD3, SAC, XQC, IQL, A2C or PPO for continuous ones."
            )

    def require_joint(self) -> None:
        self.require_discrete()
        if self.joint_size > MAX_JOINT_ACTIONS:
            raise UnfitActionsError(
                f"keeps a Q-value per joint action, and {self.space} has "
                f"{self.joint_size:,}; the limit is {MAX_JOINT_ACTIONS:,}. "
                "Use A2C or PPO, which choose each part of an action separately."
            )

    def require_continuous(self) -> None:
        self._require_one_kind("continuous")
        if self.discrete:
            raise UnfitActionsError(
                f"needs a Box action space, not {self.space}. "
                "Use DQN, A2C or PPO for discrete actions."
            )

    def require_bounded(self) -> None:
        self.require_continuous()
        if not self.bounded.all():
            index = int(np.argmin(self.bounded))
            where = f"dimension {index} of the action space"
            for part in self.nesting.parts if self.nesting else ():
                where = label("action", part.path) if part.columns.start <= index else where
            raise UnfitActionsError(
                f"needs action bounds of finite float32 width, but {where} "
                f"has low={self.low[index]:g} and high={self.high[index]:g}. "
                "Give it real limits, or use A2C, which accepts unbounded actions."
            )

    def cast(self, values: np.ndarray) -> np.ndarray:
        """A copy of a policy's output in the space's dtype, in which no integer has wrapped."""
        if self.integer_box:
            assert isinstance(self.space, spaces.Box)
            values = np.asarray(values)
            # Python's integers, since no NumPy type holds every int64 and uint64.
            bounds = (x.astype(object) for x in (self.space.low, self.space.high))
            values = np.clip(values.astype(object), *bounds)
        return np.array(values, self.dtype)

    def given_mask(self, flags: np.ndarray) -> Any:
        """A mask as the agent holds it, in a form that a user could have given."""
        if self.nesting is None or self.nesting.takes_flat_masks:
            return flags
        return self.nesting.nested_mask(flags)

    def member(self, row: np.ndarray) -> Any:
        """One row of a policy's output, as the action space itself would hold it."""
        if self.nesting:
            return self.nesting.member(row)
        return int(row) if self.single else self.cast(row)

    def members(self, rows: np.ndarray) -> list[Any]:
        if self.single:
            return list(rows.tolist())
        # A Box holds arrays, even with no axes.
        return list(self.cast(rows) if self.shape and not self.nesting else map(self.member, rows))

    def is_member_of(self, row: np.ndarray, action: Any) -> bool:
        """Whether `action` is what `member` makes of `row`."""
        flatten = self.nesting.row if self.nesting else np.asarray
        return np.array_equal(flatten(self.member(row)), flatten(action))

    def _encode_integers(self, action: Any) -> np.ndarray | None:
        """Exact for any bounds, which float64 is not beyond 2**53. None if it lies outside them."""
        assert isinstance(self.space, spaces.Box)
        given = np.asarray(action)
        given = given if given.dtype.kind in "iu" else given.astype(np.float64)
        values, low, high = (
            x.astype(object).ravel() for x in (given, self.space.low, self.space.high)
        )
        if ((values < low) | (values > high)).any():
            return None
        return np.asarray((2 * values - low - high) / np.maximum(high - low, 1), np.float32)

    def encode_rows(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`encode` for `[rows, size]` values, and which of the rows are in the space."""
        values = values.astype(np.float64)
        if self.halves:
            parts = np.split(values, [self.halves[0].size], axis=1)
            held, inside = zip(*map(Actions.encode_rows, self.halves, parts), strict=True)
            return np.concatenate(held, axis=1, dtype=np.float32), inside[0] & inside[1]
        if self.discrete:
            index = values - self.starts
            valid = (index >= 0) & (index < self.counts) & (index == np.round(index))
            return np.where(valid, index, 0).astype(np.int32), valid.all(axis=1)
        slack = 0.0 if self.integer_box else 1e-5 * (self.radius + np.abs(self.center))
        valid = (values >= self.low - slack) & (values <= self.high + slack) & np.isfinite(values)
        scaled = np.where(valid, values - self.center, 0) / np.where(
            self.radius > 0, self.radius, 1
        )
        return scaled.astype(np.float32), valid.all(axis=1)

    def encode(self, action: Any) -> np.ndarray:
        """An env's action as the agent holds it, with shape `[size]`."""
        try:
            values = self.nesting.row(action) if self.nesting else np.asarray(action, np.float64)
            values = values.reshape(1, self.size)
        except (TypeError, ValueError):
            raise self._outside(action) from None
        if not self.integer_box:
            rows, inside = self.encode_rows(values)
            if inside[0]:
                return np.asarray(rows[0])
        elif np.isfinite(values).all() and (held := self._encode_integers(action)) is not None:
            return held
        raise self._outside(action)

    def sent_row(self, action: Any) -> np.ndarray:
        """An env's action as a policy sends it: the reverse of `member`."""
        self.encode(action)  # Refuses one that is outside the space.
        values = self.nesting.row(action) if self.nesting else action
        return np.array(values, self.export_dtype).reshape(self.shape)

    def _outside(self, action: Any) -> SpaceError:
        return SpaceError(f"The action {action!r} is not in the action space {self.space}.")


class Part(NamedTuple):
    """A leaf of the action: its name in an export, and its columns in the row."""

    name: str
    path: KeyPath
    space: Any
    columns: slice

    @property
    def export_dtype(self) -> np.dtype:
        return export_dtype(np.dtype(self.space.dtype))

    @property
    def mask_size(self) -> int:
        found = categories(self.space)
        return 0 if found is None else int(found[1].sum())


def export_dtype(dtype: np.dtype) -> np.dtype:
    """An action's dtype in an export: its own, widened to one that JSON carries."""
    if dtype.kind != "f":
        return np.dtype(np.int64)
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _bounds(space: Any) -> np.ndarray:
    found = categories(space)
    low, high = (space.low, space.high) if found is None else (found[0], found[0] + found[1] - 1)
    return np.array([np.ravel(low), np.ravel(high)], np.float64)


def _declared_order(space: spaces.Space, path: KeyPath = ()) -> list[KeyPath]:
    """The discrete leaves in the order that `gymnasium.spaces.flatten` gives them."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [] if isinstance(space, spaces.Box) else [path]
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [leaf for key, part in parts for leaf in _declared_order(part, (*path, key))]


def _nested_dicts(by_path: Mapping[KeyPath, Any]) -> dict[Any, Any]:
    nest: dict[Any, Any] = {}
    for path, value in by_path.items():
        inner = nest
        for key in path[:-1]:
            inner = inner.setdefault(key, {})
        inner[path[-1]] = value
    return nest


class Nesting:
    """How a Dict or Tuple action maps to one flat row: its discrete parts, then its Boxes."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        found = sorted(space_leaves(space, "action"), key=lambda x: isinstance(x[1], spaces.Box))
        sizes = [math.prod(leaf.shape or ()) for _, leaf in found]
        if not (sizes and all(sizes)):
            raise SpaceError(f"The action space {space} is empty, or has an empty part.")
        names = identifiers([("action", *path) for path, _ in found])
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self.parts = [
            Part(name, *leaf, slice(*span))
            for name, leaf, span in zip(names, found, spans, strict=True)
        ]
        self.discrete_leaves = [x for x in self.parts if not isinstance(x.space, spaces.Box)]
        self._keys_sorted = _declared_order(space) == [x.path for x in self.discrete_leaves]
        self.sorted_masks = False
        """Whether flat masks are known to follow the sorted keys, as in files without an order."""
        count = sum(sizes[: len(self.discrete_leaves)])
        low, high = np.concatenate([_bounds(part.space) for part in self.parts], axis=1)
        dtype = self._float_dtype()
        self.discrete_part = self.continuous_part = None
        """The discrete parts as one MultiDiscrete, and the others as one Box, if there are any."""
        if count:
            first, last = (x[:count].astype(np.int64) for x in (low, high))
            self.discrete_part = spaces.MultiDiscrete(last - first + 1, start=first)
        if count < len(low):
            self.continuous_part = spaces.Box(
                low[count:].astype(dtype), high[count:].astype(dtype), None, dtype
            )
        self.flat: spaces.Space = (
            self.discrete_part
            if self.discrete_part is not None and self.continuous_part is None
            else spaces.Box(low.astype(dtype), high.astype(dtype), None, dtype)
        )

    def _float_dtype(self) -> Any:
        """One that holds every part exactly."""
        wide = any(part.space.dtype == np.float64 for part in self.parts)
        for part in (x for x in self.parts if x.space.dtype.kind != "f"):
            largest = np.abs(_bounds(part.space)).max()
            if largest >= 2**53:
                where = label("action", part.path)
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
            order = ", ".join(label("action", path) for path in declared)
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
        for part in self.discrete_leaves:
            where = label("action", part.path)
            try:
                flags = value_at_path(mask, part.path)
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
        ends = np.cumsum([part.mask_size for part in self.discrete_leaves])
        return np.split(flags, ends[:-1], axis=-1)

    def nested_mask(self, flags: np.ndarray) -> dict[Any, Any]:
        """A mask as the agent holds it, as dicts by key and by a Tuple's index."""
        found = zip(self.discrete_leaves, self.split_mask(flags), strict=True)
        return _nested_dicts({part.path: own for part, own in found})

    def nest(self, named: Mapping[str, Any]) -> Any:
        by_path = {part.path: named[part.name] for part in self.parts}
        return nest_like(self.space, by_path.__getitem__)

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
                    value_at_path(action, part.path), len(row[part.columns])
                )
            except (LookupError, TypeError, ValueError):
                continue
        return row

    def join(self, named: Mapping[str, np.ndarray]) -> np.ndarray:
        """A batch of each part, by name, as rows."""
        tables = [named[x.name].reshape(-1, math.prod(x.space.shape)) for x in self.parts]
        return np.concatenate(tables, axis=1).astype(self.flat.dtype)
