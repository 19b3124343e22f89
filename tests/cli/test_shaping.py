import shlex
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.commands import SMALL, run
from tfagents_lite.cli import runs

ERRAND, SCALED = "tests.helpers.goals:Errand", "tests.helpers.goals:Scaled(by=3)"
OPTIONS = [*SMALL, "--set=observation_keys=age", "--set=jit_compile=false", "--out=run"]


@pytest.mark.slow
def test_a_run_with_own_code_resumes_by_its_printed_command_and_is_scored(capsys):
    shape = [f"--wrapper={SCALED}", "--set=reset_options.length=4", "--sample", "--best-by=success"]
    assert run("train", "a2c", ERRAND, "--steps=64", *shape, *OPTIONS) == 0
    assert (
        "12.0 ± 0.00 on 2 fresh episodes, sampled, and succeeds in 100%" in capsys.readouterr().out
    )
    with pytest.raises(tfl.Error, match="never imports code"):
        run("resume", "run", "--steps=128", f"--env={ERRAND}")
    command = shlex.split(runs.resume_command(Path("run"), runs.read_plan(Path("run"))))
    assert run(*command[1:], "--steps=128") == 0
    assert Path("run/changes.csv").read_text().count("\n") <= 2  # At most `steps` changed.
    capsys.readouterr()
    for source in ("run", "run/savedmodel"):
        flags = [f"--wrapper={SCALED}", "--set=reset_options.length=2", "--sample"]
        assert run("evaluate", source, ERRAND, *flags) == 0
        assert "Mean return 6.00" in capsys.readouterr().out


@pytest.mark.slow
def test_a_settings_file_holds_gymnasiums_wrappers_and_never_imports_one(capsys):
    text = 'agent = "a2c"\nenv = "CartPole-v1"\nsteps = 64\n[settings]\nwrappers = ["%s"]\n'
    Path("s.toml").write_text(text % SCALED)
    with pytest.raises(tfl.Error, match="never imports code"):
        run("train", "--config=s.toml")
    Path("s.toml").write_text(text % "TimeLimit(max_episode_steps=3)")
    assert run("train", "--config=s.toml", "--out=run", "--set=jit_compile=false") == 0
    assert run("resume", "run", "--steps=256") == 0
    assert capsys.readouterr().out.count("scores 3.00 ") == 2
