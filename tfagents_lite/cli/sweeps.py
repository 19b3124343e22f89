"""Many runs as Ray tasks, and a comparison of them."""

import collections
import csv
import dataclasses
import hashlib
import io
import itertools
import json
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tfagents_lite.cli import runs
from tfagents_lite.cli.assignments import Patch, parse_assignments, plain_name
from tfagents_lite.cli.envs import wrapper_flags
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.progress_file import read_history
from tfagents_lite.distributed import cluster
from tfagents_lite.errors import SettingsError, StorageError
from tfagents_lite.files import atomic_write, lock_folder
from tfagents_lite.reporting.plotting import plot
from tfagents_lite.reporting.progress import score_text
from tfagents_lite.reporting.statistics import summarize

_MOST_RUNS_PER_GPU = 4
_MOST_RUNS = 10_000
_RECORD = "sweep.json"
_GRID_VALUE = re.compile(r'(?:"[^"]*"|[^,\[({]|[\[({][^\])}]*[\])}]?)+')


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in re.split(r"[,;\s]+", re.sub(r" ?(-|\.\.) ?", "-", " ".join(text.split()))):
        match = re.fullmatch(r"(\d{1,15})(?:-(\d{1,15}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= _MOST_RUNS:
            raise SettingsError(
                f"--seeds {text}: expected a list or a range, such as 0,1,5 or 0-4."
            )
        seeds += span
    return list(dict.fromkeys(seeds))


def parse_grid(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Values are split at commas outside brackets and quotes. Repeat a name to add more."""
    grid: dict[str, list[str]] = collections.defaultdict(list)
    for argument in arguments:
        name, _, text = argument.partition("=")
        head, dot, inner = name.strip().partition(".")
        name = plain_name(head) + dot + inner
        values = [x.strip() for x in _GRID_VALUE.findall(text) if x.strip()]
        if not values:
            raise SettingsError(f"--grid {argument}: expected NAME=A,B.")
        if name == "hidden_units" and len(values) > 1 and not all(x[0] in "[(" for x in values):
            raise SettingsError(
                f"--grid {argument} could be one network or several. Write [64,64],[128]."
            )
        grid[name] += [value for value in values if value not in grid[name]]
    return grid


def _folder_name(label: str) -> str:
    safe = re.sub(r"[^\w.=+-]+", "_", label).strip("._")[:80]
    return (
        f"{safe}-{hashlib.blake2b(label.encode(), digest_size=3).hexdigest()}" if label else "base"
    )


def _run(command: list[str], folder: str, log: str) -> int:
    """One run, in a process of its own that ends if its Ray worker does."""
    cluster.restore_home()
    with Path(log).open("ab") as file:
        return subprocess.run(command, cwd=folder, stdout=file, stderr=file, check=False).returncode


def _command(plan: Plan, out: Path, seed: int) -> list[str]:
    base, run = [sys.executable, "-m", "tfagents_lite"], out / f"seed-{seed}"
    wrappers = wrapper_flags(plan.settings.get("wrappers"))
    if (run / runs.SETTINGS).exists():
        return [*base, "resume", str(run), f"--env={plan.env}", *wrappers]
    options = [f"--config={out / 'plan.toml'}", f"--seed={seed}", f"--out={run}", *wrappers]
    return [*base, "train", *options, "--", plan.agent, plan.env]


def _same_record(stored: str, text: str) -> bool:
    """A key that an earlier release did not record counts as having its default."""
    defaults = {x.name: x.default for x in dataclasses.fields(Plan)}
    try:
        old, new = json.loads(stored), json.loads(text)
        filled = {key: old[key] if key in old else defaults[key] for key in new}
    except (ValueError, TypeError):
        return False
    return json.dumps(filled, indent=1, sort_keys=True, default=str) == text


def _claim(out: Path, plan: Plan) -> None:
    """More seeds and grid values may be added to a sweep, but what they share may not change."""
    shared = {k: v for k, v in dataclasses.asdict(plan).items() if k not in ("sources", "preset")}
    text = json.dumps(shared, indent=1, sort_keys=True, default=str)
    if (out / _RECORD).exists():
        if not _same_record((out / _RECORD).read_text("utf-8"), text):
            raise StorageError(f"{out} holds a sweep with other settings. Choose another --out.")
    elif any(path.name != ".lock" for path in out.iterdir()):
        raise StorageError(f"{out} is not empty, and holds no sweep. Choose another --out.")
    with atomic_write(out / _RECORD) as file:
        file.write(text.encode())


def sweep(plan: Plan, seeds_text: str, grid_arguments: Sequence[str], out: Path | None) -> int:
    seeds, grid = parse_seeds(seeds_text), parse_grid(grid_arguments)
    cells = list(itertools.islice(itertools.product(*grid.values()), _MOST_RUNS + 1))
    if len(cells) * len(seeds) > _MOST_RUNS:
        raise SettingsError(f"A sweep can have at most {_MOST_RUNS:,} runs.")
    runs.open_env(plan)[1].close()
    plans = {}
    for cell in cells:
        chosen = dict(zip(grid, cell, strict=True))
        varied = parse_assignments([f"{name}={text}" for name, text in chosen.items()], "--grid")
        for name in (name for name, value in varied.items() if isinstance(value, Patch)):
            varied[name] = (plan.settings.get(name) or {}) | varied[name]
        settings = plan.settings | varied
        label = " ".join(f"{name}={text}" for name, text in chosen.items())
        plans[label] = dataclasses.replace(plan, settings=settings, seed=None)
        runs.check_settings(plans[label])
    shown = out or runs.new_folder(plan, "sweep-")
    out = shown.resolve()
    with lock_folder(out):
        _claim(out, plan)
        folders = {label: out / _folder_name(label) for label in plans}
        for label, folder in folders.items():
            plans[label].write(folder / "plan.toml", {})
        todo = [
            (label, seed)
            for label, seed in itertools.product(plans, seeds)
            if not (folders[label] / f"seed-{seed}" / runs.RESULT).exists()
        ]
        print(
            f"{len(todo)} of {len(plans) * len(seeds)} runs to do. "
            f"To continue later, add --out {shlex.quote(str(shown))}"
        )
        jobs = {
            folders[x] / f"seed-{seed}.log": _command(plans[x], folders[x], seed)
            for x, seed in todo
        }
        failures = _run_all(jobs) if jobs else 0
        _report(folders, seeds, out, f"{plan.agent} on {plan.env}")
    print(
        "Wrote results.csv and curves.png. "
        f"Compare with: tensorboard --logdir {shlex.quote(str(shown))}"
    )
    return int(failures > 0)


def gpu_share(resources: Mapping[str, float], runs: int) -> float:
    """How much of a GPU each run takes: they spread evenly, and at most four share one."""
    gpus = resources.get("GPU", 0)
    at_once = min(runs, resources.get("CPU", 1))
    return 1 / min(math.ceil(at_once / gpus), _MOST_RUNS_PER_GPU) if gpus else 0


def _run_all(jobs: dict[Path, list[str]]) -> int:
    ray, failures = cluster.connect(), 0
    gpus = gpu_share(ray.cluster_resources(), len(jobs))
    task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=0)(_run)
    pending = {
        task.remote(command, str(Path.cwd()), str(log)): log for log, command in jobs.items()
    }
    try:
        while pending:
            (handle,), _ = ray.wait(list(pending))
            log = pending.pop(handle)
            try:
                failed = ray.get(handle) != 0
            except ray.exceptions.RayError:
                failed = True
            failures += failed
            status = f"failed; see {log}" if failed else "done"
            print(f"[{len(jobs) - len(pending)}/{len(jobs)}] {log.parent.name}/{log.stem} {status}")
    finally:
        for handle in pending:
            ray.cancel(handle)
        cluster.disconnect()
    return failures


def _report(folders: dict[str, Path], seeds: Sequence[int], out: Path, title: str) -> None:
    header = ["settings", "seeds", "median", "interquartile mean", "95% low", "95% high"]
    rows: list[list[Any]] = []
    curves = {}
    for label, folder in folders.items():
        done = [
            folder / f"seed-{s}" for s in seeds if (folder / f"seed-{s}" / runs.RESULT).exists()
        ]
        if done:
            scores = [
                json.loads((run / runs.RESULT).read_text("utf-8"))["mean_return"] for run in done
            ]
            rows.append([label or title, len(done), *summarize(scores)])
            curves[label or title] = [read_history(run) for run in done]
    rows.sort(key=lambda row: -row[3])
    table = Table(title=Text(title), caption="Scores of each run's best policy, on fresh episodes.")
    table.add_column(header[0])
    for name in header[1:]:
        table.add_column(name, justify="right")
    for label, count, *numbers in rows:
        table.add_row(
            Text(label.replace(" ", "\n") if label != title else label),
            str(count),
            *map(score_text, numbers),
        )
    Console(width=10_000).print(table)  # A narrow one would break a value in two.
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    with atomic_write(out / "results.csv") as file:
        file.write(text.getvalue().encode())
    if curves:
        plot(curves, out / "curves.png")
