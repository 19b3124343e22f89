"""Summaries of a few seeds' scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEAST_FOR_INTERVAL = 3


class Summary(NamedTuple):
    """`low` and `high` bound a 95% interval of the interquartile mean, if the scores give one."""

    median: float
    interquartile_mean: float
    low: float | None = None
    high: float | None = None


def _student_t_95(degrees: int) -> float:
    """The two-sided 95% point, by integrating over the angle a in t = sqrt(degrees) tan(a)."""
    edges = np.linspace(0, np.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return float(np.sqrt(degrees) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def summarize(scores: Sequence[float]) -> Summary:
    """The interval is Tukey and McLaughlin's for a trimmed mean.

    A bootstrap's is far too narrow with a handful of seeds. Scores that are too few, or tied,
    say nothing of the spread, so they get none.
    """
    values = np.sort(np.asarray(scores, np.float64))
    kept = values[len(values) // 4 : len(values) - len(values) // 4]
    median, mean = float(np.median(values)), float(kept.mean())
    if len(values) < LEAST_FOR_INTERVAL or kept[0] == kept[-1]:
        return Summary(median, mean)
    squares = len(values) * np.clip(values, kept[0], kept[-1]).var()
    margin = _student_t_95(len(kept) - 1) * float(np.sqrt(squares / len(kept) / (len(kept) - 1)))
    return Summary(median, mean, mean - margin, mean + margin)
