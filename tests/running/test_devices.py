import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import ALL, GRADIENT, XLA, actions_for, python, small, task_for, train
from tests.helpers.envs import Random
from tests.helpers.games import Nim
from tests.helpers.gpu import assert_lives_on

pytestmark = pytest.mark.slow


@pytest.mark.gpu
@pytest.mark.parametrize("twin", ["", "tf/"])
@pytest.mark.parametrize("name", ALL)
def test_a_gpu_is_used_when_there_is_one(name, twin):
    assert_lives_on("GPU:0", small(name, twin + task_for(name), **XLA))


@pytest.mark.gpu
def test_an_agent_learns_on_a_gpu():
    agent = tfl.PPO.from_preset("tf/CartPole-v1", seed=0)
    agent.fit(verbose=0)
    assert agent.evaluate("CartPole-v1").mean_return > 475


@contextlib.contextmanager
def precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(
    ("name", "policy"),
    [(name, "mixed_float16") for name in ("DQN", "PPO", "DDPG", "SAC")]
    + [(name, "mixed_bfloat16") for name in ("A2C", "TD3", "PGPE")],
)
def test_mixed_precision_trains_and_exports_float32(name, policy):
    with precision(policy):
        agent = small(name, jit_compile=name in ("DQN", "A2C"))
        before = agent.policy.get_weights()
        train(agent, 200)
        version = agent.export("out")
    network = agent.policy.network
    assert policy in {layer.dtype_policy.name for layer in network.layers}
    scaled = isinstance(agent.optimizer, keras.optimizers.LossScaleOptimizer)
    assert scaled == (policy == "mixed_float16")
    assert not np.array_equal(before[-1], agent.policy.get_weights()[-1])
    assert not any(w.dtype.itemsize < 4 for w in agent.get_weights())
    batch = np.ones((1, *agent.observation_space.shape))
    for key, value in tfl.load_policy(version).predict(batch).items():
        assert value.dtype in (np.float32, np.int64)
        np.testing.assert_allclose(value, agent.predict(batch)[key], atol=1e-6)


def test_nested_branches_train_without_xla_when_tensorflow_has_one_thread():
    """Loss scaling nests one branch in another. One thread is what a one-core process gets."""
    program = """
import faulthandler, keras
from tests.helpers.agents import small, train
faulthandler.dump_traceback_later(120, exit=True)
keras.config.set_dtype_policy("mixed_float16")
agent = small("PPO", jit_compile=False)
train(agent, 200)
print(agent.steps, int(agent.optimizer.iterations) > 0)
"""
    assert python("-c", program, TF_NUM_INTEROP_THREADS="1").stdout.split() == ["200", "True"]


@functools.cache
def strategy():
    """TensorFlow's collectives get confused by a second strategy in one process."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_game_trains_on_another_device_and_on_replicas(name):
    with strategy().scope():
        replicated = small(name, Nim)
    for agent in (small(name, Nim, device="cpu:1", jit_compile=True), replicated):
        before = agent.policy.get_weights()[-1]
        train(agent, 48)
        assert not np.array_equal(before, agent.policy.get_weights()[-1])


@pytest.mark.parametrize("name", GRADIENT)
def test_two_replicas_match_one_device(name):
    env = functools.partial(Random, spaces.Box(-3, 3, (3,)), actions_for(name))
    env = "tf/CartPole-v1" if name == "PPO" else env
    settings = {"optimizer": "sgd", "learning_rate": 0.1, "max_gradient_norm": 0.05}
    settings |= {"prioritized": True} if name == "DQN" else {}
    single = small(name, env, **settings)
    with strategy().scope():
        double = small(name, env, **settings)
    start = single.get_weights()
    histories = [train(agent, 48) for agent in (single, double)]
    assert double.device == "CPU:0, CPU:1"
    assert max(abs(a - b).max() for a, b in zip(start, single.get_weights(), strict=True)) > 1e-3
    for ours, theirs in zip(double.get_weights(), single.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
    for tag in (tag for tag in histories[0] if tag.startswith("loss/")):
        assert histories[1][tag] == pytest.approx(histories[0][tag], abs=1e-4)
    loaded = tfl.load(double.save("agent.tfl"))
    batch = np.ones((1, *double.observation_space.shape))
    assert loaded.value(batch) == pytest.approx(double.value(batch), abs=1e-5)
    assert tfl.load_policy(double.export("out")).act(batch[0]) == pytest.approx(
        loaded.act(batch[0]), abs=1e-5
    )
