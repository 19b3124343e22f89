"""`estimate_return`: what a policy would earn, judged from a log, and how sure that is."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np
import scipy.special

from tfagents_lite.errors import DataError, SettingsError, UsageError
from tfagents_lite.estimation.doubly_robust import Log, Value, draw_folds, value_of
from tfagents_lite.estimation.episodes import Episodes, first_flags, numbered
from tfagents_lite.estimation.features import Features, RandomFeatures, with_reward_guess
from tfagents_lite.estimation.fitted_q import FittedQ, LearntFeatures
from tfagents_lite.estimation.report import Estimate, Interval
from tfagents_lite.experience.coverage import Coverage, Vectors
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.running.evaluation import Acting
from tfagents_lite.running.playable import Playable
from tfagents_lite.running.recording import acting_by
from tfagents_lite.values import whole_number

_FOLDS, _NETWORK_FOLDS, _UPDATES = 5, 2, 20_000
_MAX_UNSUPPORTED = 0.2
# Below this effective size a sample's spread says too little, and only the rewards' range is left.
_MIN_SIZE = 8
# An episode counts as trained on if this share of its rows was. Fewer may match by chance.
_TRAINED_SHARE = 0.1
# The interval leaves room for this many rows with the most extreme reward, as if still to come.
_UNSEEN_ROWS = 1.5


def _acting(policy: Any, dataset: Dataset) -> tuple[Transitions, Acting]:
    if isinstance(policy, Playable):
        return policy.acting_on(dataset)
    if not callable(policy):
        raise SettingsError(
            f"estimate_return needs an agent, an export or a function, not {policy!r:.60}."
        )
    steps = Transitions(
        dataset, dataset.task().unrounded() if isinstance(dataset, Dataset) else None
    )
    return steps, acting_by(policy, steps.task)


def _trained(policy: Any, dataset: Dataset, first: np.ndarray) -> np.ndarray:
    """Whether the policy was trained on each row's episode."""
    known = policy.trained_rows() if isinstance(policy, Playable) else ()
    if not len(known):
        return np.zeros(len(dataset), bool)
    known, episode = np.asarray(known), numbered(dataset, first)
    found = [known[np.searchsorted(known, x) % len(known)] == x for x in dataset.row_ids()]
    matches = found[0] | found[1]
    # A few new rows equal trained ones by chance, or share a hash with one.
    if matches.sum() <= 3 + len(matches) * (0.005 + 4 * len(known) / 2**32) < len(matches):
        return np.zeros(len(dataset), bool)
    counts = np.bincount(episode[matches], minlength=episode[-1] + 1)
    lengths = np.bincount(episode)
    return np.asarray(counts >= np.clip(_TRAINED_SHARE * lengths, 2, lengths))[episode]


def _choices(vectors: Vectors, episodes: Episodes, acting: Acting) -> tuple[np.ndarray, np.ndarray]:
    """The policy's action at each row's observation, and at the next one."""
    steps = vectors.steps

    def chosen(rows: np.ndarray, outcome: bool) -> np.ndarray:
        sent = (acting.act(steps.fields(x, outcome), None)["action"] for x in vectors.blocks(rows))
        return np.concatenate([vectors.actions(x) for x in sent])

    wanted = chosen(np.arange(len(steps.dataset)), False)
    if episodes.one_step:
        return wanted, wanted
    following = np.roll(wanted, -1, axis=0)
    if len(cut := np.flatnonzero(np.roll(steps.first, -1) & ~steps.dataset.terminated)):
        following[cut] = chosen(cut, True)
    return wanted, following


