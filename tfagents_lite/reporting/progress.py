"""Showing how far a run has come: a bar on a terminal or in a notebook, lines elsewhere."""

import datetime
import sys
import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tfagents_lite.values import printable, score_text

_SECONDS_PER_LINE = 30
_QUIET_SECONDS = 3.0
_BAR_WIDTH = 24


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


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


class Display:
    def __init__(self, title: str, first: int, last: int, plain: bool, unit: str = "steps") -> None:
        self._first, self._last, self._unit = first, last, unit
        self._notebook = not plain and "ipykernel" in sys.modules
        self._started: tuple[float, int] | None = None
        self._shown = (time.monotonic(), 0)
        self._bar: Progress | None = None
        print(printable(title, keep="\n"), flush=True)
        if not plain and not self._notebook and sys.stdout.isatty():
            self._bar = Progress(
                BarColumn(bar_width=None),
                TextColumn("{task.description}", markup=False),
                console=Console(),
                redirect_stdout=False,
                redirect_stderr=False,
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("compiling", total=max(last - first, 1))
            self._bar.start()

    def _describe(self, steps: int, score: float | None, now: float) -> str:
        parts = [
            f"{steps:,}/{self._last:,} {self._unit}",
            f"return {'-' if score is None else score_text(score)}",
        ]
        # Timed from the first report, which comes after compiling.
        began, before = self._started = self._started or (now, steps)
        if steps > before and now > began:
            speed = (steps - before) / (now - began)
            left = datetime.timedelta(seconds=round(max(self._last - steps, 0) / speed))
            parts += [f"{speed:,.0f} {self._unit}/s", f"{left} left"]
        return "  ".join(parts)

    def show(self, steps: int, score: float | None) -> None:
        now = time.monotonic()
        text = self._describe(steps, score, now)
        share = min((steps - self._first) / max(self._last - self._first, 1), 1.0)
        if self._bar is not None:
            self._bar.update(self._task, completed=steps - self._first, description=text)
        elif self._notebook:
            if share == 1 or now - self._shown[0] > 0.2:
                bar = ("\N{FULL BLOCK}" * round(share * _BAR_WIDTH)).ljust(
                    _BAR_WIDTH, "\N{LIGHT SHADE}"
                )
                print(f"\r{bar} {text:<70}", end="", flush=True)
                self._shown = (now, 0)
        elif int(share * 10) > self._shown[1] or now - self._shown[0] > _SECONDS_PER_LINE:
            print(text, flush=True)
            self._shown = (now, int(share * 10))

    def note(self, text: str) -> None:
        """Say what a callback is busy with, until the next `show`."""
        if self._bar is not None:
            self._bar.update(self._task, description=text)
        elif self._notebook:
            print(f"\r{text:<{_BAR_WIDTH + 71}}", end="", flush=True)
        else:
            print(text, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._notebook:
            print()
