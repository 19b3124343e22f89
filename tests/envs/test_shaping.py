"""Wrappers, reset options, observation keys and the live envs."""

import gymnasium
import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.goals import AGE, Errand, Scaled

LIMIT = ("TimeLimit", {"max_episode_steps": 3})


@pytest.mark.slow_after_first
@pytest.mark.parametrize("subprocess", [False, True])
def test_wrappers_and_options_shape_training_evaluation_and_a_checkpoint(subprocess):
    shape = {"wrappers": [(Scaled, {"by": 5})], "reset_options": {"length": 4}, **AGE}
    with small("A2C", Errand, subprocess=subprocess, **shape) as agent:
        assert train(agent, 16)["train/return"] == [20]
        assert agent.evaluate(episodes=1, options={"length": 2}).mean_return == 10
        agent.save("a.tfl")
    with pytest.raises(tfl.Error, match="never imports code.*goals:Scaled"):
        tfl.load("a.tfl", Errand)
    loaded = tfl.load("a.tfl", Errand, wrappers=shape["wrappers"], subprocess=False)
    assert train(loaded, 16)["train/return"] == [20]


@pytest.mark.parametrize(
    "spelling",
    [
        LIMIT,
        "timelimit(max_episode_steps=3)",
        (gymnasium.wrappers.TimeLimit, LIMIT[1]),
        {"wrapper": "TimeLimit", **LIMIT[1]},
    ],
)
def test_gymnasiums_own_wrappers_come_back_from_a_checkpoint(spelling):
    small("DQN", wrappers=[spelling]).save("a.tfl")
    assert tfl.load("a.tfl").evaluate(episodes=1).lengths == [3]


def test_an_export_asks_only_for_the_chosen_keys_and_is_scored_as_it_was_trained():
    agent = small("A2C", Errand, wrappers=[LIMIT], reset_options={"length": 2}, **AGE)
    policy = tfl.load_policy(agent.export("export"))
    assert list(policy.card["inputs"]) == ["age"]
    assert policy.act({"age": [1], "mission": "go"}) == agent.act({"age": [1]})
    assert policy.evaluate(Errand, 1).lengths == [2]
    assert policy.evaluate(Errand, 1, options={"length": 9}).lengths == [3]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Errand, {}, "mission.*--set observation_keys=age"),
        (Errand, {"observation_keys": ["aeg"]}, "'aeg', but the keys are 'age', 'mission'"),
        ("CartPole-v1", AGE, "needs a Dict"),
        ("CartPole-v1", {"wrappers": ["TimeLimt"]}, "did you mean TimeLimit"),
        ("CartPole-v1", {"wrappers": ["TimeLimit"]}, "TimeLimit cannot wrap.*max_episode_steps"),
        ("CartPole-v1", {"wrappers": ["os:system"]}, "never imports code"),
        ("tf/CartPole-v1", {"wrappers": [LIMIT]}, "wrappers cannot apply"),
        ("tf/CartPole-v1", {"reset_options": {"low": 0}}, "reset_options cannot apply"),
        ("MiniGrid-Empty-5x5-v0", {}, "package:MiniGrid-Empty-5x5-v0"),
        (type("Game", (), {"possible_agents": ["a"]})(), {}, "derive from PettingZoo's"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(env, settings, message):
    with pytest.raises(tfl.Error, match=message):
        tfl.PPO(env, **settings)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("way", ["serial", "subprocess", "vector", "population"])
def test_a_curriculum_reaches_the_live_envs(way):
    env = gymnasium.vector.SyncVectorEnv([Errand] * 2) if way == "vector" else Errand
    name = "PGPE" if way == "population" else "A2C"
    with small(name, env, subprocess=way == "subprocess", **AGE) as agent:
        agent.envs.set_attr("level", [2, 2.0])
        assert agent.envs.call("raise_level", 1) == agent.envs.get_attr("level") == (3, 3)
        with pytest.raises(tfl.Error, match="no attribute 'levle'"):
            agent.envs.set_attr("levle", 0)
        assert train(agent, 24)["train/return"] == [30]


@pytest.mark.slow
def test_one_env_object_is_trained_on_and_a_copy_is_evaluated():
    env = gymnasium.make("CartPole-v1", max_episode_steps=5)
    with pytest.warns(UserWarning, match="one env, not 8"):
        agent = small("PPO", env)
    train(agent, 4)
    state = env.unwrapped.state.copy()
    assert agent.evaluate(episodes=2).lengths.tolist() == [5, 5]
    assert (env.unwrapped.state == state).all()


def test_an_env_object_that_its_spec_does_not_describe_is_not_copied():
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.gravity = 20.0
    with pytest.raises(tfl.Error, match="gravity differs"):
        small("DQN", env).evaluate()


def test_an_env_from_a_function_goes_by_the_envs_name():
    assert small("DQN", lambda: gymnasium.make("CartPole-v1")).describe()["env"] == "CartPole-v1"


@pytest.mark.parametrize("outcome", [np.nan, ZeroDivisionError()])
def test_a_population_learns_nothing_from_a_generation_with_a_failed_episode(outcome):
    class Failing(Errand):
        def step(self, action):
            if self.level == 2 and isinstance(outcome, Exception):
                raise outcome
            observation, reward, *rest = super().step(action)
            return observation, outcome if self.level == 2 else reward, *rest

    agent = small("PGPE", Failing, **AGE)
    weights = agent.get_weights()
    agent.envs.set_attr("level", [1, 2])
    with pytest.raises((tfl.Error, ZeroDivisionError)):
        train(agent, 1)
    np.testing.assert_equal((agent.steps, agent.get_weights()), (0, weights))
    agent.envs.set_attr("level", 1)
    assert train(agent, 1)["train/return"] == [10]
