"""Features of an observation and an action, in which a value is taken to be linear."""

from collections.abc import Callable, Iterator

import numpy as np

from tfagents_lite.estimation.episodes import Episodes
from tfagents_lite.experience.coverage import Vectors, at_most

# From rows, whether to take their outcome, the action there and the policy's, to a row each.
Features = Callable[[np.ndarray, bool, np.ndarray, np.ndarray], np.ndarray]

_WAVES, _MAX_PRODUCTS, _AGE_KNOTS, _KERNEL_ROWS = 192, 96, 12, 500
_MAX_GUESSES = 200_000
# A feature's size says how little it is shrunk. The mean is all but free.
_MEAN, _LINEAR, _AGE, _OFFSET = 1000.0, 5.0, 3.0, 10.0


class Waves:
    """Random Fourier features (Rahimi and Recht, 2007), each of one of the `frequencies`.

    Most take only a few columns, as most effects in a table do.
    """

    def __init__(
        self, columns: int, count: int, frequencies: list[float], random: np.random.Generator
    ) -> None:
        taken = np.minimum(random.choice([1, 2, 3, columns], count), columns)
        chosen = random.random((columns, count)).argsort(axis=0) < taken
        sizes = random.choice(frequencies, count) / np.sqrt(taken)
        self._kernel = (chosen * random.normal(size=chosen.shape) * sizes).astype(np.float32)
        self._phase = random.uniform(0, 2 * np.pi, count).astype(np.float32)

    def __call__(self, values: np.ndarray, shift: np.ndarray | int = 0) -> np.ndarray:
        return np.asarray(np.cos(values @ self._kernel + self._phase + shift))


class RandomFeatures:
    """The columns, their products with the action, and waves whose phase the action shifts.

    The step's number is there too, since customers and machines age in ways that a log leaves out.
    """

    def __init__(self, vectors: Vectors, episodes: Episodes, random: np.random.Generator) -> None:
        self._vectors, self._age = vectors, episodes.age
        seen, size = vectors.size, vectors.steps.task.actions.feature_size
        self._waves = Waves(seen, _WAVES, [0.7, 0.7, 1.4, 1.4, 2.8], random)
        shifts = random.normal(size=(size, _WAVES)) * (random.random(_WAVES) < 0.6)
        self._shifts = (1.5 * shifts / vectors.steps.task.actions.size**0.5).astype(np.float32)
        self.has_products = seen * size <= _MAX_PRODUCTS
        if self._age is not None:
            ages = np.arange(episodes.longest + 1)
            knots = np.quantile(self._age[vectors.sample], np.linspace(0, 1, _AGE_KNOTS + 1))
            knots = np.unique(np.round([*knots, max(knots[-1] - 1, 0)]))
            hats = [np.interp(ages, knots, peak) for peak in np.eye(len(knots))]
            self._hats = _AGE * np.array(hats, np.float32).T
            self._late = np.interp(ages, knots, np.linspace(-1, 1, len(knots))).astype(np.float32)

    def __call__(
        self, rows: np.ndarray, outcome: bool, action: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        vectors = self._vectors
        seen, taken = vectors.observations(rows, outcome), vectors.one_hot(action)
        waves = self._waves(seen, taken @ self._shifts)
        seen /= np.float32(seen.shape[1] ** 0.5)
        offset = _OFFSET * (action - wanted)[:, vectors.choices :]
        parts = [np.full((len(rows), 1), _MEAN), _LINEAR * seen, taken, waves * (4 / _WAVES) ** 0.5]
        parts += [offset, np.square(offset)]
        if self.has_products:
            parts.append((seen[:, :, None] * taken[:, None]).reshape(len(rows), -1))
        if self._age is not None:
            age = self._age[rows] + outcome
            parts += [self._hats[age], self._late[age, None] * seen[:, :_MAX_PRODUCTS] / 2]
        return np.concatenate(parts, axis=1, dtype=np.float64)


def _guess_rewards(
    vectors: Vectors,
    taken: np.ndarray,
    asked: np.ndarray,
    fold: np.ndarray,
    random: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of `asked`, and what they would be paid, judged by other folds' rows of `taken`."""
    from sklearn.kernel_ridge import KernelRidge

    def seen(rows: np.ndarray) -> np.ndarray:
        return np.clip(vectors.observations(rows), -2, 2, dtype=float)

    rewards = vectors.steps.dataset.rewards
    for held in np.unique(fold[asked]):
        if len(rows := at_most(taken[fold[taken] != held], _KERNEL_ROWS, random)):
            mean = rewards[rows].mean(dtype=float)
            model = KernelRidge(0.1, kernel="rbf", gamma=1.5 / vectors.size)
            model.fit(seen(rows), rewards[rows] - mean)
            for block in vectors.blocks(asked[fold[asked] == held]):
                yield block, model.predict(seen(block)) + mean


def with_reward_guess(
    base: Features, vectors: Vectors, logged: np.ndarray, wanted: np.ndarray, fold: np.ndarray
) -> Features:
    """Adds a guess at what the policy's discrete action pays, from other folds' rows with it.

    With many columns and many actions, random waves are too few to serve each action.
    """
    middle, random = vectors.steps.dataset.rewards.mean(dtype=float), np.random.default_rng(0)
    actions = np.unique(np.vstack([wanted[vectors.sample], logged[vectors.sample]]), axis=0)
    # Where one action is right and the rest are wrong, its lead tells more than its own guess.
    compared = len(actions) * len(fold) <= _MAX_GUESSES
    guess, rival = np.zeros(len(fold), np.float32), np.full(len(fold) if compared else 0, -np.inf)
    for action in actions:
        taken, own = np.flatnonzero((logged == action).all(axis=1)), (wanted == action).all(axis=1)
        asked = np.flatnonzero(own | compared)
        for block, paid in _guess_rewards(vectors, taken, asked, fold, random):
            found, mine = paid - middle, own[block]
            guess[block[mine]] = found[mine]
            rival[block[~mine]] = np.maximum(rival[block[~mine]], found[~mine])
    columns = [guess * (_MEAN / (guess.std() or 1))]
    if compared:
        lead = np.where(np.isfinite(rival), guess - rival, 0)
        columns.append(_MEAN * np.tanh(2 * lead / (lead.std() or 1)))
    # In a small log the guess has used every row, and the other features would only add noise.
    kept = slice(None if len(fold) > 5 * _KERNEL_ROWS else 1)
    guesses = np.column_stack(columns)
    return lambda rows, *step: np.hstack([base(rows, *step)[:, kept], guesses[rows]])
