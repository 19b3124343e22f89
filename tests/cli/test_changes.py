"""`resume` with changes, from arguments and from an edited settings file."""

import csv
import math
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import replayed, same_weights
from tests.helpers.commands import SMALL, run
from tests.helpers.envs import Counter
from tfagents_lite.cli import runs
from tfagents_lite.cli.run_files import read_history

RECORD = Path("r/settings.toml")
QUICK = ["--set=jit_compile=false", "--set=warmup_steps=20", "--set=batch_size=8", *SMALL]
PAYS = """
from tests.helpers.envs import Counter
def much(limit=0): return Counter(trouble=lambda env: {"reward": 10.0})
def little(): return Counter(trouble=lambda env: {"reward": 2.0})
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "r"
    short = ["--set=env_kwargs.max_episode_steps=5", "--eval-every=50"]
    run("train", "dqn", "CartPole-v1", "--steps=100", "--seed=1", f"--out={out}", *QUICK, *short)
    return out


@pytest.fixture
def finished(trained, in_scratch_folder):
    shutil.copytree(trained, "r")


@pytest.fixture
def no_export(monkeypatch):
    """Exporting is most of a short run's time."""
    monkeypatch.setattr(tfl.Agent, "export", lambda self, base: base)


def files():
    paths = (path for path in Path("r").rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def edit(name, value):
    """Returns the number of the line."""
    lines = RECORD.read_text().split("\n")
    index = next(i for i, line in enumerate(lines) if line.startswith(f"{name} = "))
    lines[index] = f"{name} = {value}"
    RECORD.write_text("\n".join(lines))
    return index + 1


def changes(folder="r"):
    with Path(folder, "changes.csv").open() as file:
        return [tuple(row.values()) for row in csv.DictReader(file)]


def test_more_steps_at_a_new_rate_give_one_curve_moved_weights_and_a_new_export(finished, capsys):
    edit("learning_rate", 0)
    run("resume", "r", "--steps=150")
    frozen = tfl.load("r").policy.get_weights()
    assert run("resume", "r", "--steps=200", "--set=learning_rate=0.01") == 0
    text = capsys.readouterr().out
    assert "At step 150, learning_rate changes from 0.0 to 0.01." in text
    assert "old policy" not in text
    assert read_history(Path("r")).steps["eval/return"] == [50, 100, 150, 200]
    assert not np.array_equal(tfl.load("r").policy.get_weights()[-1], frozen[-1])
    assert tfl.load_policy("r/savedmodel/3").card["steps"] == 200
    assert tomllib.loads(RECORD.read_text())["settings"]["learning_rate"] == 0.01
    assert changes() == [
        ("100", "learning_rate", "0.001", "0.0"),
        ("100", "steps", "100", "150"),
        ("150", "learning_rate", "0.0", "0.01"),
        ("150", "steps", "150", "200"),
    ]


def test_an_edited_record_is_the_same_as_set(finished, no_export):
    shutil.copytree("r", "s")
    wanted = {"gamma": 0.5, "seed": 7, "tau": 0.5, "eval_every": 10, "steps": 140}
    for name, value in wanted.items():
        edit(name, value)
    run("resume", "r")
    run("resume", "s", *(f"--set={name}={value}" for name, value in wanted.items()))
    agent = tfl.load("r")
    assert (agent.settings.gamma, agent.seed) == (0.5, 7)
    assert same_weights(agent, tfl.load("s"))
    assert RECORD.read_text() == Path("s/settings.toml").read_text()
    assert sorted(changes()) == sorted(changes("s"))
    assert {row[1] for row in changes()} >= wanted.keys()
    assert read_history(Path("r")).steps["eval/return"][2:] == [110, 120, 130, 140]
    run("train", "--config", RECORD, "--steps=10", "--out=again")
    assert tfl.load("again").settings == agent.settings


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("frame_stack", 3, "frame_stack"),
        ("hidden_units", 16, "hidden_units"),
        ("gamma", 2, "from 0 to 1"),
        ("agent", '"A2C"', "cannot change"),
        ("env", '"Acrobot-v1"', "other spaces"),
    ],
)
def test_a_refused_change_names_its_line_and_touches_nothing(finished, name, value, message):
    if name == "hidden_units":
        RECORD.write_text(re.sub(r"\[\s+8,\s+\]", "[8]", RECORD.read_text()))
    before = files()
    with pytest.raises(tfl.Error, match=message):
        run("resume", "r", "--steps=200", f"--set={name}={value}")
    assert files() == before
    line, before = edit(name, value), files()
    with pytest.raises(tfl.Error, match=message) as error:
        run("resume", "r", "--steps=200")
    assert f"settings.toml, line {line}:" in str(error.value)
    assert files() == before


def test_a_change_that_a_callback_refuses_touches_nothing(finished):
    before = files()
    twin = ["--env=tf/CartPole-v1", "--set=env_kwargs={}", "--no-replay"]
    with pytest.raises(tfl.Error, match="info_keys needs a Gymnasium env"):
        run("resume", "r", "--steps=200", "--set=info_keys=a", *twin)
    assert files() == before


def test_fewer_steps_than_were_done_leave_the_record_alone(finished, capsys):
    before = files()
    assert run("resume", "r", "--steps=50") == 0
    assert "at step 100, already past 50" in capsys.readouterr().out
    assert run("resume", "r") == 0
    assert "complete" in capsys.readouterr().out
    assert files() == before


