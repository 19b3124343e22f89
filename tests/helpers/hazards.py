"""Envs that deserve a warning, and counting those warnings."""

import warnings

import gymnasium
import numpy as np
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
