"""A run's folder, from its first file to its export."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
import shlex
import signal
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.agent.agent import Agent
from tfagents_lite.agent.saving import versions
from tfagents_lite.checkpoints.settings import readable
from tfagents_lite.cli import estimates, program_cache
from tfagents_lite.cli.names import (
    absolute_name,
    imports_code,
    note_data_use,
    read_data,
    resolve_env,
    resolve_wrappers,
)
from tfagents_lite.cli.plan import Plan, require_secrets, unrecorded_flags
from tfagents_lite.cli.process import explain_missing_gpu, set_threads, threads_for
from tfagents_lite.cli.run_files import PROGRESS as PROGRESS
from tfagents_lite.cli.run_files import ProgressFile, read_changes, read_history
from tfagents_lite.cli.settings_file import APPLIED as APPLIED
from tfagents_lite.cli.settings_file import SETTINGS as SETTINGS
from tfagents_lite.cli.settings_file import TABLES, Patch, SettingsFile
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.errors import Error, NotFoundError, SettingsError, StorageError
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.files import PARTIAL, atomic_write, lock_folder
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.evaluation import Evaluation, clearly_over, excess_cost
from tfagents_lite.running.fit import default_epoch
from tfagents_lite.running.hooks import Callback, Stage
from tfagents_lite.running.jobs import job_threads
from tfagents_lite.running.reports import History, plot
from tfagents_lite.settings import AgentSettings
from tfagents_lite.spaces.task import Task
from tfagents_lite.values import printable, score_text

RESULT = "result.json"
_EVALUATIONS = 25
# In a job's process, the last run's agent. The next run restarts it, and so keeps its programs.
_last_agent: dict[Hashable, Agent] = {}


def read_plan(run: Path, /, **given: Any) -> Plan:
    if not (run / SETTINGS).is_file():
        raise NotFoundError(f"{run} is not a run: it has no {SETTINGS}.")
    config = SettingsFile(run / SETTINGS)
    for name in TABLES:
        if name in given and not isinstance(given[name], Patch):
            config.values.pop(name, None)
    return Plan.gather(config, given, use_preset=False, resuming=True)


def write_plan(plan: Plan, path: Path) -> None:
    plan.write(path, versions())


def as_built(plan: Plan, agent: Agent) -> Plan:
    """The plan with every setting spelled out, as the agent really has it."""
    settings = readable(agent.get_config()) | {
        name: getattr(agent.settings, name) for name in TABLES
    }
    name = plan.data and absolute_name(plan.data)
    return dataclasses.replace(plan, seed=agent.seed, settings=settings, data=name)


def quoted(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def resume_command(run: Path, plan: Plan) -> str:
    again = ["--env", plan.env] * imports_code(plan.env) + unrecorded_flags(
        plan.settings, shown=True
    )
    return " ".join(["tfagents-lite resume", quoted(run), *map(shlex.quote, again)])


def _agent_class(plan: Plan) -> type[Agent]:
    kind: type[Agent] = getattr(tfl, plan.agent)
    return kind


def check_settings(plan: Plan) -> AgentSettings:
    try:
        return _agent_class(plan).Settings.read(plan.agent, plan.settings)
    except SettingsError as error:
        raise plan.located(error) from None


def open_env(plan: Plan) -> tuple[Any, EnvMaker]:
    """The plan's env and a maker for it. This imports any code that the command line named."""
    check_settings(plan)
    require_secrets(plan.settings)
    if "wrappers" in plan.settings:
        trusted = "wrappers" not in plan.sources
        plan.settings["wrappers"] = resolve_wrappers(plan.settings["wrappers"], trusted)
    settings, env = check_settings(plan), resolve_env(plan.trusted_env())
    return env, EnvMaker(env, settings.env_kwargs, settings.env_recipe())


def dataset_of(plan: Plan) -> Dataset | None:
    if not plan.data:
        return None
    return read_data(plan.data, check_settings(plan).observation_keys, plan.columns)


def prepare(plan: Plan, task: Task | None = None) -> Any:
    """Check the settings and choose the threads, before TensorFlow starts. Returns any env.

    A plan without an env needs the `task` that it is going to learn.
    """
    env = None
    if plan.env:
        env, maker = open_env(plan)
        with contextlib.closing(maker):
            task = maker.task(1)
    assert task is not None
    settings, images = check_settings(plan), any(field.image_axes for field in task.inputs)
    threads = threads_for(settings.hidden_units, settings.rows_per_update(), images)
    set_threads(threads or job_threads())
    program_cache.load(plan.agent, plan.subject)
    if settings.device is None:
        explain_missing_gpu()
    return env


def new_agent(plan: Plan, dataset: Dataset | None = None) -> Agent:
    """A plan without an env gets its spaces from its data, which is read unless it is given."""
    if plan.env:
        env, kind = prepare(plan), (plan.agent, plan.env, frozenset(plan.settings))
        if (agent := _last_agent.pop(kind, None)) is not None and plan.seed is not None:
            agent.restart(seed=plan.seed, **plan.settings)
        else:
            _last_agent.clear()
            agent = _agent_class(plan)(env, seed=plan.seed, **plan.settings)
        if job_threads():
            _last_agent[kind] = agent
        return agent
    dataset = dataset or dataset_of(plan)
    assert dataset is not None
    prepare(plan, dataset.task())
    return _agent_class(plan)(dataset, seed=plan.seed, **plan.settings)