@pytest.mark.parametrize(
    ("arguments", "way_out"),
    [
        (["--set=gamma=0.5"], "--steps"),
        (["--set=eval_episodes=3"], "--steps"),
        (["--set=gamma=0.5", "--steps=50"], "--steps"),
        (["--no-replay"], "--steps"),
        (["--set=stop_at=1", "--steps=200"], "stop_at=none"),
    ],
)
def test_a_change_with_no_training_left_is_refused(finished, arguments, way_out):
    before = files()
    with pytest.raises(tfl.Error, match=f"no effect.*{way_out}"):
        run("resume", "r", *arguments)
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["agent.save", "write_changes", ".applied.toml", "training"])
def test_changes_are_recorded_once_wherever_a_kill_falls(finished, no_export, monkeypatch, victim):
    def die(*_):
        raise SystemExit

    write = runs.write_plan
    target = {
        "agent.save": ("tfagents_lite.Agent.save", die),
        "write_changes": ("tfagents_lite.cli.resuming.write_changes", die),
        ".applied.toml": (
            "tfagents_lite.cli.runs.write_plan",
            lambda plan, path: die() if path.name == victim else write(plan, path),
        ),
        "training": ("tfagents_lite.running.steps.StepTrainer.advance", die),
    }
    with monkeypatch.context() as patch:
        patch.setattr(*target[victim])
        with pytest.raises(SystemExit):
            run("resume", "r", "--steps=120", "--set=gamma=0.5")
    run("resume", "r"), run("resume", "r")
    assert sorted(changes()) == [("100", "gamma", "0.99", "0.5"), ("100", "steps", "100", "120")]
    assert (tfl.load("r").steps, tfl.load("r").settings.gamma) == (120, 0.5)


@pytest.mark.slow
def test_an_export_of_the_old_policy_is_said_to_be_one(no_export, capsys):
    Path("fading.py").write_text(
        "from tests.helpers.envs import Counter\nimport time\n"
        "def make(): return Counter(trouble=lambda env: {'reward': 1000 / time.process_time()})"
    )
    run("train", "dqn", "fading.py:make", "--steps=40", "--out=r", *QUICK)
    run("resume", "r", "--env=fading.py:make", "--steps=80")
    assert "still the old policy" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "rewards"), [(["--replay"], {2, 10}), ([], {2})])
def test_another_env_is_fine_tuned_on_with_or_without_the_replay(no_export, flag, rewards):
    Path("pays.py").write_text(PAYS)
    run("train", "dqn", "pays.py:much", "--steps=60", "--out=r", "--set=n_step=1", *QUICK)
    assert run("resume", "r", "--env=pays.py:little", "--steps=120", *flag) == 0
    agent = tfl.load("r")
    assert set(np.ravel(replayed(agent).reward)) == rewards
    assert agent.best.mean_return == 6
    assert tomllib.loads(RECORD.read_text())["env"] == "pays.py:little"
    assert [row[0] for row in changes() if row[1] == "env"] == ["60"]
    assert (("60", "replay", "kept", "dropped") in changes()) == (not flag)


@pytest.mark.slow
def test_a_value_set_on_the_envs_of_a_runs_checkpoint_holds_for_the_commands(no_export, capsys):
    env = "tests.helpers.envs:Counter"
    run("train", "dqn", env, "--steps=30", "--out=r", *QUICK)
    with tfl.load("r", Counter) as agent:
        agent.envs.set_attr("length", 7)
        agent.save(next(Path("r/checkpoints").glob("*30.tfl")))
    assert run("resume", "r", f"--env={env}", "--steps=90") == 0
    assert read_history(Path("r")).history["train/return"][-1] == 7
    assert run("evaluate", "r/checkpoints", env, "--episodes=1") == 0
    assert "Mean return 7.00" in capsys.readouterr().out


@pytest.mark.slow
def test_dropping_the_replay_alone_is_no_change_of_env(finished, no_export):
    run("resume", "r", "--steps=120", "--no-replay")
    assert changes() == [("100", "steps", "100", "120"), ("100", "replay", "kept", "dropped")]


def test_env_kwargs_that_a_released_record_lost_are_asked_for(finished):
    table = re.compile(r"\[settings\.env_kwargs\]\n.*")
    RECORD.write_text(table.sub('env_kwargs = "<custom>"', RECORD.read_text()))
    with pytest.raises(tfl.Error, match=r"line \d+: .*--set env_kwargs.NAME"):
        run("resume", "r", "--steps=120")


@pytest.mark.slow
def test_a_released_records_text_for_infinity_is_not_taken_for_an_edit(no_export):
    Path("pays.py").write_text(PAYS)
    run(
        "train",
        "dqn",
        "pays.py:much",
        "--steps=40",
        "--out=r",
        "--set=env_kwargs.limit=inf",
        *QUICK,
    )
    edit("limit", '"inf"'), Path("r/.applied.toml").unlink()
    run("resume", "r", "--env=./pays.py:much", "--steps=60")
    assert tfl.load("r").settings.env_kwargs == {"limit": math.inf}
    assert "env_kwargs" not in {row[1] for row in changes()}
