import logging
import os
import sys
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.commands import run
from tests.helpers.envs import Random
from tfagents_lite.errors import DependencyError, ExportError
from tfagents_lite.serving import onnx_conversion
from tfagents_lite.serving.signatures import export_spec
from tfagents_lite.spaces.task import examples

VECTOR = spaces.Box(-1, 1, (4,))
MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    level=spaces.Box(-1, 1, (2,), np.float64),
    parts=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]),
    count=spaces.Box(0, 9, (), np.int16),
    flags=spaces.Box(0, 1, (2,), bool),
)
IMAGE = spaces.Box(0, 255, (3, 9, 9), np.uint8)
FAR = spaces.Box(np.array([2**40, -3]), np.array([2**40 + 9, 9]), dtype=np.int64)
CASES = {
    "DQN": (
        (MIXED, spaces.MultiDiscrete([2, 3], start=[1, -4]), "info"),
        {"dueling": True, "frame_stack": 2, "normalize_observations": True},
    ),
    "A2C": ((spaces.Discrete(4), spaces.MultiBinary(3), "info"), {}),
    "PPO": ((VECTOR, spaces.MultiDiscrete([2, 3]), "key"), {}),
    "DDPG": ((VECTOR, FAR), {}),
    "TD3": ((IMAGE, spaces.Box(-2, 1, ())), {"frame_stack": 2}),
    "SAC": ((VECTOR, spaces.Box(-2, 5, (2, 2), np.float64)), {"normalization": "batch"}),
    "PGPE": ((VECTOR, spaces.Discrete(3, start=5), "info"), {}),
}


def randomised(name, *task, **settings):
    agent, generator = small(name, lambda: Random(*task), **settings), np.random.default_rng(0)
    preprocessor = agent.policy.preprocessor
    preprocessor.adapt(tf.nest.map_structure(tf.constant, examples(preprocessor.task, 20)))
    for weight in agent.policy.weights[len(preprocessor.weights) :]:
        spread = np.prod(weight.shape[:-1]) ** -0.5
        values = generator.normal(size=weight.shape) * spread
        if "seed" not in weight.name:
            weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    return agent


def assert_agrees(agent, path):
    """In a plain session, at batch sizes that the export's own check does not use."""
    onnx.checker.check_model(path, full_check=True)
    session, task = onnxruntime.InferenceSession(path), agent.policy.task
    inputs = {x.name: x.shape for x in session.get_inputs()}
    assert inputs == {field.name: ["batch", *field.shape] for field in task.fields}
    for rows in (2, 33):
        fields = examples(task, rows)
        live = agent.policy.details(tf.nest.map_structure(tf.constant, fields))
        assert {x.name: x.shape for x in session.get_outputs()} == {
            name: ["batch", *x.shape[1:]] for name, x in live.items()
        }
        for name, found in zip(
            live, session.run(list(live), export_spec(agent.policy).send(fields)), strict=True
        ):
            expected = live[name].numpy()
            assert found.dtype == expected.dtype
            if found.dtype.kind == "i":
                np.testing.assert_array_equal(found, expected)
            else:
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert len(np.unique(live["action"], axis=0)) > 1


@pytest.mark.parametrize("name", CASES)
def test_every_agent_and_kind_of_space_converts(name):
    task, settings = CASES[name]
    agent = randomised(name, *task, **settings)
    path = agent.export("out", "onnx")
    assert path == Path("out/1/model.onnx")
    assert_agrees(agent, path)
    assert tfl.load_policy(path).card["signatures"] == ["details"]


class Own(keras.Layer):
    def __init__(self, function):
        super().__init__(name="own")
        self.function = function

    def call(self, x):
        return self.function(x)


@pytest.mark.slow
def test_a_users_layers_convert():
    table = tf.constant(np.linspace(-1, 1, 160, dtype=np.float32).reshape(4, 40))
    encoder = keras.Sequential(
        [
            Own(lambda x: tf.sign(x) * tf.math.log1p(tf.abs(x)) @ table),
            layers.Dense(6, "gelu"),
            layers.LayerNormalization(),
            layers.Dropout(0.5),
            layers.Dense(6, "celu"),
            layers.GRU(5, activation="gelu"),
        ]
    )
    agent = randomised("TD3", spaces.Box(-3, 3, (3, 4)), VECTOR, encoder=encoder)
    assert_agrees(agent, agent.export("out", "onnx"))


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_a_mixed_precision_policy_converts_and_acts_as_the_live_one(precision):
    keras.mixed_precision.set_global_policy(precision)
    try:
        agent = randomised("TD3", VECTOR, VECTOR)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    batch = examples(agent.policy.task, 16)["observation"]
    found = tfl.load_policy(agent.export("out", "onnx")).predict(batch)["mean"]
    np.testing.assert_allclose(found, agent.predict(batch)["mean"], atol=1e-5)