def _fit_method(plan: Plan, agent: Agent, dataset: Dataset | None) -> Callable[..., History]:
    if dataset is None:
        return agent.fit
    return functools.partial(agent.imitate if plan.imitate else agent.fit_offline, dataset)


def _require_unused(out: Path) -> None:
    if out.is_file():
        raise StorageError(f"{out} is a file. Give --out a new folder.")
    if out.is_dir() and any(not p.name.startswith((".lock", PARTIAL)) for p in out.iterdir()):
        try:
            hint = f"Continue it with: {resume_command(out, read_plan(out))}"
        except Error:
            hint = "Choose another --out."
        raise StorageError(f"{out} is not empty, and train never overwrites. {hint}")


def new_folder(plan: Plan, kind: str = "") -> Path:
    env = re.sub(r"[^a-z0-9]+", "-", plan.subject.rpartition(":")[2].lower()).strip("-")
    for number in itertools.count(1):
        out = Path("runs") / f"{kind}{plan.agent.lower()}-{env}-{number}"
        try:
            out.parent.mkdir(exist_ok=True)
            out.mkdir()
        except FileExistsError:
            pass
        except OSError as error:
            raise StorageError(
                f"Cannot make the folder {out}: {error.strerror}. Choose another with --out."
            ) from None
        else:
            return out
        if not out.parent.is_dir():
            break
    raise StorageError("Cannot make the folder runs. Choose one with --out.")


def require_scorable(plan: Plan, agent: Agent) -> None:
    if plan.env:
        agent.evaluator().close()  # Fails now if the env cannot be copied.
    if plan.sample and not agent.policy.head.stochastic:
        raise SettingsError(f"{plan.agent}'s policy is deterministic, so it cannot --sample.")


def train(plan: Plan, out: Path | None, verbose: Any = "auto") -> int:
    """Returns the exit status."""
    if out is not None:
        _require_unused(out)
    dataset = dataset_of(plan)
    if dataset and dataset.schema:
        print(printable(str(dataset), keep="\n"))
    with new_agent(plan, dataset) as agent:
        require_scorable(plan, agent)
        if dataset:
            # Fails now if the data is unfit.
            _fit_method(plan, agent, estimates.split(plan, dataset)[0])(0, verbose=0)
        out = out or new_folder(plan)
        with lock_folder(out):
            _require_unused(out)
            source = f"the preset for {plan.env}" if plan.preset else "no preset"
            print(f"Using {source}. The run is in {out}.")
            for name in sorted(plan.unstretched):
                print(f"{name} is stretched to the run's length: {plan.settings[name]}.")
            epoch = default_epoch(plan.steps)
            every = plan.eval_every or epoch * max(1, round(plan.steps / _EVALUATIONS / epoch))
            plan = dataclasses.replace(
                as_built(plan, agent), eval_every=every if plan.env else None
            )
            write_plan(plan, out / SETTINGS)
            write_plan(plan, out / APPLIED)
            return train_and_export(plan, agent, out, verbose, dataset=dataset)


def steps_left(plan: Plan, agent: Agent) -> int:
    best = agent.best
    allowed = best is not None and not excess_cost(best.mean_cost, agent.cost_limit)
    reached = allowed and best and plan.stop_at is not None and best.mean_return >= plan.stop_at
    if reached or agent.timeline_step >= plan.steps:
        return 0
    done = agent.timeline_step if plan.data else agent.requested_steps + agent.offline_updates
    return int(plan.steps - done)


class _OnStart(Callback):
    """Calls `action` after every other callback has accepted the run in `on_train_begin`."""

    stage = Stage.LAST

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def on_train_begin(self, logs: Any = None) -> None:
        self._action()


