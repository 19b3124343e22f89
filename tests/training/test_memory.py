"""Each runs in a process of its own, whose memory no other test has touched."""

import json

from tests.helpers.agents import python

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
for steps in (5000, 45_000):
    train(agent, steps, tfl.callbacks.TensorBoard())
    sizes.append(megabytes())
print(sizes)
""")
    assert late - early < 5


def test_dropped_agents_give_their_memory_back():
    sizes = measure("""
sizes = []
for _ in range(30):
    train(small("DQN", replay_capacity=10**6), 20)
    sizes.append(megabytes())
print(sizes)
""")
    assert min(sizes[-5:]) - min(sizes[5:10]) < 60  # One replay alone is 48 MB.
