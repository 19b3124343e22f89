"""The kinds of setting, and the types of value that several agents' settings share."""

import enum
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import keras
from pydantic import BeforeValidator, PlainValidator

from tfagents_lite import schedules
from tfagents_lite.envs.recipe import read_wrappers
from tfagents_lite.networks.optimizers import OPTIMIZERS
from tfagents_lite.schedules import Schedule
from tfagents_lite.values import Word


class Kind(enum.StrEnum):
    """What happens when a setting of an agent that already exists is changed."""

    FREE = "free"
    """It takes effect at the next step."""
    CONVERTED = "converted"
    """The state that depends on it is carried over to the new value."""
    FIXED = "fixed"
    """It is refused."""


_T = TypeVar("_T")
Free = Annotated[_T, Kind.FREE]
Converted = Annotated[_T, Kind.CONVERTED]
Fixed = Annotated[_T, Kind.FIXED]

CELLS = ("gru", "lstm")
KerasSchedule = keras.optimizers.schedules.LearningRateSchedule


def _scheduled(high: float) -> Callable[[Any], float | Schedule]:
    def check(value: Any) -> float | Schedule:
        parsed = schedules.parse(value)
        ends = (parsed.start, parsed.end) if isinstance(parsed, Schedule) else (parsed,)
        if not all(0 <= end <= high for end in ends):
            raise ValueError("it must be " + ("from 0 to 1" if high == 1 else "at least 0"))
        return parsed

    return check


def _rate(value: Any) -> Any:
    return value if isinstance(value, KerasSchedule) else _scheduled(float("inf"))(value)


def _optimizer(value: Any) -> Any:
    if isinstance(value, keras.optimizers.LossScaleOptimizer):
        raise ValueError("give the inner optimizer; loss scaling is added where it is needed")
    if isinstance(value, keras.Optimizer):
        return value
    if isinstance(value, str) and value.strip().lower() in OPTIMIZERS:
        return value.strip().lower()
    raise ValueError(f"expected a Keras optimizer or one of {', '.join(sorted(OPTIMIZERS))}")


def _activation(value: Any) -> str:
    name = str(getattr(value, "__name__", value)).strip().lower()
    try:
        keras.activations.get(name)
    except ValueError:
        raise ValueError("expected the name of a Keras activation, such as relu or tanh") from None
    return name


def _model(value: Any) -> Any:
    if value is not None and not callable(value):
        raise ValueError("expected a Keras model, or a function that returns one")
    return value


def _jit(value: Any) -> Any:
    words = {"auto": "auto", "true": True, "false": False}
    if str(value).strip().lower() not in words:
        raise ValueError("expected 'auto', true or false")
    return words[str(value).strip().lower()]


def _keys(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, str):
        value = [key for part in value.strip(" []()").split(",") if (key := part.strip(" \"'"))]
    if value is not None and not (isinstance(value, list | tuple) and value):
        raise ValueError("expected a list of keys")
    return value and tuple(value)


def _memory(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and all(hasattr(x, "state_size") for x in value):
        return keras.layers.StackedRNNCells(list(value))
    name = value.strip().lower() if isinstance(value, str) else None
    if not (value is None or callable(value) or name in CELLS):
        raise ValueError("expected 'gru', 'lstm' or a Keras RNN cell")
    return name or value


def _memory_inputs(value: Any) -> tuple[str, ...]:
    names = {str(name).strip().lower() for name in _keys(value or None) or ()}
    if not names <= {"action", "reward"}:
        raise ValueError("expected a list with 'action', 'reward' or both")
    return tuple(sorted(names))


MemoryChoice = Annotated[Any, PlainValidator(_memory)]
MemoryInputs = Annotated[Any, PlainValidator(_memory_inputs)]
Keys = Annotated[Any, PlainValidator(_keys)]
Wrappers = Annotated[Any, PlainValidator(read_wrappers)]
ScheduledFraction = Annotated[float | Schedule, PlainValidator(_scheduled(1))]
Scheduled = Annotated[float | Schedule, PlainValidator(_scheduled(float("inf")))]
Rate = Annotated[Any, PlainValidator(_rate)]
OptimizerChoice = Annotated[Any, PlainValidator(_optimizer)]
Activation = Annotated[str, PlainValidator(_activation)]
Model = Annotated[Any, PlainValidator(_model)]
Normalization = Annotated[Literal["batch", "layer", "none"], Word]
JitChoice = Annotated[bool | Literal["auto"], BeforeValidator(_jit)]
