"""Resuming replays an episode's actions only where they cannot act on the world."""

import gymnasium
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, small, train
from tests.helpers.envs import Counter
from tests.helpers.manifests import as_released

orders = []


class Market(Counter):
    def __init__(self):
        super().__init__(10_000)

    def step(self, action):
        orders.append(action)
        return super().step(action)


class Ordering(gymnasium.Wrapper):
    def step(self, action):
        orders.append(action)
        return super().step(action)


def noted(reward):
    orders.append(reward)
    return reward


gymnasium.register("Market-v0", Market)


def saved(env, steps=8, **settings):
    orders.clear()
    agent = small("A2C", env, num_envs=1, **settings)
    train(agent, steps)
    return agent.save("a.tfl")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "wrappers", "steps"),
    [
        (Market, [], 900),
        ("Market-v0", [], 8),
        ("MountainCar-v0", [Ordering], 8),
        ("MountainCar-v0", [("TransformReward", {"func": noted})], 8),
    ],
)
def test_no_order_is_placed_twice(env, wrappers, steps):
    loaded = tfl.load(saved(env, steps, wrappers=wrappers), env, wrappers=wrappers)
    with pytest.warns(UserWarning, match="exact_resume=True"):
        train(loaded, 4)
    assert len(orders) == steps + 4


@pytest.mark.slow
@pytest.mark.parametrize("when", ["built", "loaded"])
def test_exact_resume_vouches_for_an_env(when):
    vouch = {"exact_resume": True}
    path = saved(Market, **(vouch if when == "built" else {}))
    train(tfl.load(path, Market, **(vouch if when == "loaded" else {})), 4)
    assert len(orders) == 8 + 8 + 4


@pytest.mark.slow
def test_an_older_checkpoints_default_vouches_for_nothing():
    as_released(saved(Market))
    with pytest.warns(UserWarning, match="exact_resume=True"):
        train(tfl.load("a.tfl", Market), 4)
    assert len(orders) == 12
    assert tfl.load("a.tfl", exact_resume=True).settings.exact_resume is True


def test_vouching_for_a_simulator_does_not_cover_the_next_env():
    path = saved(Counter, exact_resume=True)
    assert tfl.load(path, Market).settings.exact_resume is None
    assert tfl.load(path, Market, exact_resume=True).settings.exact_resume is True


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: gymnasium.make("CartPole-v1")])
def test_gymnasiums_own_env_resumes_exactly(env):
    agent = small("A2C", env, wrappers=["ClipReward(max_reward=1)"], reset_options={"low": -0.01})
    train(agent, 8)
    loaded = tfl.load(agent.save("a.tfl"), env)
    train(agent, 8), train(loaded, 8)
    assert same_weights(agent, loaded)
