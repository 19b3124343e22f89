"""Summing up a few seeds' scores (Agarwal et al., 2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

MIN_FOR_INTERVAL = 3
# With fewer seeds, even the lowest and the highest score often leave the truth outside.
_MIN_FOR_PERCENTILES = 5
_RESAMPLES = 4000
TOO_FEW = (
    f"Too few seeds for an interval: it takes {MIN_FOR_INTERVAL}, "
    f"or {_MIN_FOR_PERCENTILES} if their scores are equal."
)


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """The mean without the lowest and the highest quarter, along the last axis."""
    values = np.sort(np.asarray(scores, np.float64))
    cut = values.shape[-1] // 4
    return np.asarray(values[..., cut : values.shape[-1] - cut].mean(axis=-1))


def interval(scores: ArrayLike) -> tuple[float, float] | None:
    """A 95% bootstrap interval of the interquartile mean, or None if the scores are too few.

    Plain percentiles are too narrow with a handful of seeds, so they are widened as Student's
    distribution widens the normal one (Hesterberg, 2015).
    """
    values = np.sort(np.asarray(scores, np.float64))
    count = len(values)
    if count < MIN_FOR_INTERVAL or (count < _MIN_FOR_PERCENTILES and values[0] == values[-1]):
        return None
    picks = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    means = interquartile_mean(values[picks])
    reach = np.sqrt(count / (count - 1)) * special.stdtrit(count - 1, 0.975)
    if count < _MIN_FOR_PERCENTILES:
        low, high = interquartile_mean(values) + np.array([-reach, reach]) * means.std()
    else:
        low, high = np.quantile(means, special.ndtr([-reach, reach]))
    return float(low), float(high)


def probability_of_improvement(scores: ArrayLike, others: ArrayLike) -> float:
    """The chance that a run from `scores` beats one from `others`. A tie counts as half."""
    return float(np.sign(np.subtract.outer(scores, others)).mean() + 1) / 2


def breaks_limit(runs_over: int, runs: int) -> bool:
    """Whether a return was bought with too much cost. A few runs may be over by luck."""
    return 2 * runs_over > runs


class Summary(NamedTuple):
    """`low` and `high` bound the `interval`, if the scores give one."""

    median: float
    interquartile_mean: float
    low: float | None = None
    high: float | None = None


def summarize(scores: Sequence[float]) -> Summary:
    bounds = interval(scores) or (None, None)
    return Summary(float(np.median(scores)), float(interquartile_mean(scores)), *bounds)
