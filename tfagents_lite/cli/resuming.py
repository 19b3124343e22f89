"""Continuing a run with what arguments, or edits of its settings file, have changed."""

import contextlib
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tfagents_lite as tfl
from tfagents_lite.agent.agent import Agent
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
from tfagents_lite.cli.names import data_has_changed, imports_code
from tfagents_lite.cli.plan import RUN_KEYS, Plan, showable, storable, stretched
from tfagents_lite.cli.run_files import Change, read_changes, write_changes
from tfagents_lite.cli.settings_file import TABLES, SettingsFile
from tfagents_lite.cli.tables import COLUMN_KEYS
from tfagents_lite.envs.maker import canonical_id
from tfagents_lite.envs.wrappers import ENV_SETTINGS
from tfagents_lite.errors import DataError, Error, NotFoundError, SettingsError
from tfagents_lite.experience.replay import Replay
from tfagents_lite.files import lock_folder, storage_errors
from tfagents_lite.spaces.task import Task

# These do not change the result, so a finished run accepts them too.
_EXECUTION_SETTINGS = {
    "workers",
    "worker_timeout",
    "subprocess",
    "device",
    "jit_compile",
    "run_eagerly",
}
# These decide when a run ends and how its result is scored.
_ENDING_SETTINGS = {"steps", "stop_at", "eval_episodes"}
# A change of these drops the replay, unless `--replay` is given.
_TASK_SETTINGS = {"env", *ENV_SETTINGS}
# Only `changes.csv` records these. A checkpoint knows an env only by its id or class.
_NOT_IN_CHECKPOINT = [*(name for name in RUN_KEYS if name not in ("agent", "seed")), "replay"]


class Resumed(NamedTuple):
    """A run that is about to go on."""

    agent: Agent
    before: Plan
    """The plan that it last trained with."""
    plan: Plan
    stored_changes: int | None
    """How many of the agent's `setting_changes` its checkpoint had. None if it has none yet."""


def _require_effect(names: set[str], plan: Plan, agent: Agent, complete: bool) -> None:
    """Refuse changes that no training would follow."""
    idle = sorted(names - _EXECUTION_SETTINGS - (set() if complete else _ENDING_SETTINGS))
    if idle and not runs.steps_left(plan, agent):
        way = (
            f"has no steps left at step {agent.timeline_step:,}. Add --steps with a larger total"
            if agent.timeline_step >= plan.steps
            else f"has reached its stop_at of {plan.stop_at:g}. Raise it, or --set stop_at=none"
        )
        raise SettingsError(f"A change of {', '.join(idle)} would have no effect: the run {way}.")


def _read(run: Path, given: Mapping[str, Any]) -> tuple[Plan, Plan]:
    """The plan that the run last trained with, and the plan as it is now."""
    plan = runs.read_plan(run, **given)
    if not SettingsFile(run / runs.SETTINGS).is_record:
        raise NotFoundError(
            f"{run} is not a run: train did not write its {runs.SETTINGS}, which has no "
            f"format_version. Start one with: tfagents-lite train --config "
            f"{runs.quoted(run / runs.SETTINGS)}"
        )
    if upgrade.lacks_env_kwargs(plan.settings):
        raise SettingsError(
            f"{plan.sources.get('env_kwargs', run)}: this run's env_kwargs were not recorded. "
            "Give them again, each with --set env_kwargs.NAME=VALUE."
        )
    if "env" in plan.sources and imports_code(plan.env):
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


def _new_changes(resumed: Resumed) -> list[Change]:
    agent, before, plan, stored = resumed
    changes = [] if stored is None else list(map(Change.of, agent.setting_changes[stored:]))
    noted = {change.setting for change in changes}
    for name, values in differences(before, plan).items():
        if name not in noted and (name in _NOT_IN_CHECKPOINT or stored is None):
            old, new = (
                for_people(showable(name, value, env))
                for value, env in zip(values, (before.env, plan.env), strict=True)
            )
            entry = {"step": agent.timeline_step, "setting": name, "before": old, "after": new}
            changes.append(Change.of(entry))
    return changes


