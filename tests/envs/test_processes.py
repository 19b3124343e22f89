import functools

import gymnasium
import gymnasium.envs.classic_control
import psutil
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, small, train
from tests.helpers.envs import Counter, die, reports_process


def env_processes():
    return [p for p in psutil.Process().children() if "tfagents_lite.envs.worker" in p.cmdline()]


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


def test_subprocesses_do_not_load_tensorflow():
    env = functools.partial(Counter, trouble=reports_process)
    with small("A2C", env, subprocess=True) as agent:
        history = train(agent, 8, tfl.callbacks.TensorBoard(info_keys=["tensorflow"]))
    assert history["info/tensorflow"] == [0]


@pytest.mark.parametrize(
    ("act", "kind", "message"),
    [(die, tfl.Error, "died with exit code 3"), (lambda: 1 / 0, ZeroDivisionError, "division")],
)
def test_a_crash_gives_an_error_and_leaves_no_process(act, kind, message):
    env = functools.partial(Counter, trouble=lambda env: env.total == 5 and act())
    with pytest.raises(kind, match=message):
        train(small("A2C", env, subprocess=True), 100)
    assert not env_processes()
