"""Which actions a log tried, and where. It tells what can be learnt and judged from the log."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfagents_lite.experience import tables
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.preprocessing import CLIP
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import random_actions

_MAX_COLUMNS, _SAMPLED_ROWS, _BLOCK_ROWS = 256, 10_000, 8192
_TREES, _MIN_LEAF, _MAX_DIRECTIONS = 8, 10, 16
# Continuous actions, which run from -1 to 1, are alike within cells of this width.
_CELL = 0.25
# The log lacks an action if this many trees find too few like it, or far fewer than usual.
_VOTES, _MIN_TRIES, _MIN_SHARE = 3, 2, 0.01


def mean_and_deviation(blocks: Callable[[], Iterable[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Of each element, in float64. The deviation of one that never varied is exactly 0."""
    origin = next(iter(blocks()))[0].astype(np.float64)
    sums = [(len(x), (x - origin).sum(axis=0)) for x in blocks()]
    count, total = map(sum, zip(*sums, strict=True))
    mean = origin + total / count
    return mean, np.sqrt(sum(np.square(x - mean).sum(axis=0) for x in blocks()) / count)


def at_most(rows: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    return rows if len(rows) <= count else np.sort(random.choice(rows, count, replace=False))


def _flat(field: Field, frames: np.ndarray) -> np.ndarray:
    """Categories are one-hot, so that no two of them are nearer than any others."""
    rows = frames.reshape(len(frames), -1)
    if not field.categories or field.binary:
        return rows
    starts, counts = (np.broadcast_to(x, field.frame_shape).ravel() for x in field.categories)
    values = np.concatenate([np.arange(x, x + n) for x, n in zip(starts, counts, strict=True)])
    return np.asarray(np.repeat(rows, counts, axis=1) == values)


class Vectors:
    """A log's observations and actions as flat float32 rows without units."""

    def __init__(self, steps: Transitions, random: np.random.Generator) -> None:
        self.steps, self._actions = steps, steps.task.actions
        self.sample = at_most(np.arange(len(steps.dataset)), _SAMPLED_ROWS, random)
        """Enough rows for statistics."""
        mean, deviation = mean_and_deviation(lambda: map(self._raw, self.blocks(self.sample)))
        flags = np.concatenate([np.full(x.shape[1], is_flag) for is_flag, x in self._parts()])
        # Of too many columns, a random few numbers stay, or else all and the commonest categories.
        rank = np.where(flags, deviation, 1 + random.random(len(flags))) * (deviation > 0)
        self._kept = np.sort(np.argsort(-rank)[: np.clip(np.count_nonzero(rank), 1, _MAX_COLUMNS)])
        scale = np.where(flags, 0.5, np.where(deviation > 0, deviation, np.inf))
        self._mean, self._scale = mean[self._kept], scale[self._kept]
        self.size = len(self._kept)
        choices, levels = self._actions.discrete_part, self._actions.continuous_part
        self.choices = choices.size if choices else 0
        """How many of an action's first columns are discrete."""
        self._center, self._radius = np.zeros(self._actions.size), np.ones(self._actions.size)
        if choices:
            self._center[: self.choices] = choices.starts
        if levels:
            seen = mean_and_deviation(lambda: [steps.raw_actions(self.sample)[:, self.choices :]])
            # Without bounds, the range is a uniform one as spread out as the logged actions.
            radius = np.where(levels.bounded, levels.radius, 3**0.5 * seen[1])
            self._center[self.choices :] = np.where(levels.bounded, levels.center, seen[0])
            self._radius[self.choices :] = np.where(radius > 0, radius, 1)

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        for block in self.steps.blocks(rows):
            yield from np.split(block, range(_BLOCK_ROWS, len(block), _BLOCK_ROWS))

    def _parts(
        self, rows: np.ndarray | None = None, outcome: bool = False
    ) -> Iterator[tuple[bool, np.ndarray]]:
        """Each frame of each field, and whether it holds flags."""
        steps, rows = self.steps, self.sample[:1] if rows is None else rows
        for field in steps.task.inputs:
            for age in range(steps.task.frame_stack):
                at = steps.earlier(rows, age - outcome) if age else rows
                frames = steps.unrounded(field, at, outcome and not age)
                yield field.categories is not None, _flat(field, frames)

    def _raw(self, rows: np.ndarray, outcome: bool = False) -> np.ndarray:
        return np.concatenate([x for _, x in self._parts(rows, outcome)], axis=1, dtype=np.float64)

    def observations(self, rows: np.ndarray, outcome: bool = False) -> np.ndarray:
        """The standardised observations before `rows`, or after them."""
        raw = (self._raw(x, outcome)[:, self._kept] for x in self.blocks(rows))
        scores = [np.clip((x - self._mean) / self._scale, -CLIP, CLIP) for x in raw]
        return np.concatenate(scores, dtype=np.float32)

    def actions(self, sent: np.ndarray) -> np.ndarray:
        """The env's actions, as indices from 0 followed by levels from -1 to 1."""
        return ((sent.reshape(len(sent), -1) - self._center) / self._radius).astype(np.float32)

    def logged(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self.actions(self.steps.raw_actions(x)) for x in self.blocks(rows)])

    def one_hot(self, actions: np.ndarray) -> np.ndarray:
        """What `actions` gave, with a column for each value of each choice."""
        counts = part.counts if (part := self._actions.discrete_part) else ()
        flags = [actions[:, [at]] == np.arange(count) for at, count in enumerate(counts)]
        return np.concatenate([*flags, actions[:, self.choices :]], axis=1, dtype=np.float32)


class Tries(NamedTuple):
    """For each row, how often the log's other rows in similar situations took some action."""

    share: np.ndarray
    """For a discrete action, this estimates the logging policy's probability."""
    lacking: np.ndarray
    """Whether that was too seldom to learn from."""


