"""A search's space of settings, and its trials, in a journal that all its processes share."""

import contextlib
import dataclasses
import json
import math
import re
import statistics
import sys
import traceback
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import filelock
import optuna
from optuna import distributions
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from tfagents_lite.cli import runs
from tfagents_lite.cli.plan import Plan, scrubbed
from tfagents_lite.cli.settings_file import TABLES, SettingsFile, plain_name
from tfagents_lite.cli.sweeps import PLAN, parse_grid, varied
from tfagents_lite.errors import DivergedError, SettingsError
from tfagents_lite.files import storage_errors
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.evaluation import clearly_over
from tfagents_lite.values import parse_number

_RANGE = re.compile(r"\b(log|uniform)\s*\(([^()]*)\)", re.IGNORECASE)
# Scores from different tasks cannot be compared.
_TASK_SETTINGS = (*TABLES, "wrappers", "cost_limit")
_FORMS = "NAME=A,B,C, NAME=uniform(LOW,HIGH) or NAME=log(LOW,HIGH)"
RECORD, JOURNAL = "tune.json", "journal.jsonl"
# A trial is scored this many times.
STAGES = 5
_FIRST_PRUNED_STAGE, _MIN_FOR_MEDIAN = 2, 4
_MAX_DRAWS = 100
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    # The sampler ignores a failure, but steers away from what was pruned.
    "diverged": TrialState.PRUNED,
    "too costly": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "interrupted": TrialState.FAIL,
}


def default_space(agent: str, steps: int) -> dict[str, str]:
    """The settings that most often decide a run's score, as `--space` would give them."""
    gradient = {
        "learning_rate": f"linear(log(0.0002,0.005),0.00002,{steps})",
        "gamma": "0.9,0.95,0.98,0.99,0.995",
    }
    replay = gradient | {"batch_size": "32,64,128,256", "n_step": "1,3,5"}
    rollouts = gradient | {
        "gae_lambda": "0.8,0.9,0.95,1",
        "entropy_weight": "log(0.0001,0.05)",
        "activation": "tanh,relu",
    }
    critics = replay | {"tau": "log(0.002,0.05)"}
    normalized = critics | {"normalization": "batch,layer,none", "normalize_rewards": "true,false"}
    noisy = normalized | {"noise": "gaussian,ou", "noise_scale": "log(0.05,0.8)"}
    return {
        "DQN": replay
        | {
            "target_update_steps": "log(50,2000)",
            "epsilon": f"linear(1,log(0.01,0.3),{max(steps // 3, 1)})",
            "longest_repeat": "1,10,40",
            "activation": "tanh,relu",
            "dueling": "true,false",
        },
        "A2C": rollouts | {"rollout_length": "4,8,16,32,64", "normalize_advantages": "true,false"},
        "PPO": rollouts
        | {"rollout_length": "32,128,512", "batch_size": "64,128,256", "passes": "4,10,20"},
        "DDPG": noisy,
        "TD3": noisy,
        "SAC": normalized | {"temperature": "log(0.003,0.5)"},
        "XQC": critics | {"policy_delay": "1,2,3"},
        "IQL": critics | {"expectile": "0.6,0.7,0.8,0.9"},
        "Bandit": {
            "learning_rate": gradient["learning_rate"],
            "greed": "log(0.5,20)",
            "shrinkage": "log(1,100)",
        },
        "PGPE": {
            "learning_rate": "log(0.02,1)",
            "sigma": "log(0.03,1)",
            "population_size": "16,32,64",
            "hidden_units": "[],[16],[32,32]",
        },
    }[agent]


def _refusal(plan: Plan, name: str, text: str) -> SettingsError | None:
    try:
        runs.check_settings(varied(plan, {name: text}, "--space"))
    except SettingsError as error:
        return error
    return None


@dataclasses.dataclass(frozen=True)
class Dimension:
    """One setting. What is drawn goes between `before` and `after`, as inside a schedule."""

    distribution: distributions.BaseDistribution
    before: str = ""
    after: str = ""

    def text(self, drawn: Any) -> str:
        short = float(f"{drawn:.3g}") if isinstance(drawn, float) else drawn
        return f"{self.before}{short}{self.after}"


def _range(plan: Plan, name: str, spec: str, found: re.Match[str]) -> Dimension:
    before, after, log = spec[: found.start()], spec[found.end() :], found[1].lower() == "log"
    try:
        low, high = (float(parse_number(end)) for end in found[2].split(","))
    except ValueError:
        raise SettingsError(f"--space {name}={spec}: expected {_FORMS}.") from None
    if not (0 if log else -math.inf) < low < high < math.inf or _RANGE.search(after):
        floor = " above 0 and" * log
        raise SettingsError(f"--space {name}={spec}: expected one range, LOW{floor} below HIGH.")
    for end in (low, high):
        if error := _refusal(plan, name, f"{before}{int(end) if end.is_integer() else end}{after}"):
            raise SettingsError(f"--space {name}={spec}: {error}")
    if low.is_integer() and _refusal(plan, name, f"{before}{min(low + 0.5, high)}{after}"):
        return Dimension(distributions.IntDistribution(int(low), int(high), log), before, after)
    return Dimension(distributions.FloatDistribution(low, high, log), before, after)


