"""Declaring an agent's settings: the classes to derive from, the kinds, and checked types.

A setting is declared as in `caution: Free[Positive] = 0.1`. `Scheduled` also takes a schedule,
`Model` a Keras model or a function that makes one, and `Word` lets a `Literal` ignore case.
"""

import contextlib
import contextvars
import difflib
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

import keras
import pydantic
from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from tfagents_lite import schedules
from tfagents_lite.envs.secrets import redacted
from tfagents_lite.envs.wrappers import EnvRecipe, read_wrappers
from tfagents_lite.errors import SettingsError
from tfagents_lite.optimizers import OPTIMIZERS, KerasSchedule
from tfagents_lite.schedules import Schedule
from tfagents_lite.values import (
    Count,
    Flag,
    Fraction,
    NonNegative,
    Positive,
    Real,
    Sizes,
    Whole,
    Word,
    cause_of,
)

__all__ = [
    "Activation",
    "ActorCriticSettings",
    "AgentSettings",
    "Converted",
    "Count",
    "Fixed",
    "Flag",
    "Fraction",
    "Free",
    "GradientSettings",
    "Kind",
    "Model",
    "NonNegative",
    "Normalization",
    "OptimizerChoice",
    "PopulationSettings",
    "Positive",
    "Rate",
    "Real",
    "ReplaySettings",
    "Scheduled",
    "ScheduledFraction",
    "Sizes",
    "Whole",
    "Word",
]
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
_reads: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("reads", default=None)


@contextlib.contextmanager
def noting_reads() -> Iterator[set[str]]:
    """Gives a set that collects the names of the settings that this thread reads meanwhile."""
    names: set[str] = set()
    token = _reads.set(names)
    try:
        yield names
    finally:
        _reads.reset(token)


def note_reads(*names: str) -> None:
    if (noted := _reads.get()) is not None:
        noted.update(names)


