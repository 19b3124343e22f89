"""What users stored with a release opens whole. The fixtures are never made again."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers import stored
from tests.helpers.agents import FOR_ENVS, ROOT, replayed, train
from tests.helpers.commands import JobsHere, run
from tfagents_lite.checkpoints.plain import for_people
from tfagents_lite.checkpoints.upgrade import ADDED_SETTINGS
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.runs import check_settings
from tfagents_lite.cli.settings_file import SettingsFile

FIXTURES = ROOT / "tests" / "fixtures"
STATES = {path.stem: path for path in sorted(FIXTURES.glob("*/state/*.tfl"))}
POLICIES = json.loads((FIXTURES / "v1" / "policies" / "expected.json").read_text())


@pytest.mark.parametrize("name", FOR_ENVS)
@pytest.mark.filterwarnings("ignore:The saved episodes")  # Another CPU rounds differently.
def test_a_checkpoint_of_format_1_opens_whole(name):
    expected = json.loads((FIXTURES / "v1" / "expected.json").read_text())[name]
    agent = tfl.load(FIXTURES / "v1" / f"{name}.tfl")
    assert (agent.steps, agent.updates) == (expected["steps"], expected["updates"])
    for key, value in agent.predict(expected["observations"]).items():
        np.testing.assert_allclose(value, expected[key], atol=1e-5)
    train(agent, 100)
    assert agent.updates > expected["updates"]


def test_a_run_of_format_1_opens_with_its_settings_and_its_export():
    expected = json.loads((FIXTURES / "v1" / "expected.json").read_text())["run"]
    shutil.copytree(FIXTURES / "v1" / "run", "old")
    for key, value in tfl.load_policy("old").predict(expected["observations"]).items():
        np.testing.assert_allclose(value, expected[key], atol=1e-5)
    assert run("train", "--config=old/settings.toml", "--out=again") == 0
    assert tfl.load("again").settings == tfl.load("old").settings
    assert run("resume", "old", "--steps=400") == 0
    assert tfl.load("old").steps == 400


def flat(arrays):
    return np.concatenate([np.ravel(x) for x in arrays if x is not None])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", STATES)
def test_the_released_optimizers_and_replay_come_back_and_train_on(case):
    expected = dict(np.load(STATES[case].with_suffix(".npz")))
    own_env = {"env": stored.ENVS[case], "exact_resume": True} if case in stored.ENVS else {}
    agent = tfl.load(STATES[case], **own_env)
    found = {"counts": [agent.steps, agent.updates], "weights": flat(agent.get_weights())}
    for name in ("optimizer", "critic_optimizer", "temperature_optimizer"):
        if hasattr(agent, name):
            found[name] = flat(v.numpy() for v in getattr(agent, name).variables)
    if agent.best:
        found["best"] = flat([agent.best.mean_return, agent.best.steps, *agent.best.weights])
    if "replay" in expected:
        drawn = flat(tf.nest.flatten(replayed(agent, 16, n_step=3)))
        np.testing.assert_allclose(drawn, expected.pop("replay"), rtol=1e-6)
    later = expected.pop("weights_later")
    np.testing.assert_equal(found, expected)
    stored.go_on(case, agent)
    # Another CPU rounds differently, but by far less than these steps move the weights.
    moved = np.abs(later - expected["weights"])
    assert np.median(np.abs(flat(agent.get_weights()) - later)) <= 0.01 * np.median(moved)


@pytest.mark.parametrize("kind", POLICIES)
def test_a_released_keras_policy_gives_its_outputs(kind):
    policy = keras.saving.load_model(FIXTURES / "v1" / "policies" / f"{kind}.keras")
    outputs = policy(np.float32([[0.6, -0.8]]))
    assert outputs.keys() == POLICIES[kind].keys()
    for name, expected in POLICIES[kind].items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["onnx", "litert"])
@pytest.mark.parametrize("case", ["sac", "dict-actions"])
def test_a_released_converted_export_gives_its_outputs(case, kind):
    pytest.importorskip({"onnx": "onnxruntime", "litert": "ai_edge_litert"}[kind])
    folder = FIXTURES / "v2" / "exports"
    expected = json.loads((folder / f"{case}.json").read_text())
    policy = tfl.load_policy(folder / f"{case}-{kind}")
    outputs = policy.predict(expected["observations"], expected["action_mask"])
    assert outputs.keys() == expected["outputs"].keys()
    for name, values in expected["outputs"].items():
        np.testing.assert_allclose(outputs[name], values, atol=1e-5)


def test_a_released_dataset_with_dict_actions_and_masks_opens():
    log = tfl.Dataset.load(FIXTURES / "v2" / "log.npz")
    assert log.rewards.tolist() == [1, 1, 1, 0, 0, 0, 0, 1]
    assert log.actions["job"].tolist() == [2, 1, 1, 0, 0, 0, 0, 2]
    assert log.actions["speed"][0] == pytest.approx([1.6526798])
    assert log.action_masks[np.arange(8), log.actions["job"]].all()


@pytest.mark.slow
def test_a_stored_agent_with_memory_acts_as_it_did_in_every_form_and_trains_on():
    folder = FIXTURES / "v1" / "memory"
    expected, agent = (
        json.loads((folder / "expected.json").read_text()),
        tfl.load(folder / "SAC.tfl"),
    )
    for player in (agent.player(), tfl.load_policy(folder / "savedmodel").player()):
        actions = [player.act(x, reward=-float(i)) for i, x in enumerate(expected["observations"])]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    policy = keras.saving.load_model(folder / "policy.keras")
    np.testing.assert_equal(policy.get_weights(), agent.policy.get_weights())
    assert (agent.steps, agent.updates) == (expected["steps"], expected["updates"])
    train(agent, 8)
    assert agent.updates > expected["updates"]


def settings_of(text):
    Path("s.toml").write_text(text)
    return check_settings(Plan.gather(SettingsFile(Path("s.toml")), {}, use_preset=False))


@pytest.mark.parametrize(
    ("version", "name"), [(v, name) for v in (1, 2) for name in FOR_ENVS if (v, name) != (1, "XQC")]
)
def test_a_released_record_keeps_the_defaults_of_its_release(version, name):
    released = json.loads((FIXTURES / f"v{version}" / "defaults.json").read_text())[name]
    record = f"format_version = {version}\nagent = '{name}'\nenv = 'E'"
    found = for_people(dict(settings_of(record)))
    added = {key: value for key, value in for_people(ADDED_SETTINGS).items() if key in found}
    # True was only the default, so it vouched for no env.
    assert found == added | released | ({"exact_resume": None} if name != "PGPE" else {})


def test_a_record_of_format_1_keeps_the_default_rate_of_its_optimizer():
    record = "format_version = 1\nagent = 'PGPE'\nenv = 'E'\noptimizer = 'adam'"
    assert settings_of(record).learning_rate == 0.02


@pytest.mark.slow
def test_a_released_sweep_goes_on_with_its_own_defaults_and_preset(monkeypatch):
    monkeypatch.setattr("tfagents_lite.cli.sweeps.open_jobs", JobsHere)
    shutil.copytree(FIXTURES / "v1" / "sweep", "s")
    command = ["sweep", "dqn", "CartPole-v1", "--seeds=0", "--steps=40", "--out=s"]
    command += ["--set=jit_compile=false", "--set=eval_episodes=1"]
    assert run(*command) == 0
    settings = tfl.load("s/base/seed-0").settings
    assert (settings.activation, settings.n_step) == ("relu", 5)
    with pytest.raises(tfl.Error, match="other settings"):
        run(*command, "--set=n_step=2")


def test_the_settings_files_of_format_2_open():
    whole = settings_of((FIXTURES / "v2" / "settings.toml").read_text())
    best = settings_of((FIXTURES / "v2" / "best.toml").read_text())
    assert (whole.gamma, best.gamma) == (0.99, 0.757)
    assert dict(whole) == dict(best) | {"gamma": 0.99}


def test_a_settings_file_of_format_3_opens():
    settings = settings_of((FIXTURES / "v3" / "settings.toml").read_text())
    assert (settings.gamma, settings.unit_free, settings.drift_share) == (0.9, True, 0.5)
