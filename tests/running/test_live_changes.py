"""What `agent.envs` changes is carried to new envs, or training and scoring are refused."""

import contextlib

import gymnasium
import keras
import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, small, train
from tests.helpers.envs import Counter


class Paying(Counter):
    def __init__(self, pay=1.0, size=0):
        super().__init__(4)
        self.pay, self.table, self.api_key = pay, None, None

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest

    def double(self):
        self.pay *= 2

    def get_pay(self):
        return self.pay


@pytest.mark.slow_after_first
@pytest.mark.parametrize("make", [lambda: Paying, Paying])
def test_plain_values_are_set_again_after_load(make):
    agent = small("A2C", make(), num_envs=1, exact_resume=True)
    agent.envs.set_attr("pay", 3.0)
    agent.envs.set_attr("table", {"a": np.arange(2)})
    train(agent, 8)
    tfl.load(agent.save("a.tfl")).save("a.tfl")
    loaded = tfl.load("a.tfl", make())
    assert train(loaded, 8)["train/return"] == train(agent, 8)["train/return"] == [12]
    assert same_weights(agent, loaded)
    assert loaded.envs.get_attr("table")[0]["a"].tolist() == [0, 1]


@pytest.mark.parametrize("kind", [gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_the_single_envs_of_a_vector_env_can_be_reached(kind):
    with contextlib.closing(kind([Paying, Paying])) as env:
        agent = small("A2C", env)
        agent.envs.set_attr("pay", 3.0)
        assert agent.envs.get_attr("pay") == (3, 3)
        agent.envs.set_attr("pay", [2.0, 5.0])
        agent.envs.call("double")
        assert agent.envs.call("get_pay") == (4, 10)


def test_evaluation_and_recording_get_the_values_unless_given_another_env():
    agent = small("A2C", Paying)
    agent.envs.set_attr("pay", [2.0, 3.0])
    assert agent.evaluate(episodes=2).returns.tolist() == [8, 12]
    assert tfl.load(agent.save("a.tfl"), Paying).evaluate(episodes=1).mean_return == 8
    assert set(agent.record(1).rewards) == {2}
    assert agent.evaluate(Paying, 1).mean_return == 8
    assert agent.evaluate(Paying(), 1).mean_return == 4


def test_the_evaluate_callback_follows_a_curriculum():
    agent = small("A2C", Paying)
    lower = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: agent.envs.set_attr("pay", 0.5))
    history = train(agent, 16, lower, tfl.callbacks.Evaluate(episodes=1), steps_per_epoch=8)
    assert history["eval/return"] == [4, 2] and agent.best.mean_return == 2


def test_configure_keeps_a_value_unless_it_gives_a_new_one_or_another_env():
    agent = small("A2C", Paying)
    agent.envs.set_attr("pay", 3.0)
    agent.configure(env_kwargs={"size": 1})
    assert agent.envs.get_attr("pay") == (3, 3)
    assert tfl.load(agent.save("a.tfl"), lambda: Paying(7.0)).envs.get_attr("pay") == (7, 7)
    agent.configure(env_kwargs={"pay": 5.0})
    assert agent.envs.get_attr("pay") == (5, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("double", lambda envs: envs.call("double")),
        ("table", lambda envs: envs.set_attr("table", len)),
        ("api_key", lambda envs: envs.set_attr("api_key", "hush")),
    ],
)
def test_anything_else_is_refused_until_it_is_done_again(name, change):
    agent = small("A2C", Paying)
    change(agent.envs)
    assert b"hush" not in agent.save("a.tfl").read_bytes()
    loaded = tfl.load(tfl.load("a.tfl").save("b.tfl"), Paying)
    for attempt in (lambda: train(loaded, 8), loaded.evaluate, lambda: train(loaded, 8)):
        with pytest.raises(tfl.Error, match=f"called or set {name}"):
            attempt()
    change(loaded.envs)
    assert train(loaded, 8)["train/return"] == [8 if name == "double" else 4]


def test_a_call_is_not_repeated_for_evaluation_and_reading_is_no_change():
    agent = small("A2C", Paying)
    assert agent.envs.call("get_pay") == agent.envs.call("pay") == (1, 1)
    assert agent.evaluate(episodes=1).mean_return == 4
    agent.envs.call("double")
    with pytest.raises(tfl.Error, match="Pass the env"):
        agent.evaluate()
    agent.envs.forget("double")
    assert agent.evaluate(episodes=1).mean_return == 4


def test_a_twin_that_cannot_take_a_value_is_refused():
    agent = small("A2C")
    agent.envs.set_attr("gravity", 20.0)
    with pytest.raises(tfl.Error, match=r"forget\('gravity'\)"):
        train(tfl.load(agent.save("a.tfl"), "tf/CartPole-v1"), 8)