def _allows(annotation: Any, kind: type) -> bool:
    return annotation is kind or any(_allows(part, kind) for part in get_args(annotation))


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
# As a dict of its fields, a schedule would lose its kind.
_AS_TEXT = PlainSerializer(lambda value: str(value) if isinstance(value, Schedule) else value)
ScheduledFraction = Annotated[float | Schedule, PlainValidator(_scheduled(1)), _AS_TEXT]
Scheduled = Annotated[float | Schedule, PlainValidator(_scheduled(float("inf"))), _AS_TEXT]
Rate = Annotated[Any, PlainValidator(_rate), _AS_TEXT]
OptimizerChoice = Annotated[Any, PlainValidator(_optimizer)]
Activation = Annotated[str, PlainValidator(_activation)]
Model = Annotated[Any, PlainValidator(_model)]
Normalization = Annotated[Literal["batch", "layer", "none"], Word]
JitChoice = Annotated[bool | Literal["auto"], BeforeValidator(_jit)]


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
    # Whole numbers that shape no program, and so are tunable like the continuous settings.
    tunable_counts: ClassVar[tuple[str, ...]] = ()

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
        for name in () if self.has_memory else _NEED_MEMORY:
            if getattr(self, name, None) not in (None, ()):
                raise ValueError(f"{name} needs memory, such as memory='gru'")
        if callable(self.memory) and self.memory_units is not None:
            raise ValueError("memory_units sizes the default cell, so it cannot go with yours")
        return self

    def dependent_defaults(self) -> dict[str, Any]:
        """The defaults that differ because of the other settings' values."""
        if not self.has_memory:
            return {}
        return dict(self.with_memory) | ({"memory_units": None} if callable(self.memory) else {})

    def encoder_options(self) -> dict[str, Any]:
        """The settings that shape the default encoder."""
        return {}

    def rates(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("learning_rate", *self.rate_settings)}

    def tunable(self) -> dict[str, Any]:
        """The continuous settings, apart from the rates, which their optimizers hold."""
        return {
            name: value
            for name, value in self
            if name not in self.rates()
            and self.declared_kind(name) != Kind.FIXED
            and isinstance(value, int | float | Schedule | None)
            and (name in self.tunable_counts or _allows(self._annotation(name), float))
        }

    @classmethod
    def _annotation(cls, name: str) -> Any:
        return cls.model_fields[name].annotation

    @classmethod
    def takes_schedule(cls, name: str) -> bool:
        return _allows(cls._annotation(name), Schedule)

    def env_recipe(self) -> EnvRecipe:
        return EnvRecipe(self.wrappers, self.reset_options, self.observation_keys)

    def defaults_for(self, num_envs: int) -> dict[str, Any]:
        """The defaults that differ where the user has made exactly `num_envs` envs."""
        return {"num_envs": num_envs}

    def rows_per_update(self) -> int:
        """How many rows a network gets at once, from which the command line chooses threads."""
        return self.num_envs

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return ((name, redacted(name, value, None)) for name, value in self)

    if not TYPE_CHECKING:  # Or a misspelt name would pass a checker.

        def __getattribute__(self, name: str) -> Any:
            note_reads(name)
            return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise SettingsError(f"Settings are read-only. Use agent.configure({name}=...).")
        super().__setattr__(name, value)

    @classmethod
    def declared_kind(cls, name: str) -> Kind | None:
        """The kind that this class or its nearest base gives a setting. Without one it is free."""
        tables = [getattr(base, "model_fields", {}) for base in cls.__mro__]
        marks = (mark for fields in tables if name in fields for mark in fields[name].metadata)
        return next((mark for mark in marks if isinstance(mark, Kind)), None)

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
            settings = cls.model_validate(values)
            given_names = settings.model_fields_set
            defaults = {
                name: value
                for name, value in settings.dependent_defaults().items()
                if name not in given_names or getattr(settings, name) is None
            }
            # Checked with those defaults too, which still count as not given.
            filled = cls.model_validate(values | defaults) if defaults else settings
            return cls.model_construct(given_names, **dict(filled))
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
        cause = cause_of(error)
        if error["type"].startswith(("greater", "less")):
            cause = _range(cls.model_fields[name]) or cause
        shown = redacted(name, values.get(name), None)
        subject = f"{name}={shown!r:.80}" if name else f"{agent}'s settings"
        return f"{subject}: {cause}."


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