def _all_changes(run: Path, agent: Agent, new: list[Change]) -> list[Change]:
    """For settings the checkpoint's list wins over `changes.csv`, which a kill may leave ahead."""
    kept = [
        change._replace(step=min(change.step, agent.timeline_step))
        for change in read_changes(run)
        if change.setting in _NOT_IN_CHECKPOINT or change.step == 0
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
        _require_same_agent(plan, before.agent)
        try:
            agent, stored_changes = _load_edited(run, plan, given, replay)
        except Error as error:
            raise _with_edited_lines(error, before, plan) from None
        with agent:
            resumed = Resumed(agent, before, runs.as_built(plan, agent), stored_changes)
            return _continue(run, resumed, given, replay, verbose)


def _continue(
    run: Path, resumed: Resumed, given: Mapping[str, Any], replay: bool | None, verbose: Any
) -> int:
    agent, _, plan, stored = resumed
    new, step = _new_changes(resumed), agent.timeline_step
    if stored is not None and isinstance(agent.experience, Replay):
        other_env = agent.steps and any(change.setting in _TASK_SETTINGS for change in new)
        if replay is False or (other_env and not len(agent.experience.buffer)):
            new.append(Change(step, "replay", "kept", "dropped"))
    dataset = runs.dataset_of(plan) if runs.steps_left(plan, agent) else None
    fingerprint = agent.acting_on(dataset)[0].fingerprint if dataset else ""
    # Other columns give other rows, and are listed as a change of their own.
    same_columns = not any(change.setting in COLUMN_KEYS for change in new)
    if plan.data and dataset and same_columns and data_has_changed(run, plan.data, fingerprint):
        if "data" not in given:
            raise DataError(
                f"{plan.data} has changed since this run last trained on it. Restore it, or "
                f"go on with the new data by adding --data {shlex.quote(plan.data)}"
            )
        new.append(Change(step, "data", "its earlier rows", f"the {len(dataset)} rows it has"))
    names, complete = {change.setting for change in new}, (run / runs.RESULT).exists()
    if imports_code(plan.env) and len(agent.setting_changes) == stored:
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
        # The order matters: after a kill, the next resume sees any missing step as an edit.
        if not idle:
            with storage_errors(run):
                (run / runs.RESULT).unlink(missing_ok=True)
        if new or differences(runs.read_plan(run), plan):
            runs.write_plan(plan, run / runs.SETTINGS)
        if stored is not None and (len(agent.setting_changes) > stored or replay is False):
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
    if stored is None:
        # TensorBoard would show the abandoned start as a second run.
        with storage_errors(run):
            for events in run.glob("events.out.tfevents.*.tfagents_lite*"):
                events.unlink()
        print(f"{run} has no checkpoint yet, so it starts again from step 0.")
    elif runs.steps_left(plan, agent):
        print(f"Resuming {run} at step {step:,} of {plan.steps:,}.")
    else:
        print(f"{run} has done its training, at step {step:,}. The export is left to do.")
    return runs.train_and_export(plan, agent, run, verbose, record, dataset)


def _newest_manifest(run: Path) -> Manifest | None:
    """The manifest of the checkpoint that `tfl.load` will take."""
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
    # Compared as JSON, so that true differs from 1, a date from its text, and nan equals nan.
    if len({json.dumps(to_json(x), sort_keys=True) for x in (wanted, kwargs)}) > 1:
        edits["env_kwargs"] = wanted
    return edits if plan.seed in (None, manifest.seed) else edits | {"seed": plan.seed}


def _load_edited(
    run: Path, plan: Plan, given: Mapping[str, Any], replay: bool | None
) -> tuple[Agent, int | None]:
    """The agent with the edits made, and its `Resumed.stored_changes`."""
    manifest = _newest_manifest(run)
    if manifest is None:
        return runs.new_agent(plan), None
    _require_same_agent(plan, manifest.agent.rpartition(">")[2])
    edits = _edits(plan, given, manifest)
    env = runs.prepare(plan, Task.rebuild(upgrade.task(manifest.task)))
    if "wrappers" in edits:  # Now with their code.
        edits["wrappers"] = plan.settings["wrappers"]
    if replay is not None and isinstance(env, str) and canonical_id(env) == manifest.env_id:
        env = None  # `load` takes an env that comes with `replay` for another one.
    agent = tfl.load(run, env, replay=replay, **edits)
    wanted = {name: edits[name] for name in TABLES if edits.get(name)}
    if any(getattr(agent.settings, name).keys() != table.keys() for name, table in wanted.items()):
        # The user deleted all but the secrets, and `load` has merged the stored entries back in.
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
