"""What a run's folder records, and what the commands do when it is damaged or out of reach."""

import datetime
import errno
import math
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.commands import SMALL, JobsHere, run
from tfagents_lite.cli.run_files import read_history

ENV = """
from tests.helpers.envs import Counter
def make(**kwargs):
    open("seen.txt", "w").write(repr(sorted(kwargs.items())))
    return Counter()
"""
TRAIN = ["train", "a2c", "mine.py:make", "--steps=40", "--set=jit_compile=false", *SMALL]


@pytest.fixture(autouse=True)
def own_env(in_scratch_folder):
    Path("mine.py").write_text(ENV)


@pytest.mark.slow
def test_env_kwargs_come_back_as_they_went_in():
    kwargs = {"start": datetime.date(2020, 1, 1), "limit": math.inf, "word": "inf", "cap": None}
    typed = ["start=2020-01-01", "limit=inf", 'word="inf"', "cap=null"]
    run(*TRAIN, "--out=r", *(f"--set=env_kwargs.{text}" for text in typed))
    for command in (
        ["resume", "r", "--env=mine.py:make"],
        ["evaluate", "r", "mine.py:make", "--episodes=1"],
        ["evaluate", "r/checkpoints", "mine.py:make", "--episodes=1"],
    ):
        Path("seen.txt").unlink()
        assert run(*command) == 0
        assert Path("seen.txt").read_text() == repr(sorted(kwargs.items()))


@pytest.mark.slow
def test_a_sweep_hands_its_runs_the_env_kwargs_as_typed(monkeypatch):
    monkeypatch.setattr("tfagents_lite.cli.sweeps.open_jobs", JobsHere)
    shared = ["--set=env_kwargs.start=2020-01-01", "--set=jit_compile=false", "--steps=40"]
    grid = ["--seeds=0", "--grid=env_kwargs.limit=inf", "--set=eval_episodes=1"]
    assert run("sweep", "a2c", "mine.py:make", *shared, *grid) == 0
    kwargs = [("limit", math.inf), ("start", datetime.date(2020, 1, 1))]
    assert Path("seen.txt").read_text() == repr(kwargs)


@pytest.mark.slow
def test_an_empty_progress_file_does_not_block_resume():
    run(*TRAIN, "--out=r")
    for content in ("", "\n", "\0" * 99, "train/st"):
        Path("r/progress.csv").write_text(content)
        assert not read_history(Path("r")).history
    Path("r/result.json").unlink()
    assert run("resume", "r", "--env=mine.py:make") == 0
    assert Path("r/result.json").exists()
    assert run("resume", "r", "--env=mine.py:make", "--steps=80") == 0
    assert read_history(Path("r")).steps["eval/return"] == [128]


@pytest.mark.parametrize(
    "command", [TRAIN, [*TRAIN, "--out=r"], ["sweep", "a2c", "mine.py:make"]], ids=len
)
def test_a_read_only_working_folder_gets_one_message(command, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", refuse)  # File modes would not stop root.
    with pytest.raises(tfl.Error, match="Cannot .*Read-only file system"):
        run(*command)