def _likeness(log: Log, width: float = 1.0) -> np.ndarray:
    """1 where the logged action is the policy's. For continuous ones it falls with the distance."""
    gaps, choices = log.logged - log.wanted, log.vectors.choices
    same = ~gaps[:, :choices].any(axis=1)
    if log.discrete:
        return same.astype(np.float32)
    squares, count = np.square(gaps[:, choices:]).mean(axis=1), len(gaps)
    # The reach shrinks as the log grows, at the usual rate for kernels.
    near = np.quantile(squares[same], min(1.8 * count**-0.2, 1)) if same.any() else 0
    reach = width**2 * max(float(near) * 1.01, (1.3 * count**-0.2) ** 2)
    return np.asarray(same * np.maximum(1 - squares / reach, 0), np.float32)


def _weighted(log: Log, coverage: Coverage) -> tuple[Log, list[str]]:
    """The log with its `ratio` and `lacking`, and a note if the logging policy had to be fitted."""
    tries, likeness = coverage.tries(log.wanted), _likeness(log)
    count, given = len(likeness), log.episodes.dataset.probabilities
    # Fitting the weights mends what is off in these, so none is allowed to be extreme.
    fitted = likeness / np.maximum(tries.share, max(0.2 * likeness.mean(), 1 / count))
    log = log._replace(ratio=fitted if log.discrete else likeness, lacking=tries.lacking)
    note = "{}, so the logging policy was fitted from the observations."
    if given is None:
        return log, [note.format("The log has no probabilities")]
    if not log.discrete:
        return log, [note.format("Probabilities say nothing of continuous actions")]
    # With the right probabilities the ratios average 1, less the share that was never tried.
    ratio = (likeness / given).astype(np.float32)
    noise = 4 * math.sqrt(max(ratio.var(dtype=float), fitted.var(dtype=float)) / count) + 1e-6
    if not 1 - tries.lacking.mean() - noise <= ratio.mean(dtype=float) <= 1 + noise:
        return log, [note.format("The log's probabilities do not fit its actions' frequencies")]
    return log._replace(ratio=ratio, exact=True), []


def _interval(mean: float, errors: np.ndarray, size: float, more: Sequence[Interval]) -> Interval:
    """`more` has further deviations, below and above. The first joins the noise; the rest add."""
    count = len(errors)
    variance = np.square(errors).sum() * count / max(count - 1, 1)
    factor = scipy.special.stdtrit(max(min(size, count) - 1, 1), 0.975)
    below, above = (
        factor * math.sqrt(variance + noise**2) + sum(rest)
        for noise, *rest in zip(*more, strict=True)
    )
    return float(mean - below), float(mean + above)


def _logged(log: Log, fold: np.ndarray, features: Features, seed: int) -> tuple[float, np.ndarray]:
    """The logging policy's return, and each unit's share in its error."""
    episodes = log.episodes
    if episodes.complete:
        whole = ~np.isnan(episodes.returns)
        mean = float(episodes.returns[whole].mean())
        errors = (episodes.returns[whole] - mean) / whole.sum()
        return mean, np.bincount(episodes.start_unit[whole], errors, episodes.unit[-1] + 1)
    # Episodes were cut short, so the rest of them is modelled, as it is for the policy.
    none, even = np.zeros_like(log.logged), episodes.weights
    own = log._replace(logged=none, wanted=none, next_wanted=none, ratio=even, exact=False)
    value = value_of(own, fold, [features] * _FOLDS, seed)
    return value.mean, value.errors


def _smoothing_bias(value: Value, narrower: Value) -> float:
    """Nearby actions stand in for a continuous one. Halving their reach shows what that costs."""
    noise = np.square(narrower.errors - value.errors).sum()
    return 2 * math.sqrt(max((narrower.mean - value.mean) ** 2 - 2 * noise, 0))


