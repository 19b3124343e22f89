"""Commands of this package as jobs, for `sweep` and `tune`."""

import functools
import sys
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tfagents_lite.running.jobs import Job, Outcome, wants_gpu
from tfagents_lite.values import printable

if TYPE_CHECKING:
    from tfagents_lite.cli.plan import Plan


def _run(arguments: Sequence[str]) -> None:
    from tfagents_lite.cli.main import main

    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise


def command_job(arguments: Sequence[str], log: Path, plan: "Plan", group: Hashable = None) -> Job:
    return Job(
        functools.partial(_run, arguments), log, wants_gpu(plan.settings.get("device")), group
    )


def failure(job: Job, outcome: Outcome) -> str:
    """The last line that a failed job wrote, and where the rest is."""
    last = str(outcome.value or "").rpartition("\n")[2]
    return f"{printable(last[:300])} See {job.log}.".lstrip()
