"""Continuing a run with what arguments, or edits of its settings file, have changed."""

import contextlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.checkpoints import upgrade
from tfagents_lite.checkpoints.archive import (
    Archive,
    DamagedError,
    Manifest,
    checkpoint_name,
    checkpoints_in,
)
from tfagents_lite.checkpoints.plain import for_people, to_json
from tfagents_lite.checkpoints.settings import decode_settings, readable
from tfagents_lite.cli import runs
from tfagents_lite.cli.names import data_has_changed, names_code
from tfagents_lite.cli.plan import RUN_KEYS, Plan, showable, storable, stretched
from tfagents_lite.cli.run_files import Change, read_changes, write_changes
from tfagents_lite.cli.settings_file import TABLES, SettingsFile
from tfagents_lite.envs.maker import canonical_id
from tfagents_lite.envs.wrappers import ENV_SETTINGS
from tfagents_lite.errors import DataError, Error, NotFoundError, SettingsError
from tfagents_lite.files import lock_folder, storage_errors

# These say how the work is done, not what comes of it, so they need no steps to be left.
_HOW = {"workers", "worker_timeout", "subprocess", "device", "jit_compile", "run_eagerly"}
# These decide when a run ends and how its result is scored.
_ENDING = {"steps", "stop_at", "eval_episodes"}
# A change of these drops the replay, unless `--replay` is given.
_TASK = {"env", *ENV_SETTINGS}
# The changes that a checkpoint does not know of. It knows an env only by its id or class.
_OWN = [*(name for name in RUN_KEYS if name not in ("agent", "seed")), "replay"]


def _require_effect(names: set[str], plan: Plan, agent: Any, complete: bool) -> None:
    """Refuse changes that no training would follow."""
    idle = sorted(names - _HOW - (set() if complete else _ENDING))
    if idle and not runs.steps_left(plan, agent):
        way = (
            f"has no steps left at step {agent.timeline_step:,}. Add --steps with a larger total"
            if agent.timeline_step >= plan.steps
            else f"has reached its stop_at of {plan.stop_at:g}. Raise it, or --set stop_at=none"
        )
        raise SettingsError(f"A change of {', '.join(idle)} would have no effect: the run {way}.")


def _read(run: Path, given: Mapping[str, Any]) -> tuple[Plan, Plan]:
    """The plan as it was last carried out, and as it is now."""
    plan = runs.read_plan(run, **given)
    if not SettingsFile(run / runs.SETTINGS).is_record:
        raise NotFoundError(
            f"{run} is not a run: train did not write its {runs.SETTINGS}, which has no "
            f"format_version. Start one with: tfagents-lite train --config "
            f"{runs.quoted(run / runs.SETTINGS)}"
        )
    if plan.settings.get("env_kwargs") == "<custom>":
        raise SettingsError(
            f"{plan.sources.get('env_kwargs', run)}: this run's env_kwargs were not recorded. "
            "Give them again, each with --set env_kwargs.NAME=VALUE."
        )
    if "env" in plan.sources and names_code(plan.env):
        raise SettingsError(
            f"{plan.sources['env']}: a stored file never imports code, so name the env again: "
            f"{runs.resume_command(run, plan)}"
        )
    last = run / (runs.APPLIED if (run / runs.APPLIED).is_file() else runs.SETTINGS)
    before = Plan.gather(SettingsFile(last), {}, use_preset=False, resuming=True)
    kept = {
        name: value
        for name, value in before.settings.items()
        if name not in given and plan.settings.get(name, value) == value
    }
    for name, schedule in stretched(kept, before.steps, plan.steps).items():
        plan.settings[name] = schedule
        plan.sources.pop(name, None)  # So that no error blames an edit of its line.
    return before, plan


def _new_changes(before: Plan, plan: Plan, agent: Any, known: int | None) -> list[Change]:
    changes = [] if known is None else list(map(Change.of, agent.setting_changes[known:]))
    noted = {change.setting for change in changes}
    for name, values in differences(before, plan).items():
        if name not in noted and (name in _OWN or known is None):
            old, new = (
                for_people(showable(name, value, env))
                for value, env in zip(values, (before.env, plan.env), strict=True)
            )
            entry = {"step": agent.timeline_step, "setting": name, "before": old, "after": new}
            changes.append(Change.of(entry))
    return changes


def _all_changes(run: Path, agent: Any, new: list[Change]) -> list[Change]:
    """The checkpoint's own list counts, since a kill can undo what the file says of a setting."""
    kept = [
        change._replace(step=min(change.step, agent.timeline_step))
        for change in read_changes(run)
        if change.setting in _OWN or change.step == 0
    ]
    stored = list(map(Change.of, agent.setting_changes))
    added = [change for change in new if change not in stored]
    merged = stored + [change for change in kept if change not in stored + added] + added
    return sorted(merged, key=lambda change: change.step)


