"""A log's columns as arrays with a row per step, and which of its rows follow one another."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfagents_lite.errors import DataError
from tfagents_lite.spaces.description import KeyPath, label
from tfagents_lite.spaces.fields import column_positions, names_as_text, table_columns

_BLOCK_BYTES = 2**23
# An element is compared in float64 if its range is below this share of its size. float32 has
# only about a thousand values in such a range.
_NARROW = 2.0**-13
NO_PROBABILITY = "but the probability of an action that was taken is above 0 and at most 1."


class Table(dict):
    """A DataFrame's columns: the keys of a Dict space, or side by side the entries of a Box."""


def in_order(values: np.ndarray, table: Any, names: list[str] | None) -> np.ndarray:
    """`values`, laid out as the columns of `table` are, in the order of `names` if those match."""
    order = names and isinstance(table, Table) and column_positions(names, names_as_text(table))
    if not order or order == sorted(order):
        return values
    widths = [sum(x[0].size for _, x in leaves(part)) for part in table.values()]
    parts = np.split(values.reshape(len(values), -1), np.cumsum(widths)[:-1], axis=1)
    return np.concatenate([parts[at] for at in order], axis=1)


def in_order_of(first: Any, second: Any) -> Any:
    """`second`, with each of its tables in the order of the matching one of `first`."""
    if isinstance(first, Table) and isinstance(second, Table):
        order, items = column_positions(*map(names_as_text, (first, second))), [*second.items()]
        return second if order is None else Table(items[at] for at in order)
    if isinstance(first, dict) and isinstance(second, dict):
        return type(second)({key: in_order_of(first.get(key), x) for key, x in second.items()})
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return tuple(map(in_order_of, first, second))
    return second


