"""What people see of a run: its progress, its history and its learning curves."""

import datetime
import functools
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.files import atomic_write
from tfagents_lite.values import printable, score_text

if TYPE_CHECKING:  # Matplotlib is slow to import, and most runs draw nothing.
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SECONDS_PER_LINE = 30
_QUIET_SECONDS = 3.0


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def check_verbose(verbose: object) -> None:
    if verbose not in ("auto", 0, 1, 2):
        raise SettingsError(f"verbose is 'auto', 0, 1 or 2, not {verbose!r}.")


def shows_bars() -> bool:
    return sys.stdout.isatty() or "ipykernel" in sys.modules


class EpisodeProgress:
    """Reports on episodes once they have taken a few seconds, and then at growing intervals."""

    def __init__(self, doing: str, episodes: int, report: Callable[[str], None]) -> None:
        self._doing, self._episodes, self._report = doing, episodes, report
        self._began, self._next = time.monotonic(), _QUIET_SECONDS

    def __call__(self, finished: int, steps: int) -> None:
        elapsed = time.monotonic() - self._began
        if elapsed >= self._next and finished < self._episodes:
            self._next = elapsed + min(elapsed, _SECONDS_PER_LINE)
            self._report(
                f"{self._doing}: {finished:,}/{self._episodes:,} episodes, "
                f"{steps:,} steps in {elapsed:,.0f} s"
            )


class Progress:
    """A bar on a terminal or in a notebook. Elsewhere, or if `plain`, a line for each tenth."""

    def __init__(self, title: str, first: int, last: int, plain: bool, unit: str) -> None:
        self._first, self._last, self._unit = first, last, unit
        self._started: tuple[float, int] | None = None
        self._printed_at, self._printed_tenth = time.monotonic(), 0
        self._bar: tqdm | None = None
        print(printable(title, keep="\n"), flush=True)
        if not plain and shows_bars():
            total, layout = max(last - first, 1), "{bar} {desc}"
            self._bar = tqdm(desc="compiling", total=total, bar_format=layout, file=sys.stdout)

    def show(self, steps: int, score: float | None) -> None:
        now, unit = time.monotonic(), self._unit
        text = (
            f"{steps:,}/{self._last:,} {unit}  return {'-' if score is None else score_text(score)}"
        )
        # Timed from the first report, which comes after compiling.
        began, before = self._started = self._started or (now, steps)
        if steps > before and now > began:
            speed = (steps - before) / (now - began)
            left = datetime.timedelta(seconds=round(max(self._last - steps, 0) / speed))
            text += f"  {speed:,.0f} {unit}/s  {left} left"
        done = min(steps, self._last) - self._first
        tenth = 10 * done // max(self._last - self._first, 1)
        if self._bar is not None:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(done - self._bar.n)
        elif tenth > self._printed_tenth or now - self._printed_at > _SECONDS_PER_LINE:
            print(text, flush=True)
            self._printed_at, self._printed_tenth = now, tenth

    def note(self, text: str) -> None:
        """Say what a callback is busy with, until the next `show`."""
        if self._bar is None:
            print(text, flush=True)
        else:
            self._bar.set_description_str(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class History:
    """Each tag's values in `history`, and the step count at each of them in `steps`."""

    def __init__(self) -> None:
        self.history: dict[str, list[float]] = {}
        self.steps: dict[str, list[int]] = {}

    def add(self, step: int, logs: Mapping[str, float]) -> None:
        """Append one epoch's logs."""
        for tag, value in logs.items():
            self.history.setdefault(tag, []).append(value)
            self.steps.setdefault(tag, []).append(step)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the returns and the losses. Returns a Matplotlib figure, also saved to `path`."""

        return plot({"": [self]}, path)


def _running_mean(values: np.ndarray) -> np.ndarray:
    window = max(2, len(values) // 10)
    sums = np.convolve(values, np.ones(window))[: len(values)]
    return np.asarray(sums / np.minimum(np.arange(1, len(values) + 1), window))


def draw(
    axes: "Axes", runs: Sequence[History], tag: str, smooth: bool = False, **style: Any
) -> None:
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


def style_axes(axes: "Axes") -> None:
    from matplotlib.ticker import EngFormatter

    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def save_figure(figure: "Figure", path: Path) -> None:
    kind = path.suffix.lower().lstrip(".")
    if kind not in figure.canvas.get_supported_filetypes():
        raise SettingsError(f"Cannot draw to {path.name}: end the name in .png, .svg or .pdf.")
    with atomic_write(path) as file:
        figure.savefig(file, format=kind, dpi=110)


def plot(groups: Mapping[str, Sequence[History]], path: str | os.PathLike[str] | None) -> "Figure":
    """Returns above and losses below. The runs of a group differ only in their seeds."""
    from tfagents_lite.figures import Figure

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
        training = functools.partial(draw, panels[0], runs, "train/return", color=color)
        training(alpha=0.3, label="training" if alone else None)
        training(smooth=True, label=f"{lead}training, running mean")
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
        style_axes(panel)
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
