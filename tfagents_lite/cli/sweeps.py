"""Training several plans on several seeds, and comparing their scores."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tfagents_lite.checkpoints import upgrade
from tfagents_lite.cli import runs
from tfagents_lite.cli.jobs import command_job, failure
from tfagents_lite.cli.names import data_has_changed, note_data_use
from tfagents_lite.cli.plan import RUN_KEYS, Plan, showable, storable, unrecorded_flags
from tfagents_lite.cli.run_files import read_history, write_table
from tfagents_lite.cli.settings_file import (
    FORMAT_VERSION,
    TABLES,
    Patch,
    excerpt,
    parse_assignments,
    plain_name,
)
from tfagents_lite.comparing.statistics import TOO_FEW, Summary, breaks_limit, summarize
from tfagents_lite.envs.wrappers import checked_wrappers
from tfagents_lite.errors import DataError, FormatError, SettingsError, StorageError
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.files import PARTIAL, atomic_write, lock_folder
from tfagents_lite.running.jobs import Jobs, open_jobs, run_all, wants_gpu
from tfagents_lite.running.reports import plot
from tfagents_lite.values import printable, score_text

_MAX_RUNS = 10_000
_GRID_VALUE = re.compile(r'(?:"[^"]*"|[^,\[({]|[\[({][^\])}]*[\])}]?)+')
PLAN = "plan.toml"


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in re.split(r"[,;\s]+", re.sub(r" ?(-|\.\.) ?", "-", " ".join(text.split()))):
        match = re.fullmatch(r"(\d{1,15})(?:-(\d{1,15}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= _MAX_RUNS:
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
    """How each value of a grid is shown. Text for the user's own env becomes `<text-N>`."""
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


def _as_json(record: Mapping[str, Any]) -> str:
    return json.dumps(record, indent=1, sort_keys=True, default=str)


def _shared(plan: Plan) -> dict[str, Any]:
    run = {name: getattr(plan, name) for name in (*RUN_KEYS, "format_version")}
    return run | {"settings": storable(plan.settings)}


def _read_command(path: Path) -> dict[str, Any]:
    try:
        stored = upgrade.sweep_command(json.loads(path.read_text("utf-8")), _shared(Plan("")))
        later, settings = stored["format_version"] > FORMAT_VERSION, {**stored["settings"]}
    except (ValueError, TypeError) as error:
        raise FormatError(f"{path} is damaged: {error}. Choose another --out.") from None
    if later:
        raise FormatError(f"{path} is from a later release. Upgrade tfagents_lite.")
    return {**stored, "settings": storable(settings)}


def record_command(path: Path, plan: Plan, kind: str, **more: Any) -> Plan:
    """Record which command made a folder, so that no other adds to it. Returns the plan to use."""
    out = path.parent
    if not path.exists():
        if any(not entry.name.startswith((".lock", PARTIAL)) for entry in out.iterdir()):
            raise StorageError(f"{out} is not empty, and holds no {kind}. Choose another --out.")
        with atomic_write(path) as file:
            file.write(_as_json(_shared(plan) | more).encode())
    stored = _read_command(path)
    if stored["format_version"] < FORMAT_VERSION:
        settings, given = plan.settings | plan.unstretched, {*plan.given, *TABLES, "wrappers"}
        old = (
            upgrade.sweep_preset(stored, settings, given) if plan.preset else {"settings": settings}
        )
        plan = dataclasses.replace(plan, format_version=stored["format_version"], **old)
    wanted = _shared(plan) | more
    for record in (stored, wanted):
        record["settings"] = upgrade.file_settings(
            plan.format_version, plan.agent, record["settings"]
        )
    if differing := [x for x in wanted if _as_json({x: wanted[x]}) != _as_json({x: stored.get(x)})]:
        raise StorageError(
            f"{out} holds a {kind} with other settings: {path.name} differs in "
            f"{', '.join(differing)}. Choose another --out."
        )
    return plan