def _report(log: Log, value: Value, logged: tuple[float, np.ndarray], smoothing: float) -> Estimate:
    episodes, rewards = log.episodes, log.episodes.dataset.rewards
    lowest, highest = episodes.bounds()
    squares = np.square(value.weights, dtype=float).sum()
    size = min(value.weights.sum(dtype=float) ** 2 / squares if squares else 0, len(value.errors))
    mean = value.mean if size >= _MIN_SIZE else value.model
    mean = min(max(mean, lowest), highest) if log.discrete or size < _MIN_SIZE else mean
    # An action that the log lacks may end as badly as the worst episode, or as well as the best.
    seen = episodes.returns[~np.isnan(episodes.returns)] if episodes.complete else (lowest, highest)
    reach = (max(mean - np.min(seen), rewards.std()), max(np.max(seen) - mean, rewards.std()))
    lacking = min(value.lacking, 1.0)
    middle, room = rewards.mean(dtype=float), _UNSEEN_ROWS * value.typical_weight
    unseen = (room * (middle - rewards.min()), room * (rewards.max() - middle))
    more: list[Any] = [
        [math.hypot(x, value.bias) for x in unseen],
        [lacking and lacking * x for x in reach],
        (smoothing, smoothing),
    ]
    estimate = Estimate(mean)
    estimate.logged_return, estimate.gain = logged[0], mean - logged[0]
    estimate.logged_interval = _interval(*logged, len(episodes.firsts), [(0, 0)])
    low, high = _interval(mean, value.errors, size, more)
    gain = _interval(estimate.gain, value.errors - logged[1], size, more)
    estimate.doubt = (
        f"the difference is within the noise of {len(episodes.firsts):,} episodes, which tell as "
        f"much about this policy as {size:,.0f} of its own would"
    )
    if size < _MIN_SIZE:
        low, high, gain = lowest, highest, (lowest - logged[0], highest - logged[0])
        estimate.doubt = "too few of the logged episodes show what the policy would do"
    elif log.discrete:
        low, high = max(low, lowest), min(high, highest)
        least, most = estimate.logged_interval
        gain = (max(gain[0], lowest - most), min(gain[1], highest - least))
    mainly_lacking = lacking > 0.1 or (lacking and lacking * sum(reach) > (high - low) / 2)
    if mainly_lacking and len(episodes.firsts) >= _MIN_SIZE:
        estimate.doubt = (
            f"the log did not try the policy's action in {log.lacking.mean():.0%} of its situations"
        )
    estimate.interval, estimate.gain_interval = (low, high), gain
    estimate.effective_size, estimate.episodes = float(size), len(episodes.firsts)
    estimate.unsupported, estimate.max_steps = float(log.lacking.mean()), episodes.limit
    return estimate


