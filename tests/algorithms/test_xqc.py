import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import XLA, small, train
from tests.helpers.envs import UNIT, Constant
from tfagents_lite.agent import presets
from tfagents_lite.networks import layers_in


def primed(reward=1, **settings):
    settings = {"warmup_steps": 0, "normalize_rewards": False, **settings}
    agent = small("XQC", observation_space=UNIT, action_space=UNIT, **settings)
    agent.observe([10], [0], reward, [30], False, False)
    return agent


def of_kind(kind, *models):
    return [layer for layer in layers_in(*models) if isinstance(layer, kind)]


def believe(critic, *logits):
    """Make a critic give these logits for any input."""
    last = of_kind(keras.layers.Dense, critic)[-1]
    last.kernel.assign(tf.zeros(last.kernel.shape)), last.bias.assign(logits)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_each_units_weights_keep_length_one(optimizer):
    agent = small("XQC", learning_rate=0.1, optimizer=optimizer)
    train(agent, 40)
    layers = of_kind(keras.layers.Dense, agent.actor, agent.critic, agent.critic_2)
    lengths = np.concatenate([np.linalg.norm(x.kernel.numpy(), axis=0) for x in layers])
    assert (len(layers), lengths) == (6, pytest.approx(1, abs=1e-4))


@pytest.mark.slow
def test_the_critics_statistics_are_of_steps_and_their_successors_together():
    agent = primed()
    agent.update()
    norm = of_kind(keras.layers.BatchNormalization, agent.critic)[0]
    assert norm.moving_mean.numpy()[0] == pytest.approx(0.01 * (10 + 30) / 2)


@pytest.mark.slow
def test_a_targets_moving_statistics_are_never_used():
    first, second = primed(), primed()
    for norm in of_kind(
        keras.layers.BatchNormalization, second.target_critic, second.target_critic_2
    ):
        norm.moving_mean.assign(tf.fill(norm.moving_mean.shape, 99.0))
    assert first.update() == second.update()


def test_the_target_is_the_whole_distribution_of_the_critic_with_the_lower_mean():
    agent = primed(0.25, atoms=3, max_value=1, gamma=0.5, temperature=1e-9)
    believe(agent.target_critic, -99, -99, 0), believe(agent.target_critic_2, 0, -99, 0)
    believe(agent.critic, *np.log([0.2, 0.3, 0.5])), believe(agent.critic_2, 0, 0, 0)
    # Half goes to 0.25 - 0.5 and half to 0.25 + 0.5, each shared between two of -1, 0 and 1.
    expected = -np.dot([0.125, 0.5, 0.375], np.log([0.2, 0.3, 0.5])) + np.log(3)
    logs = agent.update()
    assert (logs["loss/critic"], logs["train/clipped"]) == pytest.approx((expected, 0), abs=1e-5)


@pytest.mark.slow
def test_the_actor_waits_for_policy_delay():
    agent = primed(policy_delay=3)
    assert ["loss/actor" in agent.update() for _ in range(6)] == [False, False, True] * 2


@pytest.mark.slow
@pytest.mark.parametrize("normalize", [True, False])
def test_a_value_far_beyond_max_value_is_learnt(normalize):
    env = functools.partial(Constant, 5, False, UNIT)
    settings = {"gamma": 0.98, "tau": 0.5, "temperature": 1e-6, "target_entropy": -50, **XLA}
    rate = tfl.schedules.Linear(0.05, 0, 8000)
    agent = small("XQC", env, normalize_rewards=normalize, learning_rate=rate, **settings)
    train(agent, 8000)
    assert agent.value([[1.0]]) == pytest.approx([50], rel=0.05)


def test_the_papers_preset_has_its_sizes():
    settings = tfl.XQC.Settings(**presets.find(["XQC"], "Humanoid-v5").settings)
    assert (settings.hidden_units, settings.actor_units) == ((512,) * 4, (256,) * 4)
