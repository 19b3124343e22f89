"""Train rows of docs/results.md with the command line, and score what it exports.

python benchmarks/scores.py dqn-cartpole    # measures this row again
python benchmarks/scores.py                 # measures whatever has no result yet
"""

import contextlib
import io
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

import trials
from rows import ROWS, Row

RESULTS = Path(__file__).parent / "results" / "scores.jsonl"
RUNS = Path("runs/scores")


def recorded() -> trials.Results:
    return trials.newest(RESULTS, "row")


def train_and_score(row: Row, seed: int, out: Path, *command: str) -> dict[str, Any]:
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    from tfagents_lite.cli.main import app

    began, used = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        status = app(list(command), standalone_mode=False)
    if status:  # An interrupted run ends in good order, but its score is not the row's.
        raise RuntimeError(f"{row.name}, seed {seed}, ended early with status {status}.")
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - used

    import tfagents_lite as tfl
    from tfagents_lite.cli.run_files import read_history

    policy = tfl.load(out) if row.table == "locomotion" else tfl.load_policy(out)
    score = policy.evaluate(row.task, row.episodes, trials.SCORING_SEED + seed)
    history = read_history(out)
    print(f"{row.name}, seed {seed}: {score.mean_return:.1f} in {seconds:.0f} s", flush=True)
    return {
        "score": round(score.mean_return, 2),
        "steps": history.steps["train/steps"][-1],
        "seconds": round(seconds, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "curve_steps": history.steps["eval/return"],
        "curve": [round(value, 1) for value in history.history["eval/return"]],
    }


def measure(name: str, seed: int) -> None:
    row, out = ROWS[name], RUNS / name / f"seed-{seed}"
    shutil.rmtree(out, ignore_errors=True)
    command = ["train", row.agent, row.env, f"--seed={seed}", f"--out={out}", *row.options]
    result = {"row": name, "seed": seed} | train_and_score(row, seed, out, *command)
    if row.resumed_to:
        command = ["resume", str(out), f"--steps={row.resumed_to}"]
        result["resumed"] = train_and_score(row, seed, out, *command)
    with RESULTS.open("a") as file:
        file.write(json.dumps(result, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    trials.run(__doc__, measure, {name: row.seeds for name, row in ROWS.items()}, recorded())
