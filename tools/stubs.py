"""Write `tfagents_lite/typed.pyi`, which shows editors each agent's settings as its keywords."""

import typing
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.agent.presets import AGENTS

PATH = Path(tfl.__file__).with_name("typed.pyi")
_SCHEDULED = "float | str | Schedule"
# What a setting takes, where its own validator turns that into what it holds.
_TAKES = {
    "_rate": f"{_SCHEDULED} | LearningRateSchedule",
    "check": _SCHEDULED,
    "_optimizer": "str | Optimizer",
    "_activation": "str | Callable[..., Any]",
    "_model": "Callable[..., Any] | None",
    "_keys": "Sequence[str] | None",
    "_memory": 'Literal["gru", "lstm"] | Callable[..., Any] | None',
    "_memory_inputs": 'Sequence[Literal["action", "reward"]]',
    "read_wrappers": "Sequence[Any]",
    "_parse_sizes": "Sequence[int] | int",
}
_HEAD = """\
# Written by `make defaults` from each agent's Settings. Only type checkers and editors read it.
# mypy: disable-error-code="override"
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

from gymnasium import Space
from keras import Optimizer
from keras.optimizers.schedules import LearningRateSchedule

from tfagents_lite.algorithms import {modules}
from tfagents_lite.schedules import Schedule
"""
_AGENT = """
class {name}({bases}):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_{name}],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_{name}]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_{name}]
    ) -> None: ...
"""


def to_toml_values(kind: Any, metadata: typing.Sequence[Any] = ()) -> str:
    for mark in metadata:
        if takes := _TAKES.get(getattr(getattr(mark, "func", None), "__name__", "")):
            return takes
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return to_toml_values(arguments[0], arguments[1:])
    if origin is typing.Literal:
        return "Literal[" + ", ".join(f'"{word}"' for word in arguments) + "]"
    if origin is dict:
        return "Mapping[str, Any]"
    if origin is not None:
        return " | ".join(map(to_toml_values, arguments))
    return "None" if kind is type(None) else kind.__name__


def keywords(name: str, base: str, settings: Any, known: typing.Collection[str]) -> str:
    fields = {key: field for key, field in settings.model_fields.items() if key not in known}
    lines = [
        f"    {key}: {to_toml_values(x.annotation, x.metadata)}\n" for key, x in fields.items()
    ]
    return f"\nclass _{name}({base}, total=False):\n{''.join(lines)}"


def stub() -> str:
    text = _HEAD.format(modules=", ".join(sorted(name.lower() for name in AGENTS)))
    written: dict[type, str] = {}

    def declare(settings: Any, name: str) -> str:
        base = settings.__base__
        if settings in written:
            return ""
        written[settings] = name
        if settings is tfl.settings.AgentSettings:
            return keywords(name, "TypedDict", settings, ()) + "    seed: int | None\n"
        before = declare(base, base.__name__)
        return before + keywords(name, f"_{written[base]}", settings, base.model_fields)

    for agent in sorted((getattr(tfl, x) for x in AGENTS), key=lambda x: len(x.__mro__)):
        name, parent = agent.__name__, agent.__base__.__name__
        bases = f"{name.lower()}.{name}" + f", {parent}" * (parent in AGENTS)
        text += declare(agent.Settings, name) + _AGENT.format(name=name, bases=bases)
    return text


if __name__ == "__main__":
    PATH.write_text(stub(), "utf-8")
