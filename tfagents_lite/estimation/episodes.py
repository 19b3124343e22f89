"""Where a log's episodes begin and end, how many steps count, and what the log itself earned."""

import math
from typing import Any

import numpy as np

from tfagents_lite.errors import DataError, SettingsError
from tfagents_lite.experience import cutoff
from tfagents_lite.experience.dataset import Dataset

# With more gaps than this for each marked end, they are unlikely all to be missing rows.
_MAX_GAPS_PER_END = 2
# Fewer episodes than this are cut into as many stretches, to have something to hold out.
_MIN_UNITS = 10


def _refuse_unmarked_ends(dataset: Dataset) -> None:
    gaps, starts = dataset.order.gaps, dataset.starts
    if not len(gaps):
        return
    lengths = np.diff(starts, append=len(dataset))
    at_gaps = lengths[np.searchsorted(starts, gaps, "right") - 1]
    # An unmarked time limit leaves its gaps after the longest runs, perhaps less their last row.
    at_limit = np.count_nonzero(at_gaps >= lengths.max() - 1)
    marked = len(starts) - 1 - len(gaps)
    if len(gaps) > _MAX_GAPS_PER_END * marked or at_limit > max(1, len(gaps) / 2):
        rows = ", ".join(f"{row:,}" for row in gaps[:3])
        rows += f" and {len(gaps) - 3:,} more" if len(gaps) > 3 else ""
        raise DataError(
            f"Episodes seem to end at row{'s' * (len(gaps) > 1)} {rows}: the next row does not "
            "continue them, yet they are neither terminated nor truncated. Mark each episode's "
            "last row as one of those. If rows are only missing there, give first_rows and "
            "max_steps."
        )


def first_flags(dataset: Dataset, given: Any) -> np.ndarray:
    """Whether each row begins an episode: if it is `given`, or else if it follows an end."""
    if given is None:
        dataset.order.require("estimate_return", ", or give first_rows and max_steps")
        _refuse_unmarked_ends(dataset)
        return np.append(True, (dataset.terminated | dataset.truncated)[:-1])
    rows, flags = np.asarray(given), np.zeros(len(dataset), bool)
    if rows.dtype == bool and rows.shape == flags.shape:
        rows = np.flatnonzero(rows)
    whole = rows.dtype.kind in "iu" and rows.ndim == 1 and len(rows)
    if not (whole and rows.min() >= 0 and rows.max() < len(dataset)):
        raise SettingsError(
            f"first_rows must be some row numbers below {len(dataset):,}, or a flag for each row, "
            f"not {given!r:.60}."
        )
    flags[rows] = True
    return flags


def numbered(dataset: Dataset, first: np.ndarray) -> np.ndarray:
    """Each row's episode. In a log that is out of order, each row stands alone."""
    if dataset.order.problem:
        return np.arange(len(dataset), dtype=np.int32)
    return np.cumsum(first, dtype=np.int32) - first[0]


class Episodes:
    """The first `max_steps` of each episode count. By default, the log's time limit says so."""

    def __init__(
        self, dataset: Dataset, first: np.ndarray, gamma: float, max_steps: int | None
    ) -> None:
        self.dataset, self.gamma, self.firsts = dataset, gamma, np.flatnonzero(first)
        self.first, self.unit = first, numbered(dataset, first)
        """Rows with different numbers here are independent."""
        starts = np.flatnonzero(np.diff(self.unit, prepend=-1))
        lengths = np.diff(starts, append=len(dataset)).astype(np.int32)
        ended, terminated = (
            x[starts + lengths - 1] for x in (dataset.truncated, dataset.terminated)
        )
        whole = first[starts] & (not dataset.order.problem)
        gaps = dataset.order.gaps
        whole[self.unit[gaps][~np.append(first, True)[gaps + 1]]] = False
        self.limit = max_steps or self._time_limit(lengths, whole & ended & ~terminated, whole)
        self.one_step = bool(gamma == 0 or self.limit == 1 or dataset.terminated.all())
        if gamma == 1 and self.limit is None and not dataset.terminated.any():
            raise DataError("No episode of this log ends, so give max_steps, or a gamma below 1.")
        age = cutoff.ages(starts, len(dataset))
        self.age = age if whole.all() and not self.one_step else None
        """How many steps came before each row, if that is known and matters."""
        self.longest = int(lengths.max())
        self.weights = self._weights(age)
        discounts = gamma ** np.arange(self.longest) * (
            np.arange(self.longest) < (self.limit or math.inf)
        )
        self.returns = np.add.reduceat(dataset.rewards * discounts[age], starts)
        """Each episode's own discounted return, or NaN if it is not whole."""
        # What comes after an episode's cut counts for the policy, so it must for the log too.
        short = whole & ~terminated & (lengths < (self.limit or math.inf)) & (gamma**lengths > 1e-3)
        self.complete = bool(whole.any() and short.sum() <= 0.01 * whole.sum())
        """Whether those returns cover all the steps that count."""
        self.returns[~whole | (short & self.complete)] = np.nan
        self.start_unit = self.unit[starts]
        if len(starts) < _MIN_UNITS and not self.one_step:
            self.unit = (np.arange(len(dataset)) * _MIN_UNITS // len(dataset)).astype(np.int32)
            self.start_unit = self.unit[starts]

    def _time_limit(self, lengths: np.ndarray, cut: np.ndarray, whole: np.ndarray) -> int | None:
        """The length of the longest episodes, if most of the truncated ones have it."""
        if not cut.any() and (self.dataset.truncated & ~self.dataset.terminated)[:-1].any():
            raise DataError(
                "Episodes of this log are truncated, but none of those is whole and in order, so "
                "their time limit is unknown. Give it as max_steps."
            )
        if not cut.any():
            return None
        limit, longest = int(lengths[cut].max()), lengths[whole].max()
        reached = limit + cutoff.keeps_only_ends(self.dataset) >= longest
        return limit if reached and np.mean(lengths[cut] == limit) >= 0.5 else None

    def _weights(self, age: np.ndarray) -> np.ndarray:
        """Each row's. A table's ends count for less where the rows beside them were dropped."""
        ends = self.dataset.terminated
        if self.one_step or not cutoff.keeps_only_ends(self.dataset):
            return np.broadcast_to(np.float32(1), len(ends))
        return np.where(ends, cutoff.kept_shares(self.dataset, age).astype(np.float32)[age], 1)

    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest return that the logged rewards allow."""
        gamma, limit = self.gamma, 1 if self.one_step else self.limit or math.inf
        most = limit if gamma == 1 else (1 - gamma**limit) / (1 - gamma)
        counts = (1 if self.dataset.terminated.any() else most, most)
        rewards = (float(self.dataset.rewards.min()), float(self.dataset.rewards.max()))
        totals = [reward and reward * count for reward in rewards for count in counts]
        return min(totals), max(totals)
