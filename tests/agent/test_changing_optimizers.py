"""Rates, kinds of optimizer and frozen layers, changed after training has begun."""

import keras
import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ALL, same_weights, small, train


def rates(agent):
    names = [name for name in vars(agent) if name.endswith("optimizer")]
    return [float(getattr(agent, name).learning_rate) for name in names]


def moved(before, model):
    return not all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.parametrize(
    "rate", ["linear(0.001, 0, 16)", keras.optimizers.schedules.PolynomialDecay(0.001, 1, 0)]
)
@pytest.mark.parametrize("name", ["A2C", "SAC"])
def test_a_new_rate_replaces_a_spent_schedule_and_the_moments_stay(name, rate):
    agent = small(name, learning_rate=rate, run_eagerly=True)
    train(agent, 24)
    loaded = tfl.load(agent.save("agent.tfl"), learning_rate=0.001)
    assert rates(loaded) == pytest.approx([0.001] * len(rates(agent)))
    np.testing.assert_array_equal(loaded.optimizer.variables[-1], agent.optimizer.variables[-1])
    train(loaded, 8)
    assert moved(agent.actor.get_weights(), loaded.actor)
    loaded.configure(learning_rate=rate)
    with pytest.raises(tfl.Error, match="is at 0 from step 32 on"):
        train(loaded, 8)


def test_an_assigned_rate_survives_other_changes_but_not_being_given_again():
    agent = small("A2C", learning_rate=0.25)
    agent.optimizer.learning_rate = 0.5
    agent.configure(gamma=0.5)
    assert rates(agent) == rates(tfl.load(agent.save("agent.tfl"))) == [0.5]
    assert rates(tfl.load("agent.tfl", learning_rate=0.25)) == [0.25]


def test_a_new_optimizer_brings_its_kind_and_its_rate():
    agent = small("PGPE")
    agent.configure(optimizer="adam")
    assert rates(agent) == pytest.approx([0.02])
    agent.configure(optimizer=keras.optimizers.SGD(0.5))
    assert (type(agent.optimizer), rates(agent)) == (keras.optimizers.SGD, [0.5])


def encoder():
    return keras.Sequential([keras.layers.Dense(3), keras.layers.BatchNormalization()])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ALL)
def test_freezing_between_fits_takes_effect_and_is_saved(name):
    agent = small(name, encoder=encoder, run_eagerly=name not in ("DQN", "PGPE"))
    train(agent, 24)
    model = agent.encoder
    model.trainable, before = False, model.get_weights()
    train(agent, 8)
    loaded = tfl.load(agent.save("agent.tfl"))
    agent.configure(worker_timeout=5)
    rest = agent.policy.network.get_weights()
    train(agent, 100 if name == "PGPE" else 8), train(loaded, 100 if name == "PGPE" else 8)
    assert (moved(before, model), moved(rest, agent.policy.network)) == (False, True)
    assert same_weights(agent, loaded)
    model.trainable = True
    train(agent, 100 if name == "PGPE" else 8)
    assert moved(before, agent.encoder)


def test_a_frozen_default_network_is_still_frozen_after_loading():
    agent = small("A2C", run_eagerly=True)
    agent.actor.layers[0].trainable = False
    loaded = tfl.load(agent.save("agent.tfl"))
    train(loaded, 16)
    same = map(np.array_equal, agent.actor.get_weights(), loaded.actor.get_weights())
    assert list(same) == [True, True, False, False]


@pytest.mark.parametrize(("critic_rate", "expected"), [(None, [0.5, 0.5]), (2.0, [0.5, 1.0])])
def test_keras_rate_scheduler_moves_every_rate(critic_rate, expected):
    agent = small("TD3", learning_rate=1.0, critic_learning_rate=critic_rate, run_eagerly=True)
    train(agent, 4, keras.callbacks.LearningRateScheduler(lambda epoch: 0.5))
    assert rates(agent) == expected


def test_weights_excluded_from_decay_do_not_decay_even_after_loading():
    optimizer = keras.optimizers.AdamW(1e-6, weight_decay=5e5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    agent = small("A2C", optimizer=optimizer, hidden_units=(), run_eagerly=True)
    agent.actor.set_weights([np.ones((4, 2)), np.ones(2)])
    loaded = tfl.load(agent.save("agent.tfl"))
    agent.configure(gamma=0.5)
    for each in (agent, loaded):
        train(each, 8)
        assert [x.mean() for x in each.actor.get_weights()] == pytest.approx([0.5, 1], abs=1e-4)


@pytest.mark.parametrize("name", ["DQN", "PGPE"])
def test_fit_ends_with_the_optimizers_moving_average(name):
    plain, averaged = (
        small(name, optimizer=keras.optimizers.SGD(0.1, use_ema=x), run_eagerly=name != "PGPE")
        for x in (False, True)
    )
    train(plain, 200 if name == "PGPE" else 32), train(averaged, 200 if name == "PGPE" else 32)
    weights = np.concatenate([np.ravel(w) for w in averaged.policy.trainable_weights])
    averages = [np.ravel(v) for v in averaged.optimizer.variables if v.name.endswith("average")]
    assert weights.tolist() == np.concatenate(averages).tolist()
    assert not same_weights(plain, averaged)
