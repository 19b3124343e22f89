"""The commands that use a trained policy or a finished run."""

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import tfagents_lite as tfl
from tfagents_lite.agent.agent import Agent
from tfagents_lite.cli import estimates
from tfagents_lite.cli.names import (
    read_data,
    require_new_data,
    resolve_env,
    resolve_wrappers,
    write_data,
)
from tfagents_lite.cli.plan import Plan, merged_table, showable
from tfagents_lite.cli.process import has_display
from tfagents_lite.cli.run_files import read_changes, read_history
from tfagents_lite.cli.runs import check_settings, cost_text, outcomes_text, read_plan
from tfagents_lite.cli.settings_file import APPLIED, SETTINGS, TABLES, SettingsFile, run_of
from tfagents_lite.envs.maker import is_same_task
from tfagents_lite.envs.secrets import gaps, only_fills_gaps
from tfagents_lite.errors import SettingsError
from tfagents_lite.running import recording
from tfagents_lite.running.games.scoring import is_random
from tfagents_lite.running.playable import Playable
from tfagents_lite.running.reports import History, plot
from tfagents_lite.serving.card import env_kwargs_in, recipe_in
from tfagents_lite.serving.client import ExportedPolicy
from tfagents_lite.values import printable, read_seed, score_text, whole_number


def _open(source: str) -> Agent | ExportedPolicy:
    """An export, a server or a checkpoint."""
    path = Path(source)
    unfinished = (path / "checkpoints").is_dir() and not (path / "savedmodel").is_dir()
    model = path.suffix in (".onnx", ".tflite")
    saved = (path.is_file() and not model) or unfinished or any(path.glob("step-*.tfl"))
    opened = tfl.load(path) if saved and "://" not in source else tfl.load_policy(source)
    if isinstance(opened, tfl.Team):
        raise SettingsError(f"{source} holds a Team, which only tfl.load opens. Use its exports.")
    return cast(Agent | ExportedPolicy, opened)


def env_options_of(
    env: str, given: Mapping[str, Any], wrappers: Sequence[str] | None
) -> dict[str, Any]:
    """The arguments of `evaluator` and `recorder`."""
    return {
        "env": resolve_env(env),
        "env_kwargs": given.get("env_kwargs"),
        "options": given.get("reset_options"),
        "wrappers": resolve_wrappers(wrappers, trusted=True) if wrappers else None,
    }


def _with_run_text(source: str, policy: Playable, env_options: Mapping[str, Any]) -> dict[str, Any]:
    """Add the env's text arguments, which an export leaves out, from the run that it is in."""
    card, run = getattr(policy, "card", {}), run_of(source)
    if run is None or not card or not is_same_task(env_options["env"], card.get("env_maker")):
        return dict(env_options)
    recorded, filled = SettingsFile(run / APPLIED).values, dict(env_options)
    changed = {x.setting for x in read_changes(run) if x.step >= card["steps"]}
    for name, argument, trained in (
        ("env_kwargs", "env_kwargs", env_kwargs_in(card)),
        ("reset_options", "options", recipe_in(card).reset_options or {}),
    ):
        if gaps(trained) and name not in changed and isinstance(recorded.get(name), dict):
            given = env_options[argument] or {}
            if name == "env_kwargs" or not given or only_fills_gaps(trained, given):
                filled[argument] = merged_table(given, recorded[name])
    return filled


def evaluate(
    source: str, env_options: Mapping[str, Any], opponent: str | None, *arguments: Any
) -> None:
    named = opponent is None or is_random(opponent)
    with (
        _open(source) as policy,
        contextlib.nullcontext(opponent) if named else _open(str(opponent)) as rival,
        policy.evaluator(
            **_with_run_text(source, policy, env_options), opponent=rival
        ) as evaluator,
    ):
        score = evaluator.run(*arguments)
    figures = (score.mean_return, score.std_return, score.returns.min(), score.returns.max())
    mean, deviation, lowest, highest = map(score_text, figures)
    spread = f"episodes (standard deviation {deviation}, lowest {lowest}, highest {highest})"
    episodes = len(score.returns)
    print(
        f"Mean return {mean} over {episodes} {spread if episodes > 1 else 'episode'}."
        + ("" if score.success_rate is None else f" Success rate {score.success_rate:.1%}.")
        + cost_text(score)
        + outcomes_text(score, "random play" if named else str(opponent))
    )