class GradientSettings(AgentSettings):
    """For an agent that learns from rollouts."""

    # The deviation that `normalize_rewards` gives the discounted return.
    return_spread: ClassVar[float] = 1.0

    gamma: Free[Fraction] = 0.99
    rollout_length: Free[Count] = 1
    max_gradient_norm: Free[Positive | None] = None
    normalize_rewards: Converted[Flag] = True
    clip_rewards: Free[Flag] = False
    exact_resume: Free[Flag | None] = None
    encoder: Fixed[Model] = None
    sequence_length: Free[Count | None] = None
    cloning_steps: Free[Whole] = 50_000
    competitive: Fixed[Flag | None] = None
    averaging: Converted[Annotated[Positive, pydantic.Field(le=1)] | None] = None

    def game_defaults(self, agents: int, others: int, discrete: bool) -> dict[str, Any]:
        """The defaults that differ in a PettingZoo env, where it plays `agents` beside `others`."""
        return {}

    def longest_sequence(self) -> dict[str, int]:
        """The settings that `sequence_length` cannot exceed, and under `""` its default."""
        return {"": 32, "rollout_length": self.rollout_length}

    def steps_per_sequence(self) -> int:
        """`sequence_length`, or its default."""
        limits = self.longest_sequence()
        for name, limit in limits.items():
            if name and (self.sequence_length or 0) > limit:
                raise SettingsError(
                    f"sequence_length is {self.sequence_length}, but {name} is only {limit}. "
                    "Both count steps, so raise that too."
                )
        return self.sequence_length or min(limits.values())

    def defaults_for(self, num_envs: int) -> dict[str, Any]:
        # With fewer envs than the default, a longer rollout keeps the batch its size.
        length = max(self.rollout_length, self.rollout_length * self.num_envs // num_envs)
        return {"num_envs": num_envs, "rollout_length": length}

    def rows_per_update(self) -> int:
        return self.num_envs * self.rollout_length


class ReplaySettings(GradientSettings):
    """For an agent whose experience is a `Replay`."""

    with_memory: ClassVar = {"memory_units": 64, "batch_size": 128, "burn_in": 8}
    # Actions' values differ by far less than returns do, and must stand out from an update's noise.
    return_spread: ClassVar[float] = 10.0

    batch_size: Free[Count] = 64
    replay_capacity: Converted[Count] = 100_000
    warmup_steps: Free[Whole] = 1000
    updates_per_rollout: Free[Count] = 1
    n_step: Free[Annotated[Count, pydantic.Field(le=100)]] = 3
    prioritized: Converted[Flag] = False
    priority_exponent: Converted[Fraction] = 0.6
    importance_exponent: Free[ScheduledFraction] = 0.5
    tau: Free[Fraction] = 0.005
    max_staleness: Free[Whole] = 8
    burn_in: Free[Whole | None] = None
    hindsight: Free[Whole] = 0
    conservatism: Free[NonNegative | None] = None
    overlap: Free[Flag] = True

    @pydantic.model_validator(mode="after")
    def _goals_agree(self) -> Self:
        if self.hindsight and self.has_memory:
            raise ValueError(
                "hindsight cannot go with memory, whose stored states depend on the real goal. "
                "Use frame_stack instead"
            )
        return self

    def longest_sequence(self) -> dict[str, int]:
        return {"": 16, "batch_size": self.batch_size}

    def rows_per_update(self) -> int:
        return self.batch_size


class ActorCriticSettings(ReplaySettings):
    """For an actor and Q-critics that learn from replay."""

    rate_settings = ("learning_rate", "critic_learning_rate")

    hidden_units: Fixed[Sizes] = (128, 128)
    normalization: Fixed[Normalization] = "none"
    unit_norm: Fixed[Flag] = False
    actor: Fixed[Model] = None
    critic: Fixed[Model] = None
    critic_learning_rate: Free[Rate | None] = None
    fine_control: Converted[Flag] = True

    @pydantic.model_validator(mode="after")
    def _enough_rows(self) -> Self:
        if self.normalization == "batch" and self.batch_size < 2:
            raise ValueError("Batch-norm needs a batch_size of at least 2")
        return self

    @pydantic.model_validator(mode="after")
    def _scale_has_an_encoder(self) -> Self:
        scale = self.encoder_options().get("input_scale")
        if scale not in (None, 1) and self.encoder is not None:
            raise ValueError("input_scale shapes the default encoder, so it cannot go with yours")
        undone = self.normalization == "batch" and self.actor is None and self.critic is None
        if scale not in (None, 1) and undone and self.unit_free:
            raise ValueError("normalization='batch' would undo input_scale, so give only one")
        return self


class PopulationSettings(AgentSettings):
    """For an agent whose experience is `Generations`."""

    with_memory: ClassVar = {"memory_units": 8}

    population_size: Free[Annotated[Count, pydantic.Field(ge=2)]] = 32
    mirrored: Free[Flag] = True
    mean_episodes: Free[Count] = 1
    max_episode_steps: Free[Count | None] = None
    encoder: Fixed[Model] = None

    @pydantic.model_validator(mode="after")
    def _pairs(self) -> Self:
        if self.mirrored and self.population_size % 2:
            raise ValueError(
                f"mirrored pairs need an even population_size, not {self.population_size}"
            )
        return self


SETTINGS_BASES: tuple[type[AgentSettings], ...] = (
    AgentSettings,
    GradientSettings,
    ReplaySettings,
    ActorCriticSettings,
    PopulationSettings,
)
