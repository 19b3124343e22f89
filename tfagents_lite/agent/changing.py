"""Restoring an agent, and the rules by which `configure` and `load` may change its settings."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import keras
import numpy as np

from tfagents_lite.agent import assembly, reuse, saving
from tfagents_lite.checkpoints.archive import Manifest
from tfagents_lite.checkpoints.plain import from_json, to_json
from tfagents_lite.checkpoints.settings import encode_settings, readable, redact_settings
from tfagents_lite.envs.secrets import Unsaved, fill_in, only_fills_gaps, without_secrets
from tfagents_lite.envs.wrappers import ENV_SETTINGS, read_wrappers
from tfagents_lite.errors import SettingsError
from tfagents_lite.optimizers import KerasSchedule
from tfagents_lite.running.evaluation import Best
from tfagents_lite.running.training_envs import TrainingEnvs
from tfagents_lite.settings import AgentSettings, Kind
from tfagents_lite.state import StateDict, StateMismatchError, Stored, as_array
from tfagents_lite.values import whole_number

if TYPE_CHECKING:
    from tfagents_lite.agent.agent import Agent

# The prefixes of a checkpoint's keys for episodes in progress, and for stored steps.
_EPISODE_KEYS = tuple(f"running/{x}/" for x in ("loop", "own", "previous", "signals"))
_STEP_KEYS = ("replay/", "running/pending/", "running/acted")


@dataclasses.dataclass(frozen=True)
class ChangeRequest:
    """What `configure` or `load` was asked for, beside an env."""

    settings: Mapping[str, Any]
    seed: int | None = None
    replay: bool | None = None

    def __post_init__(self) -> None:
        if self.replay not in (None, True, False):
            raise SettingsError(f"replay must be True or False, not {self.replay!r}.")

    def with_stored(self, old: Mapping[str, Any]) -> Self:
        """Merge `old` with arguments that only supply what was not stored, such as secrets."""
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


def _differs_from_stored(name: str, stored: Any, value: Any) -> bool:
    """A value that could not be stored, such as a function, is assumed to be unchanged."""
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
        return False  # `_require_same_outputs` checks a model that is given again.
    return bool(stored != new)


def _same_argument(old: Any, new: Any) -> bool:
    """Compares data by value and objects by identity. An `Unsaved` matches anything."""
    if isinstance(old, Unsaved):
        return True
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same_argument(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_same_argument, old, new))
    try:
        return old is new or bool(to_json(old) == to_json(new))
    except TypeError:
        return callable(old) and bool(old == new)


def _task_arguments(value: Any) -> Any:
    """One of `ENV_SETTINGS` without secrets and `render_mode`, which do not change the task."""
    if isinstance(value, list):
        return list(map(_task_arguments, value))
    if isinstance(value, Unsaved):
        return value
    return {k: without_secrets(x, k) for k, x in (value or {}).items() if k != "render_mode"}


def alters_task(old: Mapping[str, Any], new: Mapping[str, Any], names: set[str]) -> bool:
    """Whether the changes to the settings `names` make the env another task."""
    if "wrappers" in names:
        pairs = zip(read_wrappers(old["wrappers"]), new["wrappers"], strict=False)
        if any(was.make is not None and was.make != now.make for was, now in pairs):
            return True
    return any(
        not _same_argument(_task_arguments(old[k]), _task_arguments(new[k]))
        for k in names & {*ENV_SETTINGS}
    )


def overridden_kwargs(old: Any, new: Any) -> set[str]:
    """The keys of `env_kwargs` that have new values."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return set()
    return {
        key for key, value in new.items() if key not in old or not _same_argument(old[key], value)
    }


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


