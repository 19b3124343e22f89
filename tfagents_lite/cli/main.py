"""The commands and their arguments. TensorFlow is imported only once one of them runs."""

import io
import json
import shlex
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import tfagents_lite
from tfagents_lite.agent.presets import AGENTS, find, presets_of
from tfagents_lite.cli import program_cache, tables
from tfagents_lite.cli.process import prepare_process
from tfagents_lite.cli.settings_file import (
    SETTINGS,
    TABLES,
    SettingsFile,
    parse_assignments,
    run_of,
)
from tfagents_lite.errors import Error, SettingsError, import_extra
from tfagents_lite.values import printable

if TYPE_CHECKING:
    from tfagents_lite.cli.plan import Plan

app = typer.Typer(
    help="Train reinforcement-learning agents, watch them, and export them for TF Serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_ENV_HELP = "A Gymnasium id, a twin such as tf/CartPole-v1, package.module:Name or file.py:Name."


def _count(text: str) -> Any:
    return Option(metavar="N", help=text)


def _column(text: str, metavar: str = "COLUMN") -> Any:
    return Option(metavar=metavar, help=text)


AgentName = Annotated[str | None, Argument(help=f"One of {', '.join(AGENTS)}.")]
Env = Annotated[str, Argument(help=_ENV_HELP)]
OptionalEnv = Annotated[str | None, Argument(help=_ENV_HELP)]
Run = Annotated[Path, Argument(help="A folder that train wrote.")]
Source = Annotated[str, Argument(help="An export, a run, a checkpoint or a TF Serving URL.")]
Steps = Annotated[str | None, _count("How many steps in all, such as 50k.")]
Seed = Annotated[str | None, _count("Makes the result repeatable.")]
MaxSteps = Annotated[str | None, _count("Cut each episode here.")]
Episodes = Annotated[str, _count("How many episodes to play.")]
Sets = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change a setting.")]
EnvSets = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="env_kwargs.NAME=VALUE",
        help="An argument for the env, or one of reset_options.",
    ),
]
ConfigFile = Annotated[Path | None, Option(metavar="FILE.toml", help="Read settings from a file.")]
UsePreset = Annotated[bool, Option(help="Start from the env's tuned settings, if it has some.")]
Wrappers = Annotated[
    list[str] | None,
    Option(
        "--wrapper", metavar="NAME(ARG=VALUE)", help="One of Gymnasium's wrappers, or module:Name."
    ),
]
Sample = Annotated[bool, Option("--sample", help="Sample the actions of a stochastic policy.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="By default, a new folder in runs/.")]
Observation = Annotated[
    list[str] | None, _column('The columns that the policy sees: age,"spent, net".', "COLUMNS")
]
Action = Annotated[list[str] | None, _column("What was done.", "COLUMNS")]
Reward = Annotated[str | None, _column("What that earned.")]
Episode = Annotated[str | None, _column("Shared by an episode's rows. Without it, each is one.")]
Time = Annotated[str | None, _column("Orders the rows.")]
Terminated = Annotated[str | None, _column("Marks an episode's end.")]
Probability = Annotated[str | None, _column("The logging policy's probability of its action.")]
Categories = Annotated[list[str] | None, _column("Numbers that are only codes.", "COLUMNS")]
ActionSpace = Annotated[str | None, _column("Of each action: Discrete(4) or Box(0,9).", "SPACE")]
Decimal = Annotated[str | None, _column("The table's decimal mark, if in doubt.", ".|,")]
TimeFormat = Annotated[str | None, _column("Such as %d/%m/%Y, if in doubt.", "FORMAT")]


def _version(wanted: bool) -> None:
    if wanted:
        print(tfagents_lite.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    """Train reinforcement-learning agents, watch them, and export them for TF Serving."""


def _given(sets: list[str] | None, **flags: Any) -> dict[str, Any]:
    given = parse_assignments(sets or [])
    flags = {name: value for name, value in flags.items() if value is not None}
    if twice := given.keys() & flags.keys():
        raise SettingsError(f"{twice.pop()} is given twice, once with --set.")
    return given | flags


def _plan(config: Path | None, sets: list[str] | None, preset: bool, **flags: Any) -> "Plan":
    from tfagents_lite.cli.plan import Plan

    return Plan.gather(SettingsFile(config) if config else None, _given(sets, **flags), preset)


def _columns(arguments: dict[str, Any]) -> dict[str, Any]:
    """The column options among a command's arguments. Those for several names may be repeated."""
    given = {key: arguments[key] for key in tables.COLUMN_KEYS if arguments[key] not in (None, [])}
    for key in given.keys() & tables.NAME_LISTS:
        given[key] = [name for text in given[key] for name in tables.column_names(text)]
    return given


def _env_settings(sets: list[str] | None, *more: str) -> dict[str, Any]:
    given = parse_assignments(sets or [])
    malformed = any(not isinstance(given.get(name, {}), dict) for name in TABLES)
    if malformed or given.keys() - {*TABLES, *more}:
        names = ["env_kwargs.NAME=VALUE", "reset_options.NAME=VALUE", *more]
        raise SettingsError(f"Here --set takes only {' and '.join(names)}.")
    return given


@app.command()
def train(
    agent: AgentName = None,
    env: OptionalEnv = None,
    steps: Steps = None,
    seed: Seed = None,
    out: Out = None,
    config: ConfigFile = None,
    sets: Sets = None,
    preset: UsePreset = True,
    eval_every: Annotated[str | None, _count("Steps between evaluations.")] = None,
    eval_episodes: Annotated[
        str | None, _count("Episodes in each: 20, or 100 with cost_limit.")
    ] = None,
    checkpoint_every: Annotated[str | None, _count("Steps between checkpoints.")] = None,
    stop_at: Annotated[str | None, Option(metavar="RETURN", help="Stop at this score.")] = None,
    video: Annotated[bool | None, Option(help="Record episodes as GIFs.")] = None,
    info_key: Annotated[list[str] | None, Option(metavar="KEY", help="Log a key of info.")] = None,
    wrappers: Wrappers = None,
    sample: Annotated[bool | None, Option(help="Sample actions in evaluations.")] = None,
    best_by: Annotated[str | None, Option(help="return, success, length or return_std.")] = None,
    data: Annotated[
        str | None,
        Option(metavar="FILE|ID", help="Learn from a table or a dataset; --steps counts updates."),
    ] = None,
    imitate: Annotated[bool | None, Option(help="Clone the actions of --data.")] = None,
    observation: Observation = None,
    action: Action = None,
    reward: Reward = None,
    episode: Episode = None,
    time: Time = None,
    terminated: Terminated = None,
    probability: Probability = None,
    categories: Categories = None,
    action_space: ActionSpace = None,
    decimal: Decimal = None,
    time_format: TimeFormat = None,
    hold_out: Annotated[
        str | None, Option(metavar="SHARE", help="Episodes to judge on; 0.2 of a table by default.")
    ] = None,
    hold_out_by: Annotated[
        str | None, Option(metavar="random|time", help="With time, the latest are held out.")
    ] = None,
) -> None:
    """Train an agent, and export its best policy."""
    for key in (key for key in info_key or () if "," in key):
        one = shlex.quote(f"info_keys={json.dumps([key])}")
        raise SettingsError(
            f"--info-key {key} could be one key or several. Repeat the flag for several, or "
            f"write --set {one} for one."
        )
    plan = _plan(
        config,
        sets,
        preset,
        agent=agent,
        env=env,
        steps=steps,
        seed=seed,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        checkpoint_every=checkpoint_every,
        stop_at=stop_at,
        video=video,
        info_keys=info_key or None,
        wrappers=wrappers or None,
        sample=sample,
        best_by=best_by,
        data=data,
        imitate=imitate,
        hold_out=hold_out,
        hold_out_by=hold_out_by,
        **_columns(locals()),
    )
    prepare_process()
    from tfagents_lite.cli import runs

    raise typer.Exit(runs.train(plan, out))


@app.command()
def resume(
    run: Run,
    env: Annotated[
        str | None, Option(help="Another env to go on in. Your own must be named again.")
    ] = None,
    steps: Steps = None,
    sets: Sets = None,
    replay: Annotated[
        bool | None, Option(help="Keep the stored replay. By default another env drops it.")
    ] = None,
    wrappers: Wrappers = None,
    data: Annotated[
        str | None, Option(metavar="FILE|ID", help="Go on with other or changed data.")
    ] = None,
) -> None:
    """Continue a run from its newest checkpoint, with any changes."""
    given = _given(sets, env=env, steps=steps, wrappers=wrappers or None, data=data)
    prepare_process()
    from tfagents_lite.cli import resuming

    raise typer.Exit(resuming.resume(run, given, replay))


@app.command()
def evaluate(
    source: Source,
    env: Env,
    episodes: Episodes = "100",
    seed: Seed = None,
    max_steps: MaxSteps = None,
    sets: EnvSets = None,
    wrappers: Wrappers = None,
    sample: Sample = False,
    opponent: Annotated[
        str | None,
        Option(metavar="SOURCE", help="In a PettingZoo env: random, or another policy to play."),
    ] = None,
) -> None:
    """Score a policy on fresh episodes."""
    given = _env_settings(sets)
    prepare_process()
    from tfagents_lite.cli import viewing

    env_options = viewing.env_options_of(env, given, wrappers)
    viewing.evaluate(
        source, env_options, opponent, episodes, seed, max_steps, False if sample else None
    )


@app.command()
def estimate(
    source: Source,
    data: Annotated[str, Option(metavar="FILE|ID", help="A table or a dataset to judge it on.")],
    gamma: Annotated[float | None, Option(help="The discount; by default the agent's.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Draw a .png, .svg or .pdf.")] = None,
    max_unsupported: Annotated[
        float | None, Option(metavar="SHARE", help="Of rows where the log may lack its action.")
    ] = None,
    observation: Observation = None,
    action: Action = None,
    reward: Reward = None,
    episode: Episode = None,
    time: Time = None,
    terminated: Terminated = None,
    probability: Probability = None,
    categories: Categories = None,
    action_space: ActionSpace = None,
    decimal: Decimal = None,
    time_format: TimeFormat = None,
) -> None:
    """Judge from a log whether a policy beats the one that made it.

    A run knows its table's columns. Options replace them, and an empty one drops a column.
    """
    columns, data = _columns(locals()), data.strip()
    if tables.is_table(data) and (run := run_of(source)):
        from tfagents_lite.cli.plan import Plan

        columns = Plan.gather(SettingsFile(run / SETTINGS), {}, False).columns | columns
    columns = {key: value for key, value in columns.items() if value}
    tables.require_columns(data, columns)
    prepare_process()
    from tfagents_lite.cli import viewing

    viewing.estimate(source, data, columns, out, gamma=gamma, max_unsupported=max_unsupported)


@app.command()
def play(
    source: Source,
    env: Env,
    out: Annotated[Path | None, Option(metavar="FILE", help="Record to a .gif or .mp4.")] = None,
    episodes: Episodes = "1",
    seed: Seed = None,
    max_steps: MaxSteps = None,
    sets: EnvSets = None,
    wrappers: Wrappers = None,
    sample: Sample = False,
) -> None:
    """Watch a policy in a window, or record it."""
    given = _env_settings(sets)
    prepare_process()
    from tfagents_lite.cli import viewing

    env_options = viewing.env_options_of(env, given, wrappers)
    viewing.play(source, env_options, out, episodes, seed, max_steps, False if sample else None)


@app.command()
def record(
    source: Annotated[str, Argument(help="As for evaluate, or random.")],
    env: Env,
    out: Annotated[str, Option(metavar="FILE.npz|ID", help="A new file, or a new Minari id.")],
    episodes: Episodes = "100",
    epsilon: Annotated[float, Option(help="The share of steps with a random action.")] = 0.0,
    seed: Seed = None,
    max_steps: MaxSteps = None,
    sets: EnvSets = None,
    wrappers: Wrappers = None,
    sample: Sample = False,
) -> None:
    """Play a policy, and store its steps for train --data."""
    given = _env_settings(sets)
    prepare_process()
    from tfagents_lite.cli import viewing

    options = {"episodes": episodes, "seed": seed, "max_steps": max_steps, "epsilon": epsilon}
    env_options = viewing.env_options_of(env, given, wrappers)
    viewing.record(source, env_options, out.strip(), deterministic=not sample, **options)


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run, or a checkpoint.")],
    base: Annotated[Path, Argument(help="The folder that TF Serving watches.")],
    format: Annotated[str, Option(help="savedmodel, onnx or litert.")] = "savedmodel",
    keep: Annotated[str | None, _count("Remove all but this many versions.")] = None,
    last: Annotated[bool, Option("--last", help="Take the latest policy, not the best.")] = False,
) -> None:
    """Publish a run's best policy as the next version."""
    prepare_process()
    from tfagents_lite.cli import viewing

    viewing.export(run, base, format, keep, last)


@app.command()
def plot(
    runs: Annotated[list[Path], Argument(help="Runs, or folders of runs.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .png, .svg or .pdf; by default a new one.")
    ] = None,
) -> None:
    """Draw learning curves, with a band across seeds."""
    prepare_process()
    from tfagents_lite.cli import viewing

    viewing.plot_runs(runs, out)


@app.command()
def check_env(
    env: Env,
    steps: Annotated[str, _count("How many steps to try.")] = "1000",
    sets: EnvSets = None,
    wrappers: Wrappers = None,
) -> None:
    """Try an env with random actions, and name any field at fault."""
    given = _env_settings(sets, "observation_keys")
    prepare_process()
    from tfagents_lite.cli.names import resolve_env, resolve_wrappers
    from tfagents_lite.values import whole_number

    settings = tfagents_lite.Agent.Settings.read("check-env", given)
    given = {name: getattr(settings, name) for name in given}
    given["wrappers"] = resolve_wrappers(wrappers, trusted=True)
    print(tfagents_lite.check_env(resolve_env(env), whole_number("steps", steps), **given))


@app.command()
def presets(agent: AgentName = None, env: OptionalEnv = None) -> None:
    """List the tuned settings, or print one set as a settings file."""
    import tomli_w

    from tfagents_lite.cli.plan import agent_name

    names = AGENTS if agent is None else [agent_name(agent)]
    if env is None:
        for preset in (preset for name in names for preset in presets_of(name)):
            print(f"{preset.agent:<5} {preset.env_id:<26} {preset.steps:>10,} steps")
        if agent is not None and not presets_of(names[0]):
            print(f"{names[0]} has no presets, and starts from its defaults.")
    else:
        preset = find(names, env)
        run = {"agent": preset.agent, "env": preset.env_id, **preset.run}
        print(tomli_w.dumps({**run, "settings": dict(preset.settings)}), end="")


@app.command()
def sweep(
    agent: AgentName = None,
    env: OptionalEnv = None,
    seeds: Annotated[str, Option(help="A list or a range, such as 0,1,5 or 0-4.")] = "0-2",
    grid: Annotated[
        list[str] | None, Option(metavar="NAME=A,B", help="Try each value of a setting.")
    ] = None,
    steps: Steps = None,
    jobs: Annotated[str | None, _count("Runs at a time; by default one per core.")] = None,
    ray: Annotated[bool, Option("--ray", help="Do the runs on Ray.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Give it again to continue.")] = None,
    config: ConfigFile = None,
    sets: Sets = None,
    preset: UsePreset = True,
    wrappers: Wrappers = None,
) -> None:
    """Train several seeds and a grid of settings, and compare them."""
    from tfagents_lite.values import whole_number

    slots = None if jobs is None else whole_number("jobs", jobs)
    plan = _plan(config, sets, preset, agent=agent, env=env, steps=steps, wrappers=wrappers or None)
    if plan.seed is not None and "seed" not in plan.sources:
        raise SettingsError("A sweep takes its seeds from --seeds, not from --set seed.")
    if plan.columns:
        raise SettingsError("A sweep compares scores in an env, so it takes no table. Use train.")
    if not plan.env:
        raise SettingsError("A sweep compares scores, so it needs an env beside the data.")
    prepare_process()
    from tfagents_lite.cli import sweeps

    raise typer.Exit(sweeps.sweep(plan, seeds, grid or [], out, slots, ray))


@app.command()
def tune(
    agent: AgentName = None,
    env: OptionalEnv = None,
    trials: Annotated[str, _count("How many settings to try in all.")] = "30",
    space: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUES", help="Search A,B,C or uniform(LOW,HIGH) or log(LOW,HIGH)."),
    ] = None,
    default_space: Annotated[bool, Option(help="Also search the agent's usual settings.")] = True,
    steps: Annotated[str | None, _count("Steps in each trial, such as 50k.")] = None,
    seed: Annotated[str | None, _count("Determines what is tried.")] = None,
    seeds: Annotated[str, Option(help="On which the winner is tested, such as 0-4.")] = "0-4",
    jobs: Annotated[str | None, _count("Trials at a time; by default one per core.")] = None,
    ray: Annotated[bool, Option("--ray", help="Run the trials on Ray.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Give it again to continue.")] = None,
    config: ConfigFile = None,
    sets: Sets = None,
    preset: UsePreset = True,
    wrappers: Wrappers = None,
) -> None:
    """Search for better settings with Optuna, and write them to best.toml."""
    from tfagents_lite.values import whole_number

    flags = {"agent": agent, "env": env, "steps": steps, "seed": seed, "wrappers": wrappers or None}
    plan, total = _plan(config, sets, preset, **flags), whole_number("trials", trials)
    slots = None if jobs is None else whole_number("jobs", jobs)
    import_extra("optuna", "Tuning", "tune")
    prepare_process()
    from tfagents_lite.cli.tuning import Options, tune

    options = Options(total, space or [], default_space, seeds, slots, ray)
    raise typer.Exit(tune(plan, options, out))


@app.command(hidden=True)
def trial(
    out: Path, worker: str, ticket: str, env: str, wrappers: Wrappers = None, sets: Sets = None
) -> None:
    """Run one trial of a search. `tune` starts this."""
    given = _given(sets, env=env, wrappers=wrappers or None)
    prepare_process()
    from tfagents_lite.cli import study

    study.run_trial(out, worker, ticket, given)


def _shown(message: str) -> str:
    """A message may quote a file, whose control characters must not reach the terminal."""
    return printable(message, keep="\n\t")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A narrow locale must not end a run.
    warnings.formatwarning = lambda message, *_, **__: _shown(f"Warning: {message}\n")
    try:
        app(prog_name="tfagents-lite")
    except Error as error:
        # The traceback of a worker, or of the user's own env, is part of the message.
        sys.exit(_shown(f"Error: {error}"))
    finally:
        program_cache.save()
