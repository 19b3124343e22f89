"""How much of what a policy would do has been tried in a log."""

import numpy as np
import tensorflow as tf

from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.policies.preprocessing import Preprocessor

_ASKED, _SEARCHED, _NEIGHBOURS, _COLUMNS = 1000, 20_000, 50, 256
# An eighth of a continuous action's range, which runs from -1 to 1.
_NEAR = 0.25


def _places(steps: Transitions, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The observations as standardised rows. Of a large one, some random entries."""
    preprocessor, found, kept = Preprocessor(steps.task, False), [], None
    for block in steps.blocks(rows):
        parts = tf.nest.flatten(preprocessor.apply(steps.fields(block)))
        flat = np.concatenate([np.reshape(x, (len(block), -1)) for x in parts], axis=1)
        kept = random.permutation(flat.shape[1])[:_COLUMNS] if kept is None else kept
        found.append(flat[:, kept])
    places = np.concatenate(found, dtype=np.float64)
    return np.asarray((places - places.mean(axis=0)) / (places.std(axis=0) + 1e-8), np.float32)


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
