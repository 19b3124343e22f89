"""What the scripts that train share: a file of results, and processes for the names and seeds."""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

Results = dict[tuple[str, int], dict[str, Any]]
# No run trains or picks its best policy on this seed's episodes.
SCORING_SEED = 1_000_000


def newest(path: Path, key: str) -> Results:
    """The last result of each name, which stands under `key`, and seed."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {(result[key], result["seed"]): result for result in map(json.loads, lines)}


def record(path: Path, name: str, seed: int, **scores: float) -> None:
    result = {"row": name, "seed": seed} | {k: float(f"{x:.5g}") for k, x in scores.items()}
    print(result, flush=True)
    with path.open("a") as file:
        file.write(json.dumps(result, separators=(",", ":")) + "\n")


def run(
    about: str,
    measure: Callable[[str, int], None],
    seeds: Mapping[str, Iterable[int]],
    recorded: Results,
    per_process: int = 1,
) -> None:
    """Measure the names on the command line, or without any, whatever is not recorded."""
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(seeds))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(seeds):
        parser.error(f"there is no {unknown.pop()}")
    done = {} if arguments.names else recorded
    jobs = [(name, seed) for name in arguments.names or seeds for seed in seeds[name]]
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    processes = multiprocessing.get_context("spawn")
    with processes.Pool(arguments.jobs, maxtasksperchild=per_process) as pool:
        pool.starmap(measure, [job for job in jobs if job not in done], chunksize=1)