def _dimension(plan: Plan, name: str, spec: str) -> Dimension:
    if found := _RANGE.search(spec):
        return _range(plan, name, spec, found)
    (choices,) = parse_grid([f"{name}={spec}"], "--space").values()
    for choice in choices:
        if error := _refusal(plan, name, choice):
            raise SettingsError(f"--space {name}={spec}: {error}")
    if len(choices) < 2:
        raise SettingsError(
            f"--space {name}={spec} is one value. Fix it with --set, or give {_FORMS}."
        )
    return Dimension(distributions.CategoricalDistribution(choices))


class SearchSpace:
    def __init__(self, plan: Plan, specs: Mapping[str, str]) -> None:
        self._plan, self.specs = plan, dict(sorted(specs.items()))
        self.dimensions = {name: _dimension(plan, name, x) for name, x in self.specs.items()}

    def texts(self, drawn: Mapping[str, Any]) -> dict[str, str]:
        return {name: x.text(drawn[name]) for name, x in self.dimensions.items()}

    def plan_for(self, drawn: Mapping[str, Any]) -> Plan:
        return varied(self._plan, self.texts(drawn), "--space")


def search_space(plan: Plan, arguments: Sequence[str], use_default: bool) -> SearchSpace:
    """The agent's own space, less what the user has fixed, and with each `--space` over it."""
    specs: dict[str, str] = {}
    for argument in arguments:
        name, _, spec = argument.partition("=")
        name = plain_name(name)
        if name.partition(".")[0] in _TASK_SETTINGS:
            raise SettingsError(f"--space {name} would change the task that is scored. Use sweep.")
        if name in specs or name in plan.given:
            raise SettingsError(
                f"{name} is given twice. Either search it with one --space, or set it."
            )
        specs[name] = spec.strip()
    usual = default_space(plan.agent, plan.steps) if use_default else {}
    specs = {name: spec for name, spec in usual.items() if name not in plan.given} | specs
    if not specs:
        raise SettingsError(f"There is nothing to search. Add --space {_FORMS}.")
    return SearchSpace(plan, specs)


def outcome(trial: FrozenTrial) -> str:
    return str(trial.user_attrs["outcome"]) if trial.state.is_finished() else "running"


def last_score(trial: FrozenTrial) -> float | None:
    """Where a trial stood when it ended, unless it diverged or failed."""
    scores = trial.intermediate_values
    return scores[max(scores)] if outcome(trial) in ("complete", "pruned") else None


def _drop_torn_line(journal: Path) -> None:
    """A full disk can leave half a line, and Optuna cannot read past one."""
    with journal.open("ab+") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)


class _BelowMedian(optuna.pruners.BasePruner):
    """Judges a trial's latest score. Optuna's `MedianPruner` judges its best so far."""

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        stage = trial.last_step or 0
        complete = study.get_trials(False, [TrialState.COMPLETE])
        others = [x.intermediate_values[stage] for x in complete if stage in x.intermediate_values]
        if stage < _FIRST_PRUNED_STAGE or len(others) < _MIN_FOR_MEDIAN:
            return False
        return trial.intermediate_values[stage] < statistics.median(others)


