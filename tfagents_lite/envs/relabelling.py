"""A step's reward under another goal, and checks that `compute_reward` agrees with `step`."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from tfagents_lite.envs.goals import (
    ACHIEVED,
    DESIRED,
    REWARD,
    TERMINATED,
    Goal,
    Goals,
    Infos,
    agree,
)
from tfagents_lite.errors import EnvError
from tfagents_lite.spaces.description import KeyPath, nest_like, space_leaves, value_at_path

# The check begins at this many steps, and ends once it has seen this many distinct rewards.
MIN_STEPS, _MAX_OUTCOMES = 100, 256


class GoalSteps(NamedTuple):
    """Steps with the goal that each achieved, and the desired ones before and after it."""

    reward: np.ndarray
    ended: np.ndarray
    achieved: Goal
    before: Goal
    after: Goal
    infos: Infos


class Relabelled(NamedTuple):
    reward: np.ndarray
    met_real: np.ndarray
    met_new: np.ndarray
    usable: np.ndarray
    """False for a step that cannot be judged without its `info`, which is not known."""
    knows_ends: np.bool_
    """Whether `met_real` and `met_new` come from `compute_terminated`."""


def _rows(goal: Goal, rows: np.ndarray) -> Goal:
    return [leaf[rows] for leaf in goal]


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(first - second) <= 1e-6 * (np.abs(first) + np.abs(second)))


class Relabeller:
    def __init__(self, goals: Callable[[], Goals]) -> None:
        self.goals, self.check = goals, RewardCheck()

    def _real(self, steps: GoalSteps) -> tuple[Goal, np.ndarray, dict[int, object]]:
        """The goals that were paid for, their `compute_reward`, and the info that was lacking.

        An env that changes its goal may show the new one before the first step that pays for
        it, or only after. So where the goal changes, the reward tells which one counted.
        """
        goals, count = self.goals(), len(steps.reward)
        was = goals.rewards(steps.achieved, steps.before, steps.infos)
        lacking = dict(goals.missing)
        pairs = zip(steps.before, steps.after, strict=True)
        moved = np.any([(x != y).reshape(count, -1).any(axis=1) for x, y in pairs], axis=0)
        real = [leaf.copy() for leaf in steps.before]
        if len(rows := np.flatnonzero(moved)):
            infos = [steps.infos[row] for row in rows.tolist()]
            later = goals.rewards(_rows(steps.achieved, rows), _rows(steps.after, rows), infos)
            slope = self.check.slope or 1.0
            cost = steps.reward - slope * goals.wrapped(was)
            later_cost = steps.reward[rows] - slope * goals.wrapped(later)
            steady = cost[~moved & np.isfinite(cost)]
            usual = np.median(steady) if len(steady) else 0.0
            errors = np.nan_to_num(np.abs([cost[rows] - usual, later_cost - usual]))
            exact = _equal(steps.reward[rows], steps.reward[rows] - errors)
            take = np.where(exact.any(axis=0), ~exact[0], errors[1].sum() < errors[0].sum())
            was[rows[take]] = later[take]
            for leaf, after in zip(real, steps.after, strict=True):
                leaf[rows[take]] = after[rows[take]]
        # Without its info a step counts only if the method's defaults give the reward it paid.
        for row in [row for row in lacking if steps.infos[row] is None]:
            if not _equal(goals.wrapped(was[row : row + 1]), steps.reward[row])[0]:
                was[row] = np.nan
        return real, was, lacking

    def review(self, steps: GoalSteps) -> None:
        """Refuse an env that cannot be relabelled, and find the keys of `info` that it needs."""
        goals = self.goals()
        goals.refresh()
        real, was, lacking = self._real(steps)
        for row in (row for row in lacking if np.isnan(was[row])):
            cause = (
                "steps from workers, observe or a dataset have no info. Train with fit, and use "
                "subprocess=True in place of workers"
                if steps.infos[row] is None
                else "the info that step returns has no such key. Add it there"
            )
            raise EnvError(f"{goals.name}'s {REWARD} reads info[{lacking[row]!r}], but {cause}.")
        best = goals.wrapped(goals.rewards(steps.achieved, steps.achieved, steps.infos))
        for goal in (real, steps.achieved):
            goals.terminations(steps.achieved, goal, steps.infos)
        if not self.check.done:
            was = goals.wrapped(was)
            self.check.add_goal(was, best)
            if self.check.steps < MIN_STEPS <= self.check.steps + len(was):
                self._try_random_goals(steps, best[:1])
            self.check.add_steps(goals, steps.reward.astype(np.float64), was)

    def _try_random_goals(self, steps: GoalSteps, best: np.ndarray) -> None:
        """The first episodes may all start at their goals, and so show only one reward."""
        goals, first = self.goals(), np.arange(1)
        space = copy.deepcopy(goals.space)
        space.seed(0)
        for drawn in [space.sample() for _ in range(16)]:
            goal = [np.asarray(value_at_path(drawn, f.path[1:]))[None] for f in goals.fields]
            with contextlib.suppress(Exception):  # It may be no goal that the env could set.
                found = goals.rewards(_rows(steps.achieved, first), goal, steps.infos[:1])
                self.check.add_goal(goals.wrapped(found), best)

    def relabel(self, steps: GoalSteps, new: Goal) -> Relabelled:
        goals = self.goals()
        goals.refresh()
        real, was, _ = self._real(steps)
        now = goals.rewards(steps.achieved, new, steps.infos)
        usable = np.isfinite(was) & np.isfinite(now)
        ends = goals.terminations(steps.achieved, new, steps.infos)
        if ends is None:
            best = goals.rewards(steps.achieved, steps.achieved, steps.infos)
            met_real, met_new = was >= best, now >= best
        else:
            met_real, met_new, rows = steps.ended.copy(), ends > 0, np.flatnonzero(steps.ended)
            infos = [steps.infos[row] for row in rows.tolist()]
            found = goals.terminations(_rows(steps.achieved, rows), _rows(real, rows), infos)
            met_real[rows] = found is not None and found > 0
            usable &= np.isfinite(ends)

        slope = self.check.slope or 1.0
        was, now = (slope * goals.wrapped(np.where(usable, x, np.nan)) for x in (was, now))
        paid = steps.reward.astype(np.float64)
        cost = np.where(_equal(paid, was), 0.0, paid - was)
        levels = np.unique([was[usable], now[usable]])
        if len(levels) == 2 and among(paid[usable], levels):
            # No costs, so a step that differs lay on a threshold, or the threshold has moved.
            cost[:] = 0
        reward = np.where(usable, now + cost, paid).astype(np.float32)
        return Relabelled(reward, met_real, met_new, usable, np.bool_(ends is not None))


def _goal_space(layer: Any) -> Any:
    space = getattr(layer, "single_observation_space", None) or layer.observation_space
    whole = isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()
    return space if whole else None


def _flat(goal: Any) -> np.ndarray:
    if isinstance(goal, dict | tuple):
        parts = [goal[key] for key in sorted(goal, key=str)] if isinstance(goal, dict) else goal
        return np.concatenate([_flat(part) for part in parts])
    return np.ravel(goal).astype(np.float64)


def _bounds(space: spaces.Dict) -> np.ndarray:
    flat: list[Any] = [spaces.flatten_space(space[key]) for key in (ACHIEVED, DESIRED)]
    return np.concatenate([x for box in flat for x in (box.low, box.high)], dtype=np.float64)


def _between(space: gymnasium.Space, start: Any, end: Any, share: float) -> Any:
    leaves = dict(space_leaves(space, "observation"))

    def leaf(path: KeyPath) -> Any:
        first, last = (np.asarray(value_at_path(x, path), np.float64) for x in (start, end))
        value, dtype = first + share * (last - first), np.dtype(leaves[path].dtype)
        return np.asarray(value if dtype.kind == "f" else np.rint(value), dtype)[()]

    return nest_like(space, leaf)


def _probes(space: spaces.Dict) -> Iterator[dict[str, Any]]:
    """Observations whose two goals lie from far apart to almost together."""
    space = copy.deepcopy(space)
    space.seed(0)
    for seen in [space.sample() for _ in range(3)]:
        for share in np.geomspace(1, 1e-7, 40):
            yield seen | {DESIRED: _between(space[DESIRED], seen[ACHIEVED], seen[DESIRED], share)}


def _results(goals: Goals, name: str, seen: list[Any]) -> np.ndarray:
    achieved, desired = ([x[key] for x in seen] for key in (ACHIEVED, DESIRED))
    return goals.each(name, achieved, desired, [None] * len(seen))


def _misleads(goals: Goals, name: str, layer: Any) -> bool:
    """Whether a wrapper changes the goals so that the method gives other results."""
    inner, outer = _goal_space(layer.env), _goal_space(layer)
    if inner is None or outer is None:
        return False
    changes = False
    if isinstance(layer, gymnasium.ObservationWrapper):
        with contextlib.suppress(Exception):  # Made-up values may not suit the user's code.
            raw = list(_probes(inner))
            shown = [copy.deepcopy(layer.observation(copy.deepcopy(x))) for x in raw]
            first, second = (
                np.array([[_flat(x[key]) for key in (ACHIEVED, DESIRED)] for x in seen])
                for seen in (raw, shown)
            )
            if first.shape == second.shape and np.allclose(first, second, 1e-6, 0):
                return False
            changes = True
            # Goals that only rounding has merged or parted say nothing about the wrapper.
            equal = [(x[:, 0] == x[:, 1]).all(axis=1) for x in (first, second)]
            rows = np.flatnonzero(equal[0] == equal[1])
            expected, found = (_results(goals, name, [x[i] for i in rows]) for x in (raw, shown))
            return not (np.isfinite(expected).all() and agree(expected, found))
    before, after = _bounds(inner), _bounds(outer)
    other = before.shape != after.shape or not np.allclose(before, after, 1e-6, 0)
    return changes or (other and _has_own_step(layer))


def _has_own_step(layer: Any) -> bool:
    return layer.__class__.step not in (gymnasium.Wrapper.step, gymnasium.vector.VectorWrapper.step)


def require_unchanged_goals(goals: Goals) -> None:
    """Refuse a wrapper that shows the agent goals which the env's methods would misread."""
    for name in (REWARD, TERMINATED):
        for layer in reversed(goals.wrappers_around(name)):
            wraps = isinstance(layer, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
            if wraps and _misleads(goals, name, layer):
                if name == TERMINATED and not _implements_terminated(goals):
                    return
                raise EnvError(
                    f"The wrapper {type(layer).__name__} changes the goals that the agent sees, "
                    f"but hindsight would give them to {goals.name}'s {name}, which expects the "
                    f"env's own. Leave the goals as they are, since the agent takes any units, or "
                    f"give the wrapper a {name} that undoes its change."
                )


def _implements_terminated(goals: Goals) -> bool:
    """Whether the env's `compute_terminated` is more than a placeholder."""
    zeros = [np.zeros((1, *field.frame_shape)) for field in goals.fields]
    with contextlib.suppress(Exception):
        goals.terminations(zeros, zeros, [None])
    return goals.knows_ends


class RewardCheck:
    """Compares the rewards that were paid with those that `compute_reward` gives.

    A difference is taken for a cost that no goal changes, unless the steps show otherwise.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.slope: float | None = None
        """How much more the env pays for each unit of `compute_reward`, if the two differ."""
        self._outcomes: collections.Counter[tuple[float, float]] = collections.Counter()
        self._levels: set[float] = set()
        self._differs = self._varies = False

    @property
    def done(self) -> bool:
        return self.steps >= MIN_STEPS and len(self._outcomes) > _MAX_OUTCOMES

    def add_goal(self, rewards: np.ndarray, best: np.ndarray) -> None:
        """Note what some goal gives, beside what a goal that is met gives."""
        known = np.isfinite(rewards) & np.isfinite(best)
        self._varies |= bool((rewards != best)[known].any())
        if len(self._levels) <= 2:
            self._levels.update(np.array([rewards, best], np.float32)[:, known].ravel().tolist())

    def add_steps(self, goals: Goals, paid: np.ndarray, computed: np.ndarray) -> None:
        known = np.isfinite(computed)
        paid, computed = paid[known], computed[known]
        self.steps += len(paid)
        self._outcomes.update(zip(paid.tolist(), computed.tolist(), strict=True))
        self._differs = self._differs or not agree(paid, computed)
        if self.steps < MIN_STEPS:
            return
        if not self._varies:
            raise _cannot_relabel(goals, "gives the same reward for every goal")
        if self._differs:
            self._explain(goals)

    def _explain(self, goals: Goals) -> None:
        paid, computed = np.array(list(self._outcomes)).T
        example = int(np.argmax(np.abs(paid - computed)))
        cause = f"gives {computed[example]:g} for a step that paid {paid[example]:g}"
        if len(self._levels) == 2 and among(paid, np.array(list(self._levels))):
            # A sparse task with no costs, in which the two disagree on whether a goal was met.
            wrong = np.abs(paid - computed) > np.ptp(list(self._levels)) / 2
            if np.average(wrong, weights=list(self._outcomes.values())) > 0.25:
                raise _cannot_relabel(goals, cause)
            self.slope = 1.0
        elif not agree(computed, np.full_like(computed, computed[0])):
            low, high = np.argmin(computed), np.argmax(computed)
            slope = (paid[high] - paid[low]) / (computed[high] - computed[low])
            line = paid[low] + slope * (computed - computed[low])
            exact = np.allclose(paid, line, 1e-6, 1e-4 * np.ptp(paid))
            if exact and slope <= 0:
                raise _cannot_relabel(goals, cause)
            self.slope = float(f"{slope:.6g}") if exact else 1.0
        elif self.slope is None and len(paid) == 1:
            # With no success yet, only its size tells a cost of each step from a change of units.
            ratio = paid[0] / computed[0] if computed[0] else 0
            if 0 < ratio < 1 or ratio > 2:
                raise _cannot_relabel(goals, cause)


def among(paid: np.ndarray, levels: np.ndarray) -> bool:
    """Whether each reward is one of a few `levels`."""
    return agree(paid, levels[np.abs(paid[:, None] - levels).argmin(axis=1)])


def _cannot_relabel(goals: Goals, cause: str) -> EnvError:
    suspects = [
        type(layer).__name__
        for layer in goals.wrappers_around(REWARD)
        if not layer.__class__.__module__.startswith(("gymnasium.wrappers.common", "tfagents_lite"))
    ]
    where = f"the wrapper {' or '.join(suspects)}" if suspects else "the env"
    return EnvError(
        f"hindsight cannot relabel {goals.name}: given the goals in the observation, its {REWARD} "
        f"{cause}. Perhaps {where} scales the goals or the rewards. {REWARD} must take goals as "
        "they are observed, judge by them and not by `info`, and return what step would pay."
    )
