"""Training several plans on several seeds, and comparing their scores."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tfagents_lite.cli import runs
from tfagents_lite.cli.hiding import unrecorded_flags
from tfagents_lite.cli.jobs import Jobs, failure, run_all, wants_gpu
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.progress_file import read_history
from tfagents_lite.cli.tables import write_table
from tfagents_lite.reporting.plotting import plot
from tfagents_lite.reporting.statistics import LEAST_FOR_INTERVAL, Summary, summarize
from tfagents_lite.values import printable, score_text

PLAN = "plan.toml"


def _folder(out: Path, label: str, in_full: str) -> Path:
    if not label:
        return out / "base"
    digest = hashlib.blake2b(in_full.encode(errors="replace"), digest_size=3).hexdigest()

    def named(text: str) -> Path:
        safe = re.sub(r"[^\w.=+-]+", "_", text).strip("._")[:80]
        return out / f"{safe}-{digest}"

    # Earlier releases put the text in the name. Its number is left out, since that can change.
    return (
        named(in_full) if named(in_full).is_dir() else named(re.sub(r"<text-\d+>", "text", label))
    )


def _arguments(plan: Plan, folder: Path, seed: int) -> list[str]:
    run, more = folder / f"seed-{seed}", unrecorded_flags(plan.settings, shown=False)
    if (run / runs.SETTINGS).exists():
        return ["tfagents_lite", "resume", str(run), f"--env={plan.env}", *more]
    options = [f"--config={folder / PLAN}", f"--seed={seed}", f"--out={run}", *more]
    return ["tfagents_lite", "train", *options, "--", plan.agent, plan.env]


class Comparison:
    """A folder under `out` for each label's plan, with a run in it for each seed."""

    def __init__(
        self,
        plans: Mapping[str, Plan],
        seeds: Sequence[int],
        out: Path,
        in_full: Mapping[str, str] | None = None,
    ) -> None:
        """`in_full` spells out each label from which some text has been left out."""
        self._seeds = seeds
        self._folders = {x: _folder(out, x, (in_full or {}).get(x, x)) for x in plans}
        for label, folder in self._folders.items():
            plans[label].write(folder / PLAN, {})
        self._failed: set[Path] = set()
        self.todo = {
            folder / f"seed-{seed}.log": (
                _arguments(plans[label], folder, seed),
                wants_gpu(plans[label]),
            )
            for (label, folder), seed in itertools.product(self._folders.items(), seeds)
            if not (folder / f"seed-{seed}" / runs.RESULT).exists()
        }

    def train(self, jobs: Jobs) -> bool:
        """Do the runs that are not complete. Returns whether all of them succeeded."""
        for count, (log, _) in enumerate(run_all(jobs, self.todo), 1):
            # A run counts once it has its result, whatever became of its process after that.
            succeeded = (log.with_suffix("") / runs.RESULT).exists()
            if not succeeded:
                self._failed.add(log.with_suffix(""))
            status = "done" if succeeded else f"failed: {failure(log)}"
            print(f"[{count}/{len(self.todo)}] {log.parent.name}/{log.stem} {status}", flush=True)
        return not self._failed

    def report(self, out: Path, title: str) -> dict[str, Summary]:
        """Print a table, and write `results.csv` and `curves.png`. Returns each label's scores."""
        done = {
            label or title: complete
            for label, folder in self._folders.items()
            if (complete := self._complete(folder))
        }
        found = {label: summarize(list(map(_score, x))) for label, x in done.items()}
        header = ["settings", "seeds", "median", "interquartile mean", "95% low", "95% high"]
        order = sorted(found, key=lambda label: -found[label].interquartile_mean)
        table = Table(
            title=Text(printable(title)),
            caption="Scores of each run's best policy, on fresh episodes.",
        )
        table.add_column(header[0])
        for name in header[1:]:
            table.add_column(name, justify="right")
        for label in order:
            shown = Text(printable(label).replace(" ", " " if label == title else "\n"))
            figures = ("-" if x is None else score_text(x) for x in found[label])
            table.add_row(shown, str(len(done[label])), *figures)
        Console(width=10_000).print(table)  # A narrow one would break a value in two.
        if any(summary.low is None for summary in found.values()):
            print(f"An interval takes {LEAST_FOR_INTERVAL} or more seeds, with scores not tied.")
        write_table(out / "results.csv", [header, *([x, len(done[x]), *found[x]] for x in order)])
        if done:
            plot(
                {label: list(map(read_history, x)) for label, x in done.items()}, out / "curves.png"
            )
        return found

    def _complete(self, folder: Path) -> list[Path]:
        found = (folder / f"seed-{seed}" for seed in self._seeds)
        return [run for run in found if run not in self._failed and (run / runs.RESULT).exists()]


def _score(run: Path) -> float:
    return float(json.loads((run / runs.RESULT).read_text("utf-8"))["mean_return"])
