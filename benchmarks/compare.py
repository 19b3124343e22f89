"""Run every library on every workload in interleaved rounds, on an otherwise idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
from typing import Any

from workloads import WORKLOADS

HERE = Path(__file__).parent
RESULTS = HERE / "results" / "speed.json"


class Contender:
    """A process that has one library ready on one workload, and sleeps between its turns."""

    def __init__(self, python: str, *arguments: Any) -> None:
        command = [python, str(HERE / "measure.py"), *map(str, arguments)]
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


def fastest(library: str, name: str, peers: str) -> Contender:
    """A peer tries one thread and all of them, in a turn that does not count."""
    ours, tried = library.startswith("tfl"), {}
    for threads in [0] if ours else {1, os.cpu_count()}:
        contender = Contender(sys.executable if ours else peers, library, name, threads)
        tried[contender] = contender.turn(1)["steps_per_second"]
    best, *others = sorted(tried, key=tried.get, reverse=True)
    for other in others:
        other.close()
    return best


def throughput(name: str, peers: str, rounds: int, seconds: float) -> dict[str, list[dict]]:
    contenders = {library: fastest(library, name, peers) for library in WORKLOADS[name].libraries}
    turns = [{library: x.turn(seconds) for library, x in contenders.items()} for _ in range(rounds)]
    for library, contender in contenders.items():
        contender.close()
        print(
            name, library, [round(turn[library]["steps_per_second"]) for turn in turns], flush=True
        )
    return {library: [turn[library] for turn in turns] for library in contenders}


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
    parser.add_argument("--seconds", type=float, default=2)
    given = parser.parse_args()
    for name in given.workloads:
        if name == "race":
            measured = race(given.peers)
        else:
            measured = throughput(name, given.peers, given.rounds, given.seconds)
        kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        rounded = json.loads(json.dumps(measured), parse_float=lambda x: round(float(x), 2))
        RESULTS.write_text(json.dumps(kept | {name: rounded}, indent=1) + "\n")
