"""What users stored with a release opens whole. The fixtures are never made again."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers import stored
from tests.helpers.agents import ALL, ROOT, replayed, train
from tests.helpers.commands import run

FIXTURES = ROOT / "tests" / "fixtures"
STATE = FIXTURES / "v1" / "state"
POLICIES = json.loads((FIXTURES / "v1" / "policies" / "expected.json").read_text())


@pytest.mark.parametrize("name", ALL)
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


@pytest.mark.parametrize("case", sorted(path.stem for path in STATE.glob("*.tfl")))
def test_the_optimizers_and_the_replay_of_format_1_come_back_and_train_on(case):
    expected = dict(np.load(STATE / f"{case}.npz"))
    agent = tfl.load(STATE / f"{case}.tfl", stored.ENVS.get(case))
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
