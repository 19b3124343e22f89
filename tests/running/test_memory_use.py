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
    psutil.heap_trim()  # Freed pages that the allocator keeps come and go by 12 MB.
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


@pytest.mark.parametrize(
    ("jit", "clear", "limit"), [(False, False, 2), (True, False, 2), (False, True, 1)]
)
def test_dropped_agents_leave_neither_replays_nor_programs(jit, clear, limit):
    growth = measure(f"""
import keras

sizes = []
for seed in range(13):
    train(small("DQN", seed=seed, replay_capacity=10**6, jit_compile={jit}), 20)
    if {clear}:
        keras.backend.clear_session()
    sizes.append(megabytes())
print((sizes[-1] - sizes[2]) / 10)
""")
    assert growth < limit  # Each replay is 48 MB.


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_dropped_agent_leaves_no_graph_behind(name):
    def graphs():
        gc.collect(), gc.collect()
        return sum(issubclass(type(x), tf.Graph) for x in gc.get_objects())

    train(small(name), 20)  # Its programs are remembered, for agents like it.
    before = graphs()
    train(small(name, seed=1), 20)
    assert graphs() <= before