class _FixedSampler(optuna.samplers.RandomSampler):
    """Gives a trial the values that were already drawn for it."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__()
        self._values = values

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        return self._values[param_name]


class Study:
    def __init__(self, out: Path, space: SearchSpace, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._seed = space, seed
        self._distributions = {name: x.distribution for name, x in space.dimensions.items()}
        # Unlike Optuna's own lock, this one is freed when its process is killed.
        self._lock = filelock.FileLock(out / ".journal.lock")
        with self._lock, storage_errors(out / JOURNAL):
            _drop_torn_line(out / JOURNAL)
            backend = JournalFileBackend(str(out / JOURNAL), cast(Any, self._lock))
            self._storage = optuna.storages.JournalStorage(backend)
            self._study = optuna.create_study(
                storage=self._storage,
                pruner=_BelowMedian(),
                study_name="tune",
                direction="maximize",
                load_if_exists=True,
            )

    def trials(self) -> list[FrozenTrial]:
        """All trials but those that were interrupted."""
        with self._lock:
            return [x for x in self._study.get_trials(False) if outcome(x) != "interrupted"]

    @contextlib.contextmanager
    def open_for(self, total: int) -> Iterator[str]:
        """Give a ticket with which workers may begin trials, up to `total` in all.

        A worker left over from an earlier command has another ticket, and so begins none.
        """
        ticket = uuid.uuid4().hex
        self._study.set_user_attr("open", {ticket: total})
        try:
            yield ticket
        finally:
            self._study.set_user_attr("open", {})

    def begin(self, ticket: str, worker: str) -> optuna.Trial | None:
        """The next trial, unless enough have begun."""
        with self._lock:
            if len(self.trials()) >= self._study.user_attrs.get("open", {}).get(ticket, 0):
                return None
            self._study.sampler = _FixedSampler(self._draw())
            trial = self._study.ask(self._distributions)
            trial.set_user_attr("worker", worker)
            return trial

    def _draw(self) -> dict[str, Any]:
        """TPE's choice or, if that was tried already, untried values while any can be found."""
        begun = self._study.get_trials(False)
        # Interrupted trials count here, or the next trial would get a seed that was used before.
        seed = derive_seed(self._seed, "draw", len(begun))
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
        scratch = optuna.create_study(sampler=sampler, direction="maximize")
        scratch.add_trials(begun)
        whole = (x.params for x in self.trials() if len(x.params) == len(self._distributions))
        tried = list(map(self._space.texts, whole))
        first = drawn = scratch.ask(self._distributions).params
        scratch.sampler = optuna.samplers.RandomSampler(seed)
        for _ in range(_MAX_DRAWS):
            if self._space.texts(drawn) not in tried:
                return drawn
            drawn = scratch.ask(self._distributions).params
        return first

    def end(self, number: int, how: str, score: float | None = None, cause: str = "") -> None:
        """`how` is the outcome. Only a complete trial has a `score`."""
        with self._lock:
            study_id = self._storage.get_study_id_from_name(self._study.study_name)
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
            self._storage.set_trial_user_attr(trial_id, "outcome", how)
            self._storage.set_trial_user_attr(trial_id, "cause", cause)
            self._study.tell(number, score, _STATES[how])

    def running(self, worker: str | None = None) -> list[int]:
        """The numbers of the unfinished trials, of all workers or of one."""
        unfinished = (x for x in self.trials() if outcome(x) == "running")
        return [x.number for x in unfinished if worker in (None, x.user_attrs.get("worker"))]


class _TooCostlyError(Exception):
    """A return that breaks `cost_limit` must not win the search."""


def _train(plan: Plan, trial: optuna.Trial, episodes_seed: int) -> float | None:
    """The final score, or None if the trial was pruned."""

    with runs.new_agent(plan) as agent, agent.evaluator() as evaluator:
        for stage in range(1, STAGES + 1):
            agent.fit(plan.steps * stage // STAGES - agent.requested_steps, verbose=0)
            played = evaluator.run(plan.eval_episodes, episodes_seed, None, plan.deterministic)
            if not math.isfinite(played.mean_return):
                raise DivergedError(f"Its score was {played.mean_return}.")
            trial.report(played.mean_return, stage)
            # Early on, the highest returns are those that break a limit.
            if stage < STAGES and agent.cost_limit is None and trial.should_prune():
                return None
        if clearly_over(played.mean_cost, agent.cost_limit):
            raise _TooCostlyError(f"Its cost was {played.mean_cost:g}, which is over cost_limit.")
    return float(played.mean_return)


def run_trial(out: Path, worker: str, ticket: str, given: Mapping[str, Any]) -> None:
    """One job of a search. `given` has the code and secrets that no file holds."""
    plan = Plan.gather(SettingsFile(out / PLAN), given, use_preset=False)
    space = SearchSpace(plan, json.loads((out / RECORD).read_text("utf-8"))["space"])
    seed = plan.seed or 0
    study = Study(out, space, seed)
    if (trial := study.begin(ticket, worker)) is None:
        return
    # Each trial trains from its own seed, and all are scored on the same episodes.
    own = derive_seed(seed, "trial", trial.number)
    try:
        chosen = dataclasses.replace(space.plan_for(trial.params), seed=own)
        score = _train(chosen, trial, derive_seed(seed, "episodes"))
    except DivergedError as error:
        study.end(trial.number, "diverged", cause=str(error))
    except _TooCostlyError as error:
        study.end(trial.number, "too costly", cause=str(error))
    except Exception as error:  # The user's env may raise anything.
        print(scrubbed(traceback.format_exc(), plan.settings), file=sys.stderr)
        cause = scrubbed(f"{type(error).__name__}: {error}", plan.settings)
        study.end(trial.number, "failed", cause=cause)
    else:
        study.end(trial.number, "pruned" if score is None else "complete", score)
