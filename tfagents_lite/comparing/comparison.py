"""`Comparison`: the result of `compare`, as numbers, a table and a plot."""

import dataclasses
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tfagents_lite.comparing import statistics
from tfagents_lite.errors import SettingsError
from tfagents_lite.running.reports import History, save_figure, style_axes
from tfagents_lite.values import printable, score_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE = "train/return"
_POINTS = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Each candidate's runs by its name, in the order of `seeds`. It prints as a table."""

    title: str
    seeds: list[int]
    scores: dict[str, list[float]]
    """The mean return of each run's final policy."""
    histories: dict[str, list[History]]
    """What each run's `fit` logged."""
    diverged: dict[str, list[int]]
    """The seeds whose training diverged. They are scored with their last finite weights."""
    costs: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The mean cost of each run's final policy, if the env gives `info["cost"]`."""
    over_limit: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """The seeds whose final policy costs over 5% more than its `cost_limit`."""

    def _of(self, name: str) -> list[float]:
        if name not in self.scores:
            raise SettingsError(f"There is no candidate {name!r}, only {list(self.scores)}.")
        return self.scores[name]

    def interquartile_mean(self, name: str) -> float:
        """The mean score without the lowest and the highest quarter of the seeds."""
        return float(statistics.interquartile_mean(self._of(name)))

    def interval(self, name: str) -> tuple[float, float] | None:
        """A 95% bootstrap interval of that mean, or None if there are too few seeds."""
        return statistics.interval(self._of(name))

    def probability(self, name: str, other: str) -> float:
        """The chance that a run of `name` beats one of `other`. A tie counts as half."""
        return statistics.probability_of_improvement(self._of(name), self._of(other))

    def _notes(self) -> list[str]:
        faults = {"diverged": self.diverged, "ended over its cost_limit": self.over_limit}
        notes = [
            f"{name} {fault} with the seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}."
            for fault, found in faults.items()
            for name, seeds in found.items()
            if seeds
        ]
        if not all(map(self.interval, self.scores)):
            notes.append(statistics.TOO_FEW)
        return notes

    def _rank(self, name: str) -> tuple[bool, float]:
        over = len(self.over_limit.get(name, ()))
        return statistics.breaks_limit(over, len(self.seeds)), -self.interquartile_mean(name)

    def __repr__(self) -> str:
        names = sorted(self.scores, key=self._rank)
        rivals = names if len(names) > 1 else []
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column("")
        heads = ["interquartile mean", "95% interval"]
        if self.costs:
            heads.append("mean cost")
        for head in (*heads, *(f"beats {x}" for x in rivals)):
            table.add_column(Text(printable(head)), justify="right")
        for name in names:
            bounds = " to ".join(map(score_text, self.interval(name) or ())) or "-"
            chances = ("" if x == name else f"{self.probability(name, x):.0%}" for x in rivals)
            cells = [score_text(self.interquartile_mean(name)), bounds]
            if self.costs:
                costs = self.costs.get(name)
                cells.append(score_text(float(np.mean(costs))) if costs else "-")
            table.add_row(Text(printable(name)), *cells, *chances)
        text = io.StringIO()
        Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
        rows = map(str.rstrip, text.getvalue().splitlines())
        return "\n".join([printable(self.title), *rows, *map(printable, self._notes())])

    def _draw_curve(self, axes: "Axes", name: str, color: str) -> None:
        curves = [
            (x.steps[_CURVE], x.history[_CURVE]) for x in self.histories[name] if _CURVE in x.steps
        ]
        if not curves:
            return
        first, last = max(x[0] for x, _ in curves), max(x[-1] for x, _ in curves)
        grid = np.linspace(first, last, _POINTS)
        table = np.array([np.interp(grid, *curve) for curve in curves]).T
        # A dollar sign would start Matplotlib's maths mode, and an underscore hide the label.
        marker, label = "." * (first == last), " " + printable(name).replace("$", r"\$")
        axes.plot(
            grid, statistics.interquartile_mean(table), color=color, marker=marker, label=label
        )
        if len(curves) >= statistics.MIN_FOR_INTERVAL:
            low, high = np.array([statistics.interval(x) or (x[0], x[0]) for x in table]).T
            axes.fill_between(grid, low, high, color=color, alpha=0.18, linewidth=0)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the learning curves and the final scores. The figure is also saved to `path`."""
        from tfagents_lite.figures import Figure

        figure = Figure(figsize=(7 + 0.9 * len(self.scores), 4.2), layout="constrained")
        ratios = [6, 0.6 + 0.9 * len(self.scores)]
        curves, finals = figure.subplots(1, 2, sharey=True, width_ratios=ratios)
        for place, (name, scores) in enumerate(self.scores.items()):
            color, mean = f"C{place}", self.interquartile_mean(name)
            self._draw_curve(curves, name, color)
            spread = np.linspace(-0.3, -0.1, len(scores))
            finals.scatter(place + spread, scores, s=12, color=color, alpha=0.6, linewidth=0)
            finals.plot([place + 0.1], [mean], "D", color=color)
            if bounds := self.interval(name):
                finals.plot([place + 0.1] * 2, bounds, color=color)
        for axes in (curves, finals):
            style_axes(axes)
        names = list(map(printable, self.scores))
        slant = 30 * (max(map(len, names)) > 9)
        labels = finals.set_xticks(range(len(names)), names, parse_math=False, rotation=slant)
        for place, tick in enumerate(labels):
            tick.label1.set(color=f"C{place}", ha="right" if slant else "center")
        finals.set(xlim=(-0.6, len(names) - 0.5), title="final policies")
        finals.grid(False, axis="x")
        banded = len(self.seeds) >= statistics.MIN_FOR_INTERVAL
        how = "interquartile mean" + (" and 95% interval" if banded else "; too few seeds for more")
        curves.set(xlabel="steps", ylabel="return", title=f"in training: {how}")
        if curves.lines:
            curves.legend(frameon=False)
        figure.suptitle(printable(self.title), parse_math=False)
        if path is not None:
            save_figure(figure, Path(path))
        return figure
