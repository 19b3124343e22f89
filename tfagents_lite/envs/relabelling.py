"""What a step would have paid, and whether it would have ended, under another goal."""

import contextlib
import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfagents_lite.envs.goal_checks import FEWEST_STEPS, RewardCheck, among
from tfagents_lite.envs.goals import REWARD, Goal, Goals, Infos
from tfagents_lite.errors import EnvError
from tfagents_lite.spaces.description import value_at_path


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
            if self.check.steps < FEWEST_STEPS <= self.check.steps + len(was):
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
