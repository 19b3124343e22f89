"""More steps than a run's schedules were laid out for."""

from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights
from tests.helpers.commands import SMALL, run
from tfagents_lite.agent.presets import AGENTS, presets_of
from tfagents_lite.cli.plan import Plan, stretched
from tfagents_lite.cli.run_files import read_changes
from tfagents_lite.cli.runs import check_settings
from tfagents_lite.cli.settings_file import SettingsFile
from tfagents_lite.schedules import Linear


@pytest.mark.slow
def test_resume_stretches_the_rate_that_ended_with_the_run_and_records_it(monkeypatch):
    monkeypatch.setattr(tfl.Agent, "export", lambda self, base: base)
    sets = ["learning_rate=linear(0.001,0,60)", "epsilon=linear(1,0.1,40)", "warmup_steps=20"]
    sets = [f"--set={x}" for x in (*sets, "jit_compile=false")]
    run("train", "dqn", "CartPole-v1", "--steps=60", "--out=r", *SMALL, *sets)
    before = tfl.load("r")
    assert run("resume", "r", "--steps=100") == 0
    after = tfl.load("r")
    assert after.settings.learning_rate == Linear(0.001, 0, 100)
    assert after.settings.epsilon == Linear(1, 0.1, 40)
    assert not same_weights(before, after)
    change = (60, "learning_rate", "linear(0.001, 0.0, 60)", "linear(0.001, 0.0, 100)")
    assert change in read_changes(Path("r"))
    run("resume", "r", "--steps=120", "--set=learning_rate=linear(0.002,0.001,100)")
    assert tfl.load("r").settings.learning_rate == Linear(0.002, 0.001, 100)


@pytest.mark.parametrize(
    ("name", "text", "longer"),
    [
        ("noise_scale", "Exponential (0.4, 0.05, 50k)", "Exponential (0.4, 0.05, 70000)"),
        ("critic_learning_rate", "linear(1e-3, 0, 60k)", "linear(1e-3, 0, 70000)"),
        ("epsilon", "linear(1, 0, 60k)", None),
        ("learning_rate", "linear(1e-3, 0, 80k)", None),
        ("learning_rate", "linear(1e-3, 1e-4, 20k)", None),
    ],
)
def test_which_schedules_are_stretched(name, text, longer):
    assert stretched({name: text}, 50_000, 70_000).get(name) == longer


@pytest.mark.parametrize("agent", AGENTS)
def test_no_preset_stops_learning_before_a_longer_run_ends(agent):
    for preset in presets_of(agent):
        given = {"agent": agent, "env": preset.env_id, "steps": 2 * preset.steps}
        rate = check_settings(Plan.gather(None, given, use_preset=True)).learning_rate
        assert not isinstance(rate, Linear) or rate.at(2 * preset.steps - 1) > 0


def test_a_files_schedule_follows_more_steps_and_an_arguments_does_not():
    Path("s.toml").write_text("agent=dqn\nenv=E\nsteps=50k\nlearning_rate=linear(0.1, 0, 50k)")
    given = {"steps": "70k", "epsilon": "linear(1, 0, 50k)"}
    settings = check_settings(Plan.gather(SettingsFile(Path("s.toml")), given, use_preset=False))
    assert (settings.learning_rate.steps, settings.epsilon.steps) == (70_000, 50_000)
