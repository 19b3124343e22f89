import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import XLA, small, train
from tests.helpers.envs import UNIT, Bandit
from tfagents_lite.schedules import Linear


def with_q_values(values, action_space=None, **settings):
    layer = keras.layers.Dense(
        len(values), None, True, "zeros", keras.initializers.Constant(values)
    )
    return small(
        "DQN",
        observation_space=UNIT,
        action_space=action_space or spaces.Discrete(len(values)),
        q_network=keras.Sequential([layer]),
        **{"warmup_steps": 0, "gamma": 0.5, "normalize_rewards": False, **settings},
    )


@pytest.mark.parametrize("double", [False, True])
def test_the_target_ignores_illegal_next_actions(double):
    agent = with_q_values([1, 100, 3], masked=True, double=double, loss="squared")
    agent.observe([0], 0, 0, [0], False, False, [1, 1, 1], [1, 0, 1])
    assert agent.update()["loss/q"] == pytest.approx((1.5 - 1) ** 2)


@pytest.mark.parametrize(("double", "target"), [(False, 20), (True, 3)])
def test_double_dqn_lets_the_online_network_choose(double, target):
    agent = with_q_values([0, 9], double=double, loss="huber")
    agent.target_q_network.weights[1].assign([40, 6])
    agent.observe([0], 0, 0, [0], False, False)
    assert agent.update()["loss/q"] == pytest.approx(target - 0.5)


def test_an_empty_mask_is_only_allowed_at_a_terminal_state():
    agent = with_q_values([1, 100, 3], masked=True, loss="squared")
    with pytest.raises(tfl.Error, match="allows no action"):
        agent.observe([0], 0, 4, [0], False, False, [1, 1, 1], [0, 0, 0])
    agent.observe([0], 0, 4, [0], True, False, [1, 1, 1], [0, 0, 0])
    assert agent.update()["loss/q"] == pytest.approx((4 - 1) ** 2)


@pytest.mark.parametrize("settings", [{"epsilon": 1}, {"epsilon": 0, "warmup_steps": 10}])
def test_random_actions_are_legal_and_uniform(settings):
    agent = with_q_values([1, 100, 3], masked=True, **settings)
    actions = [agent.act([0], [1, 0, 1], deterministic=False) for _ in range(1000)]
    assert np.bincount(actions) == pytest.approx([500, 0, 500], rel=0.15)


def test_joint_actions_put_the_most_significant_bit_first():
    agent = with_q_values([0, 0, 0, 0, 0, 0, 9, 0], spaces.MultiBinary(3))
    assert agent.act([0]).tolist() == [1, 1, 0]
    assert tfl.load_policy(agent.export("out")).act([0]).tolist() == [1, 1, 0]
    with pytest.raises(tfl.Error, match=r"131,072.*A2C"):
        tfl.DQN(observation_space=UNIT, action_space=spaces.MultiBinary(17))


@pytest.mark.slow
def test_epsilon_decays_inside_the_compiled_loop():
    env = Bandit(spaces.Discrete(5), lambda action: 0)
    agent = small("DQN", env, epsilon=Linear(1, 0, 100), learning_rate=0, warmup_steps=0, **XLA)
    train(agent, 300)
    assert len(set(env.actions[:50])) == 5
    assert set(env.actions[100:]) == {agent.act([1])}


def test_the_target_is_copied_on_schedule():
    agent = small("DQN", target_update_steps=100, learning_rate=0.1, **XLA)
    start = agent.q_network.get_weights()[0]
    train(agent, 96)
    before = agent.q_network.get_weights()[0]
    assert not np.array_equal(before, start)
    assert np.array_equal(agent.target_q_network.get_weights()[0], start)
    train(agent, 8)
    assert np.array_equal(agent.target_q_network.get_weights()[0], before)


def test_the_target_can_be_averaged_or_switched_off():
    agent = with_q_values([10, 10], tau=0.1, learning_rate=0)
    agent.target_q_network.weights[1].assign([0, 0])
    agent.observe([0], 0, 0, [0], False, False)
    agent.update()
    assert agent.target_q_network.get_weights()[1] == pytest.approx([1, 1])
    agent = with_q_values([10, 10], target_network=False)
    assert agent.target_q_network is agent.q_network


def test_a_dueling_head_centres_the_advantages():
    head = small("DQN", dueling=True).q_network.layers[-1]
    assert head(tf.constant([[10.0, 1.0, 3.0]])).numpy().tolist() == [[9, 11]]
