"""How much of what a policy would do has been tried in a log."""

from collections.abc import Iterator

import numpy as np

from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.estimation.units import mean_and_deviation
from tfagents_lite.spaces.fields import Field

_ASKED, _SEARCHED, _NEIGHBOURS, _COLUMNS = 1000, 20_000, 50, 256
# An eighth of a continuous action's range, which runs from -1 to 1.
_NEAR = 0.25


def _flat(field: Field, frames: np.ndarray) -> np.ndarray:
    """Categories are one-hot, so that no two of them are nearer than any others."""
    rows = frames.reshape(len(frames), -1)
    if not field.categories or field.binary:
        return rows
    starts, counts = (np.broadcast_to(x, field.frame_shape).ravel() for x in field.categories)
    values = np.concatenate([np.arange(x, x + n) for x, n in zip(starts, counts, strict=True)])
    return np.asarray(np.repeat(rows, counts, axis=1) == values)


def _places(steps: Transitions, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """What varies in the observations, as standardised rows. Of many elements, a random few."""
    ages = range(steps.task.frame_stack)

    def blocks() -> Iterator[np.ndarray]:
        for block in steps.blocks(rows):
            parts = (
                _flat(field, steps.unrounded(field, steps.earlier(block, age)))
                for field in steps.task.inputs
                for age in ages
            )
            yield np.concatenate(list(parts), axis=1, dtype=np.float64)

    mean, deviation = mean_and_deviation(blocks)
    kept = random.permutation(np.flatnonzero(deviation))[:_COLUMNS]
    places = [(x[:, kept] - mean[kept]) / deviation[kept] for x in blocks()]
    return np.concatenate(places, dtype=np.float32)


def unsupported_share(steps: Transitions, logged: np.ndarray, wanted: np.ndarray) -> float:
    """The share of observations whose nearest logged ones never took an action like `wanted`.

    Both hold a row of `action_features` for each step.
    """
    random = np.random.default_rng(0)
    rows = random.permutation(len(logged))[:_SEARCHED]
    places, logged, wanted = _places(steps, rows, random), logged[rows], wanted[rows][:_ASKED]
    distances = np.square(places).sum(axis=1) - 2 * places[:_ASKED] @ places.T
    count = min(_NEIGHBOURS, len(rows))
    nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
    choices = steps.task.actions.choices
    other_choice, gap = np.split(
        logged[nearest] - wanted[:, None], [choices.mask_size if choices else 0], -1
    )
    near = np.square(gap).sum(axis=-1) <= gap.shape[-1] * _NEAR**2
    return float(1 - (near & ~other_choice.any(axis=-1)).any(axis=1).mean())
