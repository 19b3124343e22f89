import functools
import tracemalloc

import numpy as np
from gymnasium import spaces

from tests.helpers.envs import Counter
from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.maker import EnvMaker


def stream_of(size, length):
    maker = EnvMaker(functools.partial(Counter, length, action_space=spaces.Discrete(1000)))
    return Envs(maker.pool(size), maker.task(1), record=True)


def test_saving_and_restoring_episodes_takes_memory_in_proportion_to_the_envs():
    size, steps = 400, 40
    first, second = stream_of(size, 999), stream_of(size, 999)
    first.start_training()
    for _ in range(steps):
        seen, _, _ = first.training_arrays(np.arange(size))
    tracemalloc.start()
    try:
        assert second.restore(first.snapshot(), seen, np.dtype(np.int64)) is None
        again = second.snapshot()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3e6  # Every env's copy of all envs' actions would take 51 MB.
    assert again["actions/7"].view(np.int64).tolist() == [[7]] * steps


def test_actions_are_stored_as_one_row_of_bytes_per_step_of_the_present_episode():
    stream = stream_of(2, 3)
    stream.start_training()
    for action in range(3):
        stream.training_arrays(np.array([action, 10 + action]))
    assert stream.snapshot()["actions/1"].shape == (0,)
    stream.training_arrays(np.array([3, 13]))
    table = stream.snapshot()["actions/1"]
    assert (table.dtype, table.tolist()) == (np.uint8, [[13, 0, 0, 0, 0, 0, 0, 0]])