def estimate_return(
    policy: Playable | Callable[..., Any],
    dataset: Dataset,
    gamma: float | None = None,
    updates: int | None = None,
    *,
    max_steps: int | None = None,
    first_rows: Any = None,
    max_unsupported: float | None = None,
    seed: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int | Literal["auto"] = "auto",
    **settings: Any,
) -> Estimate:
    """The mean discounted return of a policy's best actions, with a 95% interval.

    Args:
        policy: An agent, an export, or a function from an observation, or a table's row as a
            dict, to an action. Episodes that an agent or export was trained on are left out.
        dataset: A log of any policy on the same task, with each episode's rows together.
        gamma: The discount. 1 needs episodes that end, and episodes of one step need none.
        updates: Also fits a value network, for this long. By default one is fitted for 20,000
            updates if the task needs it, or if `callbacks` or `settings` are given.
        max_steps: Counts only this many steps of an episode. The default is the log's time
            limit, if it shows one.
        first_rows: The rows that begin an episode, as numbers or as a flag for each row. With
            them the rows may be in any order. The default is those after a marked end.
        max_unsupported: Refuses a policy if the log lacks its action at a larger share of the
            observations. The default is a fifth, unless the log has probabilities below 1.
        seed: Determines the folds and the models.
        callbacks: As in `Agent.fit`, for the value network.
        verbose: As in `Agent.fit`, for the value network.
        **settings: Those of the value network, as in DDPG: `hidden_units` and so on.
    """
    steps, acting = _acting(policy, dataset)
    if acting.memory or "memory" in settings:
        raise UsageError("estimate_return cannot judge with memory, as a log has no states of it.")
    if not (
        max_unsupported is None
        or (isinstance(max_unsupported, int | float) and 0 <= max_unsupported <= 1)
    ):
        raise SettingsError(f"max_unsupported must be from 0 to 1, not {max_unsupported!r}.")
    if gamma is None and not dataset.terminated.all():
        raise SettingsError("This log has episodes of several steps, so give gamma, such as 0.95.")
    gamma = FittedQ.Settings.read("estimate_return", {"gamma": 1 if gamma is None else gamma}).gamma
    max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
    seed = whole_number("seed", seed, minimum=0)
    images = any(field.image_axes for field in steps.task.inputs)
    network_wanted = updates is not None or callbacks or settings or images
    updates = whole_number("updates", _UPDATES if updates is None else updates)
    network = LearntFeatures(updates, seed, {"callbacks": callbacks, "verbose": verbose}, settings)
    if steps.task.frame_stack > 1:
        dataset.order.require("frame_stack")

    first, notes = first_flags(dataset, first_rows), []
    trained = _trained(policy, dataset, first)
    flattered = trained.any() and (first & ~trained).sum() < max(_MIN_SIZE, 0.02 * first.sum())
    if trained.any() and not flattered:
        notes.append(f"Left out: {(first & trained).sum():,} episodes that it was trained on.")
        steps, first = Transitions(steps.dataset.take(~trained), steps.task), first[~trained]

    random = np.random.default_rng(seed)
    episodes, vectors = Episodes(steps.dataset, first, gamma, max_steps), Vectors(steps, random)
    coverage = Coverage(vectors, np.arange(len(first)), random)
    log = Log(
        vectors, episodes, coverage.logged, *_choices(vectors, episodes, acting), first, first
    )
    log, fitted = _weighted(log, coverage)
    del coverage
    explored = dataset.probabilities is not None and (dataset.probabilities < 1).any()
    if max_unsupported is None:
        max_unsupported = 1 if explored else _MAX_UNSUPPORTED
    if (unsupported := log.lacking.mean()) > max_unsupported:
        raise DataError(
            f"At {unsupported:.0%} of the logged observations, the policy's action is far from all "
            "that the log tried nearby, so it cannot tell what the policy earns. Log with more "
            "exploration, or train with a higher conservatism. max_unsupported=1 gives the bounds."
        )

    if flattered:
        # The rows where it agrees with the log are the lucky ones, so they get no more weight.
        log = log._replace(ratio=np.ones_like(log.ratio), exact=False)
    log.ratio[:] *= episodes.weights
    base, fold = RandomFeatures(vectors, episodes, random), draw_folds(episodes, _FOLDS, random)
    logged = _logged(log, fold, base, seed)
    features: list[Features] = [base] * _FOLDS
    if episodes.one_step and log.discrete and not (base.has_products or flattered):
        features = [with_reward_guess(base, vectors, log.logged, log.wanted, fold)] * _FOLDS
    if network_wanted or (value := value_of(log, fold, features, seed)).leak > 1:
        fold = draw_folds(episodes, _NETWORK_FOLDS, random)
        features = [network(log, base, np.flatnonzero(fold != x)) for x in range(_NETWORK_FOLDS)]
        value = value_of(log, fold, features, seed)
    smoothing = 0.0
    if flattered:
        value = value._replace(weights=np.zeros_like(value.weights))
    elif not log.discrete:
        narrow = log._replace(ratio=_likeness(log, 0.5) * episodes.weights)
        smoothing = _smoothing_bias(value, value_of(narrow, fold, features, seed))
    estimate = _report(log, value, logged, smoothing)
    if flattered:
        estimate.doubt = (
            "the policy was trained on these very episodes, so only a model's guess is given. "
            "Keep some aside with Dataset.split"
        )
    estimate.notes = [] if flattered else notes + fitted
    estimate.history = network.history
    return estimate
