"""`tune`: running the trials, reporting on them, and testing the winner against the defaults."""

import contextlib
import dataclasses
import math
import shlex
import signal
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from optuna.trial import FrozenTrial

from tfagents_lite.cli import runs
from tfagents_lite.cli.jobs import command_job, failure
from tfagents_lite.cli.names import imports_code
from tfagents_lite.cli.plan import Plan, unrecorded_flags
from tfagents_lite.cli.run_files import write_table
from tfagents_lite.cli.study import (
    RECORD,
    Dimension,
    SearchSpace,
    Study,
    last_score,
    outcome,
    search_space,
)
from tfagents_lite.cli.sweeps import PLAN, Grid, parse_seeds, record_command
from tfagents_lite.comparing.statistics import MIN_FOR_INTERVAL, Summary
from tfagents_lite.errors import SettingsError, WorkerError
from tfagents_lite.files import lock_folder, storage_errors
from tfagents_lite.running.jobs import Job, Jobs, Outcome, open_jobs, wants_gpu
from tfagents_lite.running.reports import save_figure
from tfagents_lite.values import printable, score_text

# If this many fail before any gets a score, the fault is not in the settings drawn.
_MAX_EARLY_FAILURES = 4
# With fewer, the best quarter would be a single trial.
MIN_FOR_IMPORTANCE = 5
_COLUMNS = 4
_STYLES: dict[str, dict[str, Any]] = {
    "pruned": {"s": 14, "facecolors": "none", "edgecolors": "0.6"},
    "complete": {"s": 16, "color": "C0"},
    "best": {"s": 110, "color": "C1", "marker": "*"},
}


@dataclasses.dataclass
class _Search:
    plan: Plan
    space: SearchSpace
    out: Path
    total: int

    def __post_init__(self) -> None:
        self.study = Study(self.out, self.space, self.plan.seed or 0)
        for number in self.study.running():
            self.study.end(number, "interrupted")
        self._earlier = {x.number for x in self.study.trials()}
        self._shown = set(self._earlier)

    def run_trials(self, jobs: Jobs, ticket: str) -> None:
        workers = 0
        while True:
            # A worker that has no trial yet will take one of those that are left.
            left = self.total - len(self.study.trials()) - (workers - len(self.study.running()))
            for _ in range(min(jobs.slots - workers, left)):
                self._start_worker(jobs, ticket)
                workers += 1
            if not workers:
                return
            for job, ending in jobs.wait().items():
                workers -= 1
                if not ending.succeeded:
                    self._note_crash(job, ending)
            self._show_progress()

    def _start_worker(self, jobs: Jobs, ticket: str) -> None:
        name, more = uuid.uuid4().hex[:8], unrecorded_flags(self.plan.settings, shown=False)
        arguments = [*more, "--", str(self.out), name, ticket, self.plan.env]
        with storage_errors(self.out):
            (self.out / "logs").mkdir(exist_ok=True)
            jobs.start(command_job(["trial", *arguments], self.out / f"logs/{name}.log", self.plan))

    def _note_crash(self, job: Job, ending: Outcome) -> None:
        cause = failure(job, ending)
        if not (job.log and (lost := self.study.running(job.log.stem))):
            raise WorkerError(f"A process of the search failed outside any trial: {cause}")
        for number in lost:
            self.study.end(number, "failed", cause=f"Its process died. {cause}")

    def _show_progress(self) -> None:
        ended = [x for x in self.study.trials() if outcome(x) != "running"]
        for trial in (x for x in ended if x.number not in self._shown):
            self._shown.add(trial.number)
            score = last_score(trial)
            result = (
                printable(trial.user_attrs["cause"][:200]) if score is None else score_text(score)
            )
            count = f"[{len(self._shown)}/{self.total}]"
            print(f"{count} trial {trial.number}, {outcome(trial)}: {result}", flush=True)
        new = [x for x in ended if x.number not in self._earlier]
        if len(new) >= _MAX_EARLY_FAILURES and all(outcome(x) == "failed" for x in ended):
            raise WorkerError(f"Every trial so far has failed. {new[-1].user_attrs['cause']}")

    def winner(self) -> FrozenTrial:
        """Writes what the trials show, and returns the best."""
        trials = self.study.trials()
        write_trials(trials, self.space, self.out / "trials.csv")
        complete = [x for x in trials if outcome(x) == "complete"]
        if not complete:
            raise WorkerError(f"No trial was completed. The last: {trials[-1].user_attrs['cause']}")
        best = max(complete, key=lambda x: x.value or 0.0)
        runs.write_plan(self.space.plan_for(best.params), self.out / "best.toml")
        print(f"Trial {best.number} was the best, with:")
        for name, text in self.space.texts(best.params).items():
            print(f"  {name} = {text}")
        judged = [x for x in trials if outcome(x) != "failed"]
        if len(judged) >= MIN_FOR_IMPORTANCE:
            title = f"{self.plan.agent} on {self.plan.env}"
            plot_importance(judged, best, self.space, title, self.out / "importance.png")
        else:
            print(f"It takes {MIN_FOR_IMPORTANCE} trials to tell which settings matter.")
        return best


