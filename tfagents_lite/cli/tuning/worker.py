"""A process that runs a few of a search's trials. `tune` starts it."""

import dataclasses
import json
import math
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tfagents_lite.cli.assignments import parse_assignments
from tfagents_lite.cli.config import Config
from tfagents_lite.cli.hiding import scrubbed
from tfagents_lite.cli.process import prepare_process
from tfagents_lite.errors import DivergedError
from tfagents_lite.ops import derive_seed

if TYPE_CHECKING:
    import optuna

    from tfagents_lite.cli.plan import Plan

# TensorFlow never frees what it has compiled, so a process must not go on for ever.
TRIALS_PER_PROCESS = 8

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _train(plan: "Plan", trial: "optuna.Trial", episodes_seed: int) -> float | None:
    """The final score, or None if the trial was pruned."""
    from tfagents_lite.cli import runs
    from tfagents_lite.cli.tuning.study import STAGES

    with runs.new_agent(plan) as agent, agent.evaluator() as evaluator:
        for stage in range(1, STAGES + 1):
            agent.fit(plan.steps * stage // STAGES - agent.requested_steps, verbose=0)
            played = evaluator.run(plan.eval_episodes, episodes_seed, None, not plan.sample)
            if not math.isfinite(played.mean_return):
                raise DivergedError(f"Its score was {played.mean_return}.")
            trial.report(played.mean_return, stage)
            if stage < STAGES and trial.should_prune():
                return None
    return float(played.mean_return)


@app.command()
def work(
    out: Path,
    name: str,
    ticket: str,
    env: str,
    wrappers: Annotated[list[str] | None, typer.Option("--wrapper")] = None,
    sets: Annotated[list[str] | None, typer.Option("--set")] = None,
) -> None:
    """A stored file never imports code or holds a secret, so those come as arguments."""
    prepare_process()
    from tfagents_lite.cli.comparing import PLAN
    from tfagents_lite.cli.plan import Plan
    from tfagents_lite.cli.tuning.space import Space
    from tfagents_lite.cli.tuning.study import RECORD, Study

    named = {"env": env, "wrappers": wrappers} if wrappers else {"env": env}
    plan = Plan.gather(Config(out / PLAN), parse_assignments(sets or []) | named, use_preset=False)
    space, seed = (
        Space(plan, json.loads((out / RECORD).read_text("utf-8"))["space"]),
        plan.seed or 0,
    )
    study = Study(out, space, seed)
    for _ in range(TRIALS_PER_PROCESS):
        if (trial := study.begin(ticket, name)) is None:
            return
        # Each trial trains from its own seed, and all are scored on the same episodes.
        own = derive_seed(seed, "trial", trial.number)
        try:
            chosen = dataclasses.replace(space.plan_for(trial.params), seed=own)
            score = _train(chosen, trial, derive_seed(seed, "episodes"))
        except DivergedError as error:
            study.end(trial.number, "diverged", cause=str(error))
        except Exception as error:  # The user's env may raise anything.
            print(scrubbed(traceback.format_exc(), plan.settings), file=sys.stderr)
            cause = scrubbed(f"{type(error).__name__}: {error}", plan.settings)
            study.end(trial.number, "failed", cause=cause)
        else:
            study.end(trial.number, "pruned" if score is None else "complete", score)


if __name__ == "__main__":
    app()
