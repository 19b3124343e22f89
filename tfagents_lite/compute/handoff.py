"""Two threads taking turns, without waking a second core."""

import ctypes
import os
from queue import SimpleQueue
from typing import Any

_CAN_PIN = hasattr(os, "sched_setaffinity")
_current_core = ctypes.PyDLL(None).sched_getcpu if _CAN_PIN else None


class Handoff:
    """Linux would wake each thread on an idle core, which costs several times a small env's step.

    So both sleep tied to the core that this was made on. Awake, each has its usual cores.
    """

    def __init__(self) -> None:
        self._core = (_current_core(),) if _current_core else None

    def exchange(
        self, outbox: SimpleQueue[Any], item: Any, inbox: SimpleQueue[Any], timeout: float | None
    ) -> Any:
        """Send `item`, and wait for the answer."""
        usual = os.sched_getaffinity(0) if self._core else ()
        pinned = self._core is not None and len(usual) > 1 and self._core[0] in usual
        try:
            if pinned and self._core:
                os.sched_setaffinity(0, self._core)
            outbox.put(item)
            return inbox.get(timeout=timeout)
        finally:
            if pinned:
                os.sched_setaffinity(0, usual)
