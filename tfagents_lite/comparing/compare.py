"""`compare`: training several candidates on several seeds, a process per core."""

import contextlib
import functools
import itertools
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import gymnasium
import keras
import tensorflow as tf
from tqdm.auto import tqdm

from tfagents_lite.agent.agent import Agent
from tfagents_lite.comparing.comparison import Comparison
from tfagents_lite.envs.maker import canonical_id
from tfagents_lite.envs.making import portable
from tfagents_lite.errors import DivergedError, SettingsError, UsageError, WorkerError
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.running.evaluation import clearly_over
from tfagents_lite.running.jobs import Job, job_threads, open_jobs, run_all, wants_gpu
from tfagents_lite.running.pickling import pickled
from tfagents_lite.running.reports import History, check_verbose, shows_bars
from tfagents_lite.values import printable, score_text, whole_number

_MAX_RUNS = 10_000
_EPOCHS = 50


class _Run(NamedTuple):
    score: float
    history: History
    diverged: bool
    cost: float | None
    over_limit: bool
    warnings: list[str]


class _Candidate(NamedTuple):
    """All that a job's process needs, to make the agent as the caller's would."""

    make: Callable[..., Agent]
    env: Any
    spec: gymnasium.envs.registration.EnvSpec | None
    precision: str

    def agent(self, seed: int) -> Agent:
        if self.spec is not None:
            gymnasium.registry.setdefault(self.spec.id, self.spec)
        keras.config.set_dtype_policy(self.precision)
        agent = self.make(self.env, seed=seed)
        if not isinstance(agent, Agent):
            raise UsageError(f"A candidate must return an agent, not {agent!r:.60}.")
        return agent

    @property
    def restarts(self) -> bool:
        """Whether a restart gives all that `make` does. A function may do more than construct."""
        kind = _class_of(self.make)
        shared = hasattr(self.env, "step") and not isinstance(self.env, type)
        return kind is not None and kind.__init__ is Agent.__init__ and not shared


# In a job's process: its last agent, by the candidate's ticket, if that can be restarted.
_last: dict[str, Agent] = {}


class _Logs(keras.callbacks.Callback):
    """A `History` that survives a diverged `fit`."""

    def __init__(self) -> None:
        super().__init__()
        self.history = History()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.history.add(self.model.steps, logs)


