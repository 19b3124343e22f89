"""Finding observations that float32 cannot tell apart: a narrow range at a large offset."""

import numpy as np

from tfagents_lite.errors import SpaceError

# Only the first observations are judged, so that a refusal costs no training.
_SAMPLES = 256
# A range is too narrow if float32 has fewer values than this in it.
_FEWEST_LEVELS = 16
# Below this, what float32 loses is finer than 0.001: a simulator's noise, not a signal.
_LARGE = 1e4
# Relative differences as small as this are float64's own rounding.
_ROUNDING = 1e-14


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
            # Not in place, since Ray hands a worker its arrays read-only.
            self._rounded = self._rounded | (rows.astype(np.float32) != rows).any(axis=0)
            if self._seen >= _SAMPLES:
                self._judge()
        return self._seen >= _SAMPLES

    def _judge(self) -> None:
        size, width = np.abs(self._high), self._high - self._low
        step = np.spacing(size.astype(np.float32))
        narrow = (width > _ROUNDING * size) & (width < _FEWEST_LEVELS * step)
        if (merged := narrow & self._rounded & (size >= _LARGE)).any():
            place = np.unravel_index(merged.argmax(), self._shape)
            raise SpaceError(
                f"{self._label}{list(map(int, place)) or ''} runs from {self._low[place]} to "
                f"{self._high[place]}, where its Box's float32 only has steps of {step[place]:g}. "
                "Declare that Box with dtype=np.float64"
            )
