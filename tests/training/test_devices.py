import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tensorflow.python.framework import kernels  # noqa: TID251 - no public API lists kernels

import tfagents_lite as tfl
from tests.helpers.agents import ALL, GRADIENT, XLA, actions_for, small, task_for, train
from tests.helpers.envs import Random
from tfagents_lite.agent.saving import snapshot
from tfagents_lite.serving.graphs import all_nodes


def devices_of(variables):
    plain = (v.value if isinstance(v, keras.Variable) else v for v in variables)
    return {v.device.rpartition("/device:")[2] for v in plain}


def assert_lives_on(device, agent):
    train(agent, 40)
    replay = (
        agent.experience.buffer.variables.values() if hasattr(agent.experience, "buffer") else ()
    )
    state = [x for x in snapshot(agent._parts, False)[1].values() if hasattr(x, "assign")]
    assert devices_of([*state, *replay]) == {device} == {agent.device}
    assert agent.updates > 0
    observation = np.zeros(agent.observation_space.shape)
    exported = tfl.load_policy(agent.export("out"))
    assert exported.act(observation) == pytest.approx(agent.act(observation), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("DQN", "CartPole-v1"),
        ("PPO", "CartPole-v1"),
        ("PGPE", "CartPole-v1"),
        ("DDPG", "tf/Pendulum-v1"),
    ],
)
def test_everything_lives_on_the_chosen_device(name, env):
    assert_lives_on("CPU:1", small(name, env, device="cpu:1", jit_compile=name in ("DQN", "DDPG")))


def test_a_large_replay_stays_in_host_memory(monkeypatch):
    monkeypatch.setattr("tfagents_lite.experience.replay._LARGEST_ON_DEVICE", 1000)
    agent = small("DQN", device="cpu:1", prioritized=True, **XLA)
    train(agent, 40)
    assert devices_of(agent.experience.buffer.variables.values()) == {"CPU:0"}
    assert devices_of(agent.q_network.weights) == {"CPU:1"}
    assert agent.updates > 0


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


# The executor runs these itself, and the last is the bridge to a Gymnasium env.
NOT_KERNELS = {"Placeholder", "StatefulPartitionedCall", "PartitionedCall", "PyFunc"}


@functools.cache
def runs_on_gpu(op, dtype):
    for kernel in kernels.get_registered_kernels_for_op(op).kernel:
        allowed = [c.allowed_values.list.type for c in kernel.constraint if c.name == "T"]
        if kernel.device_type in ("GPU", "DEFAULT", "XLA_GPU_JIT") and (
            not dtype or all(dtype in types for types in allowed)
        ):
            return True
    return False


@pytest.mark.parametrize("twin", ["", "tf/"])
@pytest.mark.parametrize("name", ALL)
def test_every_op_in_the_loop_has_a_gpu_or_xla_kernel(name, twin):
    replay = {"prioritized": True, "n_step": 2, "frame_stack": 2} if name == "DQN" else {}
    agent = small(name, twin + task_for(name), normalize_observations=True, **replay)
    train(agent, 24)
    programs = [
        *agent._parts.learner.runner.programs.values(),
        getattr(getattr(agent._parts.trainer, "loop", None), "program", None),
    ]
    graphs = [p.concrete.graph.as_graph_def() for p in programs if p is not None]
    used = {
        (node.op, node.attr["T"].type if "T" in node.attr else 0)
        for graph in graphs
        for node in all_nodes(graph)
    }
    assert len(used) > 30
    assert not twin or "PyFunc" not in dict(used)
    assert not runs_on_gpu("StringJoin", 0)
    assert [x for x in used if x[0] not in NOT_KERNELS and not runs_on_gpu(*x)] == []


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


@functools.cache
def strategy():
    """TensorFlow's collectives get confused by a second strategy in one process."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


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