def _require_tunable(plan: Plan) -> None:
    unfit = {"data": plan.data, "stop_at": plan.stop_at, "best_by": plan.best_by}
    for name in (name for name, value in unfit.items() if value not in (None, "return")):
        raise SettingsError(
            f"tune ranks whole runs in an env by their return, so it takes no {name}."
        )
    with runs.new_agent(plan) as agent:
        runs.require_scorable(plan, agent)


def _verdict(
    tuned: Summary, usual: Summary, baseline: str, seeds: int, too_costly: tuple[bool, bool]
) -> str:
    if too_costly[0]:
        return "is over cost_limit, so its return does not count. Search again with more --steps"
    if too_costly[1]:
        return f"keeps to cost_limit, unlike the {baseline}"
    if tuned.interquartile_mean <= usual.interquartile_mean:
        return f"did not beat the {baseline}. Add --trials, or keep the {baseline}"
    # Tied scores have no interval, and are taken as they are.
    low = tuned.interquartile_mean if tuned.low is None else tuned.low
    high = usual.interquartile_mean if usual.high is None else usual.high
    if seeds < MIN_FOR_INTERVAL or low <= high:
        return f"is ahead of the {baseline}, but that may be chance. Add --seeds"
    return f"beats the {baseline}"


def _rescore(search: _Search, best: FrozenTrial, seeds: Sequence[int], jobs: Jobs) -> bool:
    """Train the winner and the defaults on new seeds, since the best trial was partly lucky."""
    plan, tuned = search.plan, f"trial-{best.number}"
    usual = "preset" if plan.preset else "defaults"
    plans = {tuned: search.space.plan_for(best.params), usual: dataclasses.replace(plan, seed=None)}
    print(
        f"Training it again beside the {usual}, on {len(seeds)} fresh seed{'s' * (len(seeds) > 1)}."
    )
    comparison = Grid(plans, seeds, search.out / "runs")
    succeeded = comparison.train(jobs)
    scores: Mapping[str, Summary] = comparison.report(search.out, f"{plan.agent} on {plan.env}")
    if succeeded:
        too_costly = comparison.is_too_costly(tuned), comparison.is_too_costly(usual)
        verdict = _verdict(scores[tuned], scores[usual], usual, len(seeds), too_costly)
        print(f"On fresh seeds the best trial {verdict}.")
    return succeeded


@contextlib.contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@dataclasses.dataclass(frozen=True)
class Options:
    trials: int
    spaces: Sequence[str]
    default_space: bool
    seeds: str
    jobs: int | None
    ray: bool


def tune(plan: Plan, options: Options, out: Path | None) -> int:
    """Returns the exit status."""
    seeds = parse_seeds(options.seeds)
    _require_tunable(plan)
    searched = search_space(plan, options.spaces, options.default_space)
    shown = out or runs.new_folder(plan, "tune-")
    out, again = shown.resolve(), f"To continue later, repeat this with --out {runs.quoted(shown)}"
    with lock_folder(out):
        plan = record_command(out / RECORD, plan, "search", space=searched.specs)
        plan.write(out / PLAN, {})
        search = _Search(plan, SearchSpace(plan, searched.specs), out, options.trials)
        left = max(options.trials - len(search.study.trials()), 0)
        print(f"{left} of {options.trials} trials to do, of {plan.steps:,} steps. {again}")
        for name, spec in searched.specs.items():
            print(f"  {name} = {spec}")
        gpu = wants_gpu(plan.settings.get("device"))
        jobs = open_jobs(options.jobs, max(left, 2 * len(seeds)), gpu, options.ray)
        try:
            with contextlib.closing(jobs), _sigterm_as_ctrl_c():
                with search.study.open_for(options.trials) as ticket:
                    search.run_trials(jobs, ticket)
                succeeded = _rescore(search, search.winner(), seeds, jobs)
        except KeyboardInterrupt:
            print(f"Stopped. {again}")
            return 128 + signal.SIGINT
    own = [plan.agent, plan.env] * imports_code(plan.env) + unrecorded_flags(
        plan.settings, shown=True
    )
    command = " ".join(["tfagents-lite train", *map(shlex.quote, own), "--config"])
    print(f"The tables and the plots are in {shown}.")
    print(f"To use the winner: {command} {runs.quoted(shown / 'best.toml')}")
    return int(not succeeded)


