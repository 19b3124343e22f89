"""Any cell that `keras.layers.RNN` takes is a memory, and computes what it does there."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfagents_lite as tfl
from tests.helpers.agents import XLA, same_weights, small, train
from tfagents_lite.experience import Sequences


@keras.saving.register_keras_serializable("tests")
class Wrapping(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.cell, self.norm = layers.LSTMCell(3), layers.LayerNormalization()
        self.state_size = self.cell.state_size

    def build(self, shape):
        self.cell.build(shape)
        self.norm.build((None, 3))

    def call(self, inputs, states):
        output, states = self.cell(inputs, states)
        return self.norm(output), states


@keras.saving.register_keras_serializable("tests")
class ByKeyword(layers.GRUCell):
    def get_initial_state(self, inputs=None, batch_size=None, dtype=None):
        return ops.zeros((batch_size, self.units))


@keras.saving.register_keras_serializable("tests")
class LearntStart(layers.GRUCell):
    def build(self, shape):
        super().build(shape)
        self.start = self.add_weight((1, self.units), "ones")

    def get_initial_state(self, *, batch_size):
        return [ops.tile(self.start, (batch_size, 1))]


@keras.saving.register_keras_serializable("tests")
class Countdown(keras.Layer):
    """Its state is a matrix, which passes through all zeros."""

    state_size = output_size = 4

    def get_initial_state(self, batch_size):
        return ops.ones((batch_size, 2, 2))

    def call(self, inputs, states):
        return ops.reshape(states[0], (-1, 4)), [states[0] - 1]


CELLS = {
    "wrapping": Wrapping,
    "keyword": lambda: ByKeyword(3),
    "learnt": lambda: LearntStart(3),
    "matrix": Countdown,
    "list": lambda: [layers.LSTMCell(2), LearntStart(3)],
    "dropout": lambda: layers.GRUCell(3, dropout=0.5, recurrent_dropout=0.5),
}


def sequence(agent, seen):
    first = tf.one_hot([0], len(seen))
    return Sequences(seen, tf.zeros((len(seen), agent.encoder.state_size)), first)


@pytest.mark.parametrize("kind", CELLS)
def test_a_cell_gives_what_it_does_in_keras_at_once_and_step_by_step(kind):
    agent = small("A2C", memory=CELLS[kind], encoder=layers.Identity)
    core, seen = agent.encoder, tf.random.stateless_normal((5, 4), (1, 2))
    expected = layers.RNN(core.cell, return_sequences=True)(seen[None])[0]
    np.testing.assert_allclose(core(sequence(agent, seen))[:, 4:], expected, atol=1e-5)
    state = tf.zeros((1, core.state_size))
    for row, wanted in zip(seen, expected, strict=True):
        features, state = core.step(row[None], state)
        np.testing.assert_allclose(features[0, 4:], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("PPO", "wrapping", {}),
        ("A2C", "keyword", {}),
        pytest.param("PGPE", "list", {}, marks=pytest.mark.slow),
        pytest.param("DQN", "learnt", {"burn_in": 0}, marks=pytest.mark.slow),
        pytest.param("DQN", "dropout", {"burn_in": 2, **XLA}, marks=pytest.mark.slow),
    ],
)
def test_a_cell_is_trained_and_saved(name, kind, settings):
    agent = small(name, memory=CELLS[kind], **settings)
    before = agent.encoder.cell.get_weights()
    train(agent, 200 if name == "PGPE" else 40)
    assert not any(map(np.array_equal, before, agent.encoder.cell.get_weights()))
    assert same_weights(agent, tfl.load(agent.save("agent.tfl")))


def test_dropout_in_a_cell_is_fresh_at_each_pass_of_training():
    agent = small("A2C", memory=CELLS["dropout"], encoder=layers.Identity)
    steps = sequence(agent, tf.ones((5, 4)))
    assert not np.array_equal(*(agent.encoder(steps, training=True) for _ in range(2)))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["savedmodel", "onnx", "litert"])
def test_an_export_starts_from_the_cells_own_state(format):
    agent, seen = small("DQN", memory=CELLS["learnt"]), np.zeros((1, 4), np.float32)
    state = np.zeros((1, 3), np.float32)
    policy = tfl.load_policy(agent.export("out", format))
    agent.policy.save("policy.keras")
    expected = agent.encoder.cell(seen, [tf.ones((1, 3))])[0]
    for found in (
        policy.predict(seen, state=state),
        keras.saving.load_model("policy.keras")(seen, state=state),
    ):
        np.testing.assert_allclose(found["next_state"], expected, atol=1e-5)


def test_a_random_first_state_is_refused():
    class Noisy(layers.GRUCell):
        def get_initial_state(self, batch_size):
            return [keras.random.normal((batch_size, self.units))]

    with pytest.raises(tfl.Error, match="get_initial_state is random"):
        small("A2C", memory=lambda: Noisy(3))