def train_and_export(
    plan: Plan,
    agent: Agent,
    run: Path,
    verbose: Any,
    accepted: Callable[[], None] = lambda: None,
    dataset: Dataset | None = None,
) -> int:
    """Train for the steps that are left, if any, then score and export. Returns the exit status."""
    signals, steps = Signals(agent), steps_left(plan, agent)
    dataset = dataset or dataset_of(plan)
    training, held_out = estimates.split(plan, dataset) if dataset else (None, None)
    scoring: dict[str, Any] = {"deterministic": plan.deterministic, "monitor": plan.best_by}

    def begin() -> None:
        accepted()
        estimates.remove(run)
        if training and held_out and steps:
            which = "the latest" if plan.hold_out_by == "time" else "random"
            print(
                f"Training on {len(training):,} steps, and holding out {len(held_out):,} in "
                f"{which} episodes."
            )
        if plan.data and dataset and steps:
            note_data_use(run, plan.data, agent.acting_on(dataset)[0].fingerprint)

    callbacks = [
        signals,
        ProgressFile(run),
        *(
            [tfl.callbacks.Evaluate(every=plan.eval_every, episodes=plan.eval_episodes, **scoring)]
            if plan.env
            else []
        ),
        tfl.callbacks.TensorBoard(run, plan.info_keys),
        tfl.callbacks.Checkpoint(run / "checkpoints", plan.checkpoint_every),
        *([tfl.callbacks.Video(run / "videos")] if plan.video else []),
        *([] if plan.stop_at is None else [tfl.callbacks.StopAtReturn(plan.stop_at)]),
        _OnStart(begin),
    ]
    epoch = default_epoch(plan.steps, [plan.eval_every, plan.checkpoint_every])
    with signals.caught():
        # Also with no steps left, to make up for an evaluation that a signal cut short.
        _fit_method(plan, agent, training)(steps, callbacks, verbose if steps else 0, epoch)
        signals.saved()
        _finish(plan, agent, run, held_out, verbose)
    if signals.received:
        command = resume_command(run, plan)
        print(f"Stopped and saved at step {agent.timeline_step:,}. Continue with: {command}")
        return 128 + signals.received
    print(f"See its curves with: tensorboard --logdir {quoted(run)}")
    return 0


def _finish(plan: Plan, agent: Agent, run: Path, held_out: Dataset | None, verbose: Any) -> None:
    if plan.env:
        result = _export_best(plan, agent, run)
    else:
        result = {"mean_return": None, "steps": agent.timeline_step}
        print(f"Exported the last policy to {agent.export(run / 'savedmodel')}")
    if held_out:
        with agent.using_best():
            estimates.write(run, agent, held_out, verbose)
    if not plan.env:
        lead = "Judge it on other episodes" if held_out else "It was not scored. Judge it on a log"
        print(f"{lead} with: tfagents-lite estimate {quoted(run)} --data FILE")
    if (run / PROGRESS).is_file() and (history := read_history(run)).history:
        plot({f"{plan.agent} on {plan.subject}": [history]}, run / "curve.png")
    with atomic_write(run / RESULT) as file:
        file.write(json.dumps(result).encode())


def outcomes_text(score: Evaluation, opponent: str) -> str:
    """A sentence to append, if there was an opponent."""
    if score.outcomes is None:
        return ""
    shares = f"wins {score.wins:.1%}, draws {score.draws:.1%} and loses {score.losses:.1%}"
    return f" Against {printable(opponent)} it {shares}."


def cost_text(score: Evaluation) -> str:
    """A sentence to append, if the env has a cost."""
    return "" if score.mean_cost is None else f" Its mean cost is {score_text(score.mean_cost)}."


def _export_best(plan: Plan, agent: Agent, run: Path) -> dict[str, Any]:
    with agent.using_best():
        # New episodes, since the best of many scores is biased upwards.
        score = agent.evaluate(
            episodes=plan.eval_episodes,
            seed=derive_seed(agent.seed, "final"),
            deterministic=plan.deterministic,
        )
        version = agent.export(run / "savedmodel")
    steps = agent.best.steps if agent.best else agent.timeline_step
    mean, rate, episodes = score_text(score.mean_return), score.success_rate, plan.eval_episodes
    spread = f" \N{PLUS-MINUS SIGN} {score_text(score.std_return)}" * (episodes > 1)
    print(
        f"The best policy, from step {steps:,}, scores {mean}{spread} on "
        f"{episodes} fresh episode{'s' * (episodes > 1)}{', sampled' * plan.sample}"
        f"{'' if rate is None else f', and succeeds in {rate:.0%}'}."
        f"{cost_text(score)}{outcomes_text(score, 'random play')}\nExported to {version}"
    )
    changed = max((x.step for x in read_changes(run) if x.step < agent.timeline_step), default=0)
    if 0 < steps <= changed:
        print(
            f"The training after step {changed:,} found nothing better, so this export is still "
            "the old policy. To publish the latest one instead: tfagents-lite export "
            f"{quoted(run)} {quoted(run / 'savedmodel')} --last"
        )
    over = clearly_over(score.mean_cost, agent.cost_limit)
    cost = {} if score.mean_cost is None else {"mean_cost": score.mean_cost, "over_limit": over}
    return {"mean_return": score.mean_return, "steps": steps} | cost


class Signals(Callback):
    """Turns the first signal into an orderly stop. A second Ctrl-C ends the process at once."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.received = 0
        self._agent, self._saved = agent, False

    def _handle(self, number: int, frame: Any) -> None:
        first, self.received = not self.received, number
        self._agent.stop_training = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if first and self._saved:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        before = {x: signal.signal(x, self._handle) for x in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except BaseException:
            # Code that is interrupted may turn the KeyboardInterrupt into an error of its own.
            if not (self.received and self._saved):
                raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def saved(self) -> None:
        """Call after the last checkpoint. From then on a signal stops the process at once."""
        self._saved = True
        if self.received:
            raise KeyboardInterrupt

    def on_train_begin(self, logs: Any = None) -> None:
        if self.received:  # It came before `fit` cleared the flag.
            self._agent.stop_training = True
