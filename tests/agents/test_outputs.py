"""What comes out of a network, and what reaches the env."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import UNIT, Bandit


def ending(size, *layers, activation=None):
    return lambda: keras.Sequential([keras.layers.Dense(size, activation), *layers])


class Doubled(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return 2.0 * tf.tanh(self.dense(x))


@pytest.mark.parametrize(
    ("name", "setting", "model", "last"),
    [
        ("DDPG", "actor", ending(1, activation="tanh"), "tanh"),
        ("SAC", "actor", Doubled, "tanh"),
        ("DQN", "q_network", ending(2, keras.layers.ReLU()), "relu"),
        ("PPO", "actor", ending(2, activation="softmax"), "softmax"),
        ("A2C", "critic", ending(1, keras.layers.Activation("sigmoid")), "sigmoid"),
        ("PGPE", "actor", ending(2, activation="relu"), "relu"),
    ],
)
def test_a_last_activation_that_bounds_a_free_output_gets_a_warning(name, setting, model, last):
    with pytest.warns(UserWarning, match=f"The {setting} ends in {last}"):
        small(name, **{setting: model})


def test_a_harmless_last_activation_gets_none():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        small("PPO", "Pendulum-v1", actor=ending(1, activation="tanh"))
        small("DQN", encoder=ending(3, activation="relu"), q_network=ending(2))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 2**31 - 1, (1,), np.int32),
        spaces.Box(2**40 + 1, 2**40 + 4, (1,), np.int64),
        spaces.Box(-(2**63), 2**63 - 1, (1,), np.int64),
        spaces.Box(0, 2**32 - 1, (1,), np.uint32),
        spaces.Box(-3, 4, (1,), np.int8),
    ],
    ids=str,
)
def test_an_integer_action_is_a_member_of_its_space_live_and_exported(space):
    agent = small("A2C", Bandit(space, lambda _: 0), hidden_units=(), initial_stddev=5)
    train(agent, 32)  # The env asserts it of each sample.
    for bias, bound in ((-9, space.low), (9, space.high)):
        agent.actor.weights[-1].assign([bias])
        live, exported = (x.act([1]) for x in (agent, tfl.load_policy(agent.export("out"))))
        assert space.contains(live)
        assert live == exported
        assert abs(int(live[0]) - int(bound[0])) <= (int(space.high[0]) - int(space.low[0])) / 1000


class NotesKeys(tfl.envs.Environment):
    observation_space, action_space, max_episode_steps = UNIT, spaces.Discrete(2), 6
    keys = []

    def initial_state(self, key):
        return tf.zeros((self.num_envs, 1))

    def advance(self, state, action, key):
        self.keys.append(tuple(key.numpy()))
        return state, tf.zeros(self.num_envs), tf.zeros(self.num_envs, tf.bool)


def test_no_generation_steps_a_tensorflow_env_with_anothers_key():
    train(small("PGPE", NotesKeys, mirrored=False, run_eagerly=True), 3 * 24)
    assert len(set(NotesKeys.keys)) == len(NotesKeys.keys) == 3 * 6 * 2


def test_a_scheduled_rate_moves_under_ask_and_tell():
    task = {"observation_space": UNIT, "action_space": UNIT}
    agent = small("PGPE", learning_rate="linear(1, 0, 40)", **task)
    for _ in range(6):
        agent.tell(agent.ask()[:, 0])
    assert agent.steps == 6 * 4
    assert float(agent.optimizer.learning_rate) == pytest.approx(1 - 24 / 40)
