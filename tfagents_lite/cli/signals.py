"""Ctrl-C and SIGTERM during a run."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from tfagents_lite.running.hooks import Callback


class Signals(Callback):
    """Turns the first signal into an orderly stop. A second Ctrl-C ends the process at once."""

    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.received = 0
        self._agent, self._saved = agent, False

    def _handle(self, number: int, frame: Any) -> None:
        first, self.received = not self.received, number
        self._agent.stop_training = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if first and self._saved:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        before = {x: signal.signal(x, self._handle) for x in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except BaseException:
            # Code that is interrupted may turn the KeyboardInterrupt into an error of its own.
            if not (self.received and self._saved):
                raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def saved(self) -> None:
        """The last checkpoint is written, so from now on a signal abandons the work in hand."""
        self._saved = True
        if self.received:
            raise KeyboardInterrupt

    def on_train_begin(self, logs: Any = None) -> None:
        if self.received:  # It came before `fit` cleared the flag.
            self._agent.stop_training = True
