"""Judging a policy from a log: after training on the rest of it, or with `estimate`."""

import json
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.agent.agent import Agent
from tfagents_lite.cli.plan import Plan
from tfagents_lite.errors import DataError, Error
from tfagents_lite.estimation.report import Estimate
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.files import atomic_write, storage_errors
from tfagents_lite.running.playable import Playable
from tfagents_lite.values import printable

_FIGURES, _PICTURE = "estimate.json", "estimate.png"
_DEFAULT_GAMMA = 0.99


def split(plan: Plan, dataset: Dataset) -> tuple[Dataset, Dataset | None]:
    """The episodes to train on, and those held out. Runs on any seed hold out the same."""
    if not plan.hold_out:
        return dataset, None
    try:
        return dataset.split(plan.hold_out, by="time" if plan.hold_out_by == "time" else None)
    except DataError as error:
        raise DataError(f"{error} With --hold-out 0 it is all trained on.") from None


def judge(
    policy: Playable, dataset: Dataset, own_gamma: Any, gamma: Any = None, **options: Any
) -> tuple[Estimate, Any]:
    """Print the verdict. Returns the estimate and its gamma: the one given, or the policy's own."""
    if gamma is None and not dataset.terminated.all():
        # A bandit's gamma is 0, but what its actions cost in later steps must count against it.
        gamma = own_gamma or _DEFAULT_GAMMA
        why = "the agent's own" if own_gamma else "since the policy gives none for later steps"
        print(f"Returns are of whole episodes, with gamma {gamma} ({why}).")
    try:
        estimate = tfl.estimate_return(policy, dataset, gamma, **options)
    except DataError as error:
        advice = "estimate --max-unsupported 1"
        raise DataError(str(error).replace("max_unsupported=1", advice)) from None
    print(estimate)
    return estimate, gamma


def write(run: Path, agent: Agent, held_out: Dataset, verbose: Any) -> None:
    """Judge a run's policy. A refusal is only reported, since the policy itself is sound."""
    print("Estimating its return on the held-out episodes.")
    try:
        own_gamma = getattr(agent.settings, "gamma", None)
        estimate, gamma = judge(agent, held_out, own_gamma, verbose=verbose)
    except Error as error:
        print(printable(f"There is no estimate. {error}"))
        return
    estimate.plot(run / _PICTURE)
    with atomic_write(run / _FIGURES) as file:
        figures = estimate.as_dict() | {"gamma": gamma, "steps": agent.timeline_step}
        file.write(json.dumps(figures, indent=1).encode())
    print(f"Wrote {run / _FIGURES} and {run / _PICTURE}")


def remove(run: Path) -> None:
    """An estimate says nothing of a policy that has trained on since."""
    with storage_errors(run):
        for name in (_FIGURES, _PICTURE):
            (run / name).unlink(missing_ok=True)
