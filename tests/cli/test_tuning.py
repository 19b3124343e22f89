import csv
import json
import shutil
import signal
import tomllib
from pathlib import Path

import optuna
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ALL, ROOT, task_for
from tests.helpers.commands import JobsHere, run, start, wait_for
from tfagents_lite.cli import tuning
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.runs import check_settings
from tfagents_lite.cli.study import JOURNAL, RECORD, Study, search_space
from tfagents_lite.cli.tuning import _verdict, importances
from tfagents_lite.comparing.statistics import summarize

ENV = """
import os
import gymnasium

class Lever(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return [0.5], {}

    def step(self, action):
        if self.fault == "raise":
            raise KeyError("no such valve")
        if self.fault == "die once" and not os.path.exists("died"):
            open("died", "w").close()
            os._exit(9)
        return [0.5], 10.0 * action, True, False, {}
"""
TUNE = ["tune", "a2c", "mine.py:Lever", "--steps=40", "--seeds=0", "--out=t", "--no-default-space"]
TUNE += [f"--set={x}" for x in ("run_eagerly=true", "hidden_units=4", "eval_episodes=1")]
TUNE += ["--set=num_envs=1", "--set=normalize_rewards=false"]


@pytest.fixture(autouse=True)
def env_file():
    Path("mine.py").write_text(ENV)


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(tuning, "open_jobs", JobsHere)


def rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def space_of(*arguments, agent="DQN", usual=False, **given):
    plan = Plan.gather(None, {"agent": agent, "env": task_for(agent), **given}, use_preset=False)
    return search_space(plan, arguments, usual)


@pytest.mark.parametrize("name", ALL)
def test_all_of_an_agents_own_space_is_valid(name):
    searched, drawing = space_of(agent=name, usual=True), optuna.create_study()
    assert "learning_rate" in searched.dimensions
    for _ in range(20):
        drawn = drawing.ask({k: x.distribution for k, x in searched.dimensions.items()}).params
        assert check_settings(searched.plan_for(drawn)) != getattr(tfl, name).Settings()


def test_a_setting_that_the_user_fixed_is_not_searched_and_a_space_replaces_the_usual_one():
    searched = space_of("Batch-Size = 8, 16", usual=True, gamma=0.5)
    assert "gamma" not in searched.dimensions
    assert searched.dimensions["batch_size"].distribution.choices == ("8", "16")


@pytest.mark.parametrize(
    ("argument", "drawn", "value"),
    [
        ("tau=uniform(0,1)", 0.123456, 0.123),
        ("n_step=Uniform( 1, 5 )", 3, 3),
        ("replay_capacity=log(1k,1M)", 12345, 12345),
        ("epsilon=linear(1,log(0.01,0.3),5k)", 0.1, tfl.schedules.Linear(1, 0.1, 5000)),
        ("epsilon=linear(1,0.1,log(1k,9k))", 2000, tfl.schedules.Linear(1, 0.1, 2000)),
        ("hidden_units=[8],[8,8]", "[8,8]", (8, 8)),
    ],
)
def test_a_range_is_whole_only_where_the_setting_is(argument, drawn, value):
    searched = space_of(argument)
    ((name, dimension),) = searched.dimensions.items()
    assert isinstance(dimension.distribution, optuna.distributions.IntDistribution) == (
        type(drawn) is int
    )
    assert getattr(check_settings(searched.plan_for({name: drawn})), name) == value


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--space=gama=0.5,0.9", "Did you mean 'gamma'"),
        ("--space=gamma=uniform(0.5,2)", "from 0 to 1"),
        ("--space=gamma=log(0,1)", "above 0"),
        ("--space=gamma=uniform(0.9,0.1)", "below HIGH"),
        ("--space=gamma=uniform(0.9)", "expected NAME="),
        ("--space=gamma=0.9", "one value"),
        ("--space=gamma", "expected NAME="),
        ("--space=num_envs=1,2", "given twice"),
        ("--space=env_kwargs.fault=a,b", "change the task"),
        ("--set=stop_at=3", "no stop_at"),
        ("--trials=0", "trials"),
        ("--seed=1", "nothing to search"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_it_writes(argument, cause):
    with pytest.raises(tfl.Error, match=cause):
        run(*TUNE, argument)
    assert not Path("t").exists()


@pytest.mark.slow
def test_a_search_prunes_survives_divergence_continues_and_hands_over_its_winner(here, capsys):
    command = [*TUNE, "--set=rollout_length=4", "--space=learning_rate=0,0.05,1e30"]
    command += ["--set=activation=relu", "--set=max_gradient_norm=none"]
    assert run(*command, "--trials=5") == 0
    first = rows("t/trials.csv")
    with Path("t", JOURNAL).open("a") as journal:
        journal.write('{"op_code":')
    assert run(*command, "--trials=14") == 0
    assert "9 of 14 trials to do" in capsys.readouterr().out
    trials = rows("t/trials.csv")
    assert (trials[:5], len(trials)) == (first, 14)
    outcomes = {(x["learning_rate"], x["outcome"]) for x in trials}
    assert {("1e30", "diverged"), ("0.05", "complete"), ("0", "pruned")} <= outcomes
    assert len(rows("t/results.csv")) == 2
    assert all(Path("t", name).stat().st_size for name in ("importance.png", "curves.png"))
    best = tomllib.loads(Path("t/best.toml").read_text())["settings"]
    assert run("train", "a2c", "mine.py:Lever", "--config=t/best.toml", "--out=r") == 0
    settings = tfl.load("r").settings
    assert (settings.learning_rate, settings.hidden_units) == (best["learning_rate"], (4,))
    with pytest.raises(tfl.Error, match="differs in space"):
        run(*command, "--space=gamma=0.5,0.9")


@pytest.mark.slow
def test_an_env_that_always_fails_ends_the_search_with_its_error(here):
    with pytest.raises(tfl.Error, match="Every trial.*no such valve"):
        run(*TUNE, "--space=gamma=0.5,0.9", "--set=env_kwargs.fault=raise", "--trials=100")


@pytest.mark.slow
def test_real_processes_share_the_trials_and_outlive_a_crash_and_a_stop():
    command = [*TUNE, "--space=gamma=uniform(0,1)", "--set=env_kwargs.fault=die once", "--jobs=2"]
    process = start(*command, "--trials=1000")
    wait_for("died", process)
    while "Its process died" not in process.stdout.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGTERM)
    assert "To continue later" in process.communicate()[0]
    assert process.returncode == 130
    begun = Path("t", JOURNAL).read_text().count('"datetime_start"')
    assert run(*command, f"--trials={begun + 4}") == 0
    outcomes = [x["outcome"] for x in rows("t/trials.csv")]
    assert len(outcomes) == begun + 4
    assert set(outcomes) - {"pruned"} == {"failed", "complete"}
    assert json.loads(Path("t", RECORD).read_text())["space"] == {"gamma": "uniform(0,1)"}


