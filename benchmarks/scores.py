"""Train rows of docs/results.md with the command line, and score what it exports.

python benchmarks/scores.py dqn-cartpole    # measures this row again
python benchmarks/scores.py                 # measures whatever has no result yet
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import shutil
import time
from pathlib import Path
from typing import Any

from rows import ROWS

RESULTS = Path(__file__).parent / "results" / "scores.jsonl"
RUNS = Path("runs/scores")
# No run trains or picks its best policy on this seed's episodes.
SCORING_SEED = 1_000_000


def recorded() -> dict[tuple[str, int], dict[str, Any]]:
    """The newest result of each row and seed."""
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return {(result["row"], result["seed"]): result for result in map(json.loads, lines)}


def measure(name: str, seed: int) -> None:
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    from tfagents_lite.cli.main import app

    row, out = ROWS[name], RUNS / name / f"seed-{seed}"
    shutil.rmtree(out, ignore_errors=True)
    began, used = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        arguments = ["train", row.agent, row.env, f"--seed={seed}", f"--out={out}", *row.options]
        app(arguments, standalone_mode=False)
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - used

    import tfagents_lite as tfl
    from tfagents_lite.cli.progress_file import read_history

    policy = tfl.load(out) if row.table == "locomotion" else tfl.load_policy(out)
    score = policy.evaluate(row.task, row.episodes, SCORING_SEED + seed)
    history = read_history(out)
    result = {
        "row": name,
        "seed": seed,
        "score": round(score.mean_return, 2),
        "steps": history.steps["train/steps"][-1],
        "seconds": round(seconds, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "curve_steps": history.steps["eval/return"],
        "curve": [round(value, 1) for value in history.history["eval/return"]],
    }
    with RESULTS.open("a") as file:
        file.write(json.dumps(result, separators=(",", ":")) + "\n")
    print(f"{name}, seed {seed}: {score.mean_return:.1f} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    done = {} if arguments.rows else recorded()
    jobs = [(name, seed) for name in arguments.rows or ROWS for seed in ROWS[name].seeds]
    with multiprocessing.get_context("spawn").Pool(arguments.jobs, maxtasksperchild=1) as pool:
        pool.starmap(measure, [job for job in jobs if job not in done], chunksize=1)
