"""A policy's value from a model, corrected by that model's weighted errors on held-out rows.

    value = mean v(first observation) + sum of w * (r + gamma * v(next observation) - q(row))

It is right if either the model or the weights `w` are. A weight has two factors: how much likelier
the policy makes the logged action, and how much likelier the situation. The second is fitted, since
a product of probabilities over an episode is too noisy (Kallus and Uehara, 2020). Both models are
linear in the same features, and fitted without the rows that they are applied to.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import threadpoolctl

from tfagents_lite.errors import DataError
from tfagents_lite.estimation.episodes import Episodes
from tfagents_lite.estimation.features import Features, Waves
from tfagents_lite.experience.coverage import Vectors, at_most

_FITTED_ROWS, _FITTED_STARTS, _CHECKING_WAVES = 40_000, 5000, 96
_RIDGES = np.logspace(-8, 1, 19)
# The weights are shrunk less than the values, which trades their bias for a wider interval.
_UNDERSMOOTHING = 0.3


class Log(NamedTuple):
    """What the estimate is made from. Actions are as `Vectors.actions` gives them."""

    vectors: Vectors
    episodes: Episodes
    logged: np.ndarray
    wanted: np.ndarray
    """The policy's action at each row."""
    next_wanted: np.ndarray
    ratio: np.ndarray
    """How much likelier the policy makes each row's logged action."""
    lacking: np.ndarray
    """Whether the log lacks the policy's action at each row."""
    exact: bool = False
    """Whether `ratio` comes from logged probabilities."""

    @property
    def discrete(self) -> bool:
        return self.vectors.steps.task.actions.discrete


class Value(NamedTuple):
    mean: float
    model: float
    """The model's own value, before the correction."""
    errors: np.ndarray
    """Each independent unit's share in the error of `mean`."""
    weights: np.ndarray
    """Each unit's total weight, in steps."""
    typical_weight: float
    """How far a unit of one step's reward moves `mean`."""
    leak: float
    """Above 1, the features are too coarse to follow the policy."""
    bias: float
    """The likely size of the error that comes from situations which the weights do not reach."""
    lacking: float
    """How many discounted steps of the policy's episode take an action that the log lacks."""


class Moments(NamedTuple):
    """Weighted sums of the features times themselves, the next features, and the reward."""

    own: np.ndarray
    following: np.ndarray
    reward: np.ndarray


class Model(NamedTuple):
    """Coefficients of the features. `before` and `after` are the weights times the values."""

    values: np.ndarray
    weights: np.ndarray
    onward: np.ndarray
    """`weights`, less those of the last step before a time limit."""
    before: np.ndarray
    after: np.ndarray
    bias: float


