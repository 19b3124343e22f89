"""Forks and Ctrl-C end in an exception, not in a hang or a crash."""

import multiprocessing
import os

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, python, small, train
from tfagents_lite import bridge

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


def error_in_fork(work):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        try:
            work()
        except tfl.Error as error:
            theirs.send(str(error))
        else:
            theirs.send("no error")

    process = context.Process(target=child)
    process.start()
    try:
        return ours.recv() if ours.poll(60) else "it hangs"
    finally:
        process.kill()
        process.join()


@pytest.mark.slow
@needs_fork
def test_a_forked_child_of_a_process_that_has_trained_is_told_to_spawn():
    agent, policy = small("A2C"), tfl.load_policy(ROOT / "savedmodels" / "td3_pendulum")
    train(agent, 8)
    path = agent.save("agent.tfl")
    for work in (
        lambda: train(agent, 8),
        lambda: train(small("DQN"), 8),
        lambda: train(tfl.load(path), 8),
        lambda: agent.evaluate(),
        agent.update,
        lambda: policy.act([0, 0, 0]),
    ):
        assert "get_context('spawn')" in error_in_fork(work)
    train(agent, 8)
    assert agent.steps == 16


_FORKS = """
import os, signal, tensorflow as tf, tfagents_lite as tfl

def fork():
    if not os.fork():
        signal.alarm(100)
        try:
            agent = tfl.A2C("CartPole-v1", jit_compile=False)
            agent.fit(64, verbose=0)
            print(agent.steps, tf.config.threading.get_inter_op_parallelism_threads(), flush=True)
        except tfl.Error as error:
            print("spawn" in str(error), flush=True)
        os._exit(0)
    os.wait()

fork()
tf.constant(1.0)
fork()
"""


@needs_fork
@pytest.mark.slow
def test_a_fork_trains_until_the_parent_has_used_tensorflow_in_any_way():
    assert python("-c", _FORKS).stdout.split() == ["64", "0", "True"]


_INTERRUPTS = """
import os, signal, time
from tfagents_lite import bridge

signal.signal(signal.SIGINT, signal.default_int_handler)
Target = bridge.Target

def interrupting(callee, size):
    def interrupted(given):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        return callee(given)

    return Target(interrupted, size)

bridge.Target = interrupting
try:
    bridge.available()
except KeyboardInterrupt:
    print("interrupted", bridge.available())
"""


@pytest.mark.slow
def test_ctrl_c_in_the_bridges_self_test_is_a_keyboard_interrupt():
    if not bridge.available():
        pytest.skip("this TensorFlow has no bridge")
    assert python("-c", _INTERRUPTS).stdout.split() == ["interrupted", "True"]
