"""From a fitted critic to the value of the episodes' first observations."""

from collections.abc import Iterator

import numpy as np

from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.errors import DataError
from tfagents_lite.estimation.fitted_q import FittedQ

_ROWS_PER_CALL, _MOST_ROWS = 2048, 200_000
# Under a time limit, rows are used again with other numbers of steps left, up to this many.
_FEWEST_SAMPLES = 50_000
# The fit has settled once its target has moved this many times for each step that counts.
_BACKUPS_PER_STEP = 4
# Holds the solution near the fit, as strongly as this many rows would.
_PRIOR_ROWS = 10


def _calls(steps: Transitions, count: int) -> Iterator[np.ndarray]:
    for block in steps.blocks(np.arange(count)):
        yield from np.split(block, range(_ROWS_PER_CALL, len(block), _ROWS_PER_CALL))


def _samples(steps: Transitions, limit: int | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows, and the steps left at each. Every number of steps comes equally often."""
    random, count = np.random.default_rng(seed), len(steps.dataset)
    passes = -(-_FEWEST_SAMPLES // count) if limit else 1
    rows = np.concatenate([random.permutation(count)[:_MOST_ROWS] for _ in range(passes)])
    return rows, 1 + np.arange(len(rows)) * (limit or 1) // len(rows)


def _correction(estimator: FittedQ, steps: Transitions, first_basis: np.ndarray) -> float:
    """What the first value gains if the critic's last layer is solved for, by least-squares TD.

    A fit carries rewards back one step for each move of its target. This finds the same fixed
    point at once, however long the episodes are (Bradtke and Barto, 1996).
    """
    settings, log, size = estimator.settings, steps.dataset, len(first_basis)
    rows, left = _samples(steps, settings.time_limit, estimator.seed)
    matrix, (squares, errors, totals) = np.zeros((size, size)), np.zeros((3, size))
    for call in _calls(steps, len(rows)):
        at, action = rows[call], log.actions[rows[call]]
        q, basis = estimator.q_and_basis(steps.fields(at), action, left[call])
        next_q, next_basis = estimator.q_and_basis(
            steps.fields(at, outcome=True), np.zeros_like(action), left[call] - 1
        )
        discount = settings.gamma * ~log.terminated[at]
        matrix += basis.T @ (basis - discount[:, None] * next_basis)
        errors += basis.T @ (log.rewards[at] + discount * next_q - q)
        squares += np.square(basis).sum(axis=0)
        totals += basis.sum(axis=0)
    scale = np.where(squares > 0, squares, np.inf) ** -0.5
    ridge = _PRIOR_ROWS / min(len(log), _MOST_ROWS) / estimator.typical_steps()

    def solve(sums: np.ndarray, ridge: float) -> float:
        system = scale[:, None] * matrix * scale + ridge * np.eye(size)
        return float((first_basis * scale) @ np.linalg.solve(system, scale * sums))

    # With a reward of 1 a step, only the ridge bounds the value of an episode that never ends.
    unbounded = settings.gamma == 1 and settings.time_limit is None
    if unbounded and solve(totals, ridge / 100) > 10 * abs(solve(totals, ridge)):
        raise DataError(
            "By this log, the policy's episodes never end. Give max_steps, or a gamma below 1."
        )
    return solve(errors, ridge)


def first_value(estimator: FittedQ, steps: Transitions, firsts: np.ndarray) -> float:
    """The mean value of the rows `firsts`, in the units of the original rewards."""
    settings, value, basis = estimator.settings, 0.0, np.zeros(1)
    for call in _calls(steps, len(firsts)):
        rows, left = firsts[call], np.full(len(call), settings.time_limit or 1)
        action = np.zeros_like(steps.dataset.actions[rows])
        q, bases = estimator.q_and_basis(steps.fields(rows), action, left)
        value, basis = value + q.sum() / len(firsts), basis + bases.sum(axis=0) / len(firsts)
    backups = estimator.offline_updates * settings.tau
    if backups < _BACKUPS_PER_STEP * estimator.most_steps():
        value += _correction(estimator, steps, basis)
    return float(settings.reward_scale * value + settings.reward_shift * estimator.typical_steps())
