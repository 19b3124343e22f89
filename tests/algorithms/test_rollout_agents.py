"""A2C and PPO."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import UNIT, Bandit
from tfagents_lite.experience import RolloutBatch


def own_loop(name, **settings):
    settings = {"run_eagerly": True, "normalize_rewards": False, **settings}
    return small(name, observation_space=UNIT, action_space=spaces.Discrete(4), **settings)


@pytest.mark.parametrize(("mask", "entropy"), [([1, 1, 0, 0], np.log(2)), ([0, 0, 1, 0], 0)])
@pytest.mark.parametrize("name", ["A2C", "PPO"])
def test_masks_hold_in_probabilities_and_entropy(name, mask, entropy):
    agent = own_loop(name, masked=True, entropy_weight=0.1, learning_rate=0)
    probabilities = agent.predict([[0]], [mask])["probabilities"][0]
    assert probabilities == pytest.approx(np.divide(mask, sum(mask)))
    for _ in range(4):
        agent.observe([0], np.argmax(mask), 1, [0], False, False, mask, mask)
    logs = agent.update()
    assert logs["train/entropy"] == pytest.approx(entropy, abs=1e-6)
    assert np.isfinite(logs["train/gradient_norm"])


def test_sampling_follows_the_probabilities():
    agent = own_loop("A2C", run_eagerly=False)
    agent.actor.weights[-1].assign(np.log([0.1, 0.2, 0.3, 0.4]))
    counts = np.bincount([agent.act([0], deterministic=False) for _ in range(3000)])
    assert counts / 3000 == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.03)


@pytest.mark.parametrize(("terminated", "expected"), [(False, [2.5, 3]), (True, [1.5, 1])])
def test_advantages_do_not_cross_episodes(terminated, expected):
    batches = []

    class Spy(tfl.A2C):
        def train_step(self, batch, key):
            batches.append(batch)
            return {}

    settings = {"gamma": 0.5, "gae_lambda": 1, "hidden_units": (), "normalize_observations": False}
    agent = own_loop("A2C", kind=Spy, rollout_length=3, **settings)
    agent.critic.weights[0].assign([[4]])
    agent.observe([0], 0, 1, [0], False, False)
    agent.observe([0], 0, 1, [1], terminated, True)
    assert agent.update() == {}
    agent.observe([0], 0, 100, [0], True, False)
    agent.update()
    assert batches[0].advantage.numpy() == pytest.approx([*expected, 100])


@pytest.mark.parametrize("value_weight", [0, 0.5])
def test_a_shared_trunk_is_trained_by_the_critic_too(value_weight):
    agent = small("A2C", shared_trunk=True, hidden_units=(8, 8), value_weight=value_weight)
    assert [len(x.weights) for x in (agent.encoder, agent.actor, agent.critic)] == [4, 2, 2]
    # No gradient passes through an actor that is all zeros.
    agent.actor.set_weights([0 * weight for weight in agent.actor.get_weights()])
    agent.actor.trainable = False
    before = agent.encoder.get_weights()[0]
    train(agent, 16)
    assert np.array_equal(before, agent.encoder.get_weights()[0]) == (value_weight == 0)


def test_rewards_are_normalised_for_the_loss_but_logged_raw():
    agent = small("A2C", "Pendulum-v1", normalize_rewards=True)
    history = train(agent, 800)
    assert history["train/return"][0] < -700
    assert abs(agent.experience.scale_reward(tf.constant(-8.0))) < 0.2


def test_rewards_that_barely_differ_are_not_clipped_alike():
    agent = small("A2C", Bandit(spaces.Discrete(2), lambda action: 100 + action))
    train(agent, 40)
    low, high = agent.experience.scale_reward(tf.constant([100.0, 101.0])).numpy()
    assert high / low == pytest.approx(1.01)


def test_ppo_clips_only_the_gains_that_would_take_it_further():
    ratio, advantage = tf.constant([2.0, 2.0, 0.5, 0.5]), tf.constant([1.0, -1.0, 10.0, -10.0])
    acted = tf.math.log(0.25 / ratio)
    batch = RolloutBatch(tf.zeros((4, 1)), tf.range(4), acted, advantage, tf.zeros(4), None)
    logs = own_loop("PPO").train_step(batch, tf.constant([0, 0]))
    assert float(logs["loss/actor"]) == pytest.approx(-(1.2 - 2 + 5 - 8) / 4)


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 20), (1e-9, 2)])
def test_ppo_makes_its_passes_unless_the_policy_strays(target_kl, updates):
    agent = small("PPO", passes=10, learning_rate=0.1, target_kl=target_kl)
    train(agent, 8)
    assert agent.updates == updates


def test_a_policy_gives_its_distribution():
    distribution = small("PPO").policy.distribution(tf.zeros((1, 2)), tf.constant([[True, False]]))
    assert distribution.prob([0]).numpy() == [1]
