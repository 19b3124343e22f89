"""However a command is killed, nothing that it started goes on."""

import time
from pathlib import Path

import psutil
import pytest

from tests.helpers.commands import start, wait_for

pytestmark = pytest.mark.ray

ENV = """
import pathlib, subprocess, time
from tests.helpers.envs import Counter

def stuck(simulator):
    def trouble(env):
        if simulator:
            subprocess.Popen(["sleep", "300"])
        pathlib.Path(MARKER).touch()
        time.sleep(300)
    return Counter(trouble=trouble)
"""


def running(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(alive, processes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "tune --jobs=1 --set=env_kwargs.simulator=true",
        "sweep --seeds=0 --set=env_kwargs.simulator=true --set=subprocess=true",
        "train --set=env_kwargs.simulator=false --set=workers=1",
    ],
    ids=lambda options: options.split()[0],
)
def test_children_end_with_a_killed_parent(options):
    Path("mine.py").write_text(ENV.replace("MARKER", repr(str(Path("stuck").resolve()))))
    command, *more = options.split()
    more += ["--set=num_envs=1", "--set=jit_compile=false"]
    parent, children = start(command, "a2c", "mine.py:stuck", *more), []
    try:
        wait_for("stuck", parent)
        children = psutil.Process(parent.pid).children(recursive=True)
        assert children
        parent.kill()
        deadline = time.monotonic() + 60
        while running(children) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert [child.cmdline() for child in running(children)] == []
    finally:
        for process in [parent, *running(children)]:
            process.kill()
        parent.communicate()
