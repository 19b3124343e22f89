"""No command overwrites a file that it did not write, or results that it cannot make again."""

import shutil
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ROOT
from tests.helpers.commands import run

RUN = ROOT / "tests" / "fixtures" / "v1" / "run"


def files():
    return {x: x.read_bytes() for x in Path().rglob("*") if x.is_file() and x.name != ".lock"}


def test_resume_leaves_a_folder_with_the_users_own_settings_file_alone():
    Path("settings.toml").write_text('# Mine\nagent = "DQN"\nenv = "CartPole-v1"\nsteps = 10\n')
    before = files()
    with pytest.raises(tfl.Error, match="not a run.*train --config"):
        run("resume", ".")
    assert files() == before


def test_a_finished_run_without_checkpoints_is_not_started_again():
    shutil.copytree(RUN, "r", ignore=shutil.ignore_patterns("checkpoints"))
    before = files()
    with pytest.raises(tfl.Error, match="checkpoints of r are gone"):
        run("resume", "r")
    assert files() == before


def test_plot_takes_a_free_name():
    Path("curves.png").write_text("mine")
    assert run("plot", RUN) == 0
    assert Path("curves.png").read_text() == "mine"
    assert Path("curves-2.png").read_bytes().startswith(b"\x89PNG")
