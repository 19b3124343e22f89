"""`Estimate`: a policy's estimated return, its intervals, and what they mean in words."""

import math
import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tfagents_lite.running.reports import History, save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Interval = tuple[float, float]


class Estimate(float):
    """A policy's estimated mean discounted return, as a number with these beside it.

    Printing it says whether the policy is better than the logging policy, and why.
    """

    interval: Interval
    """Holds the true return in 95% of logs."""
    logged_return: float
    """The logging policy's return over the same steps."""
    logged_interval: Interval
    gain: float
    """The estimate less `logged_return`."""
    gain_interval: Interval
    effective_size: float
    """How many episodes of the policy itself would tell as much as the log does."""
    episodes: int
    """How many of the log's episodes were used."""
    unsupported: float
    """The share of the logged observations near which the policy's action was not tried."""
    max_steps: int | None
    """How many steps of each episode count, or None for all."""
    doubt: str
    """The main reason why the intervals are not narrower."""
    notes: list[str]
    """What was left out, or had to be fitted."""
    history: History
    """The logs of the value network, if one was fitted."""

    @property
    def verdict(self) -> Literal["better", "worse", "cannot tell"]:
        """By `gain_interval`."""
        low, high = self.gain_interval
        return "better" if low > 0 else "worse" if high < 0 else "cannot tell"

    def _text(self, value: float, sign: str = "") -> str:
        """With the digits that the interval's width makes worth reading."""
        width = self.gain_interval[1] - self.gain_interval[0]
        larger = max(abs(self), abs(self.logged_return))
        size = min([x for x in (width, larger) if 0 < x < math.inf], default=1)
        return f"{value:{sign}z,.{min(max(1 - math.floor(math.log10(size)), 0), 12)}f}"

    def __str__(self) -> str:
        def span(interval: Interval, sign: str = "") -> str:
            return " to ".join(self._text(x, sign) for x in interval)

        reason = {
            "better": "the gain is above 0 across its whole interval",
            "worse": "the gain is below 0 across its whole interval",
        }.get(self.verdict, self.doubt)
        figures = (
            f"The policy should earn {self._text(self)} an episode (95% interval: "
            f"{span(self.interval)}), against {self._text(self.logged_return)} for the logging "
            f"policy: a gain of {self._text(self.gain, '+')} ({span(self.gain_interval, '+')})."
        )
        return " ".join([f"{self.verdict.capitalize()}: {reason}.", figures, *self.notes])

    def __repr__(self) -> str:
        low, high = map(self._text, self.interval)
        return (
            f"<Estimate of {self._text(self)} ({low} to {high}), against "
            f"{self._text(self.logged_return)} for the log: {self.verdict}>"
        )

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def as_dict(self) -> dict[str, Any]:
        """Its figures and words as JSON values. An end that has no bound is None."""
        fields = {"estimate": float(self), "verdict": self.verdict, **vars(self)}
        for name in ("interval", "logged_interval", "gain_interval"):
            fields[name] = [x if math.isfinite(x) else None for x in fields[name]]
        del fields["history"]
        return fields | {"summary": str(self)}

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw both returns and the gain. Returns a Matplotlib figure, also saved to `path`."""
        from tfagents_lite.figures import Figure

        figure = Figure(figsize=(8, 3.8), layout="constrained")
        returns, gain = figure.subplots(2, height_ratios=[2, 1])
        color = {"better": "C2", "worse": "C3"}.get(self.verdict, "C0")
        bars = [
            (returns, "logging policy", self.logged_return, self.logged_interval, "C7", ""),
            (returns, "new policy", float(self), self.interval, color, ""),
            (gain, "gain", self.gain, self.gain_interval, color, "+"),
        ]
        for axes, name, value, (low, high), shade, sign in bars:
            far = 10 * max(abs(self), abs(self.logged_return))
            ends = [x if math.isfinite(x) else math.copysign(far, x) for x in (low, high)]
            axes.plot(ends, [name] * 2, color=shade, linewidth=7, alpha=0.4, solid_capstyle="butt")
            axes.plot(value, name, "o", color=shade)
            text = "{} ({} to {})".format(*(self._text(x, sign) for x in (value, low, high)))
            axes.annotate(text, (value, name), (0, 8), textcoords="offset points", ha="center")
        gain.axvline(0, color="black", linewidth=1)
        returns.set(ylim=(1.5, -0.7), xlabel="return per episode, with 95% intervals")
        gain.set(ylim=(-0.5, 0.9), xlabel="new policy less logging policy")
        for axes in (returns, gain):
            axes.margins(x=0.15)
            axes.grid(axis="x", alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        headline = str(self).partition(" The policy should")[0]
        figure.suptitle(textwrap.fill(headline, 85), fontsize="medium")
        if path is not None:
            save_figure(figure, Path(path))
        return figure
