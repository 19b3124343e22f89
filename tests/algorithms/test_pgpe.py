import functools

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import UNIT, Counter, Random
from tfagents_lite.networks import unflatten


def searcher(**settings):
    settings = {"hidden_units": (), "population_size": 8, **settings}
    return small("PGPE", observation_space=UNIT, action_space=UNIT, **settings)


def mean_of(agent):
    return np.concatenate([np.ravel(w) for w in agent.policy.trainable_weights])


@pytest.mark.parametrize("fitness", ["ranks", "raw"])
@pytest.mark.parametrize("mirrored", [True, False])
def test_a_flat_generation_moves_nothing(fitness, mirrored):
    agent = searcher(fitness=fitness, mirrored=mirrored)
    agent.ask()
    agent.tell([-200] * 8)
    assert not mean_of(agent).any()
    assert agent.sigma.numpy() == pytest.approx([agent.settings.sigma] * 2)


def test_an_odd_mirrored_population_is_refused():
    with pytest.raises(ValueError, match="even"):
        searcher(population_size=7)


@pytest.mark.parametrize(
    "settings",
    [{}, {"mirrored": False, "fitness": "raw", "optimizer": keras.optimizers.SGD(0.5)}],
)
def test_ask_and_tell_climb_a_quadratic(settings):
    agent = searcher(population_size=32, **settings)
    for _ in range(150):
        agent.tell(-np.square(agent.ask() - [1, -2]).sum(axis=1))
    assert mean_of(agent) == pytest.approx([1, -2], abs=0.3)
    assert agent.sigma.numpy().max() < agent.settings.sigma


def test_clipup_and_sigma_take_bounded_steps():
    agent = searcher(
        fitness="raw", learning_rate=0.1, sigma=0.5, min_sigma=0.35, sigma_learning_rate=1000
    )
    agent.tell(-1e6 * np.square(agent.ask() - 0.1).sum(axis=1))
    assert np.linalg.norm(mean_of(agent)) == pytest.approx(0.1, rel=1e-4)
    assert set(agent.sigma.numpy().round(3)) <= set(np.float32([0.4, 0.6]))
    for _ in range(20):
        agent.tell(-1e6 * np.square(agent.ask()).sum(axis=1))
        assert agent.sigma.numpy().min() >= np.float32(0.35)


def test_a_member_acts_with_its_own_weights():
    agent = searcher(normalize_observations=False, sigma=0.1)
    members = agent.ask()
    assert members[:4] == pytest.approx(-members[4:])
    assert agent.act([2], member=5) == pytest.approx([members[5] @ [2, 1]], abs=1e-6)
    with pytest.raises(tfl.Error, match="8 returns"):
        agent.tell([1, 2])


def test_mirrored_pairs_face_the_same_episode_and_the_mean_another():
    seeds = []

    class Noting(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    agent = small("PGPE", Noting, num_envs=5)
    seeds.clear()
    history = train(agent, 1)
    assert seeds[:2] == seeds[2:4]
    assert len(set(seeds)) == 3
    assert agent.steps == 12
    assert {"train/best_return", "train/mean_policy_return", "train/sigma"} <= set(history)


def test_each_member_of_a_population_of_convolutions_acts_with_its_own_weights():
    image, box = spaces.Box(0, 255, (6, 6, 1), np.uint8), spaces.Box(-np.inf, np.inf, (1,))
    agent = small("PGPE", functools.partial(Random, image, box))
    train(agent, 48)
    seen, members = np.arange(36, dtype=np.uint8).reshape(6, 6, 1), agent.ask()
    actions = [agent.act(seen, member=index) for index in range(len(members))]
    assert len(np.unique(actions)) == len(members)
    for member, action in zip(members, actions, strict=True):
        weights = agent.policy.trainable_weights
        for weight, value in zip(weights, unflatten(member, weights), strict=True):
            weight.assign(value)
        assert agent.act(seen) == pytest.approx(action, rel=1e-4)


@pytest.mark.slow
def test_a_linear_policy_balances_the_pole():
    agent = tfl.PGPE("tf/CartPole-v1", seed=0, hidden_units=())
    train(agent, 300_000)
    assert agent.evaluate("CartPole-v1", episodes=5, seed=0).mean_return == 500
