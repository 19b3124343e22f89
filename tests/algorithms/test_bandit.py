import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, train
from tests.helpers.logs import bandit

SPACES = {"observation_space": spaces.Box(-1, 1, (1,)), "action_space": spaces.Discrete(3)}
QUICK = {"seed": 0, "hidden_units": (16,), "batch_size": 64, "learning_rate": 0.01}
SEEN = np.float32([[-0.8], [0], [0.8]])


def pay(seen, action):
    """The action 0 is best below -0.3, and the action 2 above 0.3."""
    return 100 + 10 * np.where(action == 1, 0.3, seen * (action - 1))


def head(greed, epsilon, seen):
    made = tfl.heads.SquareCB(spaces.Discrete(4), greed, epsilon)
    made.seen = keras.Variable(float(seen))
    return made


def test_each_action_has_the_chance_that_its_gap_gives():
    values, mask = tf.constant([[1.0, 2.0, 1.5, 9.0]]), tf.constant([[True, True, True, False]])
    others = [1 / (3 + 2 * 5 * 1), 1 / (3 + 2 * 5 * 0.5)]
    plain = np.array([others[0], 1 - sum(others), others[1], 0])
    assert head(2, 0, 25).probabilities(values, mask)[0].numpy() == pytest.approx(plain)
    mixed = head(2, 0.3, 25)
    wanted = 0.7 * plain + [0.1, 0.1, 0.1, 0]
    assert mixed.probabilities(values, mask)[0].numpy() == pytest.approx(wanted)
    many = [tf.repeat(x, 20_000, axis=0) for x in (values, mask)]
    drawn = mixed.sample(*many, mixed.noise([20_000], tf.constant([1, 2])))
    assert np.bincount(drawn, minlength=4) / 20_000 == pytest.approx(wanted, abs=0.01)


@pytest.fixture(scope="module")
def taught():
    log, _ = bandit(spaces.Discrete(3), lambda seen: np.arange(len(seen)) % 3, pay)
    agent = tfl.Bandit(log, **QUICK)
    agent.fit_offline(log, 1500, verbose=0)
    return agent


def test_it_learns_what_each_action_pays_from_a_log(taught):
    found = taught.predict(SEEN)
    assert found["action"].tolist() == [0, 1, 2]
    assert found["q_values"] == pytest.approx(pay(SEEN, np.arange(3)), abs=1)
    assert found["probabilities"].max(axis=1).min() > 0.7
    assert found["probabilities"].min() >= 0.05 / 3


def test_a_sample_comes_with_its_probability_wherever_the_policy_is(taught):
    chances = taught.predict(SEEN)["probabilities"][2]
    loaded = tfl.load(taught.save("a.tfl"))
    for policy in (loaded, tfl.load_policy(taught.export("model"))):
        choices = [policy.sample(SEEN[2]) for _ in range(300)]
        assert len({x.action for x in choices}) > 1
        assert [x.probability for x in choices] == pytest.approx(
            [chances[x.action] for x in choices], rel=1e-4
        )
    loaded.configure(epsilon=0.6)
    unmixed = (chances - 0.05 / 3) / 0.95
    assert loaded.predict(SEEN)["probabilities"][2] == pytest.approx(0.4 * unmixed + 0.2, rel=1e-4)
    assert same_weights(loaded, taught)


def test_rewards_may_come_late_and_out_of_order():
    agent, random, waiting = tfl.Bandit(**SPACES, **QUICK), np.random.default_rng(0), []
    assert agent.sample([0.5]).probability == pytest.approx(1 / 3)
    for _ in range(700):
        seen = random.uniform(-1, 1, 1)
        waiting.append((seen, agent.sample(seen).action))
        if len(waiting) > 100:
            seen, action = waiting.pop(random.integers(len(waiting)))
            agent.observe(seen, action, pay(seen[0], action))
            agent.update()
    assert agent.predict(SEEN)["action"].tolist() == [0, 1, 2]


def test_in_an_env_it_learns_the_reward_of_one_step():
    agent = tfl.Bandit("CartPole-v1", **QUICK, jit_compile=False)
    train(agent, 400)
    assert agent.value(np.zeros((1, 4))) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["gamma", "tau", "n_step"])
def test_settings_about_later_steps_are_refused(name):
    with pytest.raises(tfl.errors.SettingsError, match=f"takes no {name}"):
        tfl.Bandit(**SPACES, **{name: 1 + (name == "n_step")})
