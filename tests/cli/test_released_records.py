"""Records of earlier formats keep the meaning that they had."""

import shutil
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ROOT
from tfagents_lite.checkpoints import upgrade
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.settings_file import SettingsFile
from tfagents_lite.cli.sweeps import record_command

V2 = ROOT / "tests" / "fixtures" / "v2"


@pytest.fixture(autouse=True)
def a_default_has_changed(monkeypatch):
    monkeypatch.setitem(upgrade._FORMER_DEFAULTS[2], "A2C", {"gae_lambda": 0.5})


def read(path, **given):
    return Plan.gather(SettingsFile(Path(path)), given, use_preset=False)


def test_only_an_earlier_format_implies_the_earlier_defaults():
    assert read(V2 / "best.toml").settings["gae_lambda"] == 0.5
    assert read(V2 / "best.toml", gae_lambda=0.7).settings["gae_lambda"] == 0.7
    Plan("A2C", "CartPole-v1").write(Path("new.toml"), {})
    assert read("new.toml").settings == {}


def test_the_earlier_default_of_exact_resume_vouches_for_no_env():
    assert "exact_resume" not in read(V2 / "settings.toml").settings
    read(V2 / "settings.toml", exact_resume=True).write(Path("new.toml"), {})
    assert read("new.toml").settings["exact_resume"] is True


@pytest.mark.parametrize("from_record", [False, True])
def test_a_released_search_hands_its_trials_its_own_defaults(from_record):
    shutil.copytree(V2 / "tune", "t")
    head = "format_version = 2\n" * from_record
    Path("s.toml").write_text(f"{head}agent = 'A2C'\nenv = 'CartPole-v1'\nsteps = 40")
    given = {"eval_episodes": 1, "hidden_units": 4, "jit_compile": False}
    record_command(Path("t/tune.json"), read("s.toml", **given), "search").write(
        Path("plan.toml"), {}
    )
    assert read("plan.toml").settings["gae_lambda"] == 0.5
    with pytest.raises(tfl.Error, match="differs in settings"):
        record_command(Path("t/tune.json"), read("s.toml", gae_lambda=0.7, **given), "search")
