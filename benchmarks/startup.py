"""What it costs to begin: many seeds, a search, a second command, and an agent that is built again.

    python benchmarks/startup.py [NAME ...] [--beside REVISION]

Keep the machine idle. Each figure has a new process, and the package is compiled to bytecode as an
installed one is. With `--beside`, that git revision is measured in turn, and printed.
"""

import argparse
import compileall
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "startup.json"
Figures = dict[str, float]

PRELUDE = """
from tfagents_lite.cli.process import prepare_process
prepare_process(1)
import tfagents_lite as tfl
"""
TEN_SEEDS = {
    "new agents": f"""{PRELUDE}
for kind in (tfl.A2C, tfl.PPO):
    for seed in range(10):
        with kind("CartPole-v1", seed=seed) as agent:
            agent.fit(16_000, verbose=0)
""",
    "restart": f"""{PRELUDE}
for kind in (tfl.A2C, tfl.PPO):
    agent = kind("CartPole-v1", seed=0)
    for seed in range(10):
        if seed:
            agent.restart(seed=seed)
        agent.fit(16_000, verbose=0)
""",
    "compare": """
import tfagents_lite as tfl
tfl.compare({"A2C": tfl.A2C, "PPO": tfl.PPO}, "CartPole-v1", 16_000, verbose=0)
""",
}
SPACES = {
    "usual": [],
    "continuous": [
        "--no-default-space",
        "--space=learning_rate=log(1e-4,3e-3)",
        "--space=gamma=uniform(0.95,0.999)",
        "--space=clip_range=uniform(0.1,0.4)",
    ],
}
# The command's whole run is one epoch, which ends with the first rollout that has updates.
FIRST_UPDATE = """
import time
from tfagents_lite.cli.process import prepare_process
prepare_process()
began = time.perf_counter()
import tfagents_lite as tfl
from tfagents_lite.cli.main import main

def stop_clock(callback, *arguments):
    assert callback.model.updates
    print("figure", time.perf_counter() - began)
    evaluate(callback, *arguments)

fit, evaluate = tfl.Agent.fit, tfl.callbacks.Evaluate.on_epoch_end
tfl.callbacks.Evaluate.on_epoch_end = stop_clock
tfl.Agent.fit = lambda agent, steps, callbacks, *_, **__: fit(
    agent, steps, callbacks, 0, steps_per_epoch=steps
)
main()
"""
FIRST_STEPS = {"dqn": 1024, "ppo": 1}
GROWTH = f"""{PRELUDE}
import gc, psutil
agent, log, sizes = tfl.DQN("CartPole-v1", seed=0), tfl.record(None, "CartPole-v1", 20, seed=0), []
for turn in range(1, 13):
    CHANGE
    agent.fit(1100, verbose=0)
    agent.evaluate(episodes=1)
    gc.collect()
    sizes.append(psutil.Process().memory_info().rss / 1e6)
print("figure", (sizes[-1] - sizes[1]) / 10)
"""
CHANGES = {
    "configure": "agent.configure(gamma=0.98 + turn / 1000)",
    "restart": "agent.restart(seed=turn)",
    "new agent": "agent.close(); agent = tfl.DQN('CartPole-v1', seed=turn)",
    "fit_offline": "agent.fit_offline(log, 10, verbose=0)",
}


class Package:
    """A copy of the package in a folder of its own, with an empty cache of programs."""

    def __init__(self, folder: Path, revision: str | None) -> None:
        self.folder, source = folder, folder / "tfagents_lite"
        if revision is None:
            shutil.copytree(ROOT / source.name, source)
        else:
            archive = folder / "package.tar"
            command = ["git", "archive", "--output", archive, "--", revision, source.name]
            subprocess.run(command, cwd=ROOT, check=True)
            shutil.unpack_archive(archive, folder)
        compileall.compile_dir(source, quiet=1)
        self.restarts = (source / "agent" / "restarting.py").exists()

    def run(self, *arguments: str) -> Figures:
        """Its time, that of its children included, and the figure that it prints, if any."""

        def used() -> float:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

        paths = {"PYTHONPATH": str(self.folder), "TFAGENTS_LITE_CACHE": str(self.folder / "cache")}
        began, before = time.perf_counter(), used()
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | paths,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        lines = (line.split() for line in done.stdout.splitlines() if line.startswith("figure "))
        times = {"seconds": time.perf_counter() - began, "cpu": used() - before}
        return times | {name: float(value) for name, value in lines}


def ten_seeds(package: Package) -> Figures:
    ways = TEN_SEEDS if package.restarts else ["new agents"]
    runs = {way: package.run("-c", TEN_SEEDS[way]) for way in ways}
    return {f"{way} {key}": x for way, run in runs.items() for key, x in run.items()}


def tune(package: Package) -> Figures:
    command = "-m tfagents_lite tune ppo CartPole-v1 --trials 20 --steps 8k --seed 0 --seeds 0"
    runs = {name: package.run(*command.split(), *space) for name, space in SPACES.items()}
    return {f"{name} {key}": x for name, run in runs.items() for key, x in run.items()}


def first_update(package: Package) -> Figures:
    figures = {}
    for agent, steps in FIRST_STEPS.items():
        shutil.rmtree(package.folder / "cache", ignore_errors=True)
        command = ["-c", FIRST_UPDATE, "train", agent, "CartPole-v1", f"--steps={steps}"]
        first, *later = (package.run(*command, f"--seed={seed}")["figure"] for seed in range(4))
        figures |= {f"{agent} first": first, f"{agent} later": median(later)}
    return figures


def growth(package: Package) -> Figures:
    return {
        name: package.run("-c", GROWTH.replace("CHANGE", change))["figure"]
        for name, change in CHANGES.items()
        if package.restarts or name != "restart"
    }


MEASUREMENTS = {x.__name__: x for x in (ten_seeds, tune, first_update, growth)}


def measure(name: str, revision: str | None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        measured = MEASUREMENTS[name](Package(Path(folder), revision))
    figures = {key: round(value, 2) for key, value in measured.items()}
    print(name, revision or "here", figures, flush=True)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MEASUREMENTS))
    parser.add_argument("--beside", metavar="REVISION")
    given = parser.parse_args()
    for name in given.names:
        kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(kept | {name: measure(name, None)}, indent=1) + "\n")
        if given.beside:
            measure(name, given.beside)
