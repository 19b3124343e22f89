"""`record` and `train --data`."""

from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, same_weights
from tests.helpers.commands import SMALL, JobsHere, run

pytestmark = pytest.mark.slow

TINY = ["--set=hidden_units=8", "--set=jit_compile=false", "--seed=0"]


@pytest.fixture(autouse=True)
def log(in_scratch_folder):
    assert run("record", "random", "CartPole-v1", "--out=log.npz", "--episodes=10", "--seed=0") == 0


def test_a_run_without_an_env_resumes_exactly_from_another_folder_and_exports(monkeypatch):
    assert run("train", "dqn", "--data=log.npz", "--steps=40", "--out=whole", *TINY) == 0
    assert run("train", "dqn", "--data=log.npz", "--steps=20", "--out=halves", *TINY) == 0
    monkeypatch.chdir("halves")
    assert run("resume", ".", "--steps=40") == 0
    assert same_weights(tfl.load("."), tfl.load("../whole"))
    assert tfl.load_policy(".").act([0, 0, 0, 0]) in (0, 1)
    assert Path("curve.png").is_file()


def test_a_recorded_export_is_cloned_and_scored_on_the_env(capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    teacher, data = ROOT / "savedmodels/dqn_cartpole", "cart/teacher-v0"
    assert run("record", teacher, "CartPole-v1", f"--out={data}", "--episodes=2") == 0
    assert (
        run("train", "ppo", "CartPole-v1", f"--data={data}", "--imitate", "--steps=20", *SMALL) == 0
    )
    assert "fresh episodes" in capsys.readouterr().out
    assert "loss/held_out" in next(Path("runs").glob("*/progress.csv")).read_text()


def test_changed_data_is_refused_until_it_is_named_again():
    assert run("train", "dqn", "--data=log.npz", "--steps=10", "--out=run", *TINY) == 0
    tfl.record(None, "CartPole-v1", 3, seed=1).save("log.npz")
    Path("run/result.json").unlink()
    assert run("resume", "run") == 0  # Only the export is left, which needs no data.
    with pytest.raises(tfl.Error, match="log.npz has changed.*--data"):
        run("resume", "run", "--steps=20")
    assert tfl.load("run").updates == 10
    assert run("resume", "run", "--steps=20", "--data=log.npz") == 0
    assert "10,data," in Path("run/changes.csv").read_text()
    assert run("resume", "run", "--steps=30") == 0


def test_a_sweep_takes_no_more_seeds_on_changed_data(monkeypatch):
    monkeypatch.setattr("tfagents_lite.cli.sweeps.open_jobs", JobsHere)
    command = ["sweep", "dqn", "CartPole-v1", "--set=data=log.npz", "--steps=5", "--out=s"]
    command += [*TINY[:2], "--set=eval_episodes=1"]
    assert run(*command, "--seeds=0") == 0
    tfl.record(None, "CartPole-v1", 3, seed=1).save("log.npz")
    with pytest.raises(tfl.Error, match="log.npz has changed"):
        run(*command, "--seeds=0-1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("record random CartPole-v1 --out=log.npz", "never overwrites"),
        ("train dqn --data=log.xlsx", "neither an .npz file nor a Minari id"),
        ("train dqn --data=other.npz", "no dataset at"),
        ("train ppo --data=log.npz", "no replay"),
        ("train dqn --data=log.npz --stop-at=3", "stop_at would have no effect"),
        ("train dqn CartPole-v1 --imitate", "--data"),
        ("train sac Pendulum-v1 --data=log.npz", "dataset's actions"),
    ],
)
def test_a_mistake_is_named_before_a_run_is_made(arguments, message):
    with pytest.raises(tfl.Error, match=message):
        run(*arguments.split())
    assert not Path("runs").exists()
