"""A process that clears up after a private Ray cluster, however its driver ends.

Ray ends most of its processes with the driver. Its agents, though, go on trying to report that.
"""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import psutil


def start(processes: list[psutil.Process], folder: str) -> subprocess.Popen[bytes]:
    """Once the result's `stdin` is closed, it kills `processes` and removes `folder`."""
    # By its path, with -P so that the modules beside it hide none of Python's.
    command = [sys.executable, "-P", __file__, folder, *(str(x.pid) for x in processes)]
    # Its own session keeps the terminal's Ctrl-C from it.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    )


def main(folder: Path, pids: list[int]) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(pid))
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil refuses if the id has passed to another process.
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
