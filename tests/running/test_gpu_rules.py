"""Every agent on a stand-in for a GPU."""

import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers import gpu
from tests.helpers.agents import (
    ALL,
    XLA,
    replayed,
    same_weights,
    small,
    task_for,
    train,
    whole_state,
)
from tests.helpers.goals import March
from tests.helpers.gpu import assert_lives_on, devices_of
from tfagents_lite.cli import process
from tfagents_lite.compiling import Jit
from tfagents_lite.running.jobs import gpu_share

pytestmark = pytest.mark.slow


def test_the_stand_in_has_a_gpus_limits():
    with gpu.stand_in(), tf.device(gpu.DEVICE):
        assert devices_of([tf.Variable(1)]) == {"CPU:0"}
        assert devices_of([tf.Variable(1.0), tf.Variable(1, dtype=tf.int64)]) == {"CPU:1"}
        with pytest.raises(AssertionError, match="would copy"):
            tf.Variable([1.0]).scatter_nd_update([[0]], [2.0])
    assert not gpu.has_kernel("StringJoin", "GPU", ())
    assert not gpu.has_kernel("MatMul", "GPU", (("T", tf.uint8.as_datatype_enum),))


@pytest.mark.parametrize("twin", ["", "tf/"])
@pytest.mark.parametrize("name", ALL)
@pytest.mark.filterwarnings("error:XLA cannot compile")
def test_an_agent_trains_in_one_traced_loop_of_ops_that_a_gpu_has(name, twin):
    replay = {"prioritized": True, "n_step": 2, "frame_stack": 2} if name == "DQN" else {}
    with gpu.stand_in():
        agent = small(
            name,
            twin + task_for(name),
            device=gpu.DEVICE,
            normalize_observations=True,
            **XLA,
            **replay,
        )
        assert_lives_on("CPU:1", agent)
    programs = agent._learner.programs.traced
    left = set().union(*map(gpu.ops_left_to_the_host, programs.values()))
    if twin or name == "PGPE":
        assert left == set()
    else:
        # The env's step alone: one array goes to it, and one comes back.
        assert left == {("PyFunc",)}
        steps = [x for x, _ in gpu.nodes_of(programs["loop"]) if x.op == "PyFunc"]
        assert len(steps) == agent.settings.rollout_length
        sizes = {tuple(len(x.attr[key].list.type) for key in ("Tin", "Tout")) for x in steps}
        assert sizes == {(2, 1)}  # The second input is the relay's address, on the host.


class Counting(tfl.envs.CartPole):
    def initial_state(self, key):
        return super().initial_state(key), tf.zeros(self.num_envs, tf.int32)

    def advance(self, state, action, key):
        following, reward, terminated = super().advance(state[0], action, key)
        return (following, state[1] + 1), reward, terminated

    def observe(self, state):
        return super().observe(state[0])


@pytest.mark.parametrize("name", ["DQN", "PPO"])
@pytest.mark.filterwarnings("error:XLA cannot compile")
def test_memory_needs_no_op_that_a_gpu_lacks(name):
    memory = {"memory": "gru", "memory_units": 4, "memory_inputs": ["action", "reward"]}
    with gpu.stand_in():
        agent = small(name, task_for(name), device=gpu.DEVICE, **XLA, **memory)
        assert_lives_on("CPU:1", agent)
    programs = agent._learner.programs.traced.values()
    assert set().union(*map(gpu.ops_left_to_the_host, programs)) == {("PyFunc",)}


def test_an_env_may_keep_int32_state():
    with gpu.stand_in():
        agent = small("A2C", Counting, device=gpu.DEVICE, **XLA)
        train(agent, 16)
        loaded = tfl.load(agent.save("agent.tfl"), Counting)
        train(agent, 16), train(loaded, 16)
    assert same_weights(agent, loaded)


