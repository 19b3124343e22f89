"""How much memory this process can still take."""

from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_bytes() -> int:
    free = psutil.virtual_memory().available
    for name in _CONTAINER_LIMITS:
        try:
            free = min(free, int(Path(name).read_text()) - psutil.Process().memory_info().rss)
        except (OSError, ValueError):
            continue
    return int(free)