def test_the_setting_that_decides_the_score_is_the_most_important():
    searched = space_of("gamma=uniform(0,1)", "tau=uniform(0,1)", "n_step=1,2,3")
    trials = Study(Path(), searched, 0)
    with trials.open_for(30) as ticket:
        assert trials.begin("an earlier one", "here") is None
        while trial := trials.begin(ticket, "here"):
            trial.report(trial.params["tau"], 1)
            trials.end(trial.number, "complete", trial.params["tau"])
    shares = importances(trials.trials())
    assert max(shares, key=shares.get) == "tau"


def test_a_trial_is_pruned_by_its_latest_score():
    trials = Study(Path(), space_of("gamma=uniform(0,1)"), 0)

    def verdicts(ticket, scores):
        trial, found = trials.begin(ticket, "here"), []
        for stage, score in enumerate(scores, 1):
            trial.report(score, stage)
            found.append(trial.should_prune())
        return trial.number, found

    with trials.open_for(6) as ticket:
        for score in (130, 120, 110, 100):
            number, found = verdicts(ticket, [score] * 5)
            assert not any(found)
            trials.end(number, "complete", score)
        assert verdicts(ticket, [480, 9, 9, 9])[1] == [False, True, True, True]
        assert verdicts(ticket, [9, 115, 480, 114])[1] == [False, False, False, True]


@pytest.mark.parametrize("values", ["gamma=uniform(0,1)", "n_step=1,2,3,4,5,6"])
def test_no_settings_are_tried_twice_after_an_interruption(values):
    trials = Study(Path(), space_of(values), 0)
    with trials.open_for(6) as ticket:
        first, second = trials.begin(ticket, "one"), trials.begin(ticket, "other")
        trials.end(second.number, "complete", 1.0)
        trials.end(first.number, "interrupted")
        while trial := trials.begin(ticket, "one"):
            trials.end(trial.number, "complete", 1.0)
    assert len({str(trial.params) for trial in trials.trials()}) == 6


@pytest.mark.parametrize(
    ("tuned", "words"), [([1, 2, 3], "did not beat"), ([2, 4, 5], "chance"), ([7, 8, 9], "beats")]
)
def test_the_verdict_claims_no_more_than_the_seeds_show(tuned, words):
    assert words in _verdict(summarize(tuned), summarize([2, 3, 4]), "defaults", 3, (False, False))


def test_the_verdict_puts_a_cost_limit_before_the_return():
    high, low = summarize([20, 21, 22]), summarize([2, 3, 4])
    assert "is over cost_limit" in _verdict(high, low, "defaults", 3, (True, False))
    assert "keeps to cost_limit" in _verdict(low, high, "defaults", 3, (False, True))


@pytest.mark.slow
def test_a_stored_search_goes_on(here):
    shutil.copytree(ROOT / "tests" / "fixtures" / "v2" / "tune", "t")
    command = ["tune", "a2c", "CartPole-v1", "--no-preset", "--steps=40", "--seeds=0", "--out=t"]
    command += [f"--set={x}" for x in ("jit_compile=false", "eval_episodes=1", "hidden_units=4")]
    assert run(*command, "--no-default-space", "--space=gamma=uniform(0.5,1)", "--trials=2") == 0
    first, second = rows("t/trials.csv")
    assert first["gamma"] == "0.757" != second["gamma"]
