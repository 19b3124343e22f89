"""Run every library on every workload in interleaved rounds, on an otherwise idle machine."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

HERE = Path(__file__).parent
RESULTS = HERE / "results" / "speed.json"


def run(python: str, script: str, *arguments: Any) -> dict[str, float]:
    command = [python, str(HERE / script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def throughput(name: str, peers: str, rounds: int, seconds: float) -> dict[str, list[dict]]:
    """In the first round each peer tries one thread and all; afterwards it keeps the faster."""
    results: dict[str, list[dict]] = {library: [] for library in WORKLOADS[name].libraries}
    for _ in range(rounds):
        for library, earlier in results.items():
            ours = library.startswith("tfl")
            choices = [0] if ours else [earlier[0]["threads"]] if earlier else {1, os.cpu_count()}
            python = sys.executable if ours else peers
            tried = [
                {"threads": threads, **run(python, "measure.py", library, name, threads, seconds)}
                for threads in choices
            ]
            earlier.append(max(tried, key=lambda result: result["steps_per_second"]))
            print(f"{name} {library}: {earlier[-1]['steps_per_second']:,.0f} steps/s", flush=True)
    return results


def race(peers: str) -> dict[str, list[dict]]:
    """From the shell prompt to a policy that scores 475, for five seeds."""
    results: dict[str, list[dict]] = {"tfl": [], "sb3": []}
    for seed in range(5):
        for library, python in (("tfl", sys.executable), ("sb3", peers)):
            began = time.perf_counter()
            result = run(python, "race.py", library, seed)
            results[library].append({**result, "seconds": time.perf_counter() - began})
            print(f"race {library}: {results[library][-1]}", flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "race"])
    parser.add_argument("--peers", required=True, help="a Python with benchmarks/requirements.txt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    given = parser.parse_args()
    for name in given.workloads:
        if name == "race":
            measured = race(given.peers)
        else:
            measured = throughput(name, given.peers, given.rounds, given.seconds)
        kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        rounded = json.loads(json.dumps(measured), parse_float=lambda x: round(float(x), 2))
        RESULTS.write_text(json.dumps(kept | {name: rounded}, indent=1) + "\n")
