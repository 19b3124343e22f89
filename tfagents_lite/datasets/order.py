"""Which rows of a log follow one another, and whether the log is in the order of its episodes."""

import functools
from typing import Any, NamedTuple

import numpy as np

from tfagents_lite.datasets import columns
from tfagents_lite.errors import DataError

# An element is compared in float64 if its range is below this share of its size. float32 has
# only about a thousand values in such a range.
_NARROW = 2.0**-13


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
        narrow = (low < high) & (high - low < _NARROW * np.maximum(-low, high))
    return _Leaf(before, after, narrow)


def _leaves(before: Any, after: Any) -> list[_Leaf]:
    def renamed(first: Any, second: Any) -> Any:
        """The next table may have names of its own, and is then read by position."""
        if isinstance(first, columns.Table) and isinstance(second, columns.Table):
            same_width = len(first) == len(second)
            return dict(zip(first, second.values(), strict=True)) if same_width else second
        if isinstance(first, columns.Table) and isinstance(second, np.ndarray):
            flat = second.reshape(len(second), -1)
            return dict(zip(first, flat.T, strict=True)) if flat.shape[1] == len(first) else second
        if isinstance(first, dict) and isinstance(second, dict):
            return {key: renamed(first.get(key), x) for key, x in second.items()}
        if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
            return tuple(map(renamed, first, second))
        return second

    after = renamed(before, after)
    return [
        _leaf(values, columns.part_of(after, path, slice(None), "next_observations"))
        for path, values in columns.leaves(before)
    ]


class RowOrder:
    """A row continues the one before if it observes what that led to, and that ended nothing.

    `starts` are the rows that do not. `gaps` are the rows that end no episode and yet are not
    continued, the last row aside.
    """

    def __init__(self, dataset: Any) -> None:
        self._leaves = _leaves(dataset.observations, dataset.next_observations)
        self._terminated, self._truncated = dataset.terminated, dataset.truncated
        ended = self._terminated | self._truncated
        differs = np.zeros(len(ended) - 1, bool)
        for leaf in self._leaves:
            for block in columns.blocks(len(differs), 8 * len(leaf.narrow)):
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
            for block in columns.blocks(len(hashes), 8 * len(factors)):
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
