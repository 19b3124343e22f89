import contextlib
import functools
import multiprocessing
import signal
import subprocess
import time

import gymnasium
import gymnasium.envs.classic_control
import psutil
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, small, train
from tests.helpers.envs import Counter, die, reports_process
from tfagents_lite.envs import processes


def env_processes():
    return [p for p in psutil.Process().children() if "tfagents_lite.envs.processes" in p.cmdline()]


def test_subprocesses_give_the_serial_runs_weights_on_a_locally_registered_env():
    class Local(gymnasium.envs.classic_control.CartPoleEnv):
        pass

    gymnasium.register("LocalPole-v0", Local, max_episode_steps=15)
    serial = small("A2C", "LocalPole-v0")
    train(serial, 200)
    with small("A2C", "LocalPole-v0", subprocess=True) as parallel:
        train(parallel, 200)
        assert len(env_processes()) == 2
    assert same_weights(serial, parallel)
    assert not env_processes()


@pytest.mark.slow
def test_subprocesses_do_not_load_tensorflow():
    env = functools.partial(Counter, trouble=reports_process)
    with small("A2C", env, subprocess=True) as agent:
        history = train(agent, 8, tfl.callbacks.TensorBoard(info_keys=["tensorflow"]))
    assert history["info/tensorflow"] == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "kind", "message"),
    [(die, tfl.Error, "died with exit code 3"), (lambda: 1 / 0, ZeroDivisionError, "division")],
)
def test_a_crash_gives_an_error_and_leaves_no_process(act, kind, message):
    env = functools.partial(Counter, trouble=lambda env: env.total == 5 and act())
    with pytest.raises(kind, match=message):
        train(small("A2C", env, subprocess=True), 100)
    assert not env_processes()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_children_outlive_a_stop_signal_until_they_are_closed(number, monkeypatch):
    send = processes._Child.send

    def signal_then_send(child, message):
        # The first comes while the child's interpreter is still starting.
        child.process.send_signal(number)
        send(child, message)

    monkeypatch.setattr(processes._Child, "send", signal_then_send)
    with contextlib.closing(processes.ProcessPool(Counter, 1, False)) as pool:
        pool.start([0])
        assert [pool.step([0], [0])[0][0] for _ in range(2)] == [1, 2]
    assert not env_processes()
    assert number not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_an_env_in_a_subprocess_can_terminate_its_own_simulators():
    def stop_simulators(env):
        program = subprocess.Popen(["sleep", "20"])
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        fork.start()
        time.sleep(0.5)
        program.terminate(), fork.terminate(), fork.join()
        return {"observation": [program.wait(), fork.exitcode]}

    env = functools.partial(Counter, trouble=stop_simulators)
    with contextlib.closing(processes.ProcessPool(env, 1, False)) as pool:
        pool.start([0])
        assert pool.step([0], [0])[0][0] == [-signal.SIGTERM] * 2
