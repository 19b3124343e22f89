"""The rules by which the settings of an agent that already exists may change."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, Self

import keras

from tfagents_lite.checkpoints.plain import from_json, to_json
from tfagents_lite.checkpoints.settings import encode_settings, readable, redact_settings
from tfagents_lite.envs.secrets import Unsaved, fill_in, only_fills_gaps, without_secrets
from tfagents_lite.envs.wrappers import ENV_SETTINGS, read_wrappers
from tfagents_lite.errors import SettingsError
from tfagents_lite.settings import AgentSettings, KerasSchedule, Kind


@dataclasses.dataclass(frozen=True)
class Request:
    """What `configure` or `load` was asked for, beside an env."""

    settings: Mapping[str, Any]
    seed: int | None = None
    replay: bool | None = None

    def __post_init__(self) -> None:
        if self.replay not in (None, True, False):
            raise SettingsError(f"replay must be True or False, not {self.replay!r}.")

    def filling(self, old: Mapping[str, Any]) -> Self:
        """Arguments that only supply what could not be stored join the `old` ones."""
        settings = dict(self.settings)
        for name in ("env_kwargs", "reset_options"):
            stored, given = old.get(name), settings.get(name)
            tables = isinstance(stored, dict) and isinstance(given, Mapping)
            if tables and only_fills_gaps(old[name], settings[name]):
                settings[name] = fill_in(old[name], settings[name])
        return dataclasses.replace(self, settings=settings)


def _encoded(name: str, value: Any) -> Any:
    return encode_settings({name: value}, {})[name]


def _is_model(encoded: Any) -> bool:
    return isinstance(encoded, dict) and ("$keras" in encoded or "$unsaved" in encoded)


def _differs(name: str, stored: Any, value: Any) -> bool:
    """What could not be stored is taken to have been given again as it was."""
    new = _encoded(name, value)
    if isinstance(stored, dict) and "$unsaved" in stored:
        return stored != new and (value is None or isinstance(value, str))
    if not _is_model(stored):
        stored = _encoded(name, from_json(stored))  # An older file may hold its secrets.
    if isinstance(value, keras.Optimizer) and _is_model(stored) and "$keras" in new:
        # An optimizer object's rate is a setting of its own.
        stored, new = (
            (x["$keras"]["class_name"], x["$keras"]["config"] | {"learning_rate": None})
            for x in (stored, new)
        )
    elif _is_model(stored) and callable(value) and not isinstance(value, KerasSchedule):
        return False  # Given again, and checked by what it computes.
    return bool(stored != new)


def _same(old: Any, new: Any) -> bool:
    """Data is compared by value and objects by identity. A gap is taken to be filled as it was."""
    if isinstance(old, Unsaved):
        return True
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    try:
        return old is new or bool(to_json(old) == to_json(new))
    except TypeError:
        return callable(old) and bool(old == new)


def _of_task(value: Any) -> Any:
    """One of `ENV_SETTINGS`, less what leaves the task as it is: secrets, and how it is drawn."""
    if isinstance(value, list):
        return list(map(_of_task, value))
    if isinstance(value, Unsaved):
        return value
    return {k: without_secrets(x, k) for k, x in (value or {}).items() if k != "render_mode"}


def alters_task(old: Mapping[str, Any], new: Mapping[str, Any], names: set[str]) -> bool:
    """Whether the changes to the settings `names` make the env another task."""
    if "wrappers" in names:
        pairs = zip(read_wrappers(old["wrappers"]), new["wrappers"], strict=False)
        if any(was.make is not None and was.make != now.make for was, now in pairs):
            return True
    return any(not _same(_of_task(old[k]), _of_task(new[k])) for k in names & {*ENV_SETTINGS})


def overridden(old: Any, new: Any) -> set[str]:
    """The keys of `env_kwargs` that have new values."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return set()
    return {key for key, value in new.items() if key not in old or not _same(old[key], value)}


def needed_kwargs(stored: dict[str, Any], env: Any) -> dict[str, Any]:
    """The stored arguments that `env` still needs."""
    if env is None or isinstance(env, str):
        return stored
    if hasattr(env, "step") and not isinstance(env, type):
        return {}
    if not callable(env) or not inspect.signature(env).parameters:
        return {}
    bound = {*env.keywords, "*"} if isinstance(env, functools.partial) else set()
    return {name: value for name, value in stored.items() if name not in bound}


def merged(
    kind: type[AgentSettings],
    agent: str,
    stored: Mapping[str, Any],
    kept: Mapping[str, Any],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """`given` over `kept`, less the defaults that a given setting decides anew."""
    values = dict(kept)
    optimizer, was = given.get("optimizer"), stored.get("optimizer")
    unsaved = isinstance(was, dict) and "$unsaved" in was
    another = isinstance(optimizer, keras.Optimizer) and _encoded("optimizer", optimizer) != was
    if another and not unsaved:
        values.pop("learning_rate", None)
    for name, leader in kind.default_follows.items():
        if leader in given and name in values and not _is_model(stored[leader]):
            others = {k: v for k, v in values.items() if k != name}
            old = kind.read(agent, {**given, **others, leader: stored[leader]})
            if getattr(old, name) == values[name]:
                del values[name]
    return values | dict(given)


def changed(
    settings: AgentSettings, stored: Mapping[str, Any], kept: Mapping[str, Any]
) -> set[str]:
    """The names of the settings that differ from the stored ones."""
    candidates = [k for k in stored if k not in kept or k in settings.default_follows]
    candidates += ["learning_rate"] * ("optimizer" not in kept)
    names = type(settings).model_fields.keys() & candidates
    return {name for name in names if _differs(name, stored[name], getattr(settings, name))}


def replaced(before: AgentSettings, given: Mapping[str, Any]) -> set[str]:
    """The settings that differ from a live agent's in what is not stored: objects and secrets."""
    objects = {k: x for k, x in given.items() if callable(x) or isinstance(x, keras.Optimizer)}
    names = {k for k, x in objects.items() if x != getattr(before, k)} - {"wrappers"}
    old, new = (read_wrappers(x) for x in (before.wrappers, given.get("wrappers", before.wrappers)))
    given = {**given, "wrappers": new}
    names |= {k for k in ENV_SETTINGS if k in given and not _same(getattr(before, k), given[k])}
    return names | {"wrappers"} if [x.make for x in old] != [x.make for x in new] else names


def refuse_fixed(settings: AgentSettings, stored: Mapping[str, Any], names: set[str]) -> None:
    problems = {}
    for name in sorted(names, reverse=True):
        value = getattr(settings, name)
        if settings.declared_kind(name) == Kind.FIXED or isinstance(value, keras.Layer):
            was = readable({name: stored[name]})[name]
            problems[name] = (
                f"{name} cannot change from {was!r}, since what the agent has learnt depends on "
                f"it. Leave it as it is, or train a new agent with the new {name}."
            )
    if problems:
        error = SettingsError("\n".join(reversed(problems.values())))
        error.problems = problems
        raise error


def record(
    step: int,
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    names: frozenset[str],
    env_ids: tuple[str | None, str | None],
) -> list[dict[str, Any]]:
    """The entries of `Agent.setting_changes`, from encoded settings and their envs' ids."""
    old, new = (
        readable(redact_settings({name: settings.get(name) for name in names}, env_id))
        for settings, env_id in zip((before, after), env_ids, strict=True)
    )
    return [
        {"step": step, "setting": name, "before": old[name], "after": new[name]}
        for name in sorted(names)
    ]
