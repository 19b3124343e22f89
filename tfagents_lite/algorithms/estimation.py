"""`estimate_return`: judging a policy from a log, by fitted Q evaluation (Le et al., 2019)."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfagents_lite import heads, losses, networks
from tfagents_lite.agent.agent import Agent
from tfagents_lite.errors import DataError, SettingsError, UsageError
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.exploration import Exploration
from tfagents_lite.heads import action_features
from tfagents_lite.preprocessing import CLIP
from tfagents_lite.running.evaluation import Acting
from tfagents_lite.running.playable import Playable
from tfagents_lite.running.reports import History
from tfagents_lite.schedules import Linear
from tfagents_lite.settings import ActorCriticSettings, Count, Fixed, Fraction, Free, Real
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.values import whole_number

# A basis takes at most this many of the encoder's features.
_MAX_FEATURES = 128
_ROWS_PER_SOLVE, _MAX_ROWS = 2048, 200_000
# Under a time limit, rows are used again with other numbers of steps left, up to this many.
_MIN_SAMPLES = 50_000
# The fit has settled once its target has moved this many times for each step that counts.
_BACKUPS_PER_STEP = 4
# Holds the solution near the fit, as strongly as this many rows would.
_PRIOR_ROWS = 10
_ROWS_PER_CALL = 1024
# The key of the policy's action among the observation's fields, whose names have no capitals.
_WANTED = "POLICY"
# With more gaps than this for each marked end, they are unlikely all to be missing rows.
_MAX_GAPS_PER_END = 2
_ASKED, _SEARCHED, _NEIGHBOURS, _COLUMNS = 1000, 20_000, 50, 256
# An eighth of a continuous action's range, which runs from -1 to 1.
_NEAR = 0.25


class Estimate(float):
    """A policy's estimated mean discounted return, as a number with these beside it."""

    logged_return: float
    """The same mean for the whole episodes of the log itself, or NaN if it has none."""
    unsupported: float
    """The share of the logged observations near which the policy's action was never taken."""
    max_steps: int | None
    """How many steps of each episode both count, or None for all."""
    history: History
    """The logs of the fit."""

    def __repr__(self) -> str:
        return (
            f"<Estimate of {self:.4g}, against {self.logged_return:.4g} for the log; "
            f"{self.unsupported:.0%} of the actions are far from the data>"
        )

    def __str__(self) -> str:
        return str(float(self))


