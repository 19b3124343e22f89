"""A log's observations and rewards as numbers without units."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from tfagents_lite.datasets.dataset import Dataset
from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.preprocessing import CLIP
from tfagents_lite.spaces.fields import Field


def mean_and_deviation(blocks: Callable[[], Iterable[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Of each element, in float64. The deviation of one that never varied is exactly 0."""
    origin = next(iter(blocks()))[0].astype(np.float64)
    sums = [(len(x), (x - origin).sum(axis=0)) for x in blocks()]
    count, total = map(sum, zip(*sums, strict=True))
    mean = origin + total / count
    return mean, np.sqrt(sum(np.square(x - mean).sum(axis=0) for x in blocks()) / count)


def _scores(values: np.ndarray, mean: np.ndarray, deviation: np.ndarray, clip: float) -> np.ndarray:
    scores = (values - mean) / np.where(deviation > 0, deviation, np.inf)
    return np.asarray(np.clip(scores, -clip, clip), np.float32)


def standardized(values: np.ndarray) -> np.ndarray:
    return _scores(values, *mean_and_deviation(lambda: [values]), CLIP)


class Column(NamedTuple):
    """One field of the observations, and of the next ones."""

    space: spaces.Space
    before: np.ndarray
    after: np.ndarray


def standardized_field(steps: Transitions, field: Field) -> Column:
    """A Box is centred before it is rounded, and an element that never varied gives 0."""

    def blocks(outcome: bool = False) -> Iterator[np.ndarray]:
        rows = np.arange(len(steps.dataset))
        return (steps.unrounded(field, block, outcome) for block in steps.blocks(rows))

    if field.categories or field.pixels:
        sides = ([x.astype(field.dtype) for x in blocks(side)] for side in (False, True))
        return Column(field.space, *map(np.concatenate, sides))
    # In an image, a small object lies many deviations from its background.
    statistics = (*mean_and_deviation(blocks), np.inf if field.image_axes else CLIP)
    sides = ([_scores(x, *statistics) for x in blocks(side)] for side in (False, True))
    return Column(spaces.Box(-np.inf, np.inf, field.frame_shape), *map(np.concatenate, sides))


class RewardUnits(NamedTuple):
    """A reward is `shift` plus `scale` times what the critic is given."""

    shift: float
    scale: float

    @classmethod
    def of(cls, dataset: Dataset) -> "RewardUnits":
        mean, deviation = mean_and_deviation(lambda: [dataset.rewards])
        if dataset.terminated.any():  # A shift would change what it is worth to go on.
            return cls(0.0, float(np.sqrt(mean**2 + deviation**2)))
        return cls(float(mean), float(deviation))

    def removed_from(self, rewards: np.ndarray) -> np.ndarray:
        return (rewards.astype(np.float64) - self.shift) / (self.scale or 1.0)
