import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small
from tests.helpers.envs import Counter
from tests.helpers.logs import ORDERS, SHOP, pick, shops
from tfagents_lite.running.playable import Playable

QUICK = {"updates": 1500, "hidden_units": (32,), "batch_size": 64, "verbose": 0}
BRIEF = QUICK | {"updates": 40, "jit_compile": False}


class Paying(Counter):
    """Pays 1, and 2 more for the action 1."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 2 * action, *rest


@pytest.fixture(scope="module")
def always_one():
    agent = small("DQN", Paying, learning_rate=0.05)
    agent.imitate(tfl.record(lambda seen: 1, Paying, 5), 50, verbose=0)
    return agent


@pytest.mark.slow_after_first
@pytest.mark.parametrize("terminates", [False, True])
def test_the_estimate_is_the_policys_return_and_not_the_logs(always_one, terminates):
    log = tfl.record(None, Paying, 200, seed=0, env_kwargs={"terminates": terminates})
    policy = tfl.load_policy(always_one.export("model")) if terminates else always_one
    estimate = tfl.estimate_return(policy, log, 0.5, **QUICK)
    assert estimate == pytest.approx(3 * 1.75, rel=0.05)
    assert estimate.logged_return == pytest.approx(2 * 1.75, rel=0.05)
    assert (estimate.unsupported, estimate.max_steps) == (0, None if terminates else 3)


@pytest.mark.slow
def test_a_policy_whose_actions_the_log_lacks_is_refused(always_one):
    log = tfl.record(lambda seen: 0, Paying, 20)
    with pytest.raises(tfl.errors.DataError, match="At 100% of the logged.*max_unsupported=1"):
        tfl.estimate_return(always_one, log, 0.5)
    assert tfl.estimate_return(always_one, log, 0.5, max_unsupported=1, **BRIEF).unsupported == 1


def test_what_it_cannot_judge_is_refused(always_one):
    log = tfl.record(None, Paying, 2, seed=0)
    with pytest.raises(tfl.Error, match="memory"):
        tfl.estimate_return(small("DQN", Paying, memory="gru"), log, 0.5)
    with pytest.raises(tfl.Error, match="sets n_step itself"):
        tfl.estimate_return(always_one, log, 0.5, n_step=3)
    with pytest.raises(tfl.Error, match="gamma"):
        tfl.estimate_return(always_one, log, 1.5)


class Ones(Playable):
    """Takes the action 1 whatever it sees."""

    def _policy_memory(self):
        return None

    def _actions(self, task, fields, draw):
        return {"action": np.ones(len(fields["observation"]), int)}


@pytest.mark.parametrize("levels", [None, 10])
@pytest.mark.parametrize("order", ORDERS)
def test_rows_out_of_order_are_refused(order, levels):
    with pytest.raises(tfl.errors.DataError, match="order of the rows.*or give first_rows"):
        tfl.estimate_return(Ones(), pick(shops(levels), ORDERS[order]), 0.9, max_steps=20)


@pytest.mark.slow
def test_with_first_rows_any_order_will_do():
    rows = ORDERS["shuffled"]
    log, first = pick(shops(), rows), rows % 20 == 0
    with pytest.raises(tfl.errors.DataError, match="max_steps"):
        tfl.estimate_return(Ones(), log, 0.9, first_rows=first)
    with pytest.raises(tfl.errors.SettingsError, match="first_rows"):
        tfl.estimate_return(Ones(), log, 0.9, first_rows=[400])
    estimate = tfl.estimate_return(Ones(), log, 0.9, first_rows=first, max_steps=20, **BRIEF)
    assert estimate == pytest.approx(2 * (1 - 0.9**20) / 0.1, rel=0.02)
    assert estimate.logged_return == pytest.approx(1.5 * (1 - 0.9**20) / 0.1, rel=0.05)


@pytest.mark.parametrize("case", ["none marked", "half marked", "of any length", "two episodes"])
def test_unmarked_ends_are_refused_by_row(case):
    rows = np.arange(40 if case == "two episodes" else 6000)
    dropped = rows % 20 == 19
    if case == "half marked":
        dropped &= rows % 40 == 19
    if case == "of any length":
        dropped |= rows % 20 >= 19 - rows // 20 % 11
    with pytest.raises(tfl.errors.DataError, match="seem to end at rows? 18[,:]"):
        tfl.estimate_return(Ones(), pick(shops(count=300), rows[~dropped]), 0.9)


def test_missing_rows_are_no_ends():
    log = pick(shops(count=100), np.random.default_rng(0).random(2000) > 0.05)
    estimate = tfl.estimate_return(Ones(), log, 1, **BRIEF)
    assert (estimate, estimate.max_steps) == (pytest.approx(40, rel=0.02), 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pay", "terminates", "gamma"), [(0, False, 1), (1, False, 1), (1, False, 0.999), (1, True, 1)]
)
def test_long_episodes_count_in_full(pay, terminates, gamma):
    steps = shops(count=10, days=1000)
    steps["rewards"] = 1.0 + pay * steps["actions"]
    if terminates:
        steps["terminated"], steps["truncated"] = steps["truncated"], steps["terminated"]
        day = np.arange(10_000)[:, None] % 1000
        steps |= {"observations": day, "next_observations": day + 1}
    estimate = tfl.estimate_return(Ones(), pick(steps, slice(None)), gamma, **BRIEF)
    assert estimate == pytest.approx((1 + pay) * np.sum(gamma ** np.arange(1000)), rel=0.01)


def test_a_policy_that_never_ends_an_episode_has_no_undiscounted_return():
    steps = shops(2, count=1, days=2000)
    log = pick(steps | {"terminated": steps["actions"] == 0}, slice(-1))
    with pytest.raises(tfl.errors.DataError, match="never end"):
        tfl.estimate_return(Ones(), log, 1, **BRIEF)


def signals(scales=(1, 1, 1), offset=0.0, constant=21.0, reward=1.0):
    """A step pays its first signal times its action. The action 1 is rare at a high second one."""
    random = np.random.default_rng(0)
    seen = np.round(random.uniform(0, 2, (100, 4, 3)) * 1024) / 1024
    seen[..., 2] = constant
    actions = (random.random((100, 3)) < 0.7) & (seen[:, :-1, 1] < 0.9)
    rewards = (reward * seen[:, :-1, 0] * actions).ravel()
    seen, ended = (seen + offset) * scales, np.arange(300) % 3 == 2
    before, after = (x.reshape(-1, 3) for x in (seen[:, :-1], seen[:, 1:]))
    task = SHOP | {"observation_space": spaces.Box(-np.inf, np.inf, (3,), np.float64)}
    return tfl.Dataset.from_arrays(
        before, actions.ravel(), rewards, after, np.zeros(300), ended, **task
    )


@pytest.mark.slow
def test_the_estimate_is_free_of_units():
    def estimate(**changes):
        return tfl.estimate_return(Ones(), signals(**changes), 0.9, max_unsupported=1, **BRIEF)

    plain = estimate()
    assert plain.unsupported > 0.1
    for power in (2.0**-20, 2.0**20):
        other = estimate(scales=(power, 1 / power, 1), reward=power, constant=0.1 * power)
        assert (other / power, other.unsupported) == (plain, plain.unsupported)
    shifted = estimate(offset=1.7e9)
    assert (shifted, shifted.unsupported) == pytest.approx((plain, plain.unsupported), rel=1e-2)
