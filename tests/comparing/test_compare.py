"""`compare`, and the processes that it shares with `sweep` and `tune`."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import small_settings
from tests.helpers.commands import start
from tfagents_lite.errors import SettingsError, UsageError, WorkerError
from tfagents_lite.running.jobs import Job, LocalJobs, run_all

SMALL = small_settings("A2C", num_envs=2)


def comparison(**scores):
    count = len(next(iter(scores.values())))
    history = tfl.History()
    for step in (10, 20):
        history.add(step, {"train/return": step})
    histories = {name: [history] * count for name in scores}
    return tfl.Comparison("Title", list(range(count)), scores, histories, {})


def test_the_table_ranks_the_candidates_and_the_plot_has_a_band_for_each():
    result = comparison(**{"low": [0, 1, 2, 3, 4], "[high] $": [3, 5, 6, 7, 1000]})
    assert (result.interquartile_mean("[high] $"), result.probability("low", "[high] $")) == (
        6,
        0.06,
    )
    first, second = str(result).splitlines()[3:]
    assert (first.split()[:3], first.split()[-1]) == (["[high]", "$", "6.00"], "94%")
    assert second.startswith("low")
    assert len(result.plot("curves.png").axes[0].collections) == 2
    with pytest.raises(SettingsError, match="no candidate 'middle'"):
        result.interval("middle")


@pytest.mark.parametrize(("over", "first"), [([1], "greedy"), ([0, 2], "thrifty")])
def test_a_return_that_is_mostly_over_its_limit_is_ranked_last(over, first):
    costs = {"greedy": [4, 5, 9], "thrifty": [1, 2, 3]}
    result = comparison(greedy=[7, 8, 9], thrifty=[1, 2, 3])
    lines = str(dataclasses.replace(result, costs=costs, over_limit={"greedy": over})).splitlines()
    assert lines[3].startswith(first)
    assert {x.split()[0]: x.split()[-2] for x in lines[3:5]} == {
        "greedy": "6.00",
        "thrifty": "2.00",
    }
    assert lines[5].startswith("greedy ended over its cost_limit with the seed")
    assert "cost" not in str(result)


def test_a_notebook_can_show_the_plots():
    result = comparison(only=[1.0, 2.0])
    for figure in (result.plot(), result.histories["only"][0].plot()):
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_with_too_few_seeds_it_says_so_and_gives_no_interval():
    result = comparison(only=[1.0, 2.0])
    assert result.interval("only") is None
    assert "Too few seeds" in str(result)
    assert not result.plot().axes[0].collections


@pytest.mark.parametrize(
    ("candidates", "options", "words"),
    [
        ([tfl.PPO], {}, "must be a dict"),
        ({"a": "PPO"}, {}, "A candidate is"),
        ({"a": functools.partial(tfl.PPO, seed=1)}, {}, "seed of its own"),
        ({"a": functools.partial(tfl.PPO, gama=1)}, {}, "Did you mean 'gamma'"),
        ({"a": tfl.PPO}, {"seeds": [1, 1]}, "distinct"),
        ({"a": tfl.PPO}, {"seeds": 10**12}, "at most"),
        ({"a": tfl.PPO}, {"jobs": 0}, "jobs"),
    ],
)
def test_a_mistake_is_refused_before_any_process_starts(candidates, options, words, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(SettingsError, match=words):
        tfl.compare(candidates, "CartPole-v1", 100, **options)


@pytest.mark.slow
def test_local_classes_and_envs_score_as_they_would_here(monkeypatch):
    class Doubled(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    class Broken(tfl.A2C):
        def train_step(self, batch, key):
            advantage = batch.advantage
            if key[0] == key[0]:  # On a tensor, so the process needs this class's source.
                advantage *= np.nan
            return super().train_step(batch._replace(advantage=advantage), key)

    spec = gymnasium.envs.registration.EnvSpec(
        "Doubled-v0", lambda: Doubled(gymnasium.make("CartPole-v1"))
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    candidates = {
        "plain": functools.partial(tfl.A2C, **SMALL),
        "broken": lambda env, seed: Broken(env, seed=seed, **SMALL),
    }
    result = tfl.compare(candidates, spec.id, 200, [4, 2, 9], episodes=2, jobs=1, verbose=0)
    expected = []
    for seed in result.seeds:
        agent = candidates["plain"](spec.id, seed=seed)
        agent.fit(200, verbose=0)
        expected.append(agent.evaluate(episodes=2, seed=seed).mean_return)
    assert result.scores["plain"] == expected
    assert result.diverged == {"plain": [], "broken": [4, 2, 9]}
    assert "broken diverged with the seeds 4, 2, 9" in str(result)
    assert result.histories["plain"][0].steps["train/steps"][-1] == 200


@pytest.mark.ray
def test_with_an_address_the_runs_go_to_ray_and_score_the_same(monkeypatch):
    def make(env, seed):
        Path(f"{seed}.txt").write_text(os.environ.get("RAY_JOB_ID", ""))
        return tfl.A2C(env, seed=seed, **SMALL)

    here = tfl.compare({"a": make}, "CartPole-v1", 200, 2, verbose=0)
    assert not Path("1.txt").read_text()
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert tfl.compare({"a": make}, "CartPole-v1", 200, 2, verbose=0).scores == here.scores
    assert Path("1.txt").read_text()


@pytest.mark.slow
def test_an_error_in_a_run_arrives_with_its_cause():
    with pytest.raises(WorkerError, match=r"(?s)bad failed with the seed 0.*ZeroDivisionError"):
        tfl.compare({"bad": lambda env, seed: 1 / 0}, "CartPole-v1", 10, 1, verbose=0)


def test_a_process_serves_its_groups_jobs_and_is_replaced_after_a_failure():
    todo = [Job(os.getpid, group=group) for group in "abab"]
    with contextlib.closing(LocalJobs(2)) as jobs:
        first = {job: x.value for job, x in run_all(jobs, todo[:2])}
        assert [x.value for _, x in run_all(jobs, [todo[2]])] == [first[todo[0]]]
        ((_, died),) = run_all(jobs, [Job(lambda: print("bye") or os._exit(1), group="b")])
        assert died == (False, "bye")
        ((_, again),) = run_all(jobs, [todo[3]])
        assert again.succeeded and again.value not in first.values()
        with Path(os.devnull).open("w") as file, pytest.raises(UsageError, match="cannot be sent"):
            jobs.start(Job(lambda: file))


@pytest.mark.slow
def test_a_sweep_in_one_process_gives_the_runs_that_train_would():
    options = ["a2c", "CartPole-v1", "--steps=128", "--no-preset", "--set=jit_compile=false"]
    options += ["--set=eval_episodes=1"]
    sweep = start("sweep", *options, "--seeds=0,1", "--grid=gamma=0.5,0.9", "--jobs=1", "--out=s")
    alone = start("train", *options, "--seed=1", "--set=gamma=0.9", "--out=alone")
    for process in (sweep, alone):
        printed = process.communicate()[0]
        assert process.returncode == 0, printed
    (last,) = Path("s").glob("gamma=0.9*/seed-1")
    assert all(map(np.array_equal, tfl.load(last).get_weights(), tfl.load("alone").get_weights()))