def test_an_input_that_is_named_like_an_output_takes_a_prefix():
    seen = spaces.Dict(action=spaces.Discrete(2), observation_action=VECTOR, mean=VECTOR)
    agent = randomised("TD3", seen, VECTOR)
    policy = tfl.load_policy(agent.export("out", "onnx"))
    paths = {name: spec["path"] for name, spec in policy.card["inputs"].items()}
    assert paths == {
        "observation_observation_action": ["action"],
        "observation_action": ["observation_action"],
        "observation_mean": ["mean"],
    }
    assert {x.name for x in onnx.load("out/1/model.onnx").graph.input} == paths.keys()
    row = seen.sample()
    assert policy.act(row) == pytest.approx(agent.act(row), abs=1e-5)


WORDS = layers.IntegerLookup(vocabulary=[0, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.math.lgamma(x + 9), "layer 'own' uses Lgamma.*format='savedmodel'"),
        (
            lambda x: tf.cast(tf.math.erf(tf.cast(x, tf.float64)), tf.float32),
            "layer 'own' does not convert.*Erf",
        ),
        (
            lambda x: tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape),
            "layer 'own' calls back into Python",
        ),
        (lambda x: tf.cast(WORDS(tf.cast(x, tf.int64)), tf.float32), "layer 'own' uses Lookup"),
        (lambda x: x - tf.reduce_mean(x, axis=0), "depends on the rest of its batch"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_refused(function, message):
    agent = randomised("TD3", VECTOR, VECTOR, encoder=Own(function))
    with pytest.raises(ExportError, match=message):
        agent.export("out", "onnx")
    assert list(Path("out").iterdir()) == []


def test_a_wrong_action_from_right_scores_is_not_published(monkeypatch):
    def mistranslated(node):
        node.op_type = node.op_type.replace("ArgMax", "ArgMin")
        return [node]

    monkeypatch.setattr(onnx_conversion, "_spelled_out", mistranslated)
    with pytest.raises(ExportError, match="action differs"):
        randomised("DQN", VECTOR, spaces.Discrete(3)).export("out", "onnx")


@pytest.mark.parametrize("module", ["onnx", "onnxruntime", "tf2onnx.convert"])
def test_a_missing_package_names_the_extra(module, masked, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DependencyError, match="'onnx' extra"):
        masked[0].export("out", "onnx")


def test_exporting_is_silent_and_leaves_the_environment_and_logging_alone(
    masked, monkeypatch, caplog
):
    # tf2onnx sets TensorFlow's log level as it is imported.
    monkeypatch.delitem(sys.modules, "tf2onnx.convert", raising=False)
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")
    loggers = tf.get_logger(), logging.getLogger("tf2onnx"), logging.getLogger()

    def state():
        return dict(os.environ), [(x.level, [*x.handlers], [*x.filters]) for x in loggers]

    before = state()
    masked[0].export("out", "onnx")
    assert state() == before
    assert caplog.messages == []


@pytest.mark.slow
def test_the_callback_and_the_command_export_and_the_commands_play_it(capsys):
    agent = small("DQN")
    train(agent, 4, tfl.callbacks.Export("out", format="onnx"))
    assert run("export", str(agent.save("a.tfl")), "out", "--format", "onnx") == 0
    assert sorted(map(str, Path("out").glob("*/model.onnx"))) == [
        "out/1/model.onnx",
        "out/2/model.onnx",
    ]
    capsys.readouterr()
    assert run("evaluate", "out", "CartPole-v1", "--episodes", "2", "--seed", "3") == 0
    assert f"{agent.evaluate(episodes=2, seed=3).mean_return:.4g}" in capsys.readouterr().out
    assert run("play", "out/1", "CartPole-v1", "--out", "a.gif", "--max-steps", "2") == 0
    assert Path("a.gif").is_file()
    with pytest.raises(ExportError, match="holds onnx versions"):
        agent.export("out")
