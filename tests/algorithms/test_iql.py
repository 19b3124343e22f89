import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, train
from tests.helpers.logs import bandit

QUICK = {"seed": 0, "hidden_units": (32, 32), "batch_size": 64, "learning_rate": 0.003}
SEEN = np.float32([[-0.6], [0.6]])


def patience():
    """The action 1 costs 1 at the first step, and lets the action 1 pay 4 at the second."""
    first, second = np.random.default_rng(0).integers(2, size=(2, 500))
    seen = np.column_stack([0 * first, 1 + first]).ravel()
    paid = np.column_stack([-first, 4 * first * second]).ravel()
    ended = np.arange(1000) % 2 == 1
    return tfl.Dataset.from_arrays(
        *(seen, np.column_stack([first, second]).ravel(), paid, np.roll(seen, -1), ended),
        truncated=np.zeros(1000),
        observation_space=spaces.Discrete(3),
        action_space=spaces.Discrete(2),
    )


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("expectile", "last"), [(None, 4 * 0.98), (0.6, 4 * 0.6)])
def test_the_value_is_an_expectile_of_the_logged_actions_values(expectile, last):
    log = patience()
    agent = tfl.IQL(log, gamma=0.9, expectile=expectile, **QUICK)
    agent.fit_offline(log, 2000, verbose=0)
    first = (expectile or 0.98) * (0.9 * last - 1)
    assert agent.value([0, 1, 2]) == pytest.approx([first, 0, last], abs=0.2)
    assert (agent.conservatism, agent.act(0), agent.act(2)) == (0, 1, 1)


@pytest.mark.slow
def test_conservatism_moves_a_continuous_policy_from_the_best_action_to_the_logged_ones():
    random = np.random.default_rng(1)
    log, _ = bandit(
        spaces.Box(10, 30, ()),
        lambda seen: random.uniform(10, 30, len(seen)),
        lambda seen, action: -np.square(action - 20 - 10 * seen),
        3000,
    )
    for conservatism, wanted in ((None, [14, 26]), (100, [20, 20])):
        agent = tfl.IQL(log, conservatism=conservatism, **QUICK)
        agent.fit_offline(log, 3000, verbose=0)
        assert agent.predict(SEEN)["action"] == pytest.approx(wanted, abs=1)


@pytest.mark.slow
def test_an_action_with_a_choice_and_a_level():
    random = np.random.default_rng(1)
    log, _ = bandit(
        spaces.Dict({"kind": spaces.Discrete(2), "size": spaces.Box(0, 1, ())}),
        lambda seen: {"kind": random.integers(2, size=len(seen)), "size": random.random(len(seen))},
        lambda seen, action: seen * action["kind"] - 3 * np.square(action["size"] - 0.7),
        3000,
    )
    agent = tfl.IQL(log, **QUICK)
    agent.fit_offline(log, 3000, verbose=0)
    found = tfl.load_policy(agent.export("model")).predict(SEEN)
    assert found["action_kind"].tolist() == [0, 1]
    assert found["action_size"] == pytest.approx(0.7, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["IQL", "Bandit"])
@pytest.mark.parametrize("more", [{}, {"memory": "gru"}, {"prioritized": True}])
def test_training_in_an_env_resumes_exactly(name, more):
    settings = QUICK | {"warmup_steps": 20, "jit_compile": False} | more
    agent = getattr(tfl, name)("CartPole-v1", **settings)
    train(agent, 40)
    other = tfl.load(agent.save("a.tfl"))
    before = agent.get_weights()
    train(agent, 20), train(other, 20)
    assert same_weights(agent, other) and not np.array_equal(before[-1], agent.get_weights()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["IQL", "Bandit"])
def test_learning_from_a_log_is_free_of_units_and_resumes_exactly(name):
    def taught(unit, first):
        log, _ = bandit(
            spaces.Discrete(2), lambda seen: np.arange(len(seen)) % 2, lambda x, a: unit * x * a
        )
        agent = getattr(tfl, name)(log, **QUICK)
        agent.fit_offline(log, first, verbose=0)
        agent = tfl.load(agent.save("a.tfl"))
        agent.fit_offline(log, 30 - first, verbose=0)
        return agent.predict(SEEN)["probabilities"], agent.value(SEEN) / unit

    np.testing.assert_equal(taught(1, 30), taught(2.0**20, 10))


@pytest.mark.slow
def test_it_finds_a_best_action_at_the_edge_of_what_the_log_tried():
    random = np.random.default_rng(1)
    log, _ = bandit(
        spaces.Box(-1, 1, ()),
        lambda seen: np.clip(random.normal(-0.3, 0.35, len(seen)), -1, 1),
        lambda seen, action: -np.abs(action - 0.6) + 0.1 * random.normal(size=len(seen)),
        5000,
    )
    agent = tfl.IQL(log, **QUICK)
    agent.fit_offline(log, 3000, verbose=0)
    assert agent.predict(SEEN)["action"] == pytest.approx(0.6, abs=0.08)