def _folder(out: Path, label: str, in_full: str) -> Path:
    if not label:
        return out / "base"
    digest = hashlib.blake2b(in_full.encode(errors="replace"), digest_size=3).hexdigest()

    def named(text: str) -> Path:
        safe = re.sub(r"[^\w.=+-]+", "_", text).strip("._")[:80]
        return out / f"{safe}-{digest}"

    # A hidden text's number is left out, since that can change.
    return upgrade.sweep_folder(named(re.sub(r"<text-\d+>", "text", label)), named(in_full))


def _arguments(plan: Plan, folder: Path, seed: int) -> list[str]:
    run, more = folder / f"seed-{seed}", unrecorded_flags(plan.settings, shown=False)
    if (run / runs.SETTINGS).exists():
        return ["resume", str(run), f"--env={plan.env}", *more]
    options = [f"--config={folder / PLAN}", f"--seed={seed}", f"--out={run}", *more]
    return ["train", *options, "--", plan.agent, plan.env]


class Grid:
    """A folder under `out` for each label's plan, with a run in it for each seed."""

    def __init__(
        self,
        plans: Mapping[str, Plan],
        seeds: Sequence[int],
        out: Path,
        in_full: Mapping[str, str] | None = None,
    ) -> None:
        """`in_full` maps each label that has a `<text-N>` to the label with the real text."""
        self._seeds = seeds
        self._folders = {x: _folder(out, x, (in_full or {}).get(x, x)) for x in plans}
        for label, folder in self._folders.items():
            plans[label].write(folder / PLAN, {})
        self._failed: set[Path] = set()
        self.todo = {
            command_job(_arguments(plans[x], folder, seed), log, plans[x], x): log.with_suffix("")
            for (x, folder), seed in itertools.product(self._folders.items(), seeds)
            if not ((log := folder / f"seed-{seed}.log").with_suffix("") / runs.RESULT).exists()
        }
        """Each job that is left, and its run's folder."""

    def train(self, jobs: Jobs) -> bool:
        """Do the runs that are not complete. Returns whether all of them succeeded."""
        for count, (job, outcome) in enumerate(run_all(jobs, list(self.todo)), 1):
            # A run counts once it has its result, whatever became of its process after that.
            run = self.todo[job]
            succeeded = (run / runs.RESULT).exists()
            if not succeeded:
                self._failed.add(run)
            status = "done" if succeeded else f"failed: {failure(job, outcome)}"
            print(f"[{count}/{len(self.todo)}] {run.parent.name}/{run.name} {status}", flush=True)
        return not self._failed

    def report(self, out: Path, title: str) -> dict[str, Summary]:
        """Print a table, and write `results.csv` and `curves.png`. Returns each label's scores."""
        done = {
            label or title: complete
            for label, folder in self._folders.items()
            if (complete := self._complete(folder))
        }
        results = {label: list(map(_result, x)) for label, x in done.items()}
        found = {k: summarize([float(run["mean_return"]) for run in x]) for k, x in results.items()}
        header = ["settings", "seeds", "median", "interquartile mean", "95% low", "95% high"]
        lines: dict[str, list[float | None]] = {label: list(x) for label, x in found.items()}
        costs = {label: _mean_cost(x) for label, x in results.items()}
        if any(cost is not None for cost in costs.values()):
            header.append("mean cost")
            lines = {label: [*x, costs[label]] for label, x in lines.items()}
        order = sorted(found, key=lambda x: (_too_costly(results[x]), -found[x].interquartile_mean))
        table = Table(
            title=Text(printable(title)),
            caption="Scores of each run's best policy, on fresh episodes.",
        )
        table.add_column(header[0])
        for name in header[1:]:
            table.add_column(name, justify="right")
        for label in order:
            shown = Text(printable(label).replace(" ", " " if label == title else "\n"))
            figures = ("-" if x is None else score_text(x) for x in lines[label])
            table.add_row(shown, str(len(done[label])), *figures)
        Console(width=10_000).print(table)  # Wide, so that no value is wrapped.
        for label, each in results.items():
            if over := _runs_over(each):
                print(f"{printable(label)}: {over} of {len(each)} runs are over cost_limit.")
        if any(summary.low is None for summary in found.values()):
            print(TOO_FEW)
        write_table(out / "results.csv", [header, *([x, len(done[x]), *lines[x]] for x in order)])
        if done:
            plot(
                {label: list(map(read_history, x)) for label, x in done.items()}, out / "curves.png"
            )
        return found

    def is_too_costly(self, label: str) -> bool:
        return _too_costly(list(map(_result, self._complete(self._folders[label]))))

    def _complete(self, folder: Path) -> list[Path]:
        found = (folder / f"seed-{seed}" for seed in self._seeds)
        return [run for run in found if run not in self._failed and (run / runs.RESULT).exists()]


