"""What every agent can be told, and errors that say how to mend a wrong setting."""

import difflib
import inspect
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import keras
import pydantic

from tfagents_lite.envs.redaction import redacted
from tfagents_lite.errors import SettingsError
from tfagents_lite.settings.types import (
    CELLS,
    Activation,
    Converted,
    Fixed,
    Free,
    JitChoice,
    Keys,
    Kind,
    MemoryChoice,
    MemoryInputs,
    OptimizerChoice,
    Rate,
    Wrappers,
)
from tfagents_lite.values import Count, Flag, Positive, Sizes, Whole, Word

# What other libraries call the same thing.
_ALIASES = {
    "lr": "learning_rate",
    "buffer_size": "replay_capacity",
    "learning_starts": "warmup_steps",
    "train_freq": "rollout_length",
    "n_steps": "rollout_length",
    "n_envs": "num_envs",
    "n_epochs": "passes",
    "epochs": "passes",
    "gradient_steps": "updates_per_rollout",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
    "net_arch": "hidden_units",
    "discount": "gamma",
    "lstm_hidden_size": "memory_units",
}
_NEED_MEMORY = ("memory_units", "memory_inputs", "sequence_length", "burn_in")


class AgentSettings(pydantic.BaseModel):
    """What every agent can be told."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True
    )

    # Settings that give an optimizer its rate.
    rate_settings: ClassVar[tuple[str, ...]] = ("learning_rate",)
    # Settings whose default depends on another's value, and which that one is.
    default_follows: ClassVar[Mapping[str, str]] = {}
    # The defaults that differ when the agent has memory.
    with_memory: ClassVar[Mapping[str, Any]] = {"memory_units": 64}

    num_envs: Converted[Count] = 1
    env_kwargs: Converted[dict[str, Any]] = pydantic.Field(default_factory=dict)
    wrappers: Converted[Wrappers] = pydantic.Field(default_factory=list)
    reset_options: Converted[dict[str, Any] | None] = None
    observation_keys: Fixed[Keys] = None
    frame_stack: Fixed[Count] = 1
    subprocess: Converted[Flag] = False
    env_thread: Free[Annotated[Literal["auto", "caller", "any"], Word]] = "auto"
    workers: Converted[Whole] = 0
    worker_timeout: Free[Positive] = 60.0
    hidden_units: Fixed[Sizes] = (64, 64)
    activation: Fixed[Activation] = "relu"
    memory: Fixed[MemoryChoice] = None
    memory_units: Fixed[Count | None] = None
    memory_inputs: Fixed[MemoryInputs] = ()
    learning_rate: Free[Rate] = 1e-3
    optimizer: Converted[OptimizerChoice] = "adam"
    normalize_observations: Fixed[Flag] = True
    unit_free: Fixed[Flag] = True
    jit_compile: Free[JitChoice] = "auto"
    run_eagerly: Free[Flag] = False
    device: Converted[str | None] = None

    @property
    def has_memory(self) -> bool:
        return self.memory in CELLS or callable(self.memory)

    @pydantic.model_validator(mode="after")
    def _memory_agrees(self) -> Self:
        if not self.has_memory:
            for name in _NEED_MEMORY:
                if getattr(self, name, None) not in (None, ()) and not self._is_own(name):
                    raise ValueError(f"{name} needs memory, such as memory='gru'")
            return self
        defaults = dict(self.with_memory)
        if callable(self.memory):
            defaults["memory_units"] = None
            if self.memory_units is not None:
                raise ValueError("memory_units sizes the default cell, so it cannot go with yours")
        for name, value in defaults.items():
            if name not in self.model_fields_set or getattr(self, name) is None:
                vars(self)[name] = value
        return self

    @classmethod
    def _is_own(cls, name: str) -> bool:
        """Whether a user's subclass has taken the name for a setting of its own."""
        return any(
            name in inspect.get_annotations(x) and not x.__module__.startswith("tfagents_lite.")
            for x in cls.__mro__
        )

    def defaults_for(self, num_envs: int) -> dict[str, Any]:
        """The defaults that differ where the user has made exactly `num_envs` envs."""
        return {"num_envs": num_envs}

    def rows_per_update(self) -> int:
        """How many rows a network gets at once, from which the command line chooses threads."""
        return self.num_envs

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return ((name, redacted(name, value, None)) for name, value in self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise SettingsError(f"Settings are read-only. Use agent.configure({name}=...).")
        super().__setattr__(name, value)

    @classmethod
    def _declarations(cls, name: str) -> list[tuple[type, Any]]:
        fields = [(base, getattr(base, "model_fields", {})) for base in cls.__mro__]
        return [(base, declared[name]) for base, declared in fields if name in declared]

    @classmethod
    def declared_kind(cls, name: str) -> Kind | None:
        """The kind that this class or its nearest base gives a setting. Without one it is free."""
        marks = (mark for _, field in cls._declarations(name) for mark in field.metadata)
        return next((mark for mark in marks if isinstance(mark, Kind)), None)

    @classmethod
    def is_built_in(cls, name: str) -> bool:
        return any(x.__module__.startswith("tfagents_lite.") for x, _ in cls._declarations(name))

    @classmethod
    def read(cls, agent: str, given: Mapping[str, Any]) -> Self:
        """Validate `given`, or raise an error with one line for each mistake."""
        values = {name: None if cls._spells_none(name, x) else x for name, x in given.items()}
        optimizer = values.get("optimizer")
        if isinstance(optimizer, keras.Optimizer) and "learning_rate" not in values:
            rate = optimizer.get_config()["learning_rate"]
            values["learning_rate"] = (
                keras.optimizers.schedules.deserialize(rate) if isinstance(rate, dict) else rate
            )
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            found = {str(e["loc"][0]) if e["loc"] else "": e for e in reversed(error.errors())}
            lines = {name: cls._explain(agent, name, values, e) for name, e in found.items()}
            failure = SettingsError("\n".join(reversed(lines.values())))
            failure.problems = lines
            raise failure from None

    @classmethod
    def _spells_none(cls, name: str, value: Any) -> bool:
        """TOML and the command line can only say None in words."""
        field = cls.model_fields.get(name)
        optional = field and (field.default is None or type(None) in get_args(field.annotation))
        return (
            bool(optional) and isinstance(value, str) and value.strip().lower() in ("none", "null")
        )

    @classmethod
    def _explain(cls, agent: str, name: str, values: Mapping[str, Any], error: Any) -> str:
        if error["type"] == "extra_forbidden":
            plain = name.strip().lower().replace("-", "_")
            close = difflib.get_close_matches(_ALIASES.get(plain, plain), cls.model_fields, 1)
            hint = (
                f"Did you mean {close[0]!r}?"
                if close
                else f"It has: {', '.join(cls.model_fields)}."
            )
            return f"{agent} has no setting {name!r}. {hint}"
        cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if error["type"].startswith(("greater", "less")):
            cause = _range(cls.model_fields[name]) or cause
        shown = redacted(name, values.get(name), None)
        subject = f"{name}={shown!r:.80}" if name else f"{agent}'s settings"
        return f"{subject}: {cause.rstrip('.')}."


def _range(field: Any) -> str | None:
    words = {"gt": "above", "ge": "at least", "le": "at most"}
    limits = {k: getattr(rule, k) for rule in field.metadata for k in words if hasattr(rule, k)}
    if limits.keys() == {"ge", "le"}:
        return f"it must be from {limits['ge']} to {limits['le']}"
    if any(hasattr(rule, "lt") for rule in field.metadata):
        return f"it must be at least {limits.get('ge', 0)} and below 2**53"
    return (
        "it must be " + " and ".join(f"{words[k]} {v}" for k, v in limits.items())
        if limits
        else None
    )
