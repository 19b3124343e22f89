"""Which actions a log tried, and where. It tells what can be learnt and judged from the log."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.preprocessing import CLIP
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import random_actions

_MAX_COLUMNS, _SAMPLED_ROWS, _BLOCK_ROWS = 256, 10_000, 8192
_TREES, _MIN_LEAF, _MAX_DIRECTIONS = 8, 20, 16
# Continuous actions, which run from -1 to 1, are alike within cells of this width.
_CELL = 0.25
# An action counts as tried if this many like it were logged in similar situations.
_MIN_TRIES = 2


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

    count: np.ndarray
    share: np.ndarray
    """For a discrete action, this estimates the logging policy's probability."""

    @property
    def lacking(self) -> np.ndarray:
        return self.count < _MIN_TRIES


class Coverage:
    """Decision trees that predict the logged action. Rows in one leaf are in similar situations.

    Unlike nearest neighbours, leaves end where the logging policy changes its mind.
    """

    def __init__(self, vectors: Vectors, rows: np.ndarray, random: np.random.Generator) -> None:
        from sklearn.tree import DecisionTreeRegressor  # It takes a second to import.

        self._vectors, self._random = vectors, random
        self.logged = vectors.logged(rows)
        seen, taken = vectors.observations(vectors.sample), vectors.logged(vectors.sample)
        target = vectors.one_hot(taken).astype(np.float64)
        target -= target.mean(axis=0)
        # A tree cuts along columns, so it also gets the directions that a linear rule would use.
        linear = np.linalg.solve(seen.T @ seen + np.eye(seen.shape[1]), seen.T @ target)
        self._directions = linear[:, np.argsort(-target.var(axis=0))[:_MAX_DIRECTIONS]]
        inputs, half = self._inputs(seen), max(len(seen) // 2, 1)
        # A cut stays only if it explains more than the best of many would by chance.
        chance = 2 * np.log(inputs.size) * target.var(axis=0).max() / half
        trees = []
        for seed in random.integers(2**31, size=_TREES):
            tree = DecisionTreeRegressor(
                min_samples_leaf=_MIN_LEAF // 2,
                ccp_alpha=chance / target.shape[1],
                random_state=seed,
            )
            part = random.permutation(len(seen))[:half]
            trees.append(tree.fit(inputs[part], target[part]))
        blocks = (self._inputs(vectors.observations(x)) for x in vectors.blocks(rows))
        self._leaves = np.concatenate(
            [np.array([tree.apply(x, False) for tree in trees], np.uint16) for x in blocks], axis=1
        )

    def _inputs(self, seen: np.ndarray) -> np.ndarray:
        return np.concatenate([seen, seen @ self._directions], axis=1, dtype=np.float32)

    def tries(self, actions: np.ndarray, columns: slice = slice(None)) -> Tries:
        """How often each row's action of `actions` was tried, or just some `columns` of it."""
        random, size = self._random, actions.shape[1]
        discrete = np.arange(size) < self._vectors.choices
        width = np.where(discrete, 1, _CELL * np.count_nonzero(~discrete[columns]) ** 0.5)
        count, share = np.zeros((2, len(actions)), np.float32)
        for leaves in self._leaves:
            # Each tree has a grid of its own, so that no cell's edge matters much.
            offset = np.where(discrete, 0.5, random.random(size)).astype(np.float32)
            factors = random.integers(2**31, size=size, dtype=np.uint32) * 2 + 1
            logged, asked = leaves.astype(np.uint32), leaves.astype(np.uint32)
            for at in range(size)[columns]:
                for keys, x in ((logged, self.logged), (asked, actions)):
                    cell = np.floor(x[:, at] / np.float32(width[at]) + offset[at])
                    keys += cell.astype(np.int32).view(np.uint32) * factors[at]
            cells, counts = np.unique(logged, return_counts=True)
            place = np.minimum(np.searchsorted(cells, asked), len(cells) - 1)
            found = counts.astype(np.float32)[place] * (cells[place] == asked) - (logged == asked)
            count += found / _TREES
            share += found / np.maximum(np.bincount(leaves) - 1, 1).astype(np.float32)[leaves]
        return Tries(count, share / _TREES)


def untried_shares(steps: Transitions) -> tuple[float, float]:
    """How much of the legal actions a log lacks, from 0 to 1: as wholes, and part by part.

    The second is near 1 only for a log that always did the same in the same situation.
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