@keras.saving.register_keras_serializable("tfagents_lite")
class FittedQ(Agent):
    """Learns the value of a fixed policy.

    An action here is the logged one minus the policy's, so the policy itself always takes zero.
    Under a time limit each sample gets a random number of steps left, and the critic sees it.
    """

    class Settings(ActorCriticSettings):
        batch_size: Free[Count] = 256
        tau: Free[Fraction] = 0.02
        time_limit: Fixed[Count | None] = None
        # The share of the logged steps that terminate.
        termination_rate: Fixed[Fraction] = 0.0
        # The critic gives how far the mean reward per step lies above this one.
        reward_mean: Fixed[Real] = 0.0
        # The `RewardUnits` that were removed from the log's rewards.
        reward_shift: Fixed[Real] = 0.0
        reward_scale: Fixed[Real] = 1.0

    def build(self) -> None:
        settings, head = self.settings, heads.Clipped(self.action_space)
        self.encoder, size = self.make_encoder(), head.size + 2
        body = (settings.hidden_units, settings.activation, settings.normalization)
        critic = partial(networks.action_critic, self.feature_size, size, *body)
        self.critic = self.make_network("critic", critic, 1, action_size=size)
        self.target_encoder = self.make_target(self.encoder)
        self.target_critic = self.make_target(self.critic)
        self.schedule_targets(settings.tau)
        zero = self.make_network(
            "actor", lambda: keras.layers.Dense(head.size, None, False, "zeros"), head
        )
        self.policy = self.make_policy(self.encoder, zero, head)
        self.exploration, self.experience = Exploration(), Replay()
        self.optimizer = self.make_optimizer([self.encoder, self.critic])

    def most_steps(self) -> float:
        """How many steps count, discounted, in an episode that does not terminate."""
        gamma, limit = self.settings.gamma, self.settings.time_limit or math.inf
        return float(limit if gamma == 1 else (1 - gamma**limit) / (1 - gamma))

    def typical_steps(self) -> float:
        """`most_steps`, or without a time limit how many count if steps terminate as logged."""
        settings = self.settings
        if settings.time_limit is None:
            return 1 / (1 - settings.gamma * (1 - settings.termination_rate))
        return self.most_steps()

    def _discounted_count(self, left: tf.Tensor) -> tf.Tensor:
        """The return of a reward of 1 at every step."""
        gamma = self.settings.gamma
        if self.settings.time_limit is None:
            return tf.ones_like(left) * self.typical_steps()
        return left if gamma == 1 else (1 - tf.pow(float(gamma), left)) / (1 - gamma)

    def _inputs(self, action: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
        count, limit = self._discounted_count(left), self.settings.time_limit
        left, limit = (left, limit) if limit else (tf.ones_like(left), 1)
        clock = tf.stack([left / limit, tf.math.rsqrt(1 + count)], axis=1)
        return tf.concat([action, 2 * clock - 1], axis=1)

    def _q(
        self, critic: keras.Layer, features: tf.Tensor, action: tf.Tensor, left: tf.Tensor
    ) -> tf.Tensor:
        rate = losses.least_q([critic], features, self._inputs(action, left))
        return self._discounted_count(left) * (self.settings.reward_mean + rate)

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        settings, limit = self.settings, self.settings.time_limit
        left = next_left = tf.ones_like(batch.reward)
        if limit is not None:
            next_left = tf.floor(tf.random.stateless_uniform(left.shape, key) * limit)
            left = next_left + 1
        next_features = self.target_encoder(batch.next_observation, training=False)
        next_q = self._q(self.target_critic, next_features, tf.zeros_like(batch.action), next_left)
        target = batch.reward + batch.discount * next_q

        def loss_function() -> tuple[tf.Tensor, tf.Tensor]:
            features = self.encoder(batch.observation, training=True)
            q = self._q(self.critic, features, batch.action, left)
            return tf.reduce_mean(tf.square(target - q)), q

        loss, q = self.minimize(loss_function, [self.encoder, self.critic], self.optimizer)
        q = settings.reward_scale * q + settings.reward_shift * self._discounted_count(left)
        return {"loss/critic": loss, "train/q_value": tf.reduce_mean(q)}

    def q_and_basis(
        self, fields: Arrays, action: np.ndarray, left: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's value, and features whose weighted sum can be added to that, in float64."""
        features = self.encoder(self.policy.preprocessor.apply(fields), training=False)
        actions, steps_left = (tf.cast(x, tf.float32) for x in (action, left))
        inputs, critic = [features, self._inputs(actions, steps_left)], self.critic
        if self.settings.critic is None:
            both = keras.Model(critic.inputs, [critic.layers[-1].input, *critic.outputs])
            hidden, rate = both(inputs, training=False)
        else:
            hidden = rate = critic(inputs, training=False)
        parts = (np.ones(len(left)), features[:, :_MAX_FEATURES], action, hidden)
        basis = np.column_stack([np.asarray(x, np.float64) for x in parts])
        count = np.asarray(self._discounted_count(steps_left), np.float64)
        if self.settings.time_limit is not None:
            # One part of a value grows with the steps left, and another does not.
            basis = np.hstack([count[:, None] * basis, (left > 0)[:, None] * basis])
        return count * (self.settings.reward_mean + np.asarray(rate, np.float64).ravel()), basis


def _calls(steps: Transitions, count: int) -> Iterator[np.ndarray]:
    for block in steps.blocks(np.arange(count)):
        yield from np.split(block, range(_ROWS_PER_SOLVE, len(block), _ROWS_PER_SOLVE))


def _samples(steps: Transitions, limit: int | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows, and the steps left at each. Every number of steps comes equally often."""
    random, count = np.random.default_rng(seed), len(steps.dataset)
    passes = -(-_MIN_SAMPLES // count) if limit else 1
    rows = np.concatenate([random.permutation(count)[:_MAX_ROWS] for _ in range(passes)])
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
    ridge = _PRIOR_ROWS / min(len(log), _MAX_ROWS) / estimator.typical_steps()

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


def _first_value(estimator: FittedQ, steps: Transitions, firsts: np.ndarray) -> float:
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


def _features(steps: Transitions, sent: np.ndarray) -> np.ndarray:
    return np.asarray(action_features(steps.task.actions, tf.constant(sent, tf.float64)))


def _chosen(steps: Transitions, acting: Acting, rows: np.ndarray, outcome: bool) -> np.ndarray:
    calls = (
        x
        for block in steps.blocks(rows)
        for x in np.split(block, range(_ROWS_PER_CALL, len(block), _ROWS_PER_CALL))
    )
    sent = [acting.act(steps.fields(x, outcome), None)["action"] for x in calls]
    return _features(steps, np.concatenate(sent))


def _actions(steps: Transitions, acting: Acting) -> list[np.ndarray]:
    """The logged actions, the policy's, and the policy's at the next observations."""
    rows = np.arange(len(steps.dataset))
    logged, wanted = _features(steps, steps.raw_actions(rows)), _chosen(steps, acting, rows, False)
    next_wanted, last = np.roll(wanted, -1, axis=0), np.flatnonzero(np.roll(steps.first, -1))
    next_wanted[last] = _chosen(steps, acting, last, True)
    unit, levels = np.ones(logged.shape[1], np.float32), steps.task.actions.continuous_part
    if levels and not levels.bounded.all():
        # Without bounds, the radius is that of a uniform range as spread out as the actions.
        both = (x[:, -levels.size :] for x in (logged, wanted))
        deviation = mean_and_deviation(list(both).copy)[1]
        unit[-levels.size :] = np.where(levels.bounded | (deviation == 0), 1, 3**0.5 * deviation)
    return [x / unit for x in (logged, wanted, next_wanted)]


def _relative_log(steps: Transitions, actions: list[np.ndarray], rewards: np.ndarray) -> Dataset:
    """The log as `FittedQ` takes it: without units, and with actions relative to the policy's."""
    dataset, (logged, wanted, next_wanted) = steps.dataset, actions
    free = spaces.Box(-np.inf, np.inf, logged.shape[1:])
    fields = {field.name: standardized_field(steps, field) for field in steps.task.inputs}
    both = standardized(np.concatenate([wanted, next_wanted]))
    fields[_WANTED] = _Standardized(free, *np.split(both, 2))
    return Dataset.from_arrays(
        {name: x.before for name, x in fields.items()},
        logged - wanted,
        rewards,
        {name: x.after for name, x in fields.items()},
        dataset.terminated,
        np.roll(steps.first, -1) & ~dataset.terminated,
        observation_space=spaces.Dict({name: x.space for name, x in fields.items()}),
        action_space=free,
    )


def _refuse_unmarked_ends(dataset: Dataset) -> None:
    gaps, starts = dataset.order.gaps, dataset.starts
    lengths = np.diff(starts, append=len(dataset))
    at_gaps = lengths[np.searchsorted(starts, gaps, "right") - 1]
    # An unmarked time limit leaves its gaps after the longest runs, perhaps less their last row.
    at_limit = np.count_nonzero(at_gaps >= lengths.max() - 1)
    marked = len(starts) - 1 - len(gaps)
    if len(gaps) > _MAX_GAPS_PER_END * marked or at_limit > max(1, len(gaps) / 2):
        rows = ", ".join(f"{row:,}" for row in gaps[:3])
        rows += f" and {len(gaps) - 3:,} more" if len(gaps) > 3 else ""
        raise DataError(
            f"Episodes seem to end at row{'s' * (len(gaps) > 1)} {rows}: the next row does not "
            "continue them, yet they are neither terminated nor truncated. Mark each episode's "
            "last row as one of those. If rows are only missing there, give first_rows and "
            "max_steps."
        )


def _first_rows(dataset: Dataset, given: Any) -> np.ndarray:
    """The rows whose observations begin an episode: those `given`, or those after an end."""
    if given is None:
        dataset.order.require("estimate_return", ", or give first_rows and max_steps")
        _refuse_unmarked_ends(dataset)
        return np.flatnonzero(np.append(True, (dataset.terminated | dataset.truncated)[:-1]))
    rows = np.asarray(given)
    if rows.dtype == bool and rows.shape == (len(dataset),):
        rows = np.flatnonzero(rows)
    whole = rows.dtype.kind in "iu" and rows.ndim == 1 and len(rows)
    if not (whole and rows.min() >= 0 and rows.max() < len(dataset)):
        raise SettingsError(
            f"first_rows must be some row numbers below {len(dataset):,}, or a flag for each row, "
            f"not {given!r:.60}."
        )
    return rows


def _time_limit(dataset: Dataset) -> int | None:
    """The length of the longest episodes, if most of the truncated ones have it."""
    episodes = [] if dataset.order.problem else dataset.episodes
    lengths = np.array([rows.stop - rows.start for rows in episodes], int)
    cut = lengths[[bool(dataset.truncated[rows][-1]) for rows in episodes]]
    if not len(cut) and (dataset.truncated & ~dataset.terminated)[:-1].any():
        raise DataError(
            "Episodes of this log are truncated, but none of those is whole and in order, so their "
            "time limit is unknown. Give it as max_steps."
        )
    return int(lengths.max()) if len(cut) and np.mean(cut == lengths.max()) >= 0.5 else None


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


class _Standardized(NamedTuple):
    """One field of the observations, and of the next ones."""

    space: spaces.Space
    before: np.ndarray
    after: np.ndarray


def standardized_field(steps: Transitions, field: Field) -> _Standardized:
    """A Box is centred before it is rounded, and an element that never varied gives 0."""

    def blocks(outcome: bool = False) -> Iterator[np.ndarray]:
        rows = np.arange(len(steps.dataset))
        return (steps.unrounded(field, block, outcome) for block in steps.blocks(rows))

    if field.categories or field.pixels:
        sides = ([x.astype(field.dtype) for x in blocks(side)] for side in (False, True))
        return _Standardized(field.space, *map(np.concatenate, sides))
    # In an image, a small object lies many deviations from its background.
    statistics = (*mean_and_deviation(blocks), np.inf if field.image_axes else CLIP)
    sides = ([_scores(x, *statistics) for x in blocks(side)] for side in (False, True))
    return _Standardized(
        spaces.Box(-np.inf, np.inf, field.frame_shape), *map(np.concatenate, sides)
    )


class RewardUnits(NamedTuple):
    """A reward is `shift` plus `scale` times what the critic is given."""

    shift: float
    scale: float

    @classmethod
    def of(cls, dataset: Dataset) -> "RewardUnits":
        mean, deviation = mean_and_deviation(lambda: [dataset.rewards])
        if (
            dataset.terminated.any()
        ):  # Where episodes terminate, shifting the rewards would change the values' order.
            return cls(0.0, float(np.sqrt(mean**2 + deviation**2)))
        return cls(float(mean), float(deviation))

    def removed_from(self, rewards: np.ndarray) -> np.ndarray:
        return (rewards.astype(np.float64) - self.shift) / (self.scale or 1.0)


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
    choices = steps.task.actions.discrete_part
    other_choice, gap = np.split(
        logged[nearest] - wanted[:, None], [choices.mask_size if choices else 0], -1
    )
    near = np.square(gap).sum(axis=-1) <= gap.shape[-1] * _NEAR**2
    return float(1 - (near & ~other_choice.any(axis=-1)).any(axis=1).mean())


def estimate_return(
    policy: Playable,
    dataset: Dataset,
    gamma: float,
    updates: int = 20_000,
    *,
    max_steps: int | None = None,
    first_rows: Any = None,
    max_unsupported: float = 0.2,
    seed: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int | Literal["auto"] = "auto",
    **settings: Any,
) -> Estimate:
    """The mean discounted return of a policy's best actions, from the log's first observations.

    Args:
        policy: An agent, or what `tfl.load_policy` gave. It is not changed.
        dataset: A log of any policy on the same task, with each episode's rows together.
        gamma: The discount. 1 needs episodes that end.
        updates: How long to fit the value.
        max_steps: Counts only this many steps of an episode. The default is the log's time
            limit, if it shows one.
        first_rows: The rows that begin an episode, as numbers or as a flag for each row. With
            them the rows may be in any order. The default is those after a marked end.
        max_unsupported: Refuses a policy if the log lacks its action at a larger share of the
            observations, since the estimate would be a guess.
        seed: Determines the fit. Several seeds show how much that alone moves the estimate.
        callbacks: As in `Agent.fit`.
        verbose: As in `Agent.fit`.
        **settings: Those of the critic, as in DDPG: `hidden_units`, `learning_rate` and so on.
    """
    if not isinstance(policy, Playable):
        raise SettingsError(f"estimate_return needs an agent or an export, not {policy!r:.60}.")
    steps, acting = policy.acting_on(dataset)
    if acting.memory or "memory" in settings:
        raise UsageError("estimate_return cannot judge with memory, as a log has no states of it.")
    updates = whole_number("updates", updates)
    if not (isinstance(max_unsupported, int | float) and 0 <= max_unsupported <= 1):
        raise SettingsError(f"max_unsupported must be from 0 to 1, not {max_unsupported!r}.")
    if steps.task.frame_stack > 1:
        dataset.order.require("frame_stack")
    firsts = _first_rows(dataset, first_rows)
    limit = _time_limit(dataset) if max_steps is None else whole_number("max_steps", max_steps)
    gamma = FittedQ.Settings.read("estimate_return", {"gamma": gamma}).gamma
    if gamma == 1 and limit is None and not dataset.terminated.any():
        raise DataError("No episode of this log ends, so give max_steps, or a gamma below 1.")
    reward_units = RewardUnits.of(dataset)
    rewards = reward_units.removed_from(dataset.rewards)
    own: dict[str, Any] = {
        "gamma": gamma,
        "time_limit": limit,
        "termination_rate": dataset.terminated.mean(),
        "reward_mean": rewards.mean(),
        "reward_shift": reward_units.shift,
        "reward_scale": reward_units.scale,
        "frame_stack": steps.task.frame_stack,
        "normalize_observations": False,
        # With any of these settings the fit would estimate another quantity.
        "n_step": 1,
        "conservatism": 0,
        "clip_rewards": False,
        "normalize_rewards": False,
    }
    if taken := sorted(own.keys() & settings.keys()):
        raise SettingsError(f"estimate_return sets {', '.join(taken)} itself.")
    usual: dict[str, Any] = {"learning_rate": Linear(1e-3, 0, updates), "replay_capacity": 256}
    settings = usual | settings | own
    FittedQ.Settings.read("estimate_return", settings)
    actions = _actions(steps, acting)
    unsupported = unsupported_share(steps, *actions[:2])
    if unsupported > max_unsupported:
        raise DataError(
            f"At {unsupported:.0%} of the logged observations, the policy's action is far from all "
            "that the log tried nearby, so an estimate would be a guess. Log with more "
            "exploration, or train with a higher conservatism. max_unsupported=1 guesses anyway."
        )
    log = _relative_log(steps, actions, rewards)
    task: dict[str, Any] = {
        "observation_space": log.observation_space,
        "action_space": log.action_space,
    }
    with FittedQ(seed=seed, **task, **settings) as estimator:
        history = estimator.fit_offline(log, updates, callbacks, verbose)
        estimate = Estimate(_first_value(estimator, estimator.acting_on(log)[0], firsts))
    logged = np.empty(0) if dataset.order.problem else dataset.returns(gamma, limit)
    estimate.logged_return = float(logged.mean()) if len(logged) else math.nan
    estimate.unsupported, estimate.max_steps, estimate.history = unsupported, limit, history
    return estimate
