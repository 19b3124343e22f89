import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import XLA, small, train, whole_state
from tests.helpers.envs import Counter, Random


def test_a_sound_env_gets_its_inputs_and_agents():
    report = tfl.check_env("Taxi-v4", steps=300)
    assert list(report.inputs) == ["observation", "action_mask"]
    assert (report.agents, report.warnings) == (["DQN", "Bandit", "A2C", "PPO", "PGPE", "IQL"], [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": np.zeros(3)}, r"observation has shape \(3,\), not \(1,\)"),
        ({"reward": [1, 2]}, "reward is"),
        ({"terminated": "yes"}, "terminated is"),
    ],
)
def test_the_field_at_fault_is_named(change, message):
    with pytest.raises(tfl.Error, match=message):
        tfl.check_env(functools.partial(Counter, trouble=lambda _: change))


def test_a_nested_field_is_named_by_its_path():
    env = Random(spaces.Dict(arm=spaces.Dict(gear=spaces.Discrete(2))), spaces.Discrete(2))
    env.own_space = spaces.Dict(arm=spaces.Dict(gear=spaces.Discrete(1, start=5)))
    with pytest.raises(tfl.Error, match=r"observation\['arm'\]\['gear'\] is 5"):
        tfl.check_env(env)


def test_what_training_survives_is_a_warning():
    rng = np.random.default_rng(0)
    env = Counter(7, trouble=lambda _: {"observation": -rng.random(1)})
    first, second = tfl.check_env(env, steps=10).warnings
    assert "outside" in first
    assert "will not resume mid-episode" in second


class Fuse(tfl.envs.Environment):
    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def initial_state(self, key):
        return tf.zeros((self.num_envs, 1))

    def advance(self, state, action, key):
        blown = (state[:, 0] == 6) & (tf.range(self.num_envs) == 1)
        return state + 1, tf.where(blown, np.nan, 1.0), tf.zeros(self.num_envs, tf.bool)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DQN", "PGPE"])
def test_a_tensorflow_envs_nan_is_named_and_kept_out(name):
    agent = small(name, Fuse, **XLA)
    with pytest.raises(tfl.Error, match="Env 1, step 7: reward is nan"):
        train(agent, 100)
    assert all(np.isfinite(x).all() for x in whole_state(agent).values())


def test_a_tensorflow_env_must_be_batched_and_stateless():
    class Unbatched(Fuse):
        def advance(self, state, action, key):
            return state, tf.ones((self.num_envs, 2)), tf.zeros(self.num_envs, tf.bool)

    class Stateful(Fuse):
        def initial_state(self, key):
            return tf.random.uniform((self.num_envs, 1))

    with pytest.raises(tfl.Error, match="reward the shape"):
        tfl.check_env(Unbatched)
    with pytest.raises(tfl.Error, match="stateless"):
        tfl.check_env(Stateful)
    assert tfl.check_env("tf/Acrobot-v1", 20).warnings == []


@pytest.mark.parametrize("length", [7, 150, 400])
def test_the_env_takes_no_more_steps_than_were_asked_for(length):
    env = Counter(length)
    tfl.check_env(env, steps=400)
    assert env.total == 400
