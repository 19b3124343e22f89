"""The command line, in this process or in one of its own."""

import subprocess
import sys
import time
from pathlib import Path

from tests.helpers.agents import child_environment
from tfagents_lite.cli.main import app
from tfagents_lite.running.jobs import Outcome

SMALL = ["--no-preset", "--set=hidden_units=8", "--eval-episodes=2"]


def run(*arguments):
    """Returns the exit status. Errors are raised."""
    return app(list(map(str, arguments)), standalone_mode=False) or 0


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "tfagents_lite", *map(str, arguments)],
        env=child_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for(pattern, process):
    while not any(Path().glob(pattern)):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


class JobsHere:
    """Stands in for processes and for Ray, and runs each job in this process as it starts."""

    slots = 1

    def __init__(self, *_):
        self.ended = {}

    def start(self, job):
        self.ended[job] = Outcome(not app(*job.work.args, standalone_mode=False), None)

    def wait(self, timeout=None):
        ended, self.ended = self.ended, {}
        return ended

    def close(self):
        pass
