"""Workers on real Ray. Every cluster here is private to this machine's loopback address."""

import contextlib
import csv
import functools
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import python, small, train
from tests.helpers.cluster import LocalCluster, kill_tree
from tests.helpers.commands import run
from tests.helpers.envs import Counter, die, hang, once
from tests.helpers.goals import AGE, Errand, Scaled
from tfagents_lite.running import cluster

pytestmark = pytest.mark.ray


def ray_processes():
    def is_ray(process):
        with contextlib.suppress(psutil.Error):
            return any("ray" in part for part in process.cmdline()[:3])

    return list(filter(is_ray, psutil.Process().children(recursive=True)))


def assert_gone(processes):
    assert processes
    left = psutil.wait_procs(processes, timeout=20)[1]
    assert [p for p in left if p.status() != psutil.STATUS_ZOMBIE] == []


class Numbered(Counter):
    """Each step pays a number that no other step pays, in any process."""

    def reset(self, *, seed=None, options=None):
        self.episode = seed % 2**21  # Times eight, still exact in float32.
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.episode * 8 + self.count, *rest


def assert_replay_is_whole(agent):
    buffer = agent.experience.buffer
    slot, envs = tf.range(len(buffer), dtype=tf.int64), buffer.layout.num_envs
    rows = buffer.steps(slot // envs, tf.cast(slot % envs, tf.int32))
    seen = (rows.observation["observation"], rows.next_observation["observation"])
    reward, before, after = (x.numpy().ravel() for x in (rows.reward, *seen))
    assert len(reward) == agent.steps
    # A doubled rollout would repeat within a few rows. Far apart, two episodes' numbers may clash.
    assert all(len(set(reward[at : at + 24])) == 24 for at in range(len(reward) - 24))
    assert (after == before + 1).all()
    assert (reward % 8 == after).all()


def test_a_local_run_never_imports_ray():
    code = "from tests.helpers.agents import *; train(small('A2C'), 8);"
    assert python("-c", code + "print('ray' in sys.modules)").stdout.strip() == "False"


def test_synchronous_updates_do_not_depend_on_the_number_of_workers():
    class Local(keras.Layer):
        def call(self, x):
            return 2 * x

    handler = signal.getsignal(signal.SIGTERM)
    cluster.connect()
    processes = ray_processes()
    try:
        memory = {"memory": "gru", "memory_units": 4, "memory_inputs": ["action", "reward"]}
        for name, env, workers, extra in (
            ("PPO", "Pendulum-v1", 3, {}),
            ("PGPE", "CartPole-v1", 2, {}),
            ("A2C", "CartPole-v1", 2, memory),
            ("PGPE", "CartPole-v1", 2, memory),
        ):
            weights = []
            for count in (0, workers):
                settings = {"workers": count, "encoder": Local, **extra}
                with small(name, env, num_envs=4, **settings) as agent:
                    train(agent, 1000 if name == "PPO" else 200)
                weights.append(np.concatenate([w.ravel() for w in agent.get_weights()]))
            np.testing.assert_allclose(*weights, rtol=1e-3, atol=1e-3)
    finally:
        cluster.disconnect()
    assert_gone(processes)
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize(("act", "cause"), [(die, "being replaced"), (hang, "took no step")])
def test_a_worker_that_fails_is_replaced_and_no_transition_is_doubled(act, cause, tmp_path):
    env = functools.partial(Numbered, 5, trouble=once(tmp_path / "struck", 21, act))
    settings = {"workers": 2, "worker_timeout": 3, "max_staleness": 2, "replay_capacity": 10**5}
    with small("DQN", env, **settings) as agent, pytest.warns(UserWarning, match=cause):
        logs = {}
        while not sum(logs.get("workers/replaced", [])):
            logs = train(agent, 200)
        logs = train(agent, 200)
        processes = ray_processes()
    assert_gone(processes)
    assert max(logs["workers/staleness"]) <= 2
    assert max(logs["workers/queue"]) <= 4
    if act is die:
        with tfl.load(agent.save("agent.tfl"), env, workers=3) as agent, pytest.warns(match="new"):
            train(agent, 400)
    assert agent.updates == (agent.steps - 12) // 4
    assert_replay_is_whole(agent)


def test_workers_get_the_shaped_env_and_a_curriculum_and_report_success():
    shape = {"wrappers": [Scaled], "reset_options": {"length": 4}, **AGE}
    with small("A2C", Errand, workers=2, **shape) as agent:
        agent.envs.set_attr("level", [1, 3])
        assert agent.envs.call("raise_level", 1) == (2, 4)
        logs = train(agent, 8)
    assert (logs["train/return"], logs["train/success"]) == ([24], [1])


def test_a_worker_that_keeps_failing_ends_the_run_after_a_checkpoint():
    def my_trouble(env):
        raise LookupError("the licence server is down")

    def flaky(env):
        return my_trouble(env) if env.total > 8 or Path(marker).exists() else None

    marker = Path("failed").resolve()
    stamp = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marker.touch())
    agent = small("A2C", lambda: Counter(trouble=flaky), workers=1)
    with (
        pytest.warns(UserWarning, match="being replaced"),
        pytest.raises(tfl.Error, match="(?s)my_trouble.*the licence server is down"),
    ):
        train(agent, 800, stamp, tfl.callbacks.Checkpoint("saved"), steps_per_epoch=8)
    resumed = tfl.load("saved", Counter, workers=2)
    assert resumed.steps == 8

    def interrupt(*_):
        processes.extend(ray_processes())
        signal.raise_signal(signal.SIGINT)

    processes = []
    with pytest.warns(UserWarning, match="new episodes"), pytest.raises(KeyboardInterrupt):
        train(
            resumed, 800, keras.callbacks.LambdaCallback(on_epoch_end=interrupt), steps_per_epoch=8
        )
    assert resumed.steps == 16
    assert_gone(processes)


