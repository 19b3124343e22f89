"""One leaf of an observation: where to find it, how to store it, and what may be in it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import SpaceError
from tfagents_lite.spaces.actions import FLOAT32_MAX, Actions
from tfagents_lite.spaces.description import KeyPath, categories, label, value_at_path

MASK = "action_mask"
AGENT = "agent_id"
_EXACT_IN_FLOAT32 = 2**24
_SMALLEST_IMAGE = 5
# `RoundingWatch` checks only this many observations, so that a refusal comes early.
_SAMPLES = 256
# A range is too narrow if float32 has fewer values than this in it.
_MIN_LEVELS = 16
# Below this, what float32 loses is finer than 0.001: a simulator's noise, not a signal.
_LARGE = 1e4
# Relative differences as small as this are float64's own rounding.
_ROUNDING = 1e-14


class Field:
    """A leaf of an observation space.

    Bytes and bits are stored as uint8. The rest is float32, or float64 if it is `wide`.
    """

    def __init__(
        self, name: str, path: KeyPath, space: spaces.Space, stack: int = 1, wide: bool = False
    ) -> None:
        self.name, self.path, self.space, self.stack = name, path, space, stack
        self.label = label("observation", path)
        self.frame_shape: tuple[int, ...] = tuple(space.shape or ())
        self.shape = (stack, *self.frame_shape) if stack > 1 else self.frame_shape
        self.size = math.prod(self.shape)
        self.binary = isinstance(space, spaces.MultiBinary)
        self.categories = categories(space)
        small = self.binary or (self.categories is None and space.dtype == np.uint8)
        self.dtype = np.dtype(np.uint8 if small else np.float64 if wide else np.float32)
        self.pixels = bool(
            isinstance(space, spaces.Box)
            and space.dtype == np.uint8
            and (space.low == 0).all()
            and (space.high == 255).all()
        )
        self.watch: RoundingWatch | None = None
        if self.size == 0:
            raise SpaceError(f"{self.label} is empty: {space}.")
        if (
            self.categories
            and (abs(self.categories[0]) + self.categories[1]).max() > _EXACT_IN_FLOAT32
        ):
            raise SpaceError(f"{self.label} has categories beyond 2**24: {space}. Use a Box.")

    @property
    def image_axes(self) -> tuple[int, int] | None:
        """Which axes of `shape` are height and width, or None if this is no image."""
        shape = self.frame_shape
        if self.categories is not None or not (2 if self.pixels else 3) <= len(shape) <= 4:
            return None
        if len(shape) == 2:
            height = 0
        else:
            channels_first = shape[-3] < shape[-1] and shape[-3] <= shape[-2]
            height = len(shape) - (2 if channels_first else 3)
        if min(shape[height : height + 2]) < _SMALLEST_IMAGE:
            return None
        height += self.stack > 1
        return height, height + 1

    @property
    def plain(self) -> bool:
        """Whether it is a Box of numbers, and no image."""
        return not (self.categories or self.pixels or self.image_axes)

    @property
    def export_dtype(self) -> np.dtype:
        """The dtype of this field in an export.

        JSON cannot carry 16-bit floats, and a server wraps small integers before the
        graph can check their range.
        """
        declared = np.dtype(self.space.dtype)
        if self.categories is None and declared in (np.uint8, np.bool_):
            return declared
        return self.dtype if declared.kind == "f" else np.dtype(np.int64)

    def find(self, observation: Any) -> Any:
        try:
            return value_at_path(observation, self.path)
        except (KeyError, IndexError, TypeError):
            raise SpaceError(f"{self.label} is missing") from None

    def convert(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        """`value` as an array of `shape`, in which a leading -1 stands for any batch size."""
        try:
            array = np.asarray(value)
        except ValueError:
            raise SpaceError(f"{self.label} is ragged") from None
        if array.shape == shape and array.dtype == self.dtype and self.watch is None:
            return array
        if array.dtype.kind not in "fiub":
            raise SpaceError(f"{self.label} is {value!r:.60}, which is not numeric")
        if shape[:1] == (-1,):
            if array.ndim == 0 or array.size != len(array) * math.prod(shape[1:]):
                expected = ", ".join(["batch", *map(str, shape[1:])])
                raise SpaceError(f"{self.label} has shape {array.shape}, not ({expected})")
            shape = (len(array), *shape[1:])
        if array.shape != shape:
            if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
                raise SpaceError(f"{self.label} has shape {array.shape}, not {shape}")
            array = array.reshape(shape)
        if self.watch is not None and self.watch.note(array):
            self.watch = None
        if self.dtype.kind == "f":
            return array.astype(self.dtype, copy=False)
        with np.errstate(invalid="ignore"):
            converted = array.astype(np.uint8)
        if (converted != array).any():
            wrong = array[converted != array].flat[0]
            raise SpaceError(f"{self.label} holds {wrong}, which is not in {self.space}")
        return converted

    def valid(self, batch: np.ndarray) -> np.ndarray | None:
        """Which elements are finite or in range; None if this field cannot be wrong."""
        if self.categories is None:
            return np.abs(batch) <= FLOAT32_MAX if self.dtype.kind == "f" else None
        index = batch - self.categories[0]
        return (index >= 0) & (index < self.categories[1]) & (index == np.floor(index))


class MaskField(Field):
    """The legal actions: one flag for each value of each choice, in order."""

    def __init__(self, actions: Actions, in_observation: bool) -> None:
        assert actions.discrete_part is not None
        counts, self._nesting = actions.discrete_part.counts, actions.nesting
        super().__init__(MASK, (MASK,), spaces.MultiBinary(int(counts.sum())))
        self.label = MASK
        self.in_observation = in_observation
        self.counts = counts
        self.offsets = np.cumsum(counts) - counts

    def pieces(self, value: Any) -> list[Any] | None:
        """Each discrete part's flags, if `value` is nested as a Dict or Tuple action is."""
        return None if self._nesting is None else self._nesting.mask_pieces(value)

    def convert(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        batched = len(shape) == 2
        if pieces := self.pieces(value):
            flat = [np.reshape(x, (len(x), -1) if batched else -1) for x in pieces]
            return super().convert(np.concatenate(flat, axis=-1), shape)
        if len(self.counts) > 1:
            # Gymnasium gives a MultiDiscrete mask as one array per choice.
            if not batched and isinstance(value, tuple | list) and len(value) == len(self.counts):
                value = np.concatenate([np.ravel(part) for part in value])
            elif isinstance(value, np.ndarray) and value.ndim > len(shape):
                value = value.reshape(len(value), -1) if batched else value.ravel()
        return super().convert(value, shape)

    def empty_rows(self, batch: np.ndarray) -> np.ndarray:
        """Which rows leave some choice without a legal value."""
        return np.asarray(~np.maximum.reduceat(batch, self.offsets, axis=-1).all(axis=-1))


class AgentField(Field):
    """Whose observation it is, as an index into `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(AGENT, (AGENT,), spaces.Discrete(len(names)))
        self.label, self.names = AGENT, list(names)


class InfoColumn(NamedTuple):
    """A key of each step's `info` that is stored with the step, as float32s of `shape`."""

    shape: tuple[int, ...] = ()
    default: float | None = None
    """Fills the column where `info` lacks the key. Without one, that is an error."""
    needed_by: str | None = None

    def read(self, name: str, info: Mapping[str, Any] | None) -> np.ndarray:
        if name not in (info or {}) and self.default is None:
            need = f"{self.needed_by} needs" if self.needed_by else "the agent stores as a column"
            raise SpaceError(f"info has no {name!r}, which {need}")
        value = info[name] if info and name in info else np.full(self.shape, self.default)
        try:
            values = np.asarray(value)
        except ValueError:
            raise SpaceError(f"info[{name!r}] is ragged") from None
        if (
            values.dtype.kind not in "fiub"
            or not (np.abs(values, dtype=float) <= FLOAT32_MAX).all()
        ):
            raise SpaceError(f"info[{name!r}] is {value!r:.60}, which is not a finite float32")
        if values.squeeze().shape != tuple(n for n in self.shape if n != 1):
            raise SpaceError(f"info[{name!r}] has shape {values.shape}, not {self.shape}")
        return values.reshape(self.shape).astype(np.float32)


class RoundingWatch:
    """Refuses a Box that is declared as float32, if rounding to that would merge its values."""

    def __init__(self, shape: tuple[int, ...], label: str) -> None:
        self._shape, self._label, self._seen = shape, label, 0
        self._low, self._high = np.full(shape, np.inf), np.full(shape, -np.inf)
        self._rounded = np.zeros(shape, bool)

    def note(self, values: np.ndarray) -> bool:
        """Take one observation, a stack or a batch. Returns whether it has seen enough."""
        rows = values.reshape(-1, *self._shape)
        if not len(rows):
            return False
        self._seen += len(rows)
        self._low = np.minimum(self._low, rows.min(axis=0))
        self._high = np.maximum(self._high, rows.max(axis=0))
        with np.errstate(all="ignore"):
            # Not in place, since Ray hands a worker its arrays read-only.
            self._rounded = self._rounded | (rows.astype(np.float32) != rows).any(axis=0)
            if self._seen >= _SAMPLES:
                self._judge()
        return self._seen >= _SAMPLES

    def _judge(self) -> None:
        size, width = np.abs(self._high), self._high - self._low
        step = np.spacing(size.astype(np.float32))
        narrow = (width > _ROUNDING * size) & (width < _MIN_LEVELS * step)
        if (merged := narrow & self._rounded & (size >= _LARGE)).any():
            place = np.unravel_index(merged.argmax(), self._shape)
            raise SpaceError(
                f"{self._label}{list(map(int, place)) or ''} runs from {self._low[place]} to "
                f"{self._high[place]}, where its Box's float32 only has steps of {step[place]:g}. "
                "Declare that Box with dtype=np.float64"
            )


def names_as_text(names: Iterable[Any]) -> list[str]:
    return ["/".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in names]


def table_columns(table: Any) -> list[Any] | None:
    """Those of a DataFrame or a structured array, and None for anything else."""
    names = table.dtype.names if isinstance(table, np.ndarray) else getattr(table, "columns", None)
    return None if names is None else list(names)


def column_positions(wanted: Sequence[str], given: Sequence[str]) -> list[int] | None:
    """Where each name of `wanted` is in `given`, or None if the names do not match.

    Some or all of `given` may share a prefix or a suffix, as `next_stock` is matched to `stock`.
    """
    place = {name: index for index, name in enumerate(given)}
    if not len(wanted) == len(given) == len(place):
        return None
    affixes = [("", "")]
    if added := min(place.keys() - set(wanted), default=None):
        affixes = [added.partition(name)[::2] for name in wanted if name and name in added]
    for prefix, suffix in affixes:
        found = [place.get(prefix + name + suffix, place.get(name, -1)) for name in wanted]
        # Digits are no affix: x1 and x11 are two columns.
        if sorted(found) == list(range(len(given))) and not (prefix + suffix).isdigit():
            return found
    return None


def table_in_order(value: Any, wanted: Sequence[str], batched: bool) -> Any:
    """A table, a Series that is one row, or a list of such rows, with its columns as `wanted`."""
    if batched and isinstance(value, list | tuple):
        return [table_in_order(row, wanted, False) for row in value]
    names = table_columns(value)
    if names is None and not batched and hasattr(value, "iloc"):
        names = list(value.index)
    order = None if names is None else column_positions(wanted, names_as_text(names))
    if names is None or order is None:
        return value
    return np.stack([np.asarray(value[names[index]]) for index in order], axis=-1)
