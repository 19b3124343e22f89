"""Putting stored state into an agent that was built under the same or other settings."""

import copy
from typing import Any

import keras
import numpy as np

from tfagents_lite.agent import changes, saving
from tfagents_lite.agent.changes import Request
from tfagents_lite.agent.envs import OF_TASK, AgentEnvs
from tfagents_lite.agent.parts import Parts
from tfagents_lite.checkpoints.archive import Manifest
from tfagents_lite.errors import SettingsError
from tfagents_lite.running.evaluation import Best
from tfagents_lite.settings import AgentSettings, Kind
from tfagents_lite.state import MisfitError, State, Stored, as_array
from tfagents_lite.values import whole_number

_EPISODES: tuple[str, ...] = ("running/loop/", "running/own/", "running/previous/")
_STEPS = ("replay/", "running/pending/", "running/acted")


def refusal(kind: type[AgentSettings], changed: set[str], error: MisfitError) -> Exception | None:
    """Blame a misfit on the subclass's own settings, if any of them changed."""
    own = sorted(name for name in changed if not kind.is_built_in(name))
    if not own:
        return None
    return SettingsError(
        f"{', '.join(own)} cannot change, since the agent's state would not fit: {error}. "
        "Leave it as it is, or train a new agent."
    )


def _other_env(envs: AgentEnvs, request: Request, env_given: bool) -> bool:
    """An env that comes with a choice of `replay` is another one, even if it looks the same."""
    return envs.is_other or (env_given and request.replay is not None)


def _keeps_steps(request: Request, other_task: bool) -> bool:
    return not other_task if request.replay is None else request.replay


def restore(
    parts: Parts,
    manifest: Manifest,
    state: State,
    request: Request,
    changed: set[str],
    env_given: bool,
    altered: bool,
) -> None:
    """`altered` says whether the `changed` settings make the env another task."""
    agent, envs = parts.agent, parts.envs
    if changed & OF_TASK and envs.id is not None:
        envs.maker  # noqa: B018 - fails now if they give other spaces
    other_env = _other_env(envs, request, env_given)
    other_task, changed = other_env or altered, changed | ({"env"} if other_env else set())
    if agent.seed != manifest.seed:
        changed.add("seed")
    if getattr(parts.settings, "exact_resume", None) != manifest.settings.get("exact_resume"):
        changed.add("exact_resume")
    dropped = _EPISODES if other_task or changed & {"num_envs", "seed"} else ()
    dropped += () if _keeps_steps(request, other_task) else _STEPS
    state = {name: x for name, x in state.items() if not name.startswith(dropped)}
    state = parts.learner.attributes().migrate(state)
    stored = Stored(state, manifest.settings, frozenset(changed))

    _restore_attributes(parts, manifest, stored, request)
    parts.learner.requested, parts.learner.draws = manifest.requested, manifest.draws
    parts.preset_steps, agent.unscored_step = manifest.preset_steps, manifest.unscored_step
    parts.restore(stored)
    parts.learner.diverged, agent.best = manifest.diverged, None
    if manifest.best is not None and not other_task:
        names = stored.under("weights").state
        named = {name: stored[f"best/{index}"] for index, name in enumerate(names)}
        agent.best = Best(weights=parts.learner.attributes().arrange(named), **dict(manifest.best))
    if "behaviour" in stored:
        _require_behaviour(parts, stored)
    before = manifest.settings | {"seed": manifest.seed, "env": manifest.env_name}
    after = saving.config(parts) | {"seed": agent.seed, "env": envs.name} if changed else {}
    noted = changes.record(
        agent.timeline_step, before, after, stored.changed, (manifest.env_id, envs.id)
    )
    agent.setting_changes = [*manifest.setting_changes, *noted]
    if changed:
        parts.score = None
        with parts.learner.placement.scope():
            agent.settings_changed(stored.changed)


