"""Callbacks that act every so many steps."""

from typing import Any

from tfagents_lite.training.fitting import Callback
from tfagents_lite.values import whole_number

Logs = dict[str, Any]


class Periodic(Callback):
    """Due when an epoch ends past a new multiple of `every` steps, and at the last step."""

    def __init__(self, every: int | None) -> None:
        super().__init__()
        self.every = None if every is None else whole_number("every", every)
        self._seen = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._seen = self.model.steps

    def _due(self, default: int) -> bool:
        period, before, self._seen = self.every or default, self._seen, self.model.steps
        return bool(
            self._seen // period > before // period or self._seen >= self.params["last_step"]
        )
