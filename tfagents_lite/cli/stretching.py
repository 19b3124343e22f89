"""Stretching a run's schedules when it is given more steps than they were laid out for."""

import re
from collections.abc import Mapping
from typing import Any

from tfagents_lite.values import parse_number, parse_whole

# Read here, since `tfagents_lite.schedules` would import TensorFlow before the process is set up.
_SCHEDULE = re.compile(r"(?i)\s*+((?:linear|exponential)\s*+\([^,]*+,([^,]*+)),([^,)]*+)\)\s*+")


def stretched(settings: Mapping[str, Any], old_steps: int, new_steps: int) -> dict[str, str]:
    """The schedules that ended with a run of `old_steps`, laid out for a longer one.

    A learning rate that would reach 0 within the added steps is stretched too.
    """
    longer = {}
    for name, value in settings.items():
        if not (isinstance(value, str) and (match := _SCHEDULE.fullmatch(value))):
            continue
        try:
            end, steps = parse_number(match[2]), parse_whole(match[3])
        except ValueError:
            continue  # The setting's own check says what is wrong.
        stops_learning = name.endswith("learning_rate") and end == 0
        if old_steps <= steps < new_steps and (steps == old_steps or stops_learning):
            longer[name] = f"{match[1]}, {new_steps})"
    return longer