def _blocks(log: Log, features: Features, rows: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Rows, their features, and the discounted features of the policy's next step."""
    episodes = log.episodes
    for block in log.vectors.blocks(rows) if len(rows) else ():
        own = features(block, False, log.logged[block], log.wanted[block])
        following = own[:, :0]
        if not episodes.one_step:
            following = features(block, True, *[log.next_wanted[block]] * 2)
            following *= episodes.gamma * ~episodes.dataset.terminated[block, None]
        yield block, own, following


def _moments(log: Log, features: Features, rows: np.ndarray, size: int) -> Moments:
    sums = Moments(np.zeros((size, size)), np.zeros((size, size)), np.zeros(size))
    for block, own, following in _blocks(log, features, rows):
        weighted = own.T * log.ratio[block]
        sums.own[:] += weighted @ own
        sums.following[:, : following.shape[1]] += weighted @ following
        sums.reward[:] += weighted @ log.episodes.dataset.rewards[block]
    return sums


def _solve(
    sums: Moments, start: np.ndarray, ridges: tuple[float, float], limit: int | None
) -> Model:
    """Least-squares TD for the values, and its transpose for the weights."""
    first, second = (sums.own + ridge * np.eye(len(start)) for ridge in ridges)
    if limit is None:
        values = np.linalg.solve(first - sums.following, sums.reward)[None]
        weights = np.linalg.solve((second - sums.following).T, start)[None]
        later, onward = values, weights[0]
    else:
        # Row t is for step t of an episode: its values look ahead, and its weights back.
        values, weights = np.zeros((2, limit + 1, len(start)))
        back = np.linalg.solve(first, np.column_stack([sums.reward, sums.following]))
        forth = np.linalg.solve(second, np.column_stack([start, sums.following.T]))
        weights[0] = forth[:, 0]
        for step in range(1, limit + 1):
            values[limit - step] = back @ np.append(1, values[limit - step + 1])
            weights[step] = forth @ np.append(0, weights[step - 1])
        values, later, weights = values[:-1], values[1:], weights[:-1]
        onward = weights[:-1].sum(axis=0)
    # The ridge leaves some features out of balance, and the true values may lie along them.
    spread = np.sqrt(np.mean(np.square(values[:, 1:]), axis=1))
    bias = ridges[1] * np.linalg.norm(spread @ weights[:, 1:])
    return Model(
        values[0], weights.sum(axis=0), onward, weights.T @ values, weights.T @ later, float(bias)
    )


def _ridge(halves: list[Moments], later: np.ndarray, unit: float) -> float:
    """The one with which each half best predicts the other's rewards plus `later` values."""
    losses = np.zeros(len(_RIDGES))
    for fitted, held in (halves, halves[::-1]):
        sizes, axes = np.linalg.eigh(fitted.own)
        target = axes.T @ (fitted.reward + fitted.following @ later)
        tried = axes @ (target[:, None] / (np.maximum(sizes, 0)[:, None] + unit * _RIDGES))
        losses += (tried * (held.own @ tried)).sum(axis=0)
        losses -= 2 * (held.reward + held.following @ later) @ tried
    return float(unit * _RIDGES[losses.argmin()])


def _fit(log: Log, features: Features, rows: np.ndarray, random: np.random.Generator) -> Model:
    episodes, limit = log.episodes, None if log.episodes.one_step else log.episodes.limit
    firsts = at_most(episodes.firsts, _FITTED_STARTS, random)
    blocks = (features(x, False, *[log.wanted[x]] * 2) for x in log.vectors.blocks(firsts))
    start = sum(x.sum(axis=0) for x in blocks) / len(firsts)
    assert isinstance(start, np.ndarray)
    used = rows[log.ratio[rows] > 0]
    fitted = at_most(used, _FITTED_ROWS, random)
    halves = [_moments(log, features, x, len(start)) for x in np.array_split(fitted, 2)]
    sums, unit = Moments(*map(np.add, *halves)), max(float(log.ratio[fitted].sum()), 1e-3)
    ridge = _ridge(halves, np.zeros(len(start)), unit)
    if not episodes.one_step:
        ridge = _stable(sums, ridge, unit, episodes)
        ridge = _ridge(halves, _solve(sums, start, (ridge, ridge), limit).values, unit)
        ridge = _stable(sums, ridge * _UNDERSMOOTHING, unit, episodes) / _UNDERSMOOTHING
    model = _solve(sums, start, (ridge, ridge * _UNDERSMOOTHING), limit)
    # The weights of all the log's rows, not only the fitted ones, add up to an episode's steps.
    share = max(len(fitted), 1) / max(len(used), 1) * len(rows) / len(log.ratio)
    scaled = ("weights", "onward", "before", "after")
    return model._replace(**{name: share * getattr(model, name) for name in scaled})


def _stable(sums: Moments, ridge: float, unit: float, episodes: Episodes) -> float:
    """At least `ridge`, and enough that the model's values do not feed on themselves."""
    gamma, limit = episodes.gamma, episodes.limit
    most = max(min((1 + gamma) / 2, 1 - 1e-4), gamma + 0.1 / limit if limit else 0)
    while ridge < 10 * unit:
        step = np.linalg.solve(sums.own + ridge * np.eye(len(sums.own)), sums.following)
        if np.abs(np.linalg.eigvals(step)).max() <= most:
            return ridge
        ridge *= 10
    if most < gamma:
        raise DataError(
            "By this log, the policy's episodes never end. Give max_steps, or a gamma below 1."
        )
    return ridge


class _Flow:
    """Checks the weights in finer detail than they were fitted in.

    With the right ones, as much weight enters each situation as leaves it. Random short waves of
    the observation measure how far that fails.
    """

    def __init__(self, log: Log, random: np.random.Generator) -> None:
        self._vectors, self._episodes = log.vectors, log.episodes
        self._waves = Waves(log.vectors.size, _CHECKING_WAVES, [3, 6, 12], random)
        self._total, self._noise = np.zeros((2, _CHECKING_WAVES))

    def add(self, rows: np.ndarray, leaving: np.ndarray, entering: np.ndarray) -> None:
        before, after = (self._waves(self._vectors.observations(rows, x)) for x in (False, True))
        changes = entering[:, None] * after - leaving[:, None] * before
        starts = np.flatnonzero(np.diff(self._episodes.unit[rows], prepend=-1))
        units = np.add.reduceat(changes, starts)
        self._total += units.sum(axis=0)
        self._noise += np.square(units).sum(axis=0)

    def leak(self) -> float:
        """The weight that is out of place, in steps, beyond what noise would give."""
        excess = float(np.mean(np.square(self._total) - 1.5 * self._noise))
        return math.sqrt(2 * max(excess, 0))


def draw_folds(episodes: Episodes, count: int, random: np.random.Generator) -> np.ndarray:
    """Each row's fold. The rows of an episode share one."""
    folds = np.resize(np.arange(count, dtype=np.int8), episodes.unit[-1] + 1)
    return np.asarray(random.permutation(folds)[episodes.unit])


# On matrices this small, more threads gain little, and on a busy machine they spin for minutes.
@threadpoolctl.threadpool_limits.wrap(limits=1, user_api="blas")
def value_of(log: Log, fold: np.ndarray, features: Sequence[Features], seed: int) -> Value:
    """`features` has a function for each fold, which was not learnt from that fold's rows."""
    episodes, random = log.episodes, np.random.default_rng(seed)
    unit, first, rewards = episodes.unit, episodes.first, episodes.dataset.rewards
    errors, weights = np.zeros(unit[-1] + 1), np.zeros(unit[-1] + 1, np.float32)
    count, flow, exact = len(episodes.firsts), _Flow(log, random), log.exact and episodes.one_step
    total_ratio, lacking = float(log.ratio.sum(dtype=float)), float(log.lacking[first].mean())
    modelled = squares = bias = 0.0
    spreads = [[0.0, 0.0]]
    for held, of in enumerate(features):
        model = _fit(log, of, np.flatnonzero(fold != held), random)
        bias += 0.0 if exact else model.bias / len(features)
        rows = np.flatnonzero((fold == held) & (first | (log.ratio > 0)))
        for block, own, following in _blocks(log, of, rows):
            starting, ratio, values = first[block] / count, log.ratio[block], own @ model.values
            opening = starting * values
            if (other := first[block] & (log.logged[block] != log.wanted[block]).any(axis=1)).any():
                at = block[other]
                opening[other] = of(at, False, *[log.wanted[at]] * 2) @ model.values / count
            weight = ratio / (total_ratio or 1) if exact else ratio * (own @ model.weights)
            if episodes.one_step:
                error = weight * (rewards[block] - values)
            else:
                ahead = np.sum(own @ model.after * following - own @ model.before * own, axis=1)
                error = weight * rewards[block] + ratio * ahead
                onward = ratio * (own @ model.onward) * ~episodes.dataset.terminated[block]
                onward *= episodes.gamma
                flow.add(block, weight - starting, onward)
                lacking += np.maximum(onward, 0) @ log.lacking[np.minimum(block + 1, len(unit) - 1)]
                if (used := weight != 0).any():
                    spreads.append([values.std(), np.median(np.abs(error[used] / weight[used]))])
            np.add.at(errors, unit[block], opening + error)
            np.add.at(weights, unit[block], weight)
            modelled, squares = modelled + opening.sum(), squares + weight @ weight
    mean, steps, leak = float(errors.sum()), float(np.abs(weights).sum()), flow.leak()
    np.subtract.at(errors, unit[first], mean / count)
    # Weight that is out of place meets the model's error, which adds up over an episode's steps.
    spread, step_error = np.mean(spreads[1:] or spreads, axis=0)
    bias = math.hypot(bias, leak * np.minimum(spread, step_error * math.sqrt(steps)))
    typical = squares / (steps or 1)
    return Value(mean, float(modelled), errors, weights, float(typical), leak, bias, float(lacking))