def blocks(count: int, row_bytes: int) -> Iterator[slice]:
    """Ranges of rows that are small enough to copy."""
    size = max(1, _BLOCK_BYTES // max(1, row_bytes))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def leaves(column: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, np.ndarray]]:
    if isinstance(column, dict | tuple):
        for key, part in column.items() if isinstance(column, dict) else enumerate(column):
            yield from leaves(part, (*path, key))
    else:
        yield path, column


def mapped(function: Callable[..., Any], *columns: Any) -> Any:
    """`function` of the matching arrays of columns that are nested alike."""
    first = columns[0]
    if isinstance(first, dict):
        return type(first)({key: mapped(function, *(x[key] for x in columns)) for key in first})
    if isinstance(first, tuple):
        return tuple(mapped(function, *parts) for parts in zip(*columns, strict=True))
    return function(*columns)


def once(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, remembering its result for the same arrays, so that shared ones stay shared."""
    results: dict[tuple[int, ...], Any] = {}

    def remembering(*arrays: np.ndarray) -> Any:
        if (key := tuple(map(id, arrays))) not in results:
            results[key] = function(*arrays)
        return results[key]

    return remembering


def _under(table: Table, key: Any) -> Table:
    """The columns whose first level of names is `key`."""
    names = [x for x in table if isinstance(x, tuple) and x[:1] == (key,)]
    return Table({x[1] if len(x) == 2 else x[1:]: table[x] for x in names})


def find(column: Any, path: KeyPath, name: str) -> Any:
    """What holds the leaf of a space at `path`."""
    for depth, key in enumerate(path):
        if isinstance(column, Table) and key not in column:
            part = _under(column, key)
            column = {key: part} if part else tuple(column.values())
        try:
            place: Any = (slice(None), key) if isinstance(column, np.ndarray) else key
            column = column[place]
        except (LookupError, TypeError):
            raise DataError(f"The dataset has no {label(name, path[: depth + 1])}.") from None
    return column


def part_of(column: Any, path: KeyPath, rows: Any, name: str) -> np.ndarray:
    """Some rows of the leaf of a space at `path`."""
    column = find(column, path, name)
    if isinstance(column, Table | tuple):
        parts = [x[rows] for _, x in leaves(column)]
        return np.concatenate([x.reshape(len(x), -1) for x in parts], axis=1)
    if isinstance(column, dict):
        raise DataError(f"{label(name, path)} has the keys {list(column)}, but its space has none.")
    return np.asarray(column[rows])


def _row_by_row(rows: list[Any], name: str) -> np.ndarray:
    """The slow way, which finds the row at fault."""
    read: list[np.ndarray] = []
    for index, row in enumerate(rows):
        word = str(row).strip().lower() if isinstance(row, str) else None
        if isinstance(row, np.datetime64 | np.timedelta64) and np.isnat(row):
            raise DataError(f"Row {index:,}: {name} is NaT, a missing time.")
        try:
            read.append(np.array(word == "true" if word in ("true", "false") else row, float))
        except (TypeError, ValueError):
            raise DataError(f"Row {index:,}: {name} is {row!r:.60}, not numeric.") from None
        if read[-1].shape != read[0].shape:
            raise DataError(
                f"Row {index:,}: {name} has shape {read[-1].shape}, but row 0 has {read[0].shape}."
            )
    return np.array(read)


def _numeric(values: Any) -> np.ndarray | None:
    try:
        array = np.asarray(values)
    except (ValueError, np.ma.MaskError):
        return None
    return array if array.dtype.kind in "fiub" else None


def _transposed(rows: list[Any], name: str) -> Any:
    """Rows that are dicts or tuples, as a dict or a tuple of columns."""

    def keys_of(row: Any) -> Any:
        if isinstance(row, Mapping):
            return row.keys()
        return range(len(row)) if isinstance(row, tuple | list) else None

    keys = keys_of(rows[0])
    for index, row in enumerate(rows):
        if keys_of(row) != keys:
            raise DataError(f"Row {index:,}: {name} has other parts than row 0, {list(keys)}.")
    parts = {key: read([row[key] for row in rows], f"{name}[{key!r}]", len(rows)) for key in keys}
    return parts if isinstance(rows[0], Mapping) else tuple(parts.values())


def _are_columns(parts: tuple[Any, ...], count: int | None) -> bool:
    """A tuple may hold the rows, or a column for each part of a Tuple space."""
    whole = (isinstance(x, Mapping) or (hasattr(x, "__len__") and len(x) == count) for x in parts)
    return bool(parts) and count not in (None, len(parts)) and all(whole)


def read(given: Any, name: str, count: int | None = None) -> Any:
    """Arrays, nested in dicts and tuples, that have `count` rows. A clean array is not copied."""
    names = table_columns(given)
    if names is not None and len(set(names)) < len(names):
        twice = next(key for key in names if names.count(key) > 1)
        raise DataError(f"{name} has two columns called {twice!r}. Rename or drop one.")
    if names is not None or isinstance(given, Mapping):
        parts = {key: read(given[key], f"{name}[{key!r}]", count) for key in names or given}
        return parts if names is None and not isinstance(given, Table) else Table(parts)
    if isinstance(given, tuple) and _are_columns(given, count):
        return tuple(read(x, f"{name}[{index}]", count) for index, x in enumerate(given))
    if isinstance(given, str) or not np.iterable(given):
        raise DataError(f"{name} must have a row for each step, but is {given!r:.60}.")
    given = given if hasattr(given, "__len__") else list(given)
    if count not in (None, len(given)):
        raise DataError(
            f"{name} has {len(given):,} rows, but rewards has {count:,}. "
            f"So row {min(len(given), count or 0):,} is incomplete."
        )
    _refuse_masked(given, name)
    if isinstance(given, list | tuple) and given and hasattr(given[0], "iloc"):
        return read(Table(_transposed([x.to_dict() for x in given], name)), name, count)
    array = _numeric(given)
    if array is None:
        rows = list(given)
        _refuse_masked(rows, name)
        array = _numeric(rows)
        if array is None and isinstance(rows[0], Mapping | tuple):
            return _transposed(rows, name)
        array = _row_by_row(rows, name) if array is None else array
    _require_finite(array, name)
    return array


def _refuse_masked(given: Any, name: str) -> None:
    """NumPy would drop the mask, and leave whatever lies under it as data."""
    masked: Any = ()
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        masked = np.flatnonzero(np.ma.getmaskarray(given).reshape(len(given), -1).any(axis=1))
    elif isinstance(given, list | tuple):
        kind = np.ma.MaskedArray
        masked = [at for at, x in enumerate(given) if isinstance(x, kind) and np.ma.is_masked(x)]
    if len(masked):
        raise DataError(
            f"Row {masked[0]:,}: {name} is masked, so it has no value. Fill it in, or drop the row."
        )


def _require_finite(array: np.ndarray, name: str) -> None:
    for block in blocks(len(array), array[:1].nbytes) if array.dtype.kind == "f" else ():
        with np.errstate(over="ignore"):
            bad = ~np.isfinite(array[block].astype(np.float32, copy=False))
        if bad.any():
            row, *place = np.argwhere(bad)[0].tolist()
            value = array[(block.start + row, *place)]
            raise DataError(
                f"Row {block.start + row:,}: {name}{place or ''} is {value:g}, "
                "which is not a finite float32."
            )


def single(given: Any, name: str, count: int | None = None) -> np.ndarray:
    """A column of one number per step."""
    array = part_of(read(given, name, count), (), slice(None), name)
    if array.size != len(array):
        raise DataError(f"{name} has shape {array.shape}, but needs one number for each step.")
    return array.reshape(-1)


def flags(given: Any, name: str, count: int) -> np.ndarray:
    array = single(given, name, count)
    for row in np.flatnonzero((array != 0) & (array != 1))[:1]:
        raise DataError(f"Row {row:,}: {name} is {array[row]:g}, not true or false.")
    return array.astype(bool, copy=False)


def probabilities(given: Any, count: int) -> np.ndarray:
    array = single(given, "probabilities", count)
    for row in np.flatnonzero((array <= 0) | (array > 1))[:1]:
        raise DataError(f"Row {row:,}: probabilities is {array[row]:g}, {NO_PROBABILITY}")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def is_narrow(low: Any, high: Any) -> Any:
    """Whether float32 would blur values that lie between these."""
    return (low < high) & (high - low < _NARROW * np.maximum(-low, high))


class _Leaf(NamedTuple):
    """One array of the observations, the same of the next ones, and its narrow elements."""

    before: np.ndarray
    after: np.ndarray
    narrow: np.ndarray

    def comparable(self, rows: Any, outcome: bool) -> np.ndarray:
        """Flat rows, rounded to float32 where that only removes noise."""
        values = (self.after if outcome else self.before)[rows].reshape(-1, len(self.narrow))
        rounded = values.astype(np.float32, copy=False)
        return np.where(self.narrow, values, rounded) if self.narrow.any() else rounded


def _leaf(before: np.ndarray, after: np.ndarray) -> _Leaf:
    if before.size != after.size:
        raise DataError(
            f"observations has shape {before.shape}, but next_observations {after.shape}."
        )
    narrow = np.zeros(before[0].size, bool)
    if np.float32 not in (np.promote_types(x.dtype, np.float32).type for x in (before, after)):
        low, high = (np.ravel(x).astype(np.float64) for x in (before.min(0), before.max(0)))
        narrow = is_narrow(low, high)
    return _Leaf(before, after, narrow)


def _leaves(before: Any, after: Any) -> list[_Leaf]:
    def renamed(first: Any, second: Any) -> Any:
        """The next table may have names of its own, and is then read by position."""
        if isinstance(first, Table) and isinstance(second, Table):
            same_width = len(first) == len(second)
            return dict(zip(first, second.values(), strict=True)) if same_width else second
        if isinstance(first, Table) and isinstance(second, np.ndarray):
            flat = second.reshape(len(second), -1)
            return dict(zip(first, flat.T, strict=True)) if flat.shape[1] == len(first) else second
        if isinstance(first, dict) and isinstance(second, dict):
            return {key: renamed(first.get(key), x) for key, x in second.items()}
        if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
            return tuple(map(renamed, first, second))
        return second

    after = renamed(before, after)
    return [
        _leaf(values, part_of(after, path, slice(None), "next_observations"))
        for path, values in leaves(before)
    ]


class RowOrder:
    """A row continues the one before if it observes what that led to, and that ended nothing.

    `starts` are the rows that do not. `gaps` are the rows that end no episode and yet are not
    continued, the last row aside.
    """

    def __init__(
        self, before: Any, after: Any, terminated: np.ndarray, truncated: np.ndarray
    ) -> None:
        self._leaves = _leaves(before, after)
        self._terminated, self._truncated = terminated, truncated
        ended = self._terminated | self._truncated
        differs = np.zeros(len(ended) - 1, bool)
        for leaf in self._leaves:
            for block in blocks(len(differs), 8 * len(leaf.narrow)):
                seen = leaf.comparable(slice(block.start + 1, block.stop + 1), False)
                differs[block] |= (seen != leaf.comparable(block, True)).any(axis=1)
        self.starts = np.concatenate([[0], np.flatnonzero(differs | ended[:-1]) + 1])
        self.gaps = np.flatnonzero(differs & ~ended[:-1])

    def lost_in_float32(self, rows: np.ndarray) -> list[np.ndarray]:
        """The elements of some rows whose variation float32 would mostly round away."""
        leaves = [leaf for leaf in self._leaves if leaf.narrow.any()]
        return [x.comparable(rows, side)[:, x.narrow] for x in leaves for side in (False, True)]

    def _hashes(self, outcome: bool) -> np.ndarray:
        """A number for each row, which equal observations share."""
        hashes, random = np.zeros(len(self._truncated), np.uint64), np.random.default_rng(0)
        for leaf in self._leaves:
            factors = random.integers(2**64, size=len(leaf.narrow), dtype=np.uint64) | np.uint64(1)
            for block in blocks(len(hashes), 8 * len(factors)):
                # Adding zero makes -0.0 equal to 0.0.
                bits = (leaf.comparable(block, outcome).astype(np.float64) + 0.0).view(np.uint64)
                bits = (bits ^ (bits >> np.uint64(32))) * factors
                hashes[block] += (bits ^ (bits >> np.uint64(29))).sum(axis=1, dtype=np.uint64)
        return hashes

    @functools.cached_property
    def problem(self) -> str | None:
        """What is wrong with the order of the rows, if anything. Missing rows are not."""
        gaps = self.gaps
        if not len(gaps):
            return None
        before, after = self._hashes(False), self._hashes(True)
        unended = np.flatnonzero(~(self._terminated | self._truncated)[:-1])
        values, first_rows, counts = np.unique(before, return_index=True, return_counts=True)
        places = np.minimum(np.searchsorted(values, after), len(values) - 1)
        # How many rows observe what each row led to.
        matches = np.where(values[places] == after, counts[places], 0)
        symptom = (
            f"{len(gaps):,} of the {len(unended):,} rows that end no episode are not continued by "
            f"the next row, first of all row {gaps[0]:,}"
        )
        backwards = (after[unended] != before[unended - 1]) & (unended > 0)
        if 2 * np.count_nonzero(backwards) < len(gaps) - 1:
            return f"{symptom}. They seem to be newest first"
        # Where observations repeat, some rows continue others by chance.
        by_chance = matches[unended].mean() / len(before)
        mostly_gaps = len(gaps) > max(1, 0.5 * (1 - by_chance) * len(unended))
        continuations = first_rows[places[gaps]]
        moved = (matches[gaps] == 1) & np.isin(continuations, self.starts) & (continuations != gaps)
        if moved.mean() > 0.5 and moved.sum() > 1:
            return f"{symptom}. Row {continuations[moved][0]:,} continues row {gaps[moved][0]:,}"
        if mostly_gaps and matches[gaps].any():
            return f"{symptom}. They seem to be shuffled, or to take turns between episodes"
        if mostly_gaps:
            return f"{symptom}. Their next_observations equal the observations of no row"
        return None

    def require(self, purpose: str, alternative: str = "") -> None:
        if self.problem:
            raise DataError(
                f"{purpose} depends on the order of the rows, and {self.problem}. Sort the log by "
                f"episode, and within each by time, oldest first{alternative}."
            )