def _train(ticket: str, packed: bytes, seed: int, steps: int, episodes: int, share: bool) -> _Run:
    with contextlib.suppress(RuntimeError):  # An earlier job has chosen.
        tf.config.threading.set_intra_op_parallelism_threads(job_threads() if share else 1)
    with warnings.catch_warnings(record=True) as caught:
        if (agent := _last.pop(ticket, None)) is not None:
            agent.restart(seed=seed)
            restarts = True
        else:
            _last.clear()
            candidate: _Candidate = pickle.loads(packed)
            agent, restarts = candidate.agent(seed), candidate.restarts
        with agent:
            agent.evaluator().close()  # Fails now if the env cannot be copied.
            logs, diverged = _Logs(), False
            try:
                agent.fit(steps, [logs], 0, steps_per_epoch=max(steps // _EPOCHS, 1))
            except DivergedError:
                diverged = True
            result = agent.evaluate(episodes=episodes, seed=seed)
            over = clearly_over(result.mean_cost, agent.cost_limit)
    if restarts:
        _last[ticket] = agent
    said = [str(x.message) for x in caught if x.category is UserWarning]
    return _Run(result.mean_return, logs.history, diverged, result.mean_cost, over, said)


def _class_of(make: Any) -> type[Agent] | None:
    kind = make.func if isinstance(make, functools.partial) else make
    return kind if isinstance(kind, type) and issubclass(kind, Agent) else None


def _check(name: Any, make: Any) -> None:
    if not isinstance(name, str) or not callable(make) or isinstance(make, Agent):
        raise SettingsError(
            f"A candidate is a name with an agent's class, or with a function of (env, seed=...) "
            f"that makes an agent. Got {name!r}: {make!r:.60}."
        )
    settings, kind = getattr(make, "keywords", {}), _class_of(make)
    if "seed" in settings:
        raise SettingsError(f"{name} has a seed of its own, but compare gives each run one.")
    if kind is not None and kind.__init__ is Agent.__init__:
        kind.Settings.read(kind.__name__, settings)


def _read_seeds(seeds: int | Iterable[int], candidates: int) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        seeds = range(whole_number("seeds", seeds))
    found = [whole_number("A seed", x, minimum=0) for x in itertools.islice(seeds, _MAX_RUNS + 1)]
    if len(found) * candidates > _MAX_RUNS:
        raise SettingsError(f"A comparison can have at most {_MAX_RUNS:,} runs.")
    if not found or len(set(found)) < len(found):
        raise SettingsError(f"seeds must be a count, or distinct seeds, not {found!r:.60}.")
    return found


def compare(
    candidates: Mapping[str, Callable[..., Agent]],
    env: Any,
    steps: int,
    seeds: int | Iterable[int] = 10,
    *,
    episodes: int = 10,
    jobs: int | None = None,
    verbose: int | Literal["auto"] = "auto",
) -> Comparison:
    """Train each candidate on every seed, and score its final policy.

    The runs go to a process per core. If Ray is connected, or `RAY_ADDRESS` is set, they go there.

    Args:
        candidates: By name: an agent's class, a `functools.partial` of one with its settings,
            or any function of `(env, seed=...)` that makes an agent.
        env: As for an agent.
        steps: How long each run trains.
        seeds: How many, counted from 0, or the seeds themselves.
        episodes: A run's score is the mean return of `evaluate(episodes=episodes, seed=seed)`.
        jobs: How many runs at a time, which then share out the cores. By default each has one.
        verbose: As in `fit`.
    """
    if not (isinstance(candidates, Mapping) and candidates):
        raise SettingsError('candidates must be a dict such as {"ppo": tfl.PPO, "dqn": tfl.DQN}.')
    if isinstance(env, Dataset):
        raise SettingsError("compare trains in an env. Judge policies on a log by estimate_return.")
    check_verbose(verbose)
    steps, episodes = whole_number("steps", steps), whole_number("episodes", episodes)
    slots = None if jobs is None else whole_number("jobs", jobs)
    chosen = _read_seeds(seeds, len(candidates))
    env = canonical_id(env) if isinstance(env, str) else env
    known = isinstance(env, str) and env in gymnasium.registry
    spec = portable(gymnasium.registry[env]) if known else None

    todo: dict[Job, tuple[str, int]] = {}
    for name, make in candidates.items():
        _check(name, make)
        candidate = _Candidate(make, env, spec, keras.config.dtype_policy().name)
        ticket, gpu = uuid.uuid4().hex, wants_gpu(getattr(make, "keywords", {}).get("device"))
        train = functools.partial(_train, ticket, pickled(candidate))
        for seed in chosen:
            work = functools.partial(train, seed, steps, episodes, jobs is not None)
            todo[Job(work, gpu=gpu, group=name)] = name, seed

    subject = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    title = f"{subject}, {steps:,} steps, {len(chosen)} seed{'s' * (len(chosen) > 1)}"
    runs = _run(todo, slots, title, verbose)

    def each(part: Callable[[_Run], Any]) -> dict[str, list[Any]]:
        return {name: [part(runs[name, seed]) for seed in chosen] for name in candidates}

    def seeds_where(holds: Callable[[_Run], bool]) -> dict[str, list[int]]:
        return {name: [seed for seed in chosen if holds(runs[name, seed])] for name in candidates}

    for text in dict.fromkeys(text for run in runs.values() for text in run.warnings):
        warnings.warn(text, stacklevel=2)
    return Comparison(
        title,
        chosen,
        scores=each(lambda x: x.score),
        histories=each(lambda x: x.history),
        diverged=seeds_where(lambda x: x.diverged),
        costs={name: x for name, x in each(lambda x: x.cost).items() if None not in x},
        over_limit=seeds_where(lambda x: x.over_limit),
    )


def _run(
    todo: Mapping[Job, tuple[str, int]], slots: int | None, title: str, verbose: Any
) -> dict[tuple[str, int], _Run]:
    runs: dict[tuple[str, int], _Run] = {}
    gpu = False if all(job.gpu is False for job in todo) else None
    as_bar = verbose in ("auto", 1) and shows_bars()
    bar = tqdm(
        desc=printable(title), total=len(todo), unit="run", file=sys.stdout, disable=not as_bar
    )
    with bar, contextlib.closing(open_jobs(slots, len(todo), gpu)) as jobs:
        for job, (succeeded, value) in run_all(jobs, list(todo)):
            name, seed = todo[job]
            if not succeeded:
                scores = {key: run.score for key, run in runs.items()}
                so_far = f"\nThe runs that had ended scored {scores}." * bool(runs)
                cause = printable(value, keep="\n") or "Its process died."
                raise WorkerError(f"{name} failed with the seed {seed}:\n{cause}{so_far}")
            runs[name, seed] = value
            text = f"{printable(name)}, seed {seed}: {score_text(value.score)}"
            bar.set_postfix_str(text, refresh=False)
            bar.update()
            if verbose and not as_bar:
                print(f"[{len(runs)}/{len(todo)}] {text}", flush=True)
    return runs
