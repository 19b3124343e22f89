"""A search's trials, in a journal that all its processes share."""

import contextlib
import statistics
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import filelock
import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from tfagents_lite.cli.tuning.space import Space
from tfagents_lite.files import storage_errors
from tfagents_lite.ops import derive_seed

RECORD, JOURNAL = "tune.json", "journal.jsonl"
# A trial is scored this many times.
STAGES = 5
_FIRST_PRUNED_STAGE, _LEAST_FOR_MEDIAN = 2, 4
_MOST_DRAWS = 100
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    # The sampler ignores a failure, but steers away from what was pruned.
    "diverged": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "interrupted": TrialState.FAIL,
}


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
        if stage < _FIRST_PRUNED_STAGE or len(others) < _LEAST_FOR_MEDIAN:
            return False
        return trial.intermediate_values[stage] < statistics.median(others)


class _Chosen(optuna.samplers.RandomSampler):
    """Gives a trial the values that were already drawn for it."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__()
        self._values = values

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        return self._values[param_name]


class Study:
    def __init__(self, out: Path, space: Space, seed: int) -> None:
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
        """All that count, which is all but those that were cut short from outside."""
        with self._lock:
            return [x for x in self._study.get_trials(False) if outcome(x) != "interrupted"]

    @contextlib.contextmanager
    def taking(self, total: int) -> Iterator[str]:
        """Let trials begin, up to `total`, for workers that hold the ticket which this gives.

        A worker that has outlived an earlier command holds another, and so begins none.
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
            self._study.sampler = _Chosen(self._draw())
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
        for _ in range(_MOST_DRAWS):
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
