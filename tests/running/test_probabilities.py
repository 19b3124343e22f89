"""`sample` and `record` tell the probability of each discrete action."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small
from tests.helpers.envs import Random
from tests.helpers.server import stand_in

SEEN = spaces.Box(-1, 1, (2,))
CHOICES = spaces.MultiDiscrete([2, 3], start=[0, 5])
POINT = np.array([0.5, -1.0], np.float32)


def opinionated(name, actions, mask=None):
    agent = small(name, functools.partial(Random, SEEN, actions, mask))
    random = np.random.default_rng(0)
    agent.set_weights([x + random.random(x.shape) * (x.ndim != 1) for x in agent.get_weights()])
    return agent


def chance(table, actions, space, joint):
    """From what `predict` gives, for `CHOICES` or another space."""
    rows = np.arange(len(actions))
    if isinstance(space, spaces.MultiBinary):
        return np.where(actions, table, 1 - table).prod(axis=1)
    if isinstance(space, spaces.Discrete):
        return table[rows, actions - space.start]
    first, second = actions[:, 0], actions[:, 1] - 5
    return (
        table[rows, 3 * first + second] if joint else table[rows, first] * table[rows, 2 + second]
    )


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("PPO", spaces.Discrete(3, start=-1)),
        ("Bandit", CHOICES),
        pytest.param("PPO", CHOICES, marks=pytest.mark.slow),
        pytest.param("PPO", spaces.MultiBinary(2), marks=pytest.mark.slow),
    ],
    ids=["discrete", "joint", "parts", "switches"],
)
def test_samples_and_records_come_with_their_probability(name, space):
    agent, joint = opinionated(name, space), name == "Bandit"
    env = functools.partial(Random, SEEN, space)
    table = np.repeat(agent.predict([POINT])["probabilities"], 12, axis=0)
    count = 3 if isinstance(space, spaces.Discrete) else 6 if space is CHOICES else 4
    folder = tfl.load_policy(agent.export("out"))
    declared = {} if joint or count == 3 else {"action_space": space}
    with stand_in("out") as server:
        for policy in (agent, folder, tfl.load_policy(server.url, **declared)):
            actions, found = map(np.array, zip(*(policy.sample(POINT) for _ in table), strict=True))
            np.testing.assert_allclose(found, chance(table, actions, space, joint), rtol=1e-3)
            log = policy.record(3, env, 0, 4, deterministic=False, epsilon=0.4)
            own = chance(
                agent.predict(log.observations)["probabilities"], log.actions, space, joint
            )
            np.testing.assert_allclose(log.probabilities, 0.4 / count + 0.6 * own, rtol=1e-3)
        outputs = server.graph("policy", None).signatures["sample"].outputs
    assert set(outputs) == ({"action", "probability"} if joint else {"action"})


def test_an_agents_samples_follow_its_policy_and_resume():
    agent = opinionated("PPO", spaces.Discrete(3))
    drawn = [agent.sample(POINT, [1, 0, 1]).action for _ in range(400)]
    table = agent.predict([POINT], [[1, 0, 1]])["probabilities"][0]
    np.testing.assert_allclose(np.bincount(drawn, minlength=3) / 400, table, atol=0.08)
    twins = (agent, tfl.load(agent.save("a.tfl")))
    first, second = ([x.sample(POINT) for _ in range(30)] for x in twins)
    assert first == second


def test_a_greedy_policys_log_counts_only_legal_actions():
    agent = opinionated("DQN", CHOICES, "info")
    log = agent.record(6, seed=0, max_steps=4, epsilon=0.5)
    masks = log.action_masks
    best = (agent.predict(log.observations, masks)["action"] == log.actions).all(axis=1)
    legal = masks[:, :2].sum(axis=1) * masks[:, 2:].sum(axis=1)
    assert 0 < best.mean() < 1
    np.testing.assert_allclose(log.probabilities, 0.5 / legal + 0.5 * best)
    assert (agent.record(1, max_steps=3).probabilities == 1).all()
    with pytest.raises(tfl.errors.UsageError, match="DQN's head, QValues, does not"):
        agent.sample(POINT, masks[0])


def test_a_log_has_probabilities_only_where_they_are_known():
    assert (tfl.record(None, "CartPole-v1", 1).probabilities == 0.5).all()
    log = tfl.record(lambda seen: 1, "CartPole-v1", 3, seed=0, epsilon=0.5)
    np.testing.assert_allclose(log.probabilities, np.where(log.actions, 0.75, 0.25))
    assert tfl.record(lambda seen: 1, "CartPole-v1", 1).probabilities is None
    assert tfl.record(None, "Pendulum-v1", 1, max_steps=3).probabilities is None
