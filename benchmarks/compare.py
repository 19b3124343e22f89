"""Run every library on every workload in interleaved rounds, on an otherwise idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import Any

from workloads import WORKLOADS

HERE = Path(__file__).parent
RESULTS = HERE / "results" / "speed.json"
TURNS = 3
WITH_JAX = str(HERE.parent / ".venv-jax" / "bin" / "python")
PEERS = ("sb3", "sbx", "rejax")


class Contender:
    """A process that has one library ready on one workload, and sleeps between its turns."""

    def __init__(self, library: str, name: str, threads: int, peers: str) -> None:
        python = peers if library in PEERS else WITH_JAX if "gymnax" in library else sys.executable
        command = [python, str(HERE / "measure.py"), library, name, str(threads)]
        self.threads = threads
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=self.log, text=True
        )

    def turn(self, seconds: float) -> dict[str, float]:
        print(seconds, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        self.log.seek(0)
        sys.exit(f"{' '.join(self.process.args)} failed:\n{self.log.read()}")

    def close(self) -> None:
        self.process.communicate()
        self.log.close()


def take_turns(contenders: dict[Any, Contender], seconds: float) -> dict[Any, dict[str, float]]:
    """Share out each one's `seconds` in short turns, so that a slow spell hits all alike."""
    turns = [{key: x.turn(seconds / TURNS) for key, x in contenders.items()} for _ in range(TURNS)]
    speeds = {key: median(turn[key]["steps_per_second"] for turn in turns) for key in contenders}
    return {key: turns[-1][key] | {"steps_per_second": speed} for key, speed in speeds.items()}


def fastest(library: str, name: str, peers: str, known: list[int]) -> Contender:
    """Start a library while nothing else runs. A peer tries one thread and all, if not `known`."""
    tried = {}
    for threads in [0] if library not in PEERS else known or {1, os.cpu_count()}:
        tried[threads] = Contender(library, name, threads, peers)
        tried[threads].turn(0)
    if len(tried) == 1:
        return tried.popitem()[1]
    trial = take_turns(tried, 1)
    best = tried.pop(max(trial, key=lambda threads: trial[threads]["steps_per_second"]))
    for other in tried.values():
        other.close()
    return best


def throughput(
    name: str, peers: str, rounds: int, seconds: float, last: dict
) -> dict[str, list[dict]]:
    """Each round has new processes: two of one program can differ by a third, for life."""
    contenders = {
        library: fastest(library, name, peers, [x["threads"] for x in last.get(library, [])[:1]])
        for library in WORKLOADS[name].libraries
    }
    results = []
    for done in range(rounds):
        if done:
            contenders = {k: Contender(k, name, x.threads, peers) for k, x in contenders.items()}
            for contender in contenders.values():
                contender.turn(0)
        results.append(take_turns(contenders, seconds))
        for contender in contenders.values():
            contender.close()
    for result in results[1:]:
        for figures in result.values():
            del figures["startup_seconds"]  # These started side by side.
    for library in contenders:
        print(name, library, [round(x[library]["steps_per_second"]) for x in results], flush=True)
    return {library: [result[library] for result in results] for library in contenders}


def race(peers: str) -> dict[str, list[dict]]:
    """From the shell prompt to a policy that scores 475, for five seeds."""
    results: dict[str, list[dict]] = {"tfl": [], "sb3": []}
    for seed in range(5):
        for library, python in (("tfl", sys.executable), ("sb3", peers)):
            began = time.perf_counter()
            text = subprocess.check_output([python, HERE / "race.py", library, str(seed)])
            result = json.loads(text.splitlines()[-1])
            results[library].append({**result, "seconds": time.perf_counter() - began})
            print(f"race {library}: {results[library][-1]}", flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "race"])
    parser.add_argument("--peers", required=True, help="a Python with benchmarks/requirements.txt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--keep-threads", action="store_true", help="as the peers had last time")
    given = parser.parse_args()
    for name in given.workloads:
        kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        if name == "race":
            measured = race(given.peers)
        else:
            last = kept.get(name, {}) if given.keep_threads else {}
            measured = throughput(name, given.peers, given.rounds, given.seconds, last)
        rounded = json.loads(json.dumps(measured), parse_float=lambda x: round(float(x), 2))
        RESULTS.write_text(json.dumps(kept | {name: rounded}, indent=1) + "\n")