def replay_devices(agent):
    return devices_of(agent.experience.buffer.variables.values())


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (None, {"jit_compile": False}),
        (None, {"run_eagerly": True}),
        (March, {"hindsight": 2, **XLA}),
    ],
)
def test_a_replay_that_xla_does_not_write_is_on_the_host(env, settings):
    with gpu.stand_in():
        agent = small("DQN", env, device=gpu.DEVICE, prioritized=True, **settings)
        train(agent, 24)
    assert (devices_of(agent.q_network.weights), replay_devices(agent)) == ({"CPU:1"}, {"CPU:0"})
    assert agent.updates > 0


def test_a_replay_follows_xla_off_the_device_and_back_with_its_steps():
    with gpu.stand_in():
        agent = small("DQN", device=gpu.DEVICE, prioritized=True, frame_stack=2, **XLA)
        train(agent, 24)
        held = replayed(agent)
        for jit, device in [(False, "CPU:0"), (True, "CPU:1")]:
            agent.configure(jit_compile=jit)
            assert replay_devices(agent) == {device}
            np.testing.assert_equal(replayed(agent), held)
        agent._learner.programs.limit_to(Jit.NOTHING)  # As when XLA refuses an op.
        np.testing.assert_equal(replayed(agent), held)
        train(agent, 8)
    assert (replay_devices(agent), len(agent.experience.buffer)) == ({"CPU:0"}, 32)


def test_a_replay_on_the_device_is_filled_loaded_and_emptied_as_one_on_the_host_is():
    log = tfl.record(None, "CartPole-v1", 2, seed=0)

    def contents(device):
        agent = small("DQN", device=device, prioritized=True, frame_stack=2, **XLA)
        agent.remember(log)
        agent.save("agent.tfl")
        found = [whole_state(x) for x in (tfl.load("agent.tfl"), tfl.load("agent.tfl", num_envs=4))]
        agent.restart()
        assert replay_devices(agent) == {device.upper()}
        arrays = {k: x.numpy() for k, x in agent.experience.buffer.variables.items()}
        return [{k: x for k, x in each.items() if "replay/" in k} for each in found], arrays

    with gpu.stand_in():
        np.testing.assert_equal(contents(gpu.DEVICE), contents("cpu:0"))
        small("DQN", device=gpu.DEVICE, **XLA).fit_offline(log, 2, verbose=0)


def test_a_large_replay_stays_on_the_host_also_while_saved_and_loaded(monkeypatch):
    monkeypatch.setattr("tfagents_lite.experience.placing._LARGEST_ON_DEVICE", 1000)
    agent = small("DQN", device=gpu.DEVICE, prioritized=True, frame_stack=2, **XLA)
    train(agent, 40)
    assert devices_of(agent.q_network.weights) == {"CPU:1"}
    assert agent.updates > 0
    touched = []

    def noting(method):
        def noted(variable, *arguments, **options):
            if variable.shape.num_elements() >= 500:
                touched.append(tf.identity(0.0).device.rpartition("/device:")[2])
            return method(variable, *arguments, **options)

        return noted

    kind = type(agent.experience.buffer.variables["span"])
    for method in ("assign", "numpy", "scatter_nd_update", "sparse_read"):
        monkeypatch.setattr(kind, method, noting(getattr(kind, method)))
    with tf.device(gpu.DEVICE):  # Where an op with no scope of its own would run.
        loaded = tfl.load(agent.save("agent.tfl"))
        wider = tfl.load("agent.tfl", num_envs=4)
    assert set(touched) == {"CPU:0"}
    for each in (agent, loaded, wider):
        assert replay_devices(each) == {"CPU:0"}
    np.testing.assert_equal(replayed(loaded), replayed(agent))


@pytest.mark.parametrize(
    ("cpus", "gpus", "runs", "share"),
    [(8, 0, 9, 0.25), (16, 1, 20, 0.25), (16, 4, 3, 1), (4, 2, 20, 0.5)],
)
def test_a_sweeps_runs_share_the_gpus(cpus, gpus, runs, share):
    assert gpu_share({"CPU": cpus, "GPU": gpus}, runs) == share


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="the GPU works")
def test_a_driver_without_working_libraries_gets_one_line_with_the_reason(monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(process, "_has_nvidia_driver", lambda: True)
    process.explain_missing_gpu()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("TensorFlow cannot use this machine's GPU: ")
    assert "cuda" in line.lower()
