import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import tfagents_lite as tfl
from tests.helpers.agents import ALL, XLA, same_weights, small, train
from tests.helpers.envs import UNIT, Random
from tfagents_lite import programs


class Subclassed(keras.Model):
    def __init__(self, size=2, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(size)

    def call(self, x):
        return self.dense(x)


def functional():
    x = keras.Input((4,))
    return keras.Model(x, layers.Dense(2)(layers.Lambda(lambda x: 2 * x)(x)))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("as_builder", [False, True])
@pytest.mark.parametrize("build", [functional, Subclassed, lambda: tfl.networks.mlp(2)])
def test_any_kind_of_model_trains_with_an_independent_target(build, as_builder):
    model = build if as_builder else build()
    agent = small("DQN", q_network=model, target_update_steps=10**6)
    assert as_builder or agent.q_network is model
    x = tf.ones((1, 4))
    before = agent.q_network(x).numpy()
    train(agent, 40)
    assert not np.array_equal(agent.q_network(x), before)
    assert np.array_equal(agent.target_q_network(x), before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_an_encoders_frozen_layers_stay_frozen_and_the_rest_learn(name):
    frozen = [layers.Dense(5, trainable=False), layers.BatchNormalization(trainable=False)]
    encoder = keras.Sequential([*frozen, layers.Dense(3)])
    agent = small(name, encoder=encoder, optimizer=keras.optimizers.AdamW(0.01))
    before = encoder.get_weights()
    train(agent, 200)
    same = list(map(np.array_equal, before, encoder.get_weights()))
    assert same == [True] * 6 + [False] * 2


@pytest.mark.slow
def test_dropout_is_fresh_in_training_repeatable_and_off_in_acting():
    class Probe(tfl.DQN):
        def train_step(self, batch, key):
            ramp = tf.reshape(tf.range(256.0), (64, 4))
            return {"kept": tf.reduce_sum(self.encoder(ramp, training=True))}

    def run():
        agent = small("DQN", kind=Probe, encoder=lambda: layers.Dropout(0.5), **XLA)
        return agent, train(agent, 40, steps_per_epoch=4)["kept"]

    (agent, first), (_, second) = run(), run()
    assert first == second
    assert len(set(first)) == len(first) > 3
    assert agent.value([[1, 2, 3, 4]]) == agent.value([[1, 2, 3, 4]])


@pytest.mark.slow
def test_an_encoder_gets_a_dict_observation_by_its_keys():
    def encoder():
        parts = {"gear": keras.Input((3,), name="gear"), "speed": keras.Input((1,), name="speed")}
        return keras.Model(parts, layers.Concatenate()([parts["speed"], parts["gear"]]))

    space = spaces.Dict(speed=UNIT, gear=spaces.Discrete(3, start=1))
    agent = small("DDPG", functools.partial(Random, space, UNIT), encoder=encoder)
    train(agent, 24)
    assert same_weights(agent, tfl.load(agent.save("agent.tfl")))
    fields = agent.policy.task.read({"speed": [0.5], "gear": 3}, None, batched=False)
    assert agent.encoder(agent.policy.preprocessor.apply(fields)).numpy().tolist() == [
        [0.5, 0, 0, 1]
    ]


@pytest.mark.parametrize(
    ("name", "setting", "expected"),
    [("DQN", "q_network", 2), ("A2C", "actor", 2), ("PPO", "critic", 1), ("DDPG", "actor", 1)],
)
def test_a_wrong_output_shape_is_refused_with_the_right_one(name, setting, expected):
    with pytest.raises(
        tfl.Error, match=rf"{setting} must give \(batch, {expected}\).*\(batch, 7\)"
    ):
        small(name, **{setting: Subclassed(7)})


def test_a_gpu_that_xla_does_not_know_trains_without_it(monkeypatch):
    call = programs.Traced.__call__

    def as_with_a_plugin(self, *arguments):
        if self._jit:
            message = "could not find registered platform with id: 0x1"
            raise tf.errors.NotFoundError(None, None, message)
        return call(self, *arguments)

    monkeypatch.setattr(programs.Traced, "__call__", as_with_a_plugin)
    agent = small("DQN", jit_compile="auto")
    with pytest.warns(UserWarning, match="goes on without it"):
        train(agent, 40)
    assert (agent.steps, agent.updates > 0) == (40, True)


class NotForXla(keras.Layer):
    def call(self, x):
        return tf.strings.to_number(tf.strings.as_string(x, precision=6))


@pytest.mark.parametrize(("name", "env"), [("DQN", "tf/CartPole-v1"), ("A2C", "CartPole-v1")])
def test_a_layer_that_xla_refuses_falls_back_with_one_warning(name, env):
    agent = small(name, env, encoder=NotForXla, jit_compile="auto")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(agent, 40), train(agent, 40)
    said = [str(w.message) for w in caught if w.category is UserWarning]
    assert len(said) == 1
    assert "XLA cannot compile" in said[0]
    assert (agent.steps, agent.updates > 0) == (80, True)
