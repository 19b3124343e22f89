"""Where a log's episodes begin, and how long they may last."""

from typing import Any

import numpy as np

from tfagents_lite.datasets.dataset import Dataset
from tfagents_lite.errors import DataError, SettingsError

# With more gaps than this for each marked end, they are unlikely all to be missing rows.
_MOST_GAPS_PER_END = 2


def _refuse_unmarked_ends(dataset: Dataset) -> None:
    gaps, starts = dataset.order.gaps, dataset.starts
    lengths = np.diff(starts, append=len(dataset))
    at_gaps = lengths[np.searchsorted(starts, gaps, "right") - 1]
    # An unmarked time limit leaves its gaps after the longest runs, perhaps less their last row.
    at_limit = np.count_nonzero(at_gaps >= lengths.max() - 1)
    marked = len(starts) - 1 - len(gaps)
    if len(gaps) > _MOST_GAPS_PER_END * marked or at_limit > max(1, len(gaps) / 2):
        rows = ", ".join(f"{row:,}" for row in gaps[:3])
        rows += f" and {len(gaps) - 3:,} more" if len(gaps) > 3 else ""
        raise DataError(
            f"Episodes seem to end at row{'s' * (len(gaps) > 1)} {rows}: the next row does not "
            "continue them, yet they are neither terminated nor truncated. Mark each episode's "
            "last row as one of those. If rows are only missing there, give first_rows and "
            "max_steps."
        )


def first_rows_of(dataset: Dataset, given: Any) -> np.ndarray:
    """The rows whose observations begin an episode: those `given`, or those after an end."""
    if given is None:
        dataset.order.require("estimate_return", ", or give first_rows and max_steps")
        _refuse_unmarked_ends(dataset)
        return np.flatnonzero(np.append(True, (dataset.terminated | dataset.truncated)[:-1]))
    rows = np.asarray(given)
    if rows.dtype == bool and rows.shape == (len(dataset),):
        rows = np.flatnonzero(rows)
    whole = rows.dtype.kind in "iu" and rows.ndim == 1 and len(rows)
    if not (whole and rows.min() >= 0 and rows.max() < len(dataset)):
        raise SettingsError(
            f"first_rows must be some row numbers below {len(dataset):,}, or a flag for each row, "
            f"not {given!r:.60}."
        )
    return rows


def time_limit(dataset: Dataset) -> int | None:
    """The length of the longest episodes, if most of the truncated ones have it."""
    episodes = [] if dataset.order.problem else dataset.episodes
    lengths = np.array([rows.stop - rows.start for rows in episodes], int)
    cut = lengths[[bool(dataset.truncated[rows][-1]) for rows in episodes]]
    if not len(cut) and (dataset.truncated & ~dataset.terminated)[:-1].any():
        raise DataError(
            "Episodes of this log are truncated, but none of those is whole and in order, so their "
            "time limit is unknown. Give it as max_steps."
        )
    return int(lengths.max()) if len(cut) and np.mean(cut == lengths.max()) >= 0.5 else None
