import functools
import warnings

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.envs import Counter
from tfagents_lite.envs.checking import warn_of_hazards
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.spaces.task import Task

ANY = spaces.Box(-np.inf, np.inf, (2,), np.float64)
INTEGERS = spaces.Box(0, 2**63 - 1, (2,), np.int64)


class Clock(Counter):
    def __init__(self, space, reading, action_space=None):
        super().__init__(9, action_space=action_space)
        self.observation_space, self.reading = spaces.Dict(time=space), reading

    def observe(self):
        return {"time": np.array([0, self.reading(self.count)])}


def warnings_of(space, values=()):
    task = Task(space, spaces.Discrete(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_hazards(task, None)
        for value in values:
            task.read(value, None, batched=False)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("low", "high", "dtype", "count"),
    [
        (1.7e9, 1.7e9 + 60, np.float64, 1),
        (-1e6 - 1, -1e6, np.float64, 1),
        (48.8583, 48.8584, np.float64, 1),
        (2**62, 2**62 + 9, np.int64, 1),
        (2**30, 2**30 + 500, np.int32, 1),
        (10**6, 10**6 + 5, np.int64, 0),
        (1.7e9, 1.7e9, np.float64, 0),
        (990, 1010, np.float64, 0),
        (0, 1e300, np.float64, 0),
        (1.7e9, np.inf, np.float64, 0),
    ],
)
def test_bounds_too_close_for_float32_get_one_warning(low, high, dtype, count):
    found = warnings_of(spaces.Dict(time=spaces.Box(low, high, (3,), dtype)))
    assert [text.split()[0] for text in found] == ["observation['time'][0]"] * count


@pytest.mark.parametrize(
    ("space", "reading"),
    [
        (ANY, lambda t: 1.7e9 + t),
        (ANY, lambda t: t and 1.7e9 + t % 2),
        (spaces.Box(0, 2e9, (2,)), lambda t: 1.7e9 + t),
        (INTEGERS, lambda t: 17 * 10**17 + t),
    ],
)
def test_check_env_names_a_field_whose_values_float32_merges(space, reading):
    (warning,) = tfl.check_env(functools.partial(Clock, space, reading), steps=10).warnings
    assert warning.startswith("observation['time'][1] runs from")


def test_values_that_turn_large_late_get_one_warning():
    values = [[0.0, t if t < 1000 else 1.7e9 + t % 50] for t in range(6000)]
    assert len(warnings_of(ANY, values)) == 1


def test_values_that_are_large_but_distinct_or_constant_get_no_warning():
    rng = np.random.default_rng(0)
    assert warnings_of(ANY, [[1.7e9 + 0.5, x] for x in rng.uniform(0, 2e9, 300)]) == []
    assert warnings_of(ANY, [[1e5, 1 + x] for x in rng.normal(0, 1e-9, 300)]) == []
    assert warnings_of(INTEGERS, [[5, 10**6 + t] for t in range(300)]) == []


def test_mujoco_gets_no_warning():
    assert tfl.check_env("Humanoid-v5", steps=100).warnings == []


def test_a_tensorflow_envs_values_are_judged_before_training():
    class Ticking(tfl.envs.Environment):
        observation_space, action_space = ANY, spaces.Discrete(2)

        def initial_state(self, key):
            return tf.fill((self.num_envs, 2), np.float64(1.7e9))

        def advance(self, state, action, key):
            return state + 1, tf.zeros(self.num_envs), tf.zeros(self.num_envs, tf.bool)

    maker = EnvMaker(Ticking)
    with pytest.warns(UserWarning, match=r"observation\[0\] runs from 1700000000"):
        warn_of_hazards(maker.task(1), maker)