def test_a_worker_moves_to_a_node_that_joins_and_training_outlives_its_loss(tmp_path, monkeypatch):
    def where(env):
        return {"info": {"second": os.environ["NODE"] == "second"}}

    with LocalCluster(tmp_path) as stack:
        stack.start_head()
        monkeypatch.setenv("RAY_ADDRESS", stack.address)
        env = functools.partial(Numbered, 5, trouble=where)
        agent = stack.enter_context(small("DQN", env, workers=2, replay_capacity=10**5))
        board = tfl.callbacks.TensorBoard(info_keys=["second"])
        train(agent, 200, board)
        # An autoscaler adds a node for the core that is asked for and not there.
        groups = sys.modules["ray"].util.placement_group_table().values()
        assert sorted(group["state"] for group in groups) == ["CREATED", "PENDING"]
        second = stack.start_node("second")
        while not train(agent, 200, board)["info/second"][-1]:
            assert agent.steps < 50_000, "no worker was placed on the second node"
        kill_tree(second)
        with pytest.warns(UserWarning, match="being replaced"):
            while not train(agent, 200)["workers/replaced"][-1]:
                pass
        assert train(agent, 400, board)["info/second"][-1] < 0.05
    assert_replay_is_whole(agent)


def test_a_sweep_reports_and_picks_up_where_it_stopped(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    command = ["sweep", "a2c", "CartPole-v1", "--steps=64", "--no-preset", "--out=s", "--ray"]
    command += ["--set=jit_compile=false", "--set=eval_episodes=2", "--seeds=0"]
    assert run(*command, "--grid=gamma=0.5") == 0
    (result,) = Path("s").glob("*/seed-0/result.json")
    written = result.stat().st_mtime_ns
    assert run(*command, "--grid=gamma=0.5,0.9") == 0
    printed = capsys.readouterr().out
    assert "1 of 2 runs to do" in printed
    assert "│ gamma=0.9 │" in printed
    assert result.stat().st_mtime_ns == written
    with Path("s/results.csv").open() as file:
        assert {row["settings"] for row in csv.DictReader(file)} == {"gamma=0.5", "gamma=0.9"}
    assert {tfl.load(path).settings.gamma for path in Path("s").glob("*/seed-0")} == {0.5, 0.9}
    assert Path("s/curves.png").exists()


def test_a_search_runs_on_ray(capsys):
    command = ["tune", "a2c", "CartPole-v1", "--steps=64", "--trials=2", "--seeds=0", "--ray"]
    assert run(*command, "--set=jit_compile=false", "--set=eval_episodes=2", "--out=t") == 0
    assert "[2/2] trial" in capsys.readouterr().out
    with Path("t/results.csv").open() as file:
        assert "preset" in {row["settings"] for row in csv.DictReader(file)}