def estimate(
    source: str, data: str, columns: Mapping[str, Any], out: Path | None, **options: Any
) -> None:
    with _open(source) as policy:
        # An export knows no settings, but the run that it lies in does.
        settings = dict(policy.settings) if isinstance(policy, Agent) else {}
        if not settings and (run := run_of(source)):
            settings = dict(check_settings(read_plan(run)))
        dataset = read_data(data, settings.get("observation_keys"), columns)
        if dataset.schema:
            print(printable(str(dataset), keep="\n"))
        found, _ = estimates.judge(policy, dataset, settings.get("gamma"), **options)
    if out is not None:
        found.plot(out)
        print(f"Wrote {out}")


def play(
    source: str,
    env_options: Mapping[str, Any],
    out: Path | None,
    episodes: Any,
    seed: Any,
    max_steps: Any,
    deterministic: bool | None,
) -> None:
    episodes = whole_number("episodes", episodes)
    seed = read_seed(seed)
    max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
    if out is None and not has_display():
        names = (Path(f"episode-{number}.gif") for number in itertools.count(1))
        out = next(name for name in names if not name.exists())
        print("There is no display, so this is recorded instead.")
    mode = "human" if out is None else "rgb_array"
    if out is not None:
        recording.require_video_name(out)
    with (
        _open(source) as policy,
        contextlib.closing(
            policy.recorder(**_with_run_text(source, policy, env_options), mode=mode)
        ) as recorder,
    ):
        frames = recorder.frames(episodes, seed, max_steps, deterministic)
        if out is None:
            collections.deque(frames, maxlen=0)
        else:
            recording.write_video(out, frames, recorder.fps)
            print(f"Wrote {out}")
    print("Returns: " + ", ".join(map(score_text, recorder.returns)))


def record(source: str, env_options: Mapping[str, Any], out: str, **options: Any) -> None:
    require_new_data(out)
    if source.strip().lower() != "random":
        with _open(source) as policy:
            dataset = policy.record(**_with_run_text(source, policy, env_options), **options)
    elif env_options["options"] or env_options["wrappers"] or not options.pop("deterministic"):
        raise SettingsError("Random actions take no reset_options, --wrapper or --sample.")
    else:
        dataset = tfl.record(
            None, env_options["env"], env_kwargs=env_options["env_kwargs"], **options
        )
    write_data(dataset, out)
    mean, episodes = score_text(dataset.returns().mean()), len(dataset.episodes)
    print(f"Wrote {out}: {len(dataset):,} steps in {episodes:,} episodes, mean return {mean}.")


def export(run: Path, base: Path, format: Any, keep: Any, last: bool) -> None:
    with tfl.load(run) as agent, contextlib.nullcontext() if last else agent.using_best():
        which = "latest" if last or agent.best is None else "best"
        print(f"Exported the {which} policy to {agent.export(base, format, keep)}")


def _compared(plan: Plan) -> dict[str, Any]:
    names = ("agent", "env", "data", "imitate", "sample", "hold_out", "hold_out_by")
    run = {name: getattr(plan, name) for name in names} | plan.columns
    settings = dict(plan.settings)
    for name in (name for name in TABLES if isinstance(settings.get(name), dict)):
        settings |= {f"{name}.{key}": value for key, value in settings.pop(name).items()}
    return run | settings


def plot_runs(runs: Sequence[Path], out: Path | None) -> None:
    """Runs that differ only in their seeds share a curve and a band."""
    found = [
        path.parent for run in runs for path in sorted(run.rglob(SETTINGS)) or [run / SETTINGS]
    ]
    found = list({run.resolve(): run for run in found}.values())  # Named twice is not two seeds.
    histories = [read_history(run) for run in found]
    plans = [read_plan(run) for run in found]
    groups: dict[str, list[History]] = {}
    labels: dict[tuple[str, str, str], str] = {}
    every = [_compared(plan) for plan in plans]
    for run, plan, mine, history in zip(found, plans, every, histories, strict=True):
        alike = [x for x in every if (x["agent"], x["env"]) == (plan.agent, plan.env)]
        varied = {k: v for k, v in mine.items() if any(x.get(k) != v for x in alike)}
        key = plan.agent, plan.env, repr(varied)
        if key not in labels:
            parts = (f"{k}={showable(k, v, plan.env)}" for k, v in varied.items())
            label = ", ".join([f"{plan.agent} on {plan.subject}", *parts])
            # Where only text differs, which is not shown, the folders tell the curves apart.
            hidden = any(showable(k, v, plan.env) != v for k, v in varied.items())
            labels[key] = f"{label} ({run})" if hidden or label in groups else label
        groups.setdefault(labels[key], []).append(history)
    if out is None:
        numbered = (Path(f"curves-{number}.png") for number in itertools.count(2))
        out = next(x for x in itertools.chain([Path("curves.png")], numbered) if not x.exists())
    plot(groups, out)
    print(f"Wrote {out}")
