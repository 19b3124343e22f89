"""What `fit` logged."""

import os
from collections.abc import Mapping
from typing import Any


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

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the returns and the losses. Returns a Matplotlib figure, also saved to `path`."""
        from tfagents_lite.reporting.plotting import plot

        return plot({"": [self]}, path)
