import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import tfagents_lite as tfl
from tests.helpers.agents import small, whole_state
from tests.helpers.envs import Counter


class Maze(Counter):
    def __init__(self, level=1, port=0, lives=3, render_mode=None, bonus=None):
        super().__init__()
        self.level, self.port, self.lives, self.bonus = level, port, lives, bonus


def easy():
    return Maze()


def hard():
    return Maze()


def pole(gravity):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.gravity = gravity
    return env


def thunk_for(level):
    def thunk():
        return Maze(level)

    return thunk


def with_replay(env, **settings):
    agent = small("DQN", env, num_envs=1, **settings)
    seen = agent.observation_space.sample()
    for _ in range(5):
        agent.observe(seen, 0, 7.5, seen, False, False)
    return agent


def has_replay(agent):
    return (whole_state(agent).get("replay/table/float32", np.zeros(0)) == 7.5).any()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("trained", "given", "kept"),
    [
        ("CartPole-v1", "CartPole-v0", False),
        (gymnasium.make("CartPole-v1"), gymnasium.make("CartPole-v0"), False),
        ("CartPole-v1", gymnasium.make("CartPole-v1", sutton_barto_reward=True), False),
        ("FrozenLake-v1", gymnasium.make("FrozenLake-v1", is_slippery=False), False),
        (Maze, Counter, False),
        (easy, hard, False),
        (Maze, hard, False),
        ("CartPole-v1", functools.partial(pole, 20), False),
        ("CartPole-v1", functools.partial(pole, 9.8), True),
        (Maze(), Maze(level=2), False),
        (Maze, functools.partial(Maze, level=2), False),
        (thunk_for(1), thunk_for(2), False),
        (Maze, lambda: gymnasium.wrappers.ClipReward(Maze(), 0, 1), False),
        ("CartPole-v1", "tf/CartPole-v1", True),
        ("CartPole-v1", gymnasium.make("CartPole-v1", render_mode="rgb_array"), True),
        ("tf/CartPole-v1", lambda: gymnasium.make("CartPole-v1"), True),
        (Maze, Maze(port=8000), True),
        (Maze, SyncVectorEnv([Maze]), True),
    ],
)
def test_the_replay_stays_only_with_the_env_that_it_came_from(trained, given, kept):
    agent = with_replay(trained)
    assert has_replay(tfl.load(agent.save("a.tfl"), given)) == kept
    agent.configure(given)
    assert has_replay(agent) == kept


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"env": Counter, "replay": True}, True),
        ({"env_kwargs": {"level": 2}}, False),
        ({"env_kwargs": {"level": 2}, "replay": True}, True),
        ({"wrappers": ["ClipReward(max_reward=0)"]}, False),
        ({"reset_options": {"level": 2}}, False),
        ({"env_kwargs": {"render_mode": "rgb_array"}}, True),
    ],
)
def test_settings_that_shape_the_env_make_it_another(change, kept):
    agent = with_replay(Maze)
    assert has_replay(tfl.load(agent.save("a.tfl"), **change)) == kept
    agent.configure(**change)
    assert has_replay(agent) == kept


def test_another_function_among_the_env_kwargs_takes_effect():
    agent = with_replay(Maze, env_kwargs={"bonus": min})
    assert has_replay(tfl.load(agent.save("a.tfl"), Maze, env_kwargs={"bonus": min}))
    agent.configure(env_kwargs={"bonus": max})
    assert agent.envs.get_attr("bonus") == (max,) and not has_replay(agent)


def test_an_env_object_whose_state_has_moved_on_is_the_same_env():
    env = Maze()
    agent = with_replay(env)
    env.lives -= 1
    assert has_replay(tfl.load(agent.save("a.tfl"), env))
