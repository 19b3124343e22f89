from pathlib import Path

import pytest

import tfagents_lite as tfl
from tfagents_lite.cli.config import Config, parse_assignments
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.runs import check_settings
from tfagents_lite.cli.sweeps import parse_grid, parse_seeds
from tfagents_lite.presets import AGENTS, presets_of

HEAD = 'agent = "DQN"\nenv = "CartPole-v1"\n'


def read(content, use_preset=False, **given):
    Path("s.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    plan = Plan.gather(Config(Path("s.toml")), given, use_preset)
    return plan, check_settings(plan)


@pytest.mark.parametrize(
    "content",
    [
        HEAD + "steps = 100_000\n[settings]\nhidden_units = [64, 32]\n",
        "\ufeffAgent = dqn\r\nenv = CartPole-v1\r\nsteps = 1e5\r\nHidden Units = 64,32\r\n",
        (HEAD + "steps: 100k # many\nhidden-units = '64, 32'").encode("utf-16"),
    ],
)
def test_settings_as_people_type_them(content):
    plan, settings = read(content)
    assert (plan.agent, plan.env, plan.steps) == ("DQN", "CartPole-v1", 100_000)
    assert settings.hidden_units == (64, 32)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("steps = 50,000", "comma could mark"),
        ("gamma = 0,99", "comma could mark"),
        ("hidden_units = 1,024", "not 1,024"),
        ("gamma = 2", "from 0 to 1"),
        ("gama = 0.9", "Did you mean 'gamma'"),
        ("agent = 'A2C'", "set twice"),
        ("what is this", "expected '='"),
        ("x = " + "[" * 5000, "nested more than 16"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_its_line_and_cause(line, message):
    with pytest.raises(tfl.Error, match=f"s.toml, line 3: .*{message}"):
        read(HEAD + line)


@pytest.mark.parametrize(
    ("content", "message"),
    [("#" * 70_000, "64 KiB"), ("a = 1\n" * 501, "500 lines"), ("format_version = 2", "upgrade")],
    ids=["size", "lines", "version"],
)
def test_a_file_past_the_limits_is_refused(content, message):
    with pytest.raises(tfl.Error, match=message):
        read(content)


def test_arguments_beat_the_file_and_the_file_beats_the_preset():
    given = parse_assignments(["Batch-Size=7", "env_kwargs.sutton_barto_reward=True"])
    plan, settings = read(HEAD + "gamma = 0.5\nbatch_size = 3", use_preset=True, **given)
    assert (plan.steps, settings.gamma, settings.batch_size) == (50_000, 0.5, 7)
    assert settings.env_kwargs == {"sutton_barto_reward": True}


def test_a_file_never_imports_an_env():
    plan, _ = read('agent = "DQN"\nenv = "mine.py:Env"')
    with pytest.raises(tfl.Error, match="never imports code"):
        plan.trusted_env()


def test_seeds_and_grids():
    assert parse_seeds("0-2, 7") == [0, 1, 2, 7]
    grid = parse_grid(["gamma=0.9, 0.99", "hidden_units=[8,8],[4]"])
    assert grid == {"gamma": ["0.9", "0.99"], "hidden_units": ["[8,8]", "[4]"]}
    with pytest.raises(tfl.Error, match="one network or several"):
        parse_grid(["hidden_units=64,64"])


@pytest.mark.parametrize("agent", AGENTS)
def test_every_preset_is_valid_and_shared_with_its_twin(agent):
    kind = getattr(tfl, agent)
    for preset in presets_of(agent):
        kind.Settings.read(agent, preset.settings)
    first = presets_of(agent)[0]
    tuned = kind.from_preset(f"tf/{first.env_id}", activation="elu").settings
    assert tuned == kind.Settings.read(agent, {**first.settings, "activation": "elu"})
    with pytest.raises(tfl.Error, match="no preset"):
        kind.from_preset("Taxi-v0")