def merged_settings(
    kind: type[AgentSettings],
    agent: str,
    stored: Mapping[str, Any],
    kept: Mapping[str, Any],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """The `given` settings over those `kept`. A default that depends on a given one is dropped."""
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


def changed_settings(
    settings: AgentSettings, stored: Mapping[str, Any], kept: Mapping[str, Any]
) -> set[str]:
    """The names of the settings that differ from the stored ones."""
    candidates = [k for k in stored if k not in kept or k in settings.default_follows]
    candidates += ["learning_rate"] * ("optimizer" not in kept)
    names = type(settings).model_fields.keys() & candidates
    return {
        name for name in names if _differs_from_stored(name, stored[name], getattr(settings, name))
    }


def _replaced_objects(before: AgentSettings, given: Mapping[str, Any]) -> set[str]:
    """The settings that differ from a live agent's in what is not stored: objects and secrets."""
    objects = {k: x for k, x in given.items() if callable(x) or isinstance(x, keras.Optimizer)}
    names = {k for k, x in objects.items() if x != getattr(before, k)} - {"wrappers"}
    old, new = (read_wrappers(x) for x in (before.wrappers, given.get("wrappers", before.wrappers)))
    given = {**given, "wrappers": new}
    names |= {
        k for k in ENV_SETTINGS if k in given and not _same_argument(getattr(before, k), given[k])
    }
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


def _change_records(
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


def blame_own_settings(
    kind: "type[Agent]", changed: set[str], error: StateMismatchError
) -> Exception | None:
    """The error to raise if a change to a subclass's own settings may be why `error` arose."""
    if not (own := sorted(changed & saving.own_settings(kind))):
        return None
    return SettingsError(
        f"{', '.join(own)} cannot change, since the agent's state would not fit: {error}. "
        "Leave it as it is, or train a new agent."
    )


def _is_other_env(envs: TrainingEnvs, request: ChangeRequest, env_given: bool) -> bool:
    """An env that comes with a choice of `replay` is another one, even if it looks the same."""
    return envs.is_other or (env_given and request.replay is not None)


def _keeps_steps(request: ChangeRequest, other_task: bool) -> bool:
    return not other_task if request.replay is None else request.replay


def restore(
    agent: "Agent",
    manifest: Manifest,
    state: StateDict,
    request: ChangeRequest,
    changed: set[str],
    env_given: bool,
    altered: bool,
) -> None:
    """Put `state` into a newly built agent. `altered`: the `changed` settings alter the task."""
    envs = agent._envs
    if changed & {*ENV_SETTINGS} and envs.id is not None:
        envs.maker  # noqa: B018 - fails now if they give other spaces
    other_env = _is_other_env(envs, request, env_given)
    other_task, changed = other_env or altered, changed | ({"env"} if other_env else set())
    if agent.seed != manifest.seed:
        changed.add("seed")
    if getattr(agent.settings, "exact_resume", None) != manifest.settings.get("exact_resume"):
        changed.add("exact_resume")
    dropped = _EPISODE_KEYS if other_task or changed & {"num_envs", "seed"} else ()
    dropped += () if _keeps_steps(request, other_task) else _STEP_KEYS
    state = {name: x for name, x in state.items() if not name.startswith(dropped)}
    stored = Stored(state, manifest.settings, frozenset(changed))

    _restore_attributes(agent, manifest, stored, request)
    agent._learner.requested, agent._learner.draws = manifest.requested, manifest.draws
    agent._record.preset_steps, agent.unscored_step = manifest.preset_steps, manifest.unscored_step
    for part in agent._stateful_parts():
        part.restore(stored)
    agent._learner.diverged, agent.best = manifest.diverged, None
    if manifest.best is not None and not other_task:
        names = stored.under("weights").state
        named = {name: stored[f"best/{index}"] for index, name in enumerate(names)}
        agent.best = Best(weights=agent._attributes().in_order(named), **dict(manifest.best))
    if "behaviour" in stored:
        _require_same_outputs(agent, stored)
    before = manifest.settings | {"seed": manifest.seed, "env": manifest.env_name}
    after = agent.get_config() | {"seed": agent.seed, "env": envs.name} if changed else {}
    noted = _change_records(
        agent.timeline_step, before, after, stored.changed, (manifest.env_id, envs.id)
    )
    agent.setting_changes = [*manifest.setting_changes, *noted]
    if changed:
        agent._record.score = None
        with agent._learner.placement.scope(), agent._builder.opened():
            agent.settings_changed(stored.changed)


def _restore_attributes(
    agent: "Agent", manifest: Manifest, stored: Stored, request: ChangeRequest
) -> None:
    settings, attributes = agent.settings, agent._attributes()
    given = [x for x in request.settings.values() if isinstance(x, keras.Layer)]
    attributes.set_trainable(manifest.trainable, keep_frozen=given)
    undecayed = [] if "optimizer" in stored.changed else manifest.without_weight_decay
    agent._notice_freezing([w for name, w in attributes.weights().items() if name in undecayed])
    attributes = agent._attributes()
    flags = {name: x.trainable for name, x in attributes.freezable().items()}
    refrozen = any(flags.get(name, was) != was for name, was in manifest.trainable.items())

    names = stored.changed & type(settings).model_fields.keys()
    own = bool(names & saving.own_settings(type(agent)))
    reshaped = own or any(settings.declared_kind(name) == Kind.CONVERTED for name in names)
    attributes.restore(stored, may_differ=reshaped)
    new_rate = own or bool({*request.settings, *names} & {*settings.rate_settings})
    for key, optimizer in attributes.of_type(keras.Optimizer).items():
        if (theirs := stored.under(f"state/{key}")) or not reshaped:
            assigned = key in manifest.assigned_rates
            try:
                agent._learner.optimizers.restore(optimizer, theirs, not new_rate, assigned)
            except StateMismatchError:
                if not refrozen:
                    raise


def _require_same_outputs(agent: "Agent", stored: Stored) -> None:
    expected, found = stored["behaviour"], saving.model_outputs(agent)
    slack = 1e-2 * np.abs(expected).max() + 1e-4
    if found.shape != expected.shape or not np.allclose(found, expected, 1e-5, slack, True):
        names = ", ".join(agent._builder.given)
        raise StateMismatchError(
            f"the models given as {names} do not compute what the saved ones did"
        )


def configure(agent: "Agent", env: Any, request: ChangeRequest) -> None:
    """Build the agent again in place, around its present networks, and restore its state."""
    before = agent.settings
    name, kind = type(agent).__name__, agent.Settings
    stored, request = agent.get_config(), request.with_stored(dict(before))
    kept = {k: v for k, v in dict(before).items() if k not in request.settings}
    if "env_kwargs" in kept:
        kept["env_kwargs"] = needed_kwargs(before.env_kwargs, env)
    settings = kind.read(name, merged_settings(kind, name, stored, kept, request.settings))
    changed = changed_settings(settings, stored, kept) | _replaced_objects(before, request.settings)
    refuse_fixed(settings, stored, changed)
    seed = agent.seed if request.seed is None else whole_number("seed", request.seed, minimum=0)
    if not {"optimizer", *kind.rate_settings} & request.settings.keys():
        agent._learner.optimizers.refuse_assigned_rates()

    manifest, live = saving.snapshot(agent, replay=True)
    state = {k: x if k.startswith("replay/") else np.array(as_array(x)) for k, x in live.items()}
    envs, learner, before_build = agent._envs, agent._learner, dict(vars(agent))
    new_envs = envs.rebuilt(
        env,
        settings,
        seed,
        changed | ({"seed"} if seed != agent.seed else set()),
        overridden_kwargs(before.env_kwargs, settings.env_kwargs),
        exact_resume_given="exact_resume" in request.settings,
    )
    altered = alters_task(dict(before), dict(settings), changed)
    keeps_steps = _keeps_steps(
        request, altered or _is_other_env(new_envs, request, env is not None)
    )
    keeps_networks = not changed & saving.own_settings(type(agent))
    reusable = {
        key: made
        for key, made in agent._builder.made.items()
        if "device" not in changed
        and (keeps_networks if isinstance(made, keras.Layer) else keeps_steps)
    }
    shelf = reuse.shelf_for(agent, new_envs, changed, "device" not in changed and keeps_networks)
    try:
        for attribute in agent._builder.attributes & vars(agent).keys():
            delattr(agent, attribute)
        with learner.placement.scope():
            assembly.assemble(agent, new_envs, seed, reusable, shelf, resumed=True)
        restore(agent, manifest, state, request, changed, env is not None, altered)
    except BaseException as error:
        # In place, since the algorithm's methods and closures are bound to this very object.
        new_envs.close_unshared(envs)
        agent.__dict__ = before_build
        Stored(state, {}).assign(agent._attributes().state())
        if isinstance(error, StateMismatchError):
            own = blame_own_settings(type(agent), changed, error)
            raise own or SettingsError(f"Cannot change: {error}.") from None
        raise
    learner.programs.drop()
    envs.close_unshared(new_envs)
    agent._learner.requested = learner.requested
    agent._record.given |= request.settings.keys()
