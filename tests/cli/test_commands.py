import csv
import json
import tomllib
from pathlib import Path

import imageio_ffmpeg
import pytest
from PIL import Image

import tfagents_lite as tfl
from tests.helpers.agents import ALL, ROOT, python, same_weights, task_for
from tests.helpers.commands import SMALL, run, start
from tests.helpers.server import stand_in

CARTPOLE = ROOT / "savedmodels" / "dqn_cartpole"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run's folder, and all that its process printed."""
    out = tmp_path_factory.mktemp("runs") / "a run $x"
    process = start(
        "train",
        "dqn",
        "cartpole-v1",
        "--steps=2k",
        f"--out={out}",
        *SMALL,
        PYTHONIOENCODING="ascii",
    )
    text = process.communicate()[0]
    assert process.returncode == 0, text
    return out, text


def test_train_leaves_a_whole_run_and_no_noise(finished):
    out, text = finished
    for pattern in ("events.out.*", "curve.png", "checkpoints/*.tfl", "savedmodel/1/*.pb"):
        assert any(out.glob(pattern)), pattern
    assert text.startswith("Using no preset.")
    assert text.endswith(f"tensorboard --logdir '{out}'\n")
    assert "warning" not in text.lower()
    with (out / "progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["train/steps"] for row in rows] == ["1000", "2000"]
    best = max(rows[::-1], key=lambda row: float(row["eval/return"]))
    assert tfl.load_policy(out).card["steps"] == int(best["train/steps"])


@pytest.mark.slow
def test_settings_toml_reproduces_the_run(finished):
    record = tomllib.loads((finished[0] / "settings.toml").read_text())
    assert record["versions"]["tfagents_lite"] == tfl.__version__
    assert run("train", "--config", finished[0] / "settings.toml", "--out=again") == 0
    assert tfl.load("again").seed == record["seed"]
    assert same_weights(tfl.load("again"), tfl.load(finished[0]))


def test_train_never_overwrites(finished):
    with pytest.raises(tfl.Error, match="never overwrites.*resume"):
        run("train", "dqn", "CartPole-v1", "--out", finished[0])


def test_export_plot_and_evaluate_a_run(finished, capsys):
    out = finished[0]
    run("export", out, "served"), run("plot", out, "--out=c.png")
    assert Image.open("c.png").format == "PNG"
    capsys.readouterr()
    with stand_in("served") as server:
        for source in (out, "served/1", server.url):
            run("evaluate", source, "CartPole-v1", "--episodes=3", "--seed=1")
    lines = capsys.readouterr().out.splitlines()
    assert lines == [lines[0]] * 3
    assert "over 3 episodes" in lines[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL[1:])
def test_every_agent_trains_and_trains_further(name):
    short = ["--set=env_kwargs.max_episode_steps=10", "--set=jit_compile=false"]
    assert run("train", name, task_for(name), "--steps=100", "--out=r", *SMALL, *short) == 0
    assert run("resume", "r", "--steps=1100") == 0
    assert tfl.load("r").steps >= 1100
    assert tfl.load_policy("r/savedmodel/2").card["agent"] == name


def test_play_records_without_a_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    # Seeded, since a GIF merges equal frames, and from some starts the pole barely moves.
    run("play", CARTPOLE, "tf/CartPole-v1", "--max-steps=20", "--seed=1")
    assert Image.open("episode-1.gif").n_frames > 3
    run("play", CARTPOLE, "CartPole-v1", "--max-steps=20", "--out=e.mp4")
    assert imageio_ffmpeg.count_frames_and_secs("e.mp4")[0] == 20


@pytest.mark.slow
def test_a_users_env_is_named_by_file_or_module(capsys):
    Path("my env.py").write_text(
        "from tests.helpers.envs import Counter\nclass Mine(Counter): pass"
    )
    run("check-env", "tests.helpers.envs:Counter", "--steps=9")
    assert "Counter can be trained on" in capsys.readouterr().out
    options = ["--set=subprocess=true", "--set=num_envs=2", "--set=env_kwargs.length=4"]
    run("train", "a2c", "my env.py:Mine", "--steps=32", "--out=r", *SMALL, *options)
    assert json.loads(Path("r/result.json").read_text())["mean_return"] == 4
    with pytest.raises(tfl.Error, match="never imports code"):
        run("resume", "r", "--steps=64")
    assert run("resume", "r", "--steps=64", "--env=my env.py:Mine") == 0


@pytest.mark.slow
def test_a_printed_preset_is_a_settings_file(capsys):
    run("presets", "ddpg", "pendulum-v1")
    Path("preset.toml").write_text(capsys.readouterr().out)
    short = ["--no-preset", "--steps=4", "--eval-episodes=1", "--set=jit_compile=false"]
    assert run("train", "--config=preset.toml", "--out=run", *short) == 0
    tuned = tfl.DDPG.from_preset("Pendulum-v1", jit_compile=False).get_config()
    assert (
        tfl.load("run").get_config()
        == tuned
        != tfl.DDPG("Pendulum-v1", jit_compile=False).get_config()
    )


@pytest.mark.slow
def test_a_mistake_prints_one_message_and_leaves_nothing():
    process = start("train", "dqn", "Pendulum-v1")
    (line,) = process.communicate()[0].splitlines()
    assert line.startswith("Error: DQN needs discrete actions")
    assert process.returncode == 1
    assert not any(Path().iterdir())


def test_help_imports_no_tensorflow():
    done = python("-X", "importtime", "-m", "tfagents_lite", "--help")
    assert "check-env" in done.stdout
    assert "typer" in done.stderr
    assert "tensorflow" not in done.stderr
    assert "numpy" not in done.stderr


def test_arguments_are_read_before_tensorflow_is_imported():
    """Otherwise it would print its notices before the command could silence them."""
    code = (
        "import sys; from tfagents_lite.cli import jobs, main;"
        "main._plan(None, ['gamma=0.9'], True, agent='dqn', env='CartPole-v1', steps='1M');"
        "assert 'tensorflow' not in sys.modules"
    )
    assert python("-c", code).stderr == ""
