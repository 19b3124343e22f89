"""Every agent on a stand-in for a GPU."""

import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers import gpu
from tests.helpers.agents import ALL, XLA, replayed, same_weights, small, task_for, train
from tests.helpers.gpu import assert_lives_on, devices_of
from tfagents_lite.cli import process
from tfagents_lite.running.jobs import gpu_share

pytestmark = pytest.mark.slow


def test_the_stand_in_has_a_gpus_limits():
    with gpu.stand_in(), tf.device(gpu.DEVICE):
        assert devices_of([tf.Variable(1)]) == {"CPU:0"}
        assert devices_of([tf.Variable(1.0), tf.Variable(1, dtype=tf.int64)]) == {"CPU:1"}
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


def test_a_large_replay_stays_on_the_host_also_while_saved_and_loaded(monkeypatch):
    monkeypatch.setattr("tfagents_lite.experience.replay._LARGEST_ON_DEVICE", 1000)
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
        assert devices_of(each.experience.buffer.variables.values()) == {"CPU:0"}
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
