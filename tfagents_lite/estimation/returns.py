"""`estimate_return`, and the log that it derives for a policy."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfagents_lite.datasets.dataset import Dataset
from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.errors import DataError, SettingsError, UsageError
from tfagents_lite.estimation import episodes, units
from tfagents_lite.estimation.fitted_q import FittedQ
from tfagents_lite.estimation.solving import first_value
from tfagents_lite.estimation.support import unsupported_share
from tfagents_lite.heads import action_features
from tfagents_lite.running.evaluation import Acting
from tfagents_lite.running.playable import Playable
from tfagents_lite.running.reports import History
from tfagents_lite.schedules import Linear
from tfagents_lite.values import whole_number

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


def _actions(steps: Transitions, acting: Acting) -> list[np.ndarray]:
    """The logged actions, the policy's, and the policy's at the next observations."""
    rows = np.arange(len(steps.dataset))
    logged, wanted = _features(steps, steps.raw_actions(rows)), _chosen(steps, acting, rows, False)
    next_wanted, last = np.roll(wanted, -1, axis=0), np.flatnonzero(np.roll(steps.first, -1))
    next_wanted[last] = _chosen(steps, acting, last, True)
    unit, levels = np.ones(logged.shape[1], np.float32), steps.task.actions.levels
    if levels and not levels.bounded.all():
        # Without bounds, the radius is that of a uniform range as spread out as the actions.
        both = (x[:, -levels.size :] for x in (logged, wanted))
        deviation = units.mean_and_deviation(list(both).copy)[1]
        unit[-levels.size :] = np.where(levels.bounded | (deviation == 0), 1, 3**0.5 * deviation)
    return [x / unit for x in (logged, wanted, next_wanted)]


def _derived(steps: Transitions, actions: list[np.ndarray], rewards: np.ndarray) -> Dataset:
    """The log as `FittedQ` takes it: without units, and with actions relative to the policy's."""
    dataset, (logged, wanted, next_wanted) = steps.dataset, actions
    free = spaces.Box(-np.inf, np.inf, logged.shape[1:])
    fields = {field.name: units.standardized_field(steps, field) for field in steps.task.inputs}
    both = units.standardized(np.concatenate([wanted, next_wanted]))
    fields[_WANTED] = units.Column(free, *np.split(both, 2))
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
    firsts = episodes.first_rows_of(dataset, first_rows)
    limit = (
        episodes.time_limit(dataset) if max_steps is None else whole_number("max_steps", max_steps)
    )
    gamma = FittedQ.Settings.read("estimate_return", {"gamma": gamma}).gamma
    if gamma == 1 and limit is None and not dataset.terminated.any():
        raise DataError("No episode of this log ends, so give max_steps, or a gamma below 1.")
    reward_units = units.RewardUnits.of(dataset)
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
    actions = _actions(steps, acting)
    unsupported = unsupported_share(steps, *actions[:2])
    if unsupported > max_unsupported:
        raise DataError(
            f"At {unsupported:.0%} of the logged observations, the policy's action is far from all "
            "that the log tried nearby, so an estimate would be a guess. Log with more "
            "exploration, or train with a higher conservatism. max_unsupported=1 guesses anyway."
        )
    log = _derived(steps, actions, rewards)
    task: dict[str, Any] = {
        "observation_space": log.observation_space,
        "action_space": log.action_space,
    }
    with FittedQ(seed=seed, **task, **settings) as estimator:
        history = estimator.fit_offline(log, updates, callbacks, verbose)
        estimate = Estimate(first_value(estimator, estimator.acting_on(log)[0], firsts))
    logged = np.empty(0) if dataset.order.problem else dataset.returns(gamma, limit)
    estimate.logged_return = float(logged.mean()) if len(logged) else math.nan
    estimate.unsupported, estimate.max_steps, estimate.history = unsupported, limit, history
    return estimate