def write_trials(trials: Sequence[FrozenTrial], space: SearchSpace, path: Path) -> None:
    rows = [[x.number, outcome(x), last_score(x), *space.texts(x.params).values()] for x in trials]
    write_table(path, [["trial", "outcome", "score", *space.dimensions], *rows])


def importances(trials: Sequence[FrozenTrial]) -> dict[str, float]:
    """How far each setting's values in the best quarter are from an even spread (PED-ANOVA)."""

    def merit(trial: FrozenTrial) -> tuple[int, float]:
        score = last_score(trial)
        return (0, 0.0) if score is None else (max(trial.intermediate_values), score)

    # Optuna would leave out the pruned and the diverged, which show best what does harm.
    ranked = optuna.create_study(direction="maximize")
    for rank, x in enumerate(sorted(trials, key=merit)):
        ranked.add_trial(
            optuna.create_trial(params=x.params, distributions=x.distributions, value=rank)
        )
    # Against the whole space: otherwise a setting that the search has settled seems unimportant.
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(
        target_quantile=0.25, evaluate_on_local=False
    )
    return optuna.importance.get_param_importances(ranked, evaluator=evaluator)


def _scatter(
    axes: Axes, name: str, dimension: Dimension, groups: dict[str, list[FrozenTrial]]
) -> None:
    choices = getattr(dimension.distribution, "choices", None)
    for kind, trials in groups.items():
        places = [x.params[name] for x in trials]
        if choices:  # Spread a little, so that equal trials do not hide each other.
            places = [choices.index(x.params[name]) + 0.05 * (x.number % 7 - 3) for x in trials]
        axes.scatter(places, np.array(list(map(last_score, trials))), label=kind, **_STYLES[kind])
    if choices:
        axes.set_xticks(range(len(choices)), list(map(printable, choices)), parse_math=False)
        axes.set_xlim(-0.5, len(choices) - 0.5)
    elif getattr(dimension.distribution, "log", False):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    inside = f"\n{dimension.before}x{dimension.after}" if dimension.before else ""
    axes.set_xlabel(name + inside, parse_math=False)


def plot_importance(
    trials: Sequence[FrozenTrial], best: FrozenTrial, space: SearchSpace, title: str, path: Path
) -> None:
    """Bars for how much each setting mattered, and below them each trial's score against it."""
    shares = importances(trials)
    columns = min(len(shares), _COLUMNS)
    heights = [1 + 0.25 * len(shares), *[2.3] * math.ceil(len(shares) / columns)]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    above, below = np.ravel(
        cast(Any, figure.subfigures(2, height_ratios=[heights[0], sum(heights[1:])]))
    )
    bars = above.subplots()
    bars.bar_label(
        bars.barh(list(shares)[::-1], list(shares.values())[::-1]), fmt="{:.0%}", padding=3
    )
    title = f"{printable(title)}: which settings mattered, in {len(trials)} trials"
    bars.set_title(title, parse_math=False)
    bars.set_xticks([])
    bars.spines[["top", "right", "bottom"]].set_visible(False)
    groups = {kind: [x for x in trials if outcome(x) == kind] for kind in _STYLES} | {
        "best": [best]
    }
    panels = below.subplots(len(heights) - 1, columns, sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, shares, strict=False):
        _scatter(axes, name, space.dimensions[name], groups)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels.flat[len(shares) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel("last score")
    bars.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="lower right", frameon=False, ncols=3
    )
    save_figure(figure, path)
