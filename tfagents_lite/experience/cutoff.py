"""Undoing the bias at a table's cut-off.

An episode's last row is a step only if it is marked as the end. So in the last period those who
left are kept, those who stayed are not, and leaving looks likelier than it is.
"""

import numpy as np

from tfagents_lite.errors import DataError
from tfagents_lite.experience.dataset import Dataset

# If fewer than one end in this many is of use, a learner would think that episodes never end.
_ENDS_PER_USEFUL_ONE = 10


def keeps_only_ends(dataset: Dataset) -> bool:
    """Whether it is from a table whose unmarked last rows were dropped."""
    return "terminated" in (dataset.roles or {})


def ages(starts: np.ndarray, count: int) -> np.ndarray:
    """How many rows of its episode come before each of `count`."""
    lengths = np.diff(starts, append=count)
    return np.arange(count, dtype=np.int32) - np.repeat(starts.astype(np.int32), lengths)


def kept_shares(dataset: Dataset, age: np.ndarray) -> np.ndarray:
    """For each age, the share of those who stayed whose row became a step."""
    ends = dataset.terminated
    kept, dropped = (
        np.bincount(x, minlength=age.max() + 2)
        for x in (age[~ends], age[dataset.truncated & ~ends] + 1)
    )
    share = np.divide(kept, kept + dropped, out=np.ones(len(kept)), where=dropped > 0)
    # An episode of one dropped row has left no trace, so suppose that as many began in the last
    # period as in the one before.
    share[0] = 1 / (2 - share[1]) if share[1] else 1
    return share


def fair_rows(dataset: Dataset) -> np.ndarray:
    """The rows to learn values from: as large a share of the ends as of the others, at each age.

    Rows are left out, since a weight would not cut the n-step returns that lead up to them.
    """
    rows = np.arange(len(dataset))
    if not keeps_only_ends(dataset):
        return rows
    age, ends = ages(dataset.starts, len(dataset)), np.flatnonzero(dataset.terminated)
    ends = ends[np.argsort(age[ends], kind="stable")]
    running = np.rint(np.cumsum(kept_shares(dataset, age)[age[ends]]))
    spare = ends[np.diff(running, prepend=0) == 0]
    if len(ends) > _ENDS_PER_USEFUL_ONE * max(len(ends) - len(spare), 1):
        assert dataset.roles is not None
        raise DataError(
            f"{len(spare):,} of the {len(ends):,} rows that {dataset.roles['terminated']!r} marks "
            "are in the last period of their table, where an unmarked row is no step, so nothing "
            "can be compared with them. If every episode is over at its last row, leave out "
            "terminated. Otherwise add a period to the table."
        )
    return np.delete(rows, spare)
