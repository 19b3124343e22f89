"""What comes out of a network, and what reaches the env."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import UNIT, Bandit


def ending(size, *after, activation=None):
    return lambda: keras.Sequential([layers.Dense(size, activation), *after])


class Doubled(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return 2.0 * tf.tanh(self.dense(x))


def joined(*parts, inputs=3):
    def build():
        x = keras.Input((inputs,))
        return keras.Model(x, layers.Concatenate()([part()(x) for part in parts]))

    return build


def critic(body):
    def build():
        inputs = [keras.Input((3,)), keras.Input((1,))]
        return keras.Model(inputs, body()(layers.Concatenate()(inputs)))

    return build


def nested(size, activation):
    inner = ending(size, layers.Activation(activation))
    return lambda: keras.Sequential([layers.Dense(4), inner(), layers.Dropout(0.1)])


class Least(keras.Layer):
    def __init__(self):
        super().__init__()
        self.heads = [ending(4, layers.ReLU(), layers.Dense(1))() for _ in range(2)]

    def call(self, x):
        return tf.minimum(*(head(x) for head in self.heads))


def mixed():
    return Bandit(spaces.Tuple([spaces.Discrete(2), UNIT]), lambda _: 0)


@pytest.mark.parametrize(
    ("name", "setting", "model", "last"),
    [
        ("DQN", "q_network", ending(2, activation="softmax"), "softmax"),
        ("DQN", "q_network", ending(2, layers.ReLU()), "relu"),
        ("DQN", "q_network", nested(2, "sigmoid"), "sigmoid"),
        ("DQN", "q_network", nested(2, "log_softmax"), "log_softmax"),
        *[("DQN", "q_network", nested(2, x), "") for x in ("gelu", "silu", "hard_sigmoid", "elu")],
        ("DQN", "q_network", ending(2, layers.UnitNormalization()), ""),
        ("DQN", "q_network", ending(2, layers.Lambda(lambda x: 500 * x / (1 + abs(x)))), ""),
        ("DQN", "q_network", joined(ending(1), ending(1, activation="tanh"), inputs=4), ""),
        ("A2C", "critic", ending(1, layers.Activation("sigmoid")), "sigmoid"),
        ("TD3", "critic", critic(nested(1, "tanh")), "tanh"),
        ("XQC", "critic", critic(ending(51, layers.Softmax())), "softmax"),
        ("DDPG", "actor", ending(1, activation="tanh"), "tanh"),
        ("SAC", "actor", Doubled, "tanh"),
        ("SAC", "actor", joined(ending(1, activation="tanh"), ending(1)), ""),
        ("PPO", "actor", ending(2, activation="softmax"), "softmax"),
        ("PGPE", "actor", ending(2, activation="relu"), "relu"),
    ],
)
def test_a_last_activation_that_bounds_a_free_output_is_refused(name, setting, model, last):
    with pytest.raises(tfl.Error, match=f"The {setting} ends in {last}.*linear layer"):
        small(name, **{setting: model})


def test_a_tanh_that_cannot_reach_the_bounds_is_refused():
    with pytest.raises(tfl.Error, match=r"between -0\.5 and 0\.5"):
        small("PPO", "Pendulum-v1", actor=ending(1, layers.Rescaling(0.5), activation="tanh"))


def frozen():
    return keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(2)], trainable=False)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {"env": "Pendulum-v1", "actor": ending(1, activation="tanh")}),
        ("PPO", {"actor": ending(2, activation="log_softmax")}),
        ("PPO", {"env": mixed, "actor": joined(ending(2), ending(1, activation="tanh"), inputs=1)}),
        ("PGPE", {"actor": ending(2, activation="softmax")}),
        ("SAC", {"actor": joined(ending(1), ending(1, activation="hard_tanh"))}),
        ("DDPG", {"critic": critic(Least)}),
        ("DQN", {"encoder": ending(3, activation="relu"), "q_network": frozen}),
        ("DQN", {"encoder": ending(2), "q_network": layers.Identity}),
        ("DQN", {"q_network": ending(2, layers.BatchNormalization(), activation="tanh")}),
        ("DQN", {"q_network": ending(9, layers.ReLU(), layers.Dense(2, use_bias=False))}),
    ],
)
def test_a_harmless_last_activation_is_accepted(name, settings):
    agent = small(name, **settings)
    assert agent.action_space.contains(agent.act(agent.observation_space.sample()))


def test_a_stored_agent_with_a_bounded_output_acts_but_does_not_train_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tfagents_lite.agent.builder.output_problem", lambda *_: None)
        saved = small("DQN", q_network=ending(2, activation="softmax"))
    agent = tfl.load(saved.save("agent.tfl"))
    agent.configure(gamma=0.5)
    assert agent.value([[1, 2, 3, 4]]) == saved.value([[1, 2, 3, 4]])
    with pytest.raises(tfl.Error, match="ends in softmax"):
        train(agent, 8)


@pytest.mark.slow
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


@pytest.mark.slow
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
