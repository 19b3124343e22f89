"""Loading a run's agent with what arguments, or edits of its settings file, have changed."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.checkpoints.archive import Archive, DamagedError, checkpoints_in
from tfagents_lite.checkpoints.manifest import Manifest
from tfagents_lite.checkpoints.plain import for_people, to_json
from tfagents_lite.checkpoints.settings import decode_settings, readable
from tfagents_lite.cli import runs
from tfagents_lite.cli.assignments import TABLES
from tfagents_lite.cli.hiding import storable
from tfagents_lite.cli.plan import RUN_KEYS, Plan
from tfagents_lite.envs.maker import canonical_id
from tfagents_lite.errors import Error, SettingsError
from tfagents_lite.releases import ADDED_SETTINGS


def _newest_manifest(run: Path) -> Manifest | None:
    """That of the checkpoint which `tfl.load` will take."""
    found = [path for _, path in checkpoints_in(run / "checkpoints")]
    for path in found[:-1]:
        with contextlib.suppress(DamagedError), contextlib.closing(Archive(path)) as archive:
            archive.verify()
            return archive.checked_manifest()
    if not found:
        return None
    with contextlib.closing(Archive(found[-1])) as archive:
        return archive.checked_manifest()


def _env_kwargs(recorded: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The record's, except where an earlier release wrote "inf" for the checkpoint's number."""

    def mangled(key: str) -> bool:
        spelled = key in stored and recorded[key] == for_people(stored[key])
        return spelled and '"$float"' in json.dumps(to_json(stored[key]))

    return {key: stored[key] if mangled(key) else value for key, value in recorded.items()}


def _edits(plan: Plan, given: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """The arguments for `tfl.load`: what `--set` names, and what differs from the checkpoint."""
    settings, stored = runs.check_settings(plan), readable(ADDED_SETTINGS | manifest.settings)
    values = {name: getattr(settings, name) for name in plan.settings}
    edits = {
        name: value
        for name, value in values.items()
        if name != "env_kwargs" and (name in given or for_people(value) != stored.get(name))
    }
    encoded = {"env_kwargs": manifest.settings.get("env_kwargs", {})}
    kwargs = decode_settings(encoded, {})["env_kwargs"]
    wanted = plan.settings["env_kwargs"] = _env_kwargs(settings.env_kwargs, kwargs)
    # As JSON, in which a date differs from its text, true from 1, and nan not from itself.
    if len({json.dumps(to_json(x), sort_keys=True) for x in (wanted, kwargs)}) > 1:
        edits["env_kwargs"] = wanted
    return edits if plan.seed in (None, manifest.seed) else edits | {"seed": plan.seed}


def _build(
    run: Path, plan: Plan, given: Mapping[str, Any], replay: bool | None
) -> tuple[Any, int | None]:
    manifest = _newest_manifest(run)
    if manifest is None:
        return runs.new_agent(plan), None
    _require_same_agent(plan, manifest.agent.rpartition(">")[2])
    edits = _edits(plan, given, manifest)
    env = runs.prepare(plan)
    if "wrappers" in edits:  # Now with their code.
        edits["wrappers"] = plan.settings["wrappers"]
    if replay is not None and isinstance(env, str) and canonical_id(env) == manifest.env_id:
        env = None  # Beside `replay`, any env would count as a new one.
    agent = tfl.load(run, env, replay=replay, **edits)
    wanted = {name: edits[name] for name in TABLES if edits.get(name)}
    if any(getattr(agent.settings, name).keys() != table.keys() for name, table in wanted.items()):
        # `load` adds a table of secrets alone to the stored one, but here the rest was deleted.
        agent.configure(replay=replay, **wanted)
    return agent, len(manifest.setting_changes)


def _require_same_agent(plan: Plan, agent: str) -> None:
    if plan.agent != agent:
        where = f"{plan.sources['agent']}: " if "agent" in plan.sources else ""
        raise SettingsError(
            f"{where}This run's agent is {agent}, and cannot change. Train a new {plan.agent}."
        )


def differences(before: Plan, after: Plan) -> dict[str, tuple[Any, Any]]:
    old, new = (
        {name: getattr(plan, name) for name in RUN_KEYS} | for_people(storable(plan.settings))
        for plan in (before, after)
    )
    return {name: (old[name], new[name]) for name in old if name in new and old[name] != new[name]}


def _explained(error: Error, before: Plan, plan: Plan) -> Error:
    """`error`, with the lines of the settings file that may have caused it."""
    if isinstance(error, SettingsError) and error.problems:
        return plan.located(error)
    edited = [name for name in differences(before, plan) if name in plan.sources]
    for name in edited:
        if plan.sources[name] not in str(error):
            error.args = (f"{error}\n{plan.sources[name]}: {name} was edited.",)
    return error


def changed_agent(
    run: Path, before: Plan, plan: Plan, given: Mapping[str, Any], replay: bool | None
) -> tuple[Any, int | None]:
    """The agent, and how many of its `setting_changes` are old; None if it had no checkpoint."""
    _require_same_agent(plan, before.agent)
    try:
        return _build(run, plan, given, replay)
    except Error as error:
        raise _explained(error, before, plan) from None
