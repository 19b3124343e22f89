import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers import graph as graph_script
from tests.helpers.agents import ALL, python, replayed, small, train
from tests.helpers.envs import UNIT, Random
from tests.helpers.graph import Graph

GOOD = {"arm_angle": [[1000, 1001]], "gear": [3], "action_mask": [[1, 0, 1]]}
DETAILS = {"DQN": {"q_values"}, "A2C": {"probabilities"}, "PPO": {"probabilities"}}
DETAILS |= {"DDPG": {"mean"}, "TD3": {"mean"}, "SAC": {"mean", "stddev"}, "PGPE": set()}
DETAILS |= {"XQC": DETAILS["SAC"], "IQL": DETAILS["PPO"], "Bandit": {"q_values", "probabilities"}}


@pytest.mark.parametrize("name", ALL)
def test_every_agents_export_keeps_the_contract(name):
    agent = small(name)
    train(agent, 40)
    graph = Graph(agent.export("out"))
    assert graph.faults() == []
    sampled = {"sample"} if name in ("A2C", "PPO", "SAC", "XQC", "IQL", "Bandit") else set()
    assert set(graph.signatures) == {"serving_default", "details"} | sampled
    batch = np.random.default_rng(0).normal(size=(3, *agent.observation_space.shape))
    live, details = agent.predict(batch), graph.run({"observation": batch}, "details")
    assert set(live) == set(details) == {"action"} | DETAILS[name]
    for key in live:
        np.testing.assert_allclose(details[key], live[key], atol=1e-5)
    (alone,) = graph.run({"observation": batch[:1]}).values()
    np.testing.assert_allclose(alone, live["action"][:1], atol=1e-5)
    stored = tf.train.list_variables(str(graph.version / "variables" / "variables"))
    numbers = sum(np.prod(shape) for key, shape in stored if "OBJECT_GRAPH" not in key)
    assert numbers == agent.policy.count_params()


@pytest.mark.slow
def test_statistics_travel_with_the_policy():
    near_1000 = spaces.Box(np.float32([991, 7]), np.float32([1009, 7]))
    space = spaces.Dict(level=near_1000, gear=spaces.Discrete(2))
    agent = small(
        "DDPG", lambda: Random(space, UNIT), normalize_observations=True, learning_rate=0.002
    )
    train(agent, 200)
    assert replayed(agent).observation["level"][:, 0].min() > 990
    version = agent.export("out")
    batch = {"level": np.stack([near_1000.sample() for _ in range(16)]), "gear": np.arange(16) % 2}
    live = agent.predict(batch)["action"]
    assert live.std() > 1e-3
    assert Graph(version).run(batch)["action"] == pytest.approx(live, abs=1e-5)
    assert tfl.load(agent.save("a.tfl")).predict(batch)["action"] == pytest.approx(live, abs=1e-5)
    # By tensor name, in a process that cannot have restored any Python object.
    reply = json.loads(python(graph_script.__file__, version, PYTHONPATH="").stdout)["answers"][0]
    expected = agent.predict(Graph(version).sample_request())["action"]
    assert reply["action"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arm_angle": [[1000]]}, "shape_of_arm_angle"),
        ({"arm_angle": [[1000, np.nan]]}, "arm_angle is not finite"),
        ({"gear": [0]}, "gear is outside"),
        ({"gear": [1, 1]}, "differ in batch size"),
        ({"action_mask": [[0, 0, 0]]}, "allows no action"),
        ({"action_mask": [[256, 0, 1]]}, "action_mask is outside"),
    ],
)
def test_bad_input_is_an_error_from_inside_the_graph(masked, change, message):
    graph = Graph(masked[2])
    for signature in graph.signatures:
        assert graph.run(GOOD, signature)["action"] in (-1, 1)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            graph.run(GOOD | change, signature)


def test_the_card_describes_the_export(masked):
    card = json.loads((masked[2] / "assets.extra" / "card.json").read_text())
    assert (card["agent"], card["steps"], card["settings"]["batch_size"]) == ("DQN", 100, 8)
    assert card["inputs"]["arm_angle"]["path"] == ["Arm angle"]
    assert card["versions"]["tensorflow"] == tf.__version__


@pytest.mark.slow
def test_replicas_sample_differently_even_under_a_global_seed():
    tf.random.set_seed(1)
    try:
        version = small("A2C").export("out")
    finally:
        tf.random.set_seed(None)
    draws = [Graph(version).run({"observation": np.zeros((64, 4))}, "sample") for _ in range(2)]
    assert set(draws[0]["action"]) == {0, 1}
    assert not np.array_equal(draws[0]["action"], draws[1]["action"])


class Wrapped(keras.Layer):
    def __init__(self, function):
        super().__init__(name="culprit")
        self.function = function

    def call(self, x):
        return tf.ensure_shape(self.function(x), x.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.numpy_function(np.tanh, [x], tf.float32), "'culprit' calls back into Python"),
        (tf.function(lambda x: tf.tanh(x), jit_compile=True), "'culprit' needs XLA"),
        (lambda x: x - tf.reduce_mean(x, axis=0), "depends on the rest of its batch"),
        (lambda x: x + tf.random.normal(tf.shape(x)), "each time|random"),
    ],
)
def test_a_model_that_a_server_would_get_wrong_is_refused(function, message, tmp_path):
    with pytest.raises(tfl.Error, match=message):
        small("DQN", encoder=Wrapped(function)).export("out")
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("DQN", "CartPole-v1", {"dueling": True}),
        ("PPO", "Pendulum-v1", {"shared_trunk": True}),
        ("SAC", lambda: Random(spaces.Box(0, 1, (6, 6, 1)), UNIT), {"normalization": "batch"}),
    ],
)
def test_the_policy_saves_as_a_keras_file(name, env, settings):
    agent = small(name, env, normalize_observations=True, **settings)
    train(agent, 40)
    agent.policy.save("policy.keras")
    batch = np.float32([agent.observation_space.sample() for _ in range(4)]).clip(-3, 3)
    loaded = keras.saving.load_model("policy.keras")(batch)
    for key, expected in agent.predict(batch).items():
        np.testing.assert_allclose(loaded[key], expected, atol=1e-5)


@pytest.mark.slow
def test_litert_agrees_with_the_live_policy(masked):
    from ai_edge_litert.interpreter import Interpreter

    ddpg = small("DDPG")
    train(ddpg, 40)
    row = {"Arm angle": [[1000, 1001]], "gear": [3]}
    cases = [
        (masked[0], masked[0].predict(row, GOOD["action_mask"]), GOOD),
        (ddpg, ddpg.predict([[1, 0, 5]]), {"observation": [[1, 0, 5]]}),
    ]
    for agent, live, inputs in cases:
        path = agent.export(type(agent).__name__, format="litert")
        assert b"Flex" not in path.read_bytes()
        run = Interpreter(str(path)).get_signature_runner("details")
        dtypes = {name: spec["dtype"] for name, spec in run.get_input_details().items()}
        outputs = run(**{name: np.array(x, dtypes[name]) for name, x in inputs.items()})
        for key, expected in live.items():
            np.testing.assert_allclose(outputs[key], expected, atol=1e-4)
