"""Summaries of a few seeds' scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 10_000


class Summary(NamedTuple):
    """`low` and `high` bound a 95% percentile-bootstrap interval of the interquartile mean."""

    median: float
    interquartile_mean: float
    low: float
    high: float


def _interquartile_mean(scores: np.ndarray) -> np.ndarray:
    cut = scores.shape[-1] // 4
    return np.asarray(np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(axis=-1))


def summarize(scores: Sequence[float]) -> Summary:
    values = np.asarray(scores, np.float64)
    resampled = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values)))
    low, high = np.percentile(_interquartile_mean(resampled), [2.5, 97.5])
    return Summary(
        float(np.median(values)), float(_interquartile_mean(values)), float(low), float(high)
    )
