"""The process of one job of `sweep` or `tune`, which ends when the one that started it does.

It is given its arguments on a pipe, where other users cannot list them. The system closes that
pipe however the parent ends, and that is the sign to stop.
"""

import contextlib
import json
import os
import runpy
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import psutil


def start(arguments: Sequence[str], log: Path, cwd: str | None = None) -> subprocess.Popen[bytes]:
    """Run `python -m` with these arguments, for as long as the process's `stdin` stays open."""
    command = [sys.executable, "-m", "tfagents_lite.cli.job", str(log)]
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=file, stderr=file, cwd=cwd
        )
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # Its log says why it has ended already.
        process.stdin.write(json.dumps(list(arguments)).encode() + b"\n")
    return process


def wait(process: subprocess.Popen[bytes]) -> bool:
    """Whether the job succeeded. If the wait is interrupted, the job ends."""
    assert process.stdin is not None
    with process.stdin:
        return process.wait() == 0


def _end_when_closed(pipe: IO[bytes]) -> None:
    pipe.read()
    this = psutil.Process()
    for process in [*this.children(recursive=True), this]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def main() -> None:
    # Moved off the standard input, which an env or its simulator may read.
    pipe = os.fdopen(os.dup(0), "rb", buffering=0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.argv = json.loads(pipe.readline())
    threading.Thread(target=_end_when_closed, args=(pipe,), daemon=True).start()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
