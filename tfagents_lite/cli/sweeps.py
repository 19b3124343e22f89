"""A grid of settings and several seeds, as Ray tasks."""

import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tfagents_lite.cli import data, runs
from tfagents_lite.cli.assignments import Patch, excerpt, parse_assignments, plain_name
from tfagents_lite.cli.claims import claim
from tfagents_lite.cli.comparing import Comparison
from tfagents_lite.cli.hiding import showable, storable
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.ray_jobs import RayJobs
from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.envs.wrappers import checked_wrappers
from tfagents_lite.errors import DataError, SettingsError
from tfagents_lite.files import lock_folder

_MOST_RUNS = 10_000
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


def parse_grid(arguments: Sequence[str], flag: str = "--grid") -> dict[str, list[str]]:
    """Values are split at commas outside brackets and quotes. Repeat a name to add more."""
    grid: dict[str, list[str]] = collections.defaultdict(list)
    for argument in arguments:
        name, _, text = argument.partition("=")
        head, dot, inner = name.strip().partition(".")
        name = plain_name(head) + dot + inner
        values = [x.strip() for x in _GRID_VALUE.findall(text) if x.strip()]
        if not values:
            raise SettingsError(f"{flag} {excerpt(argument, 200)}: expected NAME=A,B.")
        if name == "hidden_units" and len(values) > 1 and not all(x[0] in "[(" for x in values):
            raise SettingsError(
                f"{flag} {argument} could be one network or several. Write [64,64],[128]."
            )
        grid[name] += [value for value in values if value not in grid[name]]
    return grid


def varied(plan: Plan, chosen: Mapping[str, str], flag: str = "--grid") -> Plan:
    """`plan` with some settings changed, each given as text."""
    values = parse_assignments([f"{name}={text}" for name, text in chosen.items()], flag)
    for name in (name for name, value in values.items() if isinstance(value, Patch)):
        values[name] = (plan.settings.get(name) or {}) | values[name]
    return dataclasses.replace(plan, settings=plan.settings | values, seed=None)


def _labels(name: str, texts: Sequence[str], env: str) -> dict[str, str]:
    """How each value of a grid is shown. Text for the user's own code goes by its number."""
    labels = {}
    for number, text in enumerate(texts, 1):
        values = parse_assignments([f"{name}={text}"], "--grid")
        if storable(values) != values:
            raise SettingsError(
                f"--grid {name} holds a secret, by which no run can be recorded. Give it with "
                "--set, in a sweep for each value."
            )
        ((setting, value),) = values.items()
        value = checked_wrappers(value) if setting == "wrappers" else value
        labels[text] = text if showable(setting, value, env) == value else f"<text-{number}>"
    return labels


def sweep(plan: Plan, seeds_text: str, grid_arguments: Sequence[str], out: Path | None) -> int:
    seeds, grid = parse_seeds(seeds_text), parse_grid(grid_arguments)
    products = itertools.islice(itertools.product(*grid.values()), _MOST_RUNS + 1)
    cells = [dict(zip(grid, values, strict=True)) for values in products]
    if len(cells) * len(seeds) > _MOST_RUNS:
        raise SettingsError(f"A sweep can have at most {_MOST_RUNS:,} runs.")
    with contextlib.closing(runs.open_env(plan)[1]) as maker:
        logged = Transitions(runs.dataset_of(plan), maker.task(1)) if plan.data else None
    labels = {name: _labels(name, texts, plan.env) for name, texts in grid.items()}
    for cell in cells:
        runs.check_settings(varied(plan, cell))
    shown = out or runs.new_folder(plan, "sweep-")
    out, quoted = shown.resolve(), runs.quoted(shown)
    with lock_folder(out):
        plan = claim(out / "sweep.json", plan, "sweep")
        if plan.data and logged is not None:
            if data.has_changed(out, plan.data, logged.fingerprint):
                raise DataError(
                    f"{plan.data} has changed since this sweep began, so its runs could not be "
                    "compared. Restore it, or choose another --out."
                )
            data.note_use(out, plan.data, logged.fingerprint)
        plans, in_full = {}, {}
        for cell in cells:
            label = " ".join(f"{name}={labels[name][text]}" for name, text in cell.items())
            plans[label], in_full[label] = varied(plan, cell), " ".join(map("=".join, cell.items()))
        comparison, succeeded = Comparison(plans, seeds, out, in_full), True
        left = len(comparison.todo)
        print(
            f"{left} of {len(plans) * len(seeds)} runs to do. To continue later, add --out {quoted}"
        )
        if left:
            with contextlib.closing(RayJobs(left)) as jobs:
                succeeded = comparison.train(jobs)
        comparison.report(out, f"{plan.agent} on {plan.env}")
    if any(label != text for label, text in in_full.items()):
        print("<text-N> stands for the Nth value that --grid gave the setting.")
    print(f"Wrote results.csv and curves.png. Compare with: tensorboard --logdir {quoted}")
    return int(not succeeded)