def resume(
    run: Path, given: Mapping[str, Any], replay: bool | None = None, verbose: Any = "auto"
) -> int:
    """Returns the exit status. No file is written until every change has been accepted."""
    _read(run, given)  # So that no lock is left in a folder that is not a run.
    with lock_folder(run):
        before, plan = _read(run, given)
        exported = (run / runs.RESULT).exists() or (run / "savedmodel").exists()
        if exported and not checkpoints_in(run / "checkpoints"):
            raise NotFoundError(
                f"The checkpoints of {run} are gone, and starting again would overwrite its "
                "results. Restore them, or start another run with: tfagents-lite train --config "
                f"{runs.quoted(run / runs.SETTINGS)}"
            )
        agent, known = changed_agent(run, before, plan, given, replay)
        with agent:
            plan = runs.as_built(plan, agent)
            return _continue(run, before, plan, agent, known, given, replay, verbose)


def _continue(
    run: Path,
    before: Plan,
    plan: Plan,
    agent: Any,
    known: int | None,
    given: Mapping[str, Any],
    replay: bool | None,
    verbose: Any,
) -> int:
    new, step = _new_changes(before, plan, agent, known), agent.timeline_step
    if known is not None and "replay_capacity" in plan.settings:
        other_env = agent.steps and any(change.setting in _TASK for change in new)
        if replay is False or (other_env and not len(agent.experience.buffer)):
            new.append(Change(step, "replay", "kept", "dropped"))
    dataset = None
    if plan.data and runs.steps_left(plan, agent):
        dataset = runs.dataset_of(plan)
        if data_has_changed(run, plan.data, agent.acting_on(dataset)[0].fingerprint):
            if "data" not in given:
                raise DataError(
                    f"{plan.data} has changed since this run last trained on it. Restore it, or "
                    f"go on with the new data by adding --data {shlex.quote(plan.data)}"
                )
            new.append(Change(step, "data", "its earlier rows", f"the {len(dataset)} rows it has"))
    names, complete = {change.setting for change in new}, (run / runs.RESULT).exists()
    if names_code(plan.env) and len(agent.setting_changes) == known:
        names.discard("env")  # The same class, by another path.
    if plan.steps < step and (
        "steps" in names or plan.steps < agent.requested_steps + agent.offline_updates
    ):
        _require_effect(names - {"steps"}, plan, agent, True)
        print(
            f"{run} is at step {step:,}, already past {plan.steps:,}, so nothing was "
            "changed. Steps count from the run's start: give a larger total with --steps."
        )
        return 0
    _require_effect(names, plan, agent, complete)
    changes, idle = _all_changes(run, agent, new), complete and not runs.steps_left(plan, agent)

    def record() -> None:
        # In this order, the next resume takes whatever a kill left undone for an edit.
        if not idle:
            with storage_errors(run):
                (run / runs.RESULT).unlink(missing_ok=True)
        if new or differences(runs.read_plan(run), plan):
            runs.write_plan(plan, run / runs.SETTINGS)
        if known is not None and (len(agent.setting_changes) > known or replay is False):
            agent.save(run / "checkpoints" / checkpoint_name(step))
        if changes != read_changes(run):
            write_changes(run, changes)
        if new:
            runs.write_plan(plan, run / runs.APPLIED)
        for change in new:
            print(change)

    if idle:
        if names:
            record()
        print(f"{run} is complete at step {step:,}. To train on, give a larger --steps.")
        return 0
    if known is None:
        # TensorBoard would show the abandoned start as a second run.
        with storage_errors(run):
            for events in run.glob("events.out.tfevents.*.tfagents_lite*"):
                events.unlink()
        print(f"{run} has no checkpoint yet, so it starts again from step 0.")
    elif runs.steps_left(plan, agent):
        print(f"Resuming {run} at step {step:,} of {plan.steps:,}.")
    else:
        print(f"{run} has done its training, at step {step:,}. The export is left to do.")
    return runs.carry_out(plan, agent, run, verbose, record, dataset)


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


def _edits(plan: Plan, given: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """The arguments for `tfl.load`: what `--set` names, and what differs from the checkpoint."""
    settings = runs.check_settings(plan)
    stored = readable(upgrade.settings(manifest.settings, type(settings).model_fields))
    values = {name: getattr(settings, name) for name in plan.settings}
    edits = {
        name: value
        for name, value in values.items()
        if name != "env_kwargs" and (name in given or for_people(value) != stored.get(name))
    }
    encoded = {"env_kwargs": manifest.settings.get("env_kwargs", {})}
    kwargs = decode_settings(encoded, {})["env_kwargs"]
    wanted = plan.settings["env_kwargs"] = upgrade.recorded_env_kwargs(settings.env_kwargs, kwargs)
    # As JSON, in which a date differs from its text, true from 1, and nan not from itself.
    if len({json.dumps(to_json(x), sort_keys=True) for x in (wanted, kwargs)}) > 1:
        edits["env_kwargs"] = wanted
    return edits if plan.seed in (None, manifest.seed) else edits | {"seed": plan.seed}


def _load_edited(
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


def _with_edited_lines(error: Error, before: Plan, plan: Plan) -> Error:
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
        return _load_edited(run, plan, given, replay)
    except Error as error:
        raise _with_edited_lines(error, before, plan) from None
