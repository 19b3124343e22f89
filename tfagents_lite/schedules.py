"""Settings that change with the agent's absolute step count.

A schedule can also be given as text, such as `"linear(1, 0.05, 10k)"`.
"""

import dataclasses
import math
import numbers
import re
from typing import Any, TypeAlias

import tensorflow as tf

from tfagents_lite.errors import SettingsError
from tfagents_lite.values import parse_number, parse_whole, whole_number

__all__ = ["Exponential", "Linear", "value_at"]


@dataclasses.dataclass(frozen=True)
class Schedule:
    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        for name in ("start", "end"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise SettingsError(f"A schedule's {name} must be a finite number, not {value!r}.")
            object.__setattr__(self, name, float(value))
        object.__setattr__(self, "steps", whole_number("A schedule's steps", self.steps))

    def __call__(self, step: Any) -> tf.Tensor:
        """The value after `step` steps, as a float32 tensor."""
        left = tf.maximum(1.0 - tf.cast(step, tf.float32) / self.steps, 0.0)
        return self._value(left)

    def at(self, step: int) -> float:
        """The same value, as a Python number."""
        return float(self._value(max(1.0 - step / self.steps, 0.0)))

    def _value(self, left: Any) -> Any:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{type(self).__name__.lower()}({self.start!r}, {self.end!r}, {self.steps})"


class Linear(Schedule):
    """Move in a straight line from `start` to `end` over `steps` steps, then stay at `end`."""

    def _value(self, left: Any) -> Any:
        return self.end + (self.start - self.end) * left


class Exponential(Schedule):
    """Change by a fixed factor each step, from `start` to `end` over `steps` steps, then stay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start <= 0 or self.end <= 0:
            raise SettingsError(f"{self} never gets there: its start and end must be above 0.")

    def _value(self, left: Any) -> Any:
        return self.end * (self.start / self.end) ** left


class VariableSchedule:
    """A number or a schedule in a variable. All of them give the same graph."""

    _CONSTANT, _LINEAR, _EXPONENTIAL = range(3)

    def __init__(self, given: float | Schedule) -> None:
        self.given = given
        if isinstance(given, Exponential):
            row = [self._EXPONENTIAL, given.end, given.start / given.end, given.steps]
        elif isinstance(given, Schedule):
            row = [self._LINEAR, given.end, given.start - given.end, given.steps]
        else:
            row = [self._CONSTANT, float(given), 0, 1]
        self.variable = tf.Variable(row, dtype=tf.float32, trainable=False)

    def __call__(self, step: Any, unscheduled: Any = None) -> tf.Tensor:
        """The value at `step`. If it holds a number, any `unscheduled` stands in for that."""
        kind, end, span, steps = tf.unstack(self.variable)
        left = tf.maximum(1.0 - tf.cast(step, tf.float32) / steps, 0.0)
        value = tf.where(tf.equal(kind, self._EXPONENTIAL), end * span**left, end + span * left)
        return value if unscheduled is None else tf.where(kind > self._CONSTANT, value, unscheduled)


Varying: TypeAlias = float | Schedule | VariableSchedule


def value_at(setting: Varying, step: Any) -> tf.Tensor:
    """The value at `step` of a setting that is either a number or a schedule."""
    if isinstance(setting, Schedule | VariableSchedule):
        return setting(step)
    return tf.convert_to_tensor(setting, tf.float32)


def number_at(setting: Varying, step: int) -> float:
    """`value_at`, as a Python number."""
    given = setting.given if isinstance(setting, VariableSchedule) else setting
    return given.at(step) if isinstance(given, Schedule) else float(given)


def parse(value: Any) -> float | Schedule:
    """Read a number, a schedule, or the text of either."""
    if isinstance(value, Schedule):
        return value
    if isinstance(value, str) and "(" in value:
        match = re.fullmatch(r"(linear|exponential)\s*\((.*)\)", value.strip().lower())
        if match is None or match[2].count(",") != 2:
            raise ValueError("expected linear(START, END, STEPS) or exponential(START, END, STEPS)")
        kind = Linear if match[1] == "linear" else Exponential
        start, end, steps = match[2].split(",")
        return kind(parse_number(start), parse_number(end), parse_whole(steps))
    number = parse_number(value)
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise ValueError("expected a finite number or one of tfl.schedules")
    return float(number)