def _result(run: Path) -> dict[str, Any]:
    return dict(json.loads((run / runs.RESULT).read_text("utf-8")))


def _mean_cost(results: Sequence[Mapping[str, Any]]) -> float | None:
    costs: list[Any] = [run.get("mean_cost") for run in results]
    return None if None in costs else fmean(costs)


def _runs_over(results: Sequence[Mapping[str, Any]]) -> int:
    return sum(run.get("over_limit", False) for run in results)


def _too_costly(results: Sequence[Mapping[str, Any]]) -> bool:
    return breaks_limit(_runs_over(results), len(results))


def sweep(
    plan: Plan,
    seeds_text: str,
    grid_arguments: Sequence[str],
    out: Path | None,
    slots: int | None = None,
    ray: bool = False,
) -> int:
    seeds, grid = parse_seeds(seeds_text), parse_grid(grid_arguments)
    products = itertools.islice(itertools.product(*grid.values()), _MAX_RUNS + 1)
    cells = [dict(zip(grid, values, strict=True)) for values in products]
    if len(cells) * len(seeds) > _MAX_RUNS:
        raise SettingsError(f"A sweep can have at most {_MAX_RUNS:,} runs.")
    with contextlib.closing(runs.open_env(plan)[1]) as maker:
        dataset = runs.dataset_of(plan)
        logged = Transitions(dataset, maker.task(1)) if dataset else None
    labels = {name: _labels(name, texts, plan.env) for name, texts in grid.items()}
    for cell in cells:
        runs.check_settings(varied(plan, cell))
    shown = out or runs.new_folder(plan, "sweep-")
    out, quoted = shown.resolve(), runs.quoted(shown)
    with lock_folder(out):
        plan = record_command(out / "sweep.json", plan, "sweep")
        if plan.data and logged is not None:
            if data_has_changed(out, plan.data, logged.fingerprint):
                raise DataError(
                    f"{plan.data} has changed since this sweep began, so its runs could not be "
                    "compared. Restore it, or choose another --out."
                )
            note_data_use(out, plan.data, logged.fingerprint)
        plans, in_full = {}, {}
        for cell in cells:
            label = " ".join(f"{name}={labels[name][text]}" for name, text in cell.items())
            plans[label], in_full[label] = varied(plan, cell), " ".join(map("=".join, cell.items()))
        comparison, succeeded = Grid(plans, seeds, out, in_full), True
        left = len(comparison.todo)
        print(
            f"{left} of {len(plans) * len(seeds)} runs to do. To continue later, add --out {quoted}"
        )
        if left:
            gpu = wants_gpu(plan.settings.get("device"))
            with contextlib.closing(open_jobs(slots, left, gpu, ray)) as jobs:
                succeeded = comparison.train(jobs)
        comparison.report(out, f"{plan.agent} on {plan.env}")
    if any(label != text for label, text in in_full.items()):
        print("<text-N> stands for the Nth value that --grid gave the setting.")
    print(f"Wrote results.csv and curves.png. Compare with: tensorboard --logdir {quoted}")
    return int(not succeeded)