def _restore_attributes(parts: Parts, manifest: Manifest, stored: Stored, request: Request) -> None:
    settings, attributes = parts.settings, parts.learner.attributes()
    given = [x for x in request.settings.values() if isinstance(x, keras.Layer)]
    attributes.set_trainable(manifest.trainable, keep_frozen=given)
    undecayed = [] if "optimizer" in stored.changed else manifest.without_weight_decay
    parts.learner.notice_freezing(
        [w for name, w in attributes.weights().items() if name in undecayed]
    )
    attributes = parts.learner.attributes()
    flags = {name: x.trainable for name, x in attributes.switches().items()}
    refrozen = any(flags.get(name, was) != was for name, was in manifest.trainable.items())

    names = stored.changed & type(settings).model_fields.keys()
    own = any(not settings.is_built_in(name) for name in names)
    reshaped = own or any(settings.declared_kind(name) == Kind.CONVERTED for name in names)
    attributes.restore(stored, may_differ=reshaped, first_release=not manifest.trainable)
    new_rate = own or bool({*request.settings, *names} & {*settings.rate_settings})
    for key, optimizer in attributes.of_type(keras.Optimizer).items():
        if (theirs := stored.under(f"state/{key}")) or not reshaped:
            assigned = key in manifest.assigned_rates
            try:
                parts.learner.optimizers.restore(optimizer, theirs, not new_rate, assigned)
            except MisfitError:
                if not refrozen:
                    raise


def _require_behaviour(parts: Parts, stored: Stored) -> None:
    expected, found = stored["behaviour"], saving.behaviour(parts)
    slack = 1e-2 * np.abs(expected).max() + 1e-4
    if found.shape != expected.shape or not np.allclose(found, expected, 1e-5, slack, True):
        names = ", ".join(parts.models.given)
        raise MisfitError(f"the models given as {names} do not compute what the saved ones did")


def configure(parts: Parts, env: Any, request: Request) -> None:
    """Build the agent again in place, around its present networks, and restore its state."""
    agent, before = parts.agent, parts.settings
    name, kind = type(agent).__name__, agent.Settings
    stored, request = saving.config(parts), request.filling(dict(before))
    kept = {k: v for k, v in dict(before).items() if k not in request.settings}
    if "env_kwargs" in kept:
        kept["env_kwargs"] = changes.needed_kwargs(before.env_kwargs, env)
    settings = kind.read(name, changes.merged(kind, name, stored, kept, request.settings))
    changed = changes.changed(settings, stored, kept) | changes.replaced(before, request.settings)
    changes.refuse_fixed(settings, stored, changed)
    seed = agent.seed if request.seed is None else whole_number("seed", request.seed, least=0)
    if not {"optimizer", *kind.rate_settings} & request.settings.keys():
        parts.learner.optimizers.refuse_assigned_rates()

    manifest, live = saving.snapshot(parts, replay=True)
    state = {k: x if k.startswith("replay/") else np.array(as_array(x)) for k, x in live.items()}
    own = any(not kind.is_built_in(setting) for setting in changed)
    former, attributes = copy.copy(parts), dict(vars(agent))
    reseeded = {"seed"} if seed != agent.seed else set()
    overridden = changes.overridden(before.env_kwargs, settings.env_kwargs)
    vouched = "exact_resume" in request.settings
    envs = former.envs.successor(env, settings, changed | reseeded, overridden, vouched)
    altered = changes.alters_task(dict(before), dict(settings), changed)
    keeps_steps = _keeps_steps(request, altered or _other_env(envs, request, env is not None))
    reusable = {
        key: made
        for key, made in parts.models.made.items()
        if "device" not in changed and (not own if isinstance(made, keras.Layer) else keeps_steps)
    }
    try:
        for attribute in former.from_build:
            vars(agent).pop(attribute, None)
        with former.learner.placement.scope():
            parts.assemble(agent, envs, seed, reusable)
        restore(parts, manifest, state, request, changed, env is not None, altered)
    except BaseException as error:
        envs.hand_over(former.envs)
        vars(agent).clear()
        vars(agent).update(attributes)
        vars(parts).update(vars(former))
        Stored(state, {}).assign(parts.learner.attributes().state())
        if isinstance(error, MisfitError):
            raise refusal(kind, changed, error) or SettingsError(
                f"Cannot change: {error}."
            ) from None
        raise
    former.learner.runner.drop_programs()
    former.envs.hand_over(envs)
    parts.learner.requested = former.learner.requested
