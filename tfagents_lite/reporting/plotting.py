"""Learning curves."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.files import atomic_write
from tfagents_lite.reporting.history import History
from tfagents_lite.values import printable


def _running_mean(values: np.ndarray) -> np.ndarray:
    window = max(2, len(values) // 10)
    sums = np.convolve(values, np.ones(window))[: len(values)]
    return np.asarray(sums / np.minimum(np.arange(1, len(values) + 1), window))


def draw(axes: Axes, runs: Sequence[History], tag: str, smooth: bool = False, **style: Any) -> None:
    """The median of the runs, with a band from the lowest to the highest."""
    curves = [(run.steps[tag], np.array(run.history[tag])) for run in runs if tag in run.history]
    if not curves:
        return
    grid = np.array(max((steps for steps, _ in curves), key=lambda steps: steps[-1]))
    table = np.array(
        [np.interp(grid, x, _running_mean(y) if smooth else y, right=np.nan) for x, y in curves]
    )
    if len(grid) == 1:
        style.setdefault("marker", ".")
    axes.plot(grid, np.nanmedian(table, axis=0), **style)
    if len(curves) > 1 and "alpha" not in style:
        low, high = np.nanmin(table, axis=0), np.nanmax(table, axis=0)
        axes.fill_between(grid, low, high, color=style["color"], alpha=0.15, linewidth=0)


def tidy(axes: Axes) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def save_figure(figure: Figure, path: Path) -> None:
    kind = path.suffix.lower().lstrip(".")
    if kind not in figure.canvas.get_supported_filetypes():
        raise SettingsError(f"Cannot draw to {path.name}: end the name in .png, .svg or .pdf.")
    with atomic_write(path) as file:
        figure.savefig(file, format=kind, dpi=110)


def plot(groups: Mapping[str, Sequence[History]], path: str | os.PathLike[str] | None) -> Figure:
    """Returns above and losses below. The runs of a group differ only in their seeds."""
    tags = {tag for runs in groups.values() for run in runs for tag in run.history}
    if not tags:
        raise UsageError("Nothing has been logged yet, so there is nothing to plot.")
    lower = sorted(tag for tag in tags if tag.startswith("loss/")) or sorted(tags & {"train/sigma"})
    figure = Figure(figsize=(8, 4 + 1.4 * len(lower)), layout="constrained")
    panels = figure.subplots(
        1 + len(lower), sharex=True, squeeze=False, height_ratios=[3, *[1] * len(lower)]
    )[:, 0]
    alone = len(groups) == 1
    for index, (name, runs) in enumerate(groups.items()):
        # A dollar sign would start Matplotlib's maths mode.
        name = printable(name).replace("$", r"\$") + f" ({len(runs)} seeds)" * (len(runs) > 1)
        color, lead = f"C{index}", "" if alone else f"{name}: "
        draw(
            panels[0],
            runs,
            "train/return",
            color=color,
            alpha=0.3,
            label="training" if alone else None,
        )
        draw(
            panels[0],
            runs,
            "train/return",
            True,
            color=color,
            label=f"{lead}training, running mean",
        )
        dots: dict[str, Any] = {
            "marker": "o",
            "markersize": 3,
            "linestyle": "--",
            "color": "C1" if alone else color,
        }
        draw(panels[0], runs, "eval/return", label=f"{lead}evaluation", **dots)
        for panel, tag in zip(panels[1:], lower, strict=True):
            draw(panel, runs, tag, color=color)
        if alone:
            panels[0].set_title(name)
    for panel, label in zip(panels, ["return", *lower], strict=True):
        panel.set_ylabel(printable(label), parse_math=False)
        tidy(panel)
    if panels[0].lines:
        several = any(len(runs) > 1 for runs in groups.values())
        title = "lines: median of the seeds; bands: lowest to highest" if several else None
        panels[0].legend(frameon=False, fontsize="small", title=title, title_fontsize="small")
    if lower and not panels[0].lines:  # Trained from a log, and never evaluated.
        panels[1].set_title(panels[0].get_title())
        panels[0].remove()
        panels[1].get_gridspec().set_height_ratios([1e-3, *[1] * len(lower)])
    panels[-1].set_xlabel("steps")
    if path is not None:
        save_figure(figure, Path(path))
    return figure
