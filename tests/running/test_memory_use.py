"""Sizes are measured in a process of their own, whose memory no other test has touched."""

import gc
import json

import pytest
import tensorflow as tf

from tests.helpers.agents import python, small, train

pytestmark = pytest.mark.slow

PRELUDE = """
import gc, psutil, tfagents_lite as tfl
from tests.helpers.agents import small, train

def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6
"""


def measure(code):
    return json.loads(python("-c", PRELUDE + code).stdout)


def test_memory_is_flat_once_replay_is_full():
    early, late = measure("""
agent, sizes = small("DQN", replay_capacity=100, rollout_length=4), []
for steps in (5000, 25_000):
    train(agent, steps, tfl.callbacks.TensorBoard())
    sizes.append(megabytes())
print(sizes)
""")
    assert late - early < 3


def test_dropped_agents_leave_only_their_kernels_which_clear_session_frees():
    kept, cleared = measure("""
import keras

def growth(tidy):
    sizes = []
    for _ in range(12):
        train(small("DQN", replay_capacity=10**6, normalize_rewards=False), 20)
        tidy()
        sizes.append(megabytes())
    return (sizes[-1] - sizes[1]) / 10

print([growth(lambda: None), growth(keras.backend.clear_session)])
""")
    # Each replay is 48 MB. The kernels of this loop, outside XLA, were measured at 4 MB.
    assert kept < 6
    assert cleared < 1


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_dropped_agent_leaves_no_graph_behind(name):
    def graphs():
        gc.collect(), gc.collect()
        return sum(issubclass(type(x), tf.Graph) for x in gc.get_objects())

    before = graphs()
    train(small(name), 20)
    assert graphs() <= before + 1  # The first agent makes TensorFlow's default graph.
