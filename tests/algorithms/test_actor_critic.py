"""DDPG, TD3 and SAC."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import CONTINUOUS, small, train, whole_state
from tests.helpers.envs import UNIT
from tfagents_lite.networks import layers_in


def primed(name, action_space=UNIT, **settings):
    settings = {"warmup_steps": 0, **settings}
    agent = small(name, observation_space=UNIT, action_space=action_space, **settings)
    agent.observe([50], action_space.low, 1, [50], False, False)
    return agent


def first_norm(model):
    return next(x for x in layers_in(model) if isinstance(x, keras.layers.BatchNormalization))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("jit_compile", [False, True])
def test_batch_norm_learns_its_statistics_once_per_update(jit_compile):
    agent = primed("DDPG", jit_compile=jit_compile)
    agent.update()
    for model in (agent.actor, agent.critic):
        assert first_norm(model).moving_mean.numpy() == pytest.approx([0.5], rel=1e-4)
    assert first_norm(agent.critic).renorm
    assert not first_norm(agent.actor).renorm


def test_targets_average_the_statistics_too():
    agent = primed("DDPG", tau=0.1, learning_rate=0)
    for online, target in ((agent.actor, agent.target_actor), (agent.critic, agent.target_critic)):
        online.weights[-1].assign([10]), target.weights[-1].assign([0])
        first_norm(online).moving_mean.assign([50])
    agent.update()
    for target in (agent.target_actor, agent.target_critic):
        assert target.weights[-1].numpy() == pytest.approx([1])
        assert first_norm(target).moving_mean.numpy() == pytest.approx([5])


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTINUOUS)
def test_with_tau_zero_training_leaves_the_targets_alone(name):
    agent = primed(name, tau=0, normalization="batch")

    def weights(critic):
        # XQC's targets run in training mode, which moves statistics that they never use.
        return [x.numpy() for x in (critic.trainable_weights if name == "XQC" else critic.weights)]

    before = weights(agent.target_critic)
    agent.update(), agent.update()
    assert all(map(np.array_equal, before, weights(agent.target_critic)))
    assert not all(map(np.array_equal, before, weights(agent.critic)))


@pytest.mark.slow
def test_acting_depends_on_no_other_row_and_changes_nothing():
    agent = small("DDPG", normalize_observations=True)
    train(agent, 60)
    before = whole_state(agent)
    batch = np.random.default_rng(0).normal(0, 100, (32, 3))
    for row, action in zip(batch, agent.predict(batch)["action"], strict=True):
        assert agent.act(row) == pytest.approx(action, abs=1e-5)
    np.testing.assert_equal(whole_state(agent), before)


@pytest.mark.slow
@pytest.mark.parametrize(("bias", "expected"), [(-50, [0, -3]), (0, [5, -2]), (50, [10, -1])])
def test_the_actor_covers_the_whole_range(bias, expected):
    agent = primed("DDPG", spaces.Box(np.float32([0, -3]), np.float32([10, -1])))
    agent.actor.weights[-2].assign(tf.zeros((8, 2)))
    agent.actor.weights[-1].assign([bias, bias])
    for policy in (agent, tfl.load_policy(agent.export("out"))):
        assert policy.act([0]) == pytest.approx(expected)


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize("high", [np.inf, np.finfo(np.float32).max])
def test_bounds_without_a_finite_width_are_refused(name, high):
    box = spaces.Box(np.float32([-1, -high]), np.float32([1, high]))
    with pytest.raises(ValueError, match="dimension 1"):
        primed(name, box)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DDPG", "SAC"])
def test_equal_bounds_give_that_constant(name):
    agent = primed(name, spaces.Box(np.float32([2, 0]), np.float32([2, 1])))
    agent.update()
    assert agent.act([0])[0] == agent.act([0], deterministic=False)[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "correlation"), [("ou", 0.85), ("gaussian", 0)])
def test_exploration_noise_has_its_scale_and_its_memory(noise, correlation):
    agent = primed("DDPG", noise=noise, noise_scale=0.2, noise_theta=0.15)
    actions = np.ravel([agent.act([0], deterministic=False) for _ in range(3000)])
    assert actions.std() == pytest.approx(0.2, rel=0.12)
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == pytest.approx(correlation, abs=0.06)


@pytest.mark.parametrize(
    ("name", "width", "settings", "scale"),
    [
        ("SAC", 25, {}, 1),
        ("TD3", 50, {}, 0.25),
        ("SAC", 400, {}, 0.1),
        ("SAC", 400, {"normalize_observations": False}, 1),
        ("TD3", 400, {"input_scale": 2}, 2),
    ],
)
def test_many_standardised_inputs_are_scaled_down(name, width, settings, scale):
    space = spaces.Dict(kind=spaces.Discrete(2), numbers=spaces.Box(-9, 9, (width,)))
    agent = getattr(tfl, name)(observation_space=space, action_space=UNIT, **settings)
    features = agent.encoder({"kind": tf.ones((1, 2)), "numbers": tf.ones((1, width))})
    assert features[0].numpy() == pytest.approx([1, 1] + [scale] * width)


@pytest.mark.parametrize("agent", [tfl.SAC, tfl.TD3])
def test_a_scale_that_an_own_encoder_would_ignore_is_refused(agent):
    with pytest.raises(tfl.errors.SettingsError, match="input_scale shapes the default encoder"):
        agent("Pendulum-v1", encoder=keras.layers.Dense(4), input_scale=0.5)


def test_the_two_learning_rates_are_separate():
    agent = primed("DDPG", learning_rate=0, critic_learning_rate=0.1, normalization="none")
    actor, critic = agent.actor.get_weights(), agent.critic.get_weights()
    agent.update()
    assert all(map(np.array_equal, actor, agent.actor.get_weights()))
    assert abs(critic[-1] - agent.critic.get_weights()[-1]) == pytest.approx([0.1], rel=1e-3)


def test_td3_delays_the_actor_and_bootstraps_from_the_lower_critic():
    agent = primed("TD3", policy_delay=3, gamma=0.5, tau=0, normalize_rewards=False)
    critics = (agent.critic, agent.critic_2, agent.target_critic, agent.target_critic_2)
    for critic, value in zip(critics, (0, 0, 8, 2), strict=True):
        critic.weights[-2].assign(tf.zeros((8, 1))), critic.weights[-1].assign([value])
    logs = [agent.update() for _ in range(6)]
    assert logs[0]["loss/critic"] == pytest.approx(2 * (1 + 0.5 * 2) ** 2)
    assert ["loss/actor" in x for x in logs] == [False, False, True] * 2
    assert int(agent.optimizer.iterations) == 2


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_twin_critics_must_start_different(name):
    agent = primed(name)
    assert not np.array_equal(agent.critic.get_weights()[0], agent.critic_2.get_weights()[0])
    with pytest.raises(tfl.Error, match="two critics"):
        primed(name, critic=agent.critic)


def test_sacs_density_is_that_of_the_squashed_gaussian_even_when_saturated():
    policy, key = primed("SAC").policy, tf.constant([1, 2])
    action, log_prob = policy.head.sample_with_log_prob(
        tf.constant([[0.3, -1.0], [30.0, 0.0]]), key
    )
    a = float(action[0, 0])
    normal = -0.5 * ((np.arctanh(a) - 0.3) * np.e) ** 2 + 1 - 0.5 * np.log(2 * np.pi)
    assert float(log_prob[0]) == pytest.approx(normal - np.log(1 - a * a), abs=1e-4)
    assert np.isfinite(log_prob[1])


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("target", "direction"), [(-50, -1), (50, 1)])
def test_sacs_temperature_steers_towards_the_target_entropy(target, direction):
    agent = primed("SAC", target_entropy=target, temperature=1)
    agent.update()
    assert np.sign(agent.log_temperature.numpy()) == direction
