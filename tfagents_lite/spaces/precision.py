"""Finding observations that float32 cannot tell apart: a narrow range at a large offset."""

import warnings

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import SpaceError

# Bounds are too close if float32 has fewer values than this between them.
_FEWEST_LEVELS = 1000
# Below this, what float32 loses is finer than 0.001: a simulator's noise, not a signal.
_LARGE = 1e4
# Relative differences as small as this are float64's own rounding.
_ROUNDING = 1e-14
# The first observations are all looked at. Later ones are sampled, at a prime stride so as
# not to keep in step with the episodes.
_SAMPLES = 256
_DENSE, _STRIDE, _WINDOW = 256, 61, 32


class PrecisionWatch:
    """Watches one field's values before they become float32, and reports at most once.

    The report is kept as `finding`. Unless `quiet`, it is also a warning.
    """

    def __init__(self, label: str, space: spaces.Box, quiet: bool) -> None:
        self._label, self._shape, self.quiet = label, space.shape, quiet
        self.finding: str | None = None
        self._seen = 0
        self._samples: list[np.ndarray] = []
        self._judge_bounds(space)

    def report(self, finding: str) -> None:
        if self.finding is None:
            self.finding = finding
            if not self.quiet:
                warnings.warn(finding, stacklevel=2)

    def _report_element(self, flagged: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        if flagged.any():
            index = int(flagged.argmax())
            place = [int(i) for i in np.unravel_index(index, self._shape)]
            step = np.spacing(np.float32(max(abs(float(x[index])) for x in (low, high))))
            self.report(
                f"{self._label}{place or ''} runs from {low[index]} to {high[index]}, where "
                f"float32 only has steps of {step:g}, so the agent cannot tell nearby values "
                "apart. Subtract the offset in the env; normalize_observations comes too late."
            )

    def _judge_bounds(self, space: spaces.Box) -> None:
        if space.dtype.itemsize < 4:  # It fits in float32.
            return
        low, high = space.low.ravel(), space.high.ravel()
        wide_low, wide_high = low.astype(np.float64), high.astype(np.float64)
        with np.errstate(all="ignore"):
            step = np.spacing(np.maximum(abs(wide_low), abs(wide_high)).astype(np.float32))
            coarse = (low < high) & (wide_high - wide_low < _FEWEST_LEVELS * step)
        self._report_element(coarse & ((step > 1) | (space.dtype.kind == "f")), low, high)

    def note(self, values: np.ndarray) -> None:
        """Take one observation, or the last of a batch or a stack. This runs at every step."""
        self._seen += 1
        if (self._seen > _DENSE and self._seen % _STRIDE) or self.finding or not values.size:
            return
        frame = values.reshape(-1, *self._shape)[-1].ravel()
        if frame.max() >= _LARGE or frame.min() <= -_LARGE:
            self._samples.append(frame.copy())
            if len(self._samples) == _WINDOW:
                self.judge_values()

    def judge_values(self) -> None:
        """Report an element if float32 merges at least half of its neighbouring values."""
        samples, self._samples = self._samples, []
        if not samples:
            return
        ordered = np.sort(samples, axis=0)
        with np.errstate(all="ignore"):
            size, rounded = abs(ordered[1:].astype(np.float64)), ordered.astype(np.float32)
            if ordered.dtype.kind == "f":
                distinct = np.diff(ordered, axis=0) > _ROUNDING * size
            else:
                distinct = ordered[1:] != ordered[:-1]
        merged = (distinct & (rounded[1:] == rounded[:-1]) & (size >= _LARGE)).sum(axis=0)
        flagged = (merged > 0) & (2 * merged >= distinct.sum(axis=0))
        self._report_element(flagged, ordered[0], ordered[-1])


class RoundingWatch:
    """Refuses a Box that is declared as float32, if rounding to that would merge its values."""

    def __init__(self, shape: tuple[int, ...], label: str) -> None:
        self._shape, self._label, self._seen = shape, label, 0
        self._low, self._high = np.full(shape, np.inf), np.full(shape, -np.inf)
        self._rounded = np.zeros(shape, bool)

    def note(self, values: np.ndarray) -> bool:
        """Take one observation, a stack or a batch. Returns whether it has seen enough."""
        rows = values.reshape(-1, *self._shape)
        if not len(rows):
            return False
        self._seen += len(rows)
        self._low = np.minimum(self._low, rows.min(axis=0))
        self._high = np.maximum(self._high, rows.max(axis=0))
        with np.errstate(all="ignore"):
            self._rounded |= (rows.astype(np.float32) != rows).any(axis=0)
            if self._seen >= _SAMPLES:
                self._judge()
        return self._seen >= _SAMPLES

    def _judge(self) -> None:
        size, width = np.abs(self._high), self._high - self._low
        step = np.spacing(size.astype(np.float32))
        narrow = (width > _ROUNDING * size) & (width < 16 * step)
        if (merged := narrow & self._rounded & (size >= _LARGE)).any():
            place = np.unravel_index(merged.argmax(), self._shape)
            raise SpaceError(
                f"{self._label}{list(map(int, place)) or ''} runs from {self._low[place]} to "
                f"{self._high[place]}, where its Box's float32 only has steps of {step[place]:g}. "
                "Declare that Box with dtype=np.float64"
            )
