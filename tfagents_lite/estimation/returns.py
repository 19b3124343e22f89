"""`estimate_return`, and the log that it derives for a policy."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfagents_lite.datasets.dataset import Dataset
from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.errors import DataError, SettingsError, UsageError
from tfagents_lite.estimation.fitted_q import FittedQ
from tfagents_lite.estimation.support import unsupported_share
from tfagents_lite.heads.head import action_features
from tfagents_lite.reporting.history import History
from tfagents_lite.running.evaluation import Acting
from tfagents_lite.running.playable import Playable
from tfagents_lite.schedules import Linear
from tfagents_lite.values import whole_number

_MOST_UNSUPPORTED = 0.2
_ROWS_PER_CALL = 1024
# The key of the policy's action among the observation's fields, whose names have no capitals.
_WANTED = "POLICY"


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


def _relative_to(steps: Transitions, acting: Acting) -> tuple[Dataset, float]:
    """The log as `FittedQ` takes it, and the share of the policy's actions that it lacks."""
    dataset, rows = steps.dataset, np.arange(len(steps.dataset))
    logged, wanted = _features(steps, steps.raw_actions(rows)), _chosen(steps, acting, rows, False)
    next_wanted, last = np.roll(wanted, -1, axis=0), np.flatnonzero(np.roll(steps.first, -1))
    next_wanted[last] = _chosen(steps, acting, last, True)
    free = spaces.Box(-np.inf, np.inf, logged.shape[1:])
    fields = {field.name: field.space for field in steps.task.inputs}
    before, after = (
        {name: frames[name] for name in fields}
        for frames in (steps.frames(rows), steps.frames(rows, True))
    )
    derived = Dataset.from_arrays(
        before | {_WANTED: wanted},
        logged - wanted,
        dataset.rewards,
        after | {_WANTED: next_wanted},
        dataset.terminated,
        dataset.truncated,
        observation_space=spaces.Dict(fields | {_WANTED: free}),
        action_space=free,
    )
    return derived, unsupported_share(steps, logged, wanted)


def _time_limit(dataset: Dataset) -> int | None:
    """The length of the longest episodes, if most of the truncated ones have it."""
    lengths = np.array([rows.stop - rows.start for rows in dataset.episodes], int)
    cut = lengths[[bool(dataset.truncated[rows][-1]) for rows in dataset.episodes]]
    return int(lengths.max()) if len(cut) and np.mean(cut == lengths.max()) >= 0.5 else None


def _first_values(estimator: FittedQ, log: Dataset) -> np.ndarray:
    ended, stack = log.terminated | log.truncated, estimator.settings.frame_stack
    firsts = log.starts[(log.starts == 0) | ended[log.starts - 1]]
    values = []
    for rows in np.split(firsts, range(_ROWS_PER_CALL, len(firsts), _ROWS_PER_CALL)):
        seen = {name: x[rows] for name, x in log.observations.items()}
        stacked = {name: np.stack([x] * stack, axis=1) for name, x in seen.items()}
        values.append(estimator.value(stacked if stack > 1 else seen))
    return np.concatenate(values)


def estimate_return(
    policy: Playable,
    dataset: Dataset,
    gamma: float,
    updates: int = 20_000,
    *,
    max_steps: int | None = None,
    seed: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int | Literal["auto"] = "auto",
    **settings: Any,
) -> Estimate:
    """The mean discounted return of a policy's best actions, from the log's first observations.

    Args:
        policy: An agent, or what `tfl.load_policy` gave. It is not changed.
        dataset: A log of any policy on the same task.
        gamma: The discount. 1 needs episodes that end.
        updates: How long to fit the value.
        max_steps: Counts only this many steps of an episode. The default is the log's time
            limit, if it shows one.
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
    limit = _time_limit(dataset) if max_steps is None else whole_number("max_steps", max_steps)
    if gamma == 1 and limit is None and not dataset.terminated.any():
        raise DataError("No episode of this log ends, so give max_steps, or a gamma below 1.")
    rewards = dataset.rewards.astype(np.float64)
    own: dict[str, Any] = {
        "gamma": gamma,
        "time_limit": limit,
        "reward_mean": rewards.mean(),
        "reward_spread": rewards.std() or abs(rewards.mean()) or 1.0,
        "frame_stack": steps.task.frame_stack,
        # Any of these would make it the value of something else.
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
    log, unsupported = _relative_to(steps, acting)
    task: dict[str, Any] = {
        "observation_space": log.observation_space,
        "action_space": log.action_space,
    }
    with FittedQ(seed=seed, **task, **settings) as estimator:
        history = estimator.fit_offline(log, updates, callbacks, verbose)
        estimate = Estimate(_first_values(estimator, log).mean())
    logged = dataset.returns(gamma, limit)
    estimate.logged_return = float(logged.mean()) if len(logged) else math.nan
    estimate.unsupported, estimate.max_steps, estimate.history = unsupported, limit, history
    if unsupported > _MOST_UNSUPPORTED:
        warnings.warn(
            f"At {unsupported:.0%} of the logged observations, the policy's action is far from all "
            "that the log tried nearby. The estimate is a guess there, and may be far off. Log "
            "with more exploration, or train with a higher conservatism.",
            stacklevel=2,
        )
    return estimate