class Coverage:
    """Decision trees that predict the logged action. Rows in one leaf are in similar situations.

    Unlike nearest neighbours, leaves end where the logging policy changes its mind.
    """

    def __init__(self, vectors: Vectors, rows: np.ndarray, random: np.random.Generator) -> None:
        from sklearn.tree import DecisionTreeClassifier  # It takes a second to import.

        self._random, self.logged = random, vectors.logged(rows)
        self._discrete = np.arange(self.logged.shape[1]) < vectors.choices
        chances = vectors.steps.dataset.probabilities
        self._certain = None if chances is None else chances[rows] == 1
        seen, taken = vectors.observations(vectors.sample), vectors.logged(vectors.sample)
        # A tree cuts along columns, so it also gets the directions that a linear rule would use.
        target = vectors.one_hot(taken)
        target = target[:, np.argsort(-target.var(axis=0))[:_MAX_DIRECTIONS]]
        target -= target.mean(axis=0)
        directions = np.linalg.solve(seen.T @ seen + np.eye(vectors.size), seen.T @ target)

        def inputs(seen: np.ndarray) -> np.ndarray:
            return np.concatenate([seen, seen @ directions], axis=1, dtype=np.float32)

        seen, half = inputs(seen), max(len(seen) // 2, 1)
        labels = np.round(taken / np.where(self._discrete, 1, _CELL)).astype(int)
        # A cut stays only if it gains more bits than the best of many would by chance.
        kinds = sum(len(np.unique(x)) - 1 for x in labels.T)
        by_chance = (kinds / 2 + (5 * kinds) ** 0.5 + 5) / np.log(2) / half / labels.shape[1]
        trees = []
        for seed in random.integers(2**31, size=_TREES):
            tree = DecisionTreeClassifier(
                criterion="entropy",
                min_samples_leaf=_MIN_LEAF,
                ccp_alpha=by_chance,
                random_state=seed,
            )
            part = random.permutation(len(seen))[:half]
            with warnings.catch_warnings(action="ignore"):  # A small log has few rows a label.
                trees.append(tree.fit(seen[part], labels[part]))
        self._leaves, done = np.empty((_TREES, len(rows)), np.uint16), 0
        for block in vectors.blocks(rows):
            seen = inputs(vectors.observations(block))
            self._leaves[:, done : done + len(block)] = [tree.apply(seen, False) for tree in trees]
            done += len(block)

    def _cells(self, leaves: np.ndarray, actions: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """A hash of each row's leaf and action. `grid` has each column's width, offset, key."""
        cells = leaves.astype(np.uint32)
        for values, (width, offset, key) in zip(actions.T, grid.tolist(), strict=True):
            cells += np.floor(values / width + offset).astype(np.int32).view(np.uint32) * int(key)
        return cells

    def tries(self, actions: np.ndarray, columns: slice = slice(None)) -> Tries:
        """How often each row's action of `actions` was tried, or just some `columns` of it."""
        random, discrete = self._random, self._discrete[columns]
        logged, actions = self.logged[:, columns], actions[:, columns]
        width = np.where(discrete, 1, _CELL * np.count_nonzero(~discrete) ** 0.5)
        share, votes = np.zeros(len(actions), np.float32), np.zeros(len(actions), np.uint8)
        for leaves in self._leaves:
            # Each tree has a grid of its own, so that no cell's edge matters much.
            offset = np.where(discrete, 0.5, random.random(len(width)))
            grid = np.column_stack([width, offset, 2 * random.integers(2**31, size=len(width)) + 1])
            own = self._cells(leaves, logged, grid)
            cells, counts = np.unique(own, return_counts=True)
            sizes = np.bincount(leaves)
            # A few tries in a large leaf may all lie on its edge, unless probabilities say not.
            usual = np.square(counts, dtype=float).sum() / np.square(sizes, dtype=float).sum()
            least = np.maximum(_MIN_SHARE * usual * sizes * (self._certain is None), _MIN_TRIES)
            for rows in tables.blocks(len(own), 32):
                asked = self._cells(leaves[rows], actions[rows], grid)
                place = np.minimum(np.searchsorted(cells, asked), len(cells) - 1)
                found = counts[place] * (cells[place] == asked) - (own[rows] == asked)
                share[rows] += found / np.maximum(sizes - 1, 1)[leaves[rows]] / _TREES
                votes[rows] += (found < least[leaves[rows]]) & (own[rows] != asked)
        lacking = votes >= _VOTES
        if self._certain is not None and self._certain.all():
            lacking = (logged != actions).any(axis=1)  # The logging policy never had a choice.
        return Tries(share, lacking)


def untried_shares(steps: Transitions) -> tuple[float, float]:
    """How much of the legal actions a log lacks, from 0 to 1: as wholes, and part by part.

    The second is large only for a log that always did the same in the same situation.
    """
    random = np.random.default_rng(0)
    vectors = Vectors(steps, random)
    rows = at_most(np.arange(len(steps.dataset)), 10 * _SAMPLED_ROWS, random)
    coverage = Coverage(vectors, rows, random)
    legal = [random_actions(steps.task, steps.frames(x), random) for x in vectors.blocks(rows)]
    actions = vectors.actions(np.concatenate(legal))

    def untried(columns: slice) -> float:
        other = (np.abs(actions - coverage.logged)[:, columns] > _CELL).any(axis=1)
        return float(coverage.tries(actions, columns).lacking[other].mean()) if other.any() else 0.0

    parts = [untried(slice(at, at + 1)) for at in range(actions.shape[1])]
    return untried(slice(None)), float(np.mean(parts))
