"""Waiting for another thread's turn to end, without waking a second core."""

import ctypes
import os
import queue
from typing import Any

_current_core = ctypes.PyDLL(None).sched_getcpu if hasattr(os, "sched_setaffinity") else None


class Handoff:
    """Two threads take turns, so only one of them is ever busy.

    Linux would wake each on an idle core, which costs several times a small env's step. So
    both sleep tied to one core. While awake, a thread has its usual cores.
    """

    def __init__(self) -> None:
        self._core: tuple[int] | None = None

    def lead(self, waiting: queue.SimpleQueue[Any]) -> Any:
        """Wait on the present core, and have the other thread wait there too."""
        self._core = _current_core and (_current_core(),)
        return self.wait(waiting, None)

    def wait(self, waiting: queue.SimpleQueue[Any], timeout: float | None) -> Any:
        usual = self._core and os.sched_getaffinity(0)
        if not (self._core and usual and len(usual) > 1 and self._core[0] in usual):
            return waiting.get(timeout=timeout)
        try:
            os.sched_setaffinity(0, self._core)
            return waiting.get(timeout=timeout)
        finally:
            os.sched_setaffinity(0, usual)
