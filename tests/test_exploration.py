import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small
from tests.helpers.envs import UNIT


def explored(exploration, head, output, mask=None, steps=400, envs=200):
    """Actions as `[steps, envs]`."""
    draws = exploration.draw(head, tf.zeros((steps, envs, 1), tf.int64), tf.constant([1, 2]))
    output = tf.tile([output], [envs, 1])
    first = exploration.choose(
        head, output, mask, exploration.initial_state(head, envs), [x[0] for x in draws]
    )
    actions, _ = tf.scan(
        lambda last, x: exploration.choose(head, output, mask, last[1], x), draws, first
    )
    return actions.numpy().reshape(steps, -1)


def memory_of(actions):
    return np.corrcoef(actions[1:].ravel(), actions[:-1].ravel())[0, 1]


@pytest.mark.parametrize("longest", [1, 5, 40])
def test_epsilon_is_the_share_of_random_steps_however_long_they_are_held(longest):
    head, values = tfl.heads.QValues(spaces.Discrete(100)), [1.0] + [0.0] * 99
    actions = explored(tfl.exploration.EpsilonGreedy(0.3, 0, longest), head, values)
    assert np.mean(actions != 0) == pytest.approx(0.3, abs=0.02)
    begun = np.sum((actions[1:] != actions[:-1]) & (actions[1:] != 0))
    mean_length = longest / np.sum(1 / np.arange(1, longest + 1))
    assert np.sum(actions[1:] != 0) / begun == pytest.approx(mean_length, rel=0.06)


def test_a_held_action_gives_way_while_it_is_illegal():
    agent = small("DQN", observation_space=UNIT, action_space=spaces.Discrete(2), masked=True)
    masks = [[1, 0], [0, 1]] * 20
    assert [agent.act([0], mask, deterministic=False) for mask in masks] == [0, 1] * 20


@pytest.mark.parametrize(("theta", "correlation"), [(1, 0), (0.1, 0.89), (None, 0.94)])
def test_warm_up_actions_drift_and_stay_uniform(theta, correlation):
    head = tfl.heads.SquashedGaussian(UNIT)
    head.log_stddev = None
    actions = explored(tfl.exploration.Sampling(10, theta), head, [9.0, 0.0])[50:]
    assert np.quantile(actions, [0.1, 0.5, 0.9]) == pytest.approx([-0.8, 0, 0.8], abs=0.05)
    assert memory_of(actions) == pytest.approx(correlation, abs=0.02)


@pytest.mark.parametrize(("size", "correlation"), [(1, 0.95), (2, 0.8), (6, 0)])
def test_samples_keep_their_spread_and_drift_less_the_larger_the_action(size, correlation):
    head = tfl.heads.Gaussian(spaces.Box(-1, 1, (size,)))
    head.log_stddev = None
    actions = explored(tfl.exploration.Sampling(0, None), head, [0.0] * 2 * size)[100:]
    assert actions.std() == pytest.approx(1, abs=0.05)
    assert memory_of(actions) == pytest.approx(correlation, abs=0.02)


def test_samples_drift_in_a_share_of_the_episodes_and_throughout_each():
    head = tfl.heads.Gaussian(UNIT)
    head.log_stddev = None
    actions = explored(tfl.exploration.Sampling(0, 0.05, drift_share=0.25), head, [0.0, 0.0])[100:]
    correlations = np.array([memory_of(episode) for episode in actions.T])
    assert np.mean(correlations > 0.8) == pytest.approx(0.25, abs=0.07)
    assert ((correlations > 0.8) | (abs(correlations) < 0.25)).all()
