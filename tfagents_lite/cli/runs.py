"""A run's folder, from its first file to its export."""

import contextlib
import dataclasses
import itertools
import json
import re
import shlex
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.agents.saving import versions
from tfagents_lite.checkpoints.archive import checkpoints_in
from tfagents_lite.checkpoints.settings import readable
from tfagents_lite.cli.config import Config
from tfagents_lite.cli.envs import resolve_env
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.process import set_threads, threads_for
from tfagents_lite.cli.progress_file import NAME as PROGRESS
from tfagents_lite.cli.progress_file import ProgressFile, read_history
from tfagents_lite.envs.origin import Origin
from tfagents_lite.errors import NotFoundError, SettingsError, StorageError
from tfagents_lite.files import PARTIAL, atomic_write, lock_folder
from tfagents_lite.seeds import derive_seed
from tfagents_lite.training.fitting import Callback, default_epoch
from tfagents_lite.training.plotting import plot

SETTINGS = "settings.toml"
RESULT = "result.json"
_EVALUATIONS = 25
_CHANGEABLE = ("workers", "worker_timeout", "subprocess", "device", "jit_compile", "run_eagerly")


def read_plan(run: Path, **given: Any) -> Plan:
    if not (run / SETTINGS).is_file():
        raise NotFoundError(f"{run} is not a run: it has no {SETTINGS}.")
    return Plan.gather(Config(run / SETTINGS), given, use_preset=False)


def check_settings(plan: Plan) -> Any:
    try:
        return getattr(tfl, plan.agent).Settings.read(plan.agent, plan.settings)
    except SettingsError as error:
        raise plan.located(error) from None


def _prepare(plan: Plan) -> Any:
    """Check the settings and choose the threads, before TensorFlow starts. Returns the env."""
    settings, env = check_settings(plan), resolve_env(plan.trusted_env())
    with contextlib.closing(Origin(env, settings.env_kwargs)) as origin:
        images = any(field.image_axes for field in origin.task(1).inputs)
    set_threads(threads_for(dict(settings), images))
    return env


def _require_unused(out: Path) -> None:
    if out.is_file():
        raise StorageError(f"{out} is a file. Give --out a new folder.")
    if out.is_dir() and any(not p.name.startswith((".lock", PARTIAL)) for p in out.iterdir()):
        hint = (
            f"Continue it with: tfagents-lite resume {shlex.quote(str(out))}"
            if (out / SETTINGS).exists()
            else "Choose another --out."
        )
        raise StorageError(f"{out} is not empty, and train never overwrites. {hint}")


def new_folder(plan: Plan, kind: str = "") -> Path:
    env = re.sub(r"[^a-z0-9]+", "-", plan.env.rpartition(":")[2].lower()).strip("-")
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


def train(plan: Plan, out: Path | None, verbose: Any = "auto") -> int:
    """Returns the exit status."""
    if out is not None:
        _require_unused(out)
    env = _prepare(plan)
    with getattr(tfl, plan.agent)(env, seed=plan.seed, **plan.settings) as agent:
        agent._world.separate(None).close()
        out = out or new_folder(plan)
        with lock_folder(out):
            _require_unused(out)
            source = f"the preset for {plan.env}" if plan.preset else "no preset"
            print(f"Using {source}. The run is in {out}.")
            epoch = default_epoch(plan.steps)
            plan = dataclasses.replace(
                plan,
                seed=agent.seed,
                settings=readable(agent.get_config()) | {"env_kwargs": agent.settings.env_kwargs},
                eval_every=plan.eval_every
                or epoch * max(1, round(plan.steps / _EVALUATIONS / epoch)),
            )
            plan.write(out / SETTINGS, versions())
            return _carry_out(plan, agent, out, verbose)


def resume(
    run: Path, env: str | None, steps: Any, changes: Mapping[str, Any], verbose: Any = "auto"
) -> int:
    if fixed := sorted(changes.keys() - set(_CHANGEABLE)):
        raise SettingsError(f"A run cannot change its {fixed[0]}, only: {', '.join(_CHANGEABLE)}.")
    flags = {k: v for k, v in (("env", env), ("steps", steps)) if v is not None}
    plan = read_plan(run, **flags, **changes)
    with lock_folder(run):
        made = _prepare(plan)
        if checkpoints_in(run / "checkpoints"):
            agent = tfl.load(
                run,
                made,
                **{name: plan.settings[name] for name in _CHANGEABLE if name in plan.settings},
            )
            print(f"Resuming {run} at step {agent.steps:,} of {plan.steps:,}.")
        else:
            agent = getattr(tfl, plan.agent)(made, seed=plan.seed, **plan.settings)
            print(f"{run} has no checkpoint yet, so it starts again from step 0.")
        with agent:
            if steps is not None or changes:
                plan.write(run / SETTINGS, versions())
            return _carry_out(plan, agent, run, verbose)


class _Signals(Callback):
    """Turns the first Ctrl-C or SIGTERM into an orderly stop."""

    received = 0

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        def handle(number: int, frame: Any) -> None:
            self.received = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        before = {
            number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.received:
            self.model.stop_training = True


def _carry_out(plan: Plan, agent: Any, run: Path, verbose: Any) -> int:
    signals, quoted = _Signals(), shlex.quote(str(run))
    callbacks = [
        signals,
        ProgressFile(run),
        tfl.callbacks.Evaluate(every=plan.eval_every, episodes=plan.eval_episodes),
        tfl.callbacks.TensorBoard(run, plan.info_keys),
        tfl.callbacks.Checkpoint(run / "checkpoints", plan.checkpoint_every),
        *([tfl.callbacks.Video(run / "videos")] if plan.video else []),
        *([] if plan.stop_at is None else [tfl.callbacks.StopAtReturn(plan.stop_at)]),
    ]
    reached = plan.stop_at is not None and agent.best and agent.best.mean_return >= plan.stop_at
    if agent.steps < plan.steps and not reached:
        (run / RESULT).unlink(missing_ok=True)
        epoch = min(
            filter(None, (default_epoch(plan.steps), plan.eval_every, plan.checkpoint_every))
        )
        with signals.caught():
            agent.fit(plan.steps - agent._requested, callbacks, verbose, epoch)
    if signals.received:
        print(
            f"Stopped and saved at step {agent.steps:,}. "
            f"Continue with: tfagents-lite resume {quoted}"
        )
        return 128 + signals.received
    if (run / RESULT).exists():
        print("The run is complete. To train further, give a larger total with --steps.")
        return 0
    _finish(plan, agent, run)
    print(f"See its curves with: tensorboard --logdir {quoted}")
    return 0


def _finish(plan: Plan, agent: Any, run: Path) -> None:
    with agent._at_best():
        # New episodes, since the best of many evaluations flatters the policy on its own.
        score = agent.evaluate(episodes=plan.eval_episodes, seed=derive_seed(agent.seed, "final"))
        version = agent.export(run / "savedmodel")
    steps = agent.best.steps if agent.best else agent.steps
    print(
        f"The best policy, from step {steps:,}, scores {score.mean_return:.1f} \N{PLUS-MINUS SIGN} "
        f"{score.std_return:.1f} on {plan.eval_episodes} fresh episodes.\nExported to {version}"
    )
    if (run / PROGRESS).is_file() and (history := read_history(run)).history:
        plot({f"{plan.agent} on {plan.env}": [history]}, run / "curve.png")
    with atomic_write(run / RESULT) as file:
        file.write(json.dumps({"mean_return": score.mean_return, "steps": steps}).encode())
