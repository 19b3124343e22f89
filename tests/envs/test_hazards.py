import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.helpers.agents import actions_for, small, train
from tests.helpers.envs import Counter


def clock(name, low=-np.inf, high=np.inf):
    def make():
        env = Counter(9, action_space=actions_for(name))
        space = spaces.Box(low, high, (1,), np.float64)
        return gymnasium.wrappers.TransformObservation(env, lambda x: np.float64(x) + 1.7e9, space)

    return make


def warnings_by_stage(word, name, env, **settings):
    """How many warnings hold `word` after construction, and after training and evaluation."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with small(name, env, **settings) as agent:
            made = sum(word in str(warning.message) for warning in caught)
            train(agent, 100)
            agent.evaluate(episodes=5), agent.evaluate(episodes=5)
    return made, sum(word in str(warning.message) for warning in caught)


def test_a_normalizing_wrapper_gets_one_warning_at_construction():
    def env():
        return gymnasium.wrappers.NormalizeObservation(Counter())

    assert warnings_by_stage("normalize_observations=True", "A2C", env) == (1, 1)


def test_narrow_bounds_get_one_warning_at_construction():
    assert warnings_by_stage("float32 only", "A2C", clock("A2C", 1.7e9, 1.7e9 + 60)) == (1, 1)


@pytest.mark.parametrize(("name", "settings"), [("PGPE", {}), ("A2C", {"workers": 1})])
def test_narrow_values_get_one_warning_in_training(name, settings):
    assert warnings_by_stage("float32 only", name, clock(name), **settings) == (0, 1)
