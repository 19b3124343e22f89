"""Estimates on logs whose true values are known, and on logs that invite a wrong one."""

import json

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from sklearn.datasets import load_digits

import tfagents_lite as tfl
from benchmarks.simulated import GAMMA, Shop
from tests.helpers.agents import small
from tests.helpers.logs import bandit, customers

ROLES = {"observation": ["age", "region"], "action": "offer", "reward": "profit"}


def visits(count=3000, seed=0, exploring=0.6, noise=1.0):
    """A voucher pays 1 more to those over 40, and 1 less to the rest. Staff mostly offer none."""
    random = np.random.default_rng(seed)
    age = random.uniform(20, 60, count)
    chance = np.where(age > 50, exploring / 2, exploring)
    voucher = random.random(count) < chance
    return pd.DataFrame(
        {
            "age": age,
            "region": random.choice(["north", "south"], count),
            "offer": np.where(voucher, "voucher", "none"),
            "profit": 3 + voucher * np.sign(age - 40) + noise * random.normal(size=count),
            "chance": np.where(voucher, chance, 1 - chance),
        }
    )


def by_age(row):
    return "voucher" if row["age"] > 40 else "none"


def holds(interval, value):
    return interval[0] <= value <= interval[1]


@pytest.mark.parametrize("probability", ["chance", None])
def test_a_gain_is_shown_and_a_loss_too(probability):
    data = tfl.Dataset.from_table(visits(), **ROLES, probability=probability)
    good = tfl.estimate_return(by_age, data)
    assert holds(good.interval, 3.5) and holds(good.gain_interval, 0.575)
    assert np.ptp(good.interval) < 0.15
    assert good.gain == good - good.logged_return == good - data.rewards.mean()
    # The ratios are 1 / 0.4, 1 / 0.6 and 1 / 0.3 for a half and two quarters of the customers.
    assert good.effective_size == pytest.approx(3000 / 2.5, rel=0.15)
    assert str(good).startswith("Better: ")
    assert ("has no probabilities" in str(good)) == (probability is None)
    bad = tfl.estimate_return(lambda row: "voucher" if row["age"] < 40 else "none", data)
    assert bad.verdict == "worse" and holds(bad.interval, 2.5)


def test_probabilities_undo_a_cause_that_the_observations_lack():
    table = visits(6000)
    sale = np.random.default_rng(1).random(6000) < 0.5
    chance = np.where(sale, 0.9, 0.1)
    voucher = np.random.default_rng(2).random(6000) < chance
    table["offer"], table["profit"] = np.where(voucher, "voucher", "none"), 10.0 * sale
    table["chance"] = np.where(voucher, chance, 1 - chance)
    data = tfl.Dataset.from_table(table, **ROLES, probability="chance")
    estimate = tfl.estimate_return(lambda row: "voucher", data)
    assert holds(estimate.interval, 5) and estimate.interval[1] < 6  # Vouchers' own mean is 9.
    assert str(estimate).startswith("Cannot tell: the difference is within the noise")


def test_probabilities_that_do_not_fit_the_log_are_not_believed():
    data = tfl.Dataset.from_table(visits().assign(chance=0.05), **ROLES, probability="chance")
    estimate = tfl.estimate_return(by_age, data)
    assert "do not fit" in str(estimate) and holds(estimate.interval, 3.5)


@pytest.mark.parametrize("edge", [0.2, 0.35])
def test_a_cliff_where_the_log_never_tried_the_action_is_inside_the_interval(edge):
    random = np.random.default_rng(0)
    log, _ = bandit(
        spaces.Discrete(2),
        lambda seen: (seen > 0).astype(int),
        lambda seen, action: seen + action + 0.1 * random.normal(size=len(seen)),
        3000,
    )
    estimate = tfl.estimate_return(lambda seen: int(seen[0] > -edge), log)
    assert estimate.unsupported == pytest.approx(edge / 2, abs=0.02)
    assert holds(estimate.interval, 0.5 - edge / 2 * 0.6)  # If the action 1 pays -0.6 there.
    assert estimate.verdict == "cannot tell" and "did not try" in str(estimate)


def test_continuous_actions_far_from_a_narrow_log_are_refused():
    random = np.random.default_rng(0)
    log, _ = bandit(
        spaces.Box(-1, 1, ()),
        lambda seen: 0.5 * seen + 0.02 * random.normal(size=len(seen)),
        lambda seen, action: action,
    )
    with pytest.raises(tfl.errors.DataError, match="cannot tell"):
        tfl.estimate_return(lambda seen: 0.5 * seen[0] + 0.4, log)
    assert tfl.estimate_return(lambda seen: 0.5 * seen[0], log).verdict == "cannot tell"


def test_no_click_in_a_few_rows_does_not_mean_worse():
    random = np.random.default_rng(0)
    table = visits(8000).assign(offer=random.integers(80, size=8000), chance=1 / 80)
    table["profit"] = (random.random(8000) < 0.005) & (table["offer"] != 7)
    data = tfl.Dataset.from_table(table, **ROLES, probability="chance")
    estimate = tfl.estimate_return(lambda row: 7, data)
    assert estimate.verdict == "cannot tell"
    assert estimate.interval[0] == 0 and 0.02 < estimate.interval[1] < 0.06


@pytest.mark.parametrize("count", [1, 2, 12])
def test_a_tiny_log_cannot_tell(count):
    data = tfl.Dataset.from_table(visits(40), **ROLES, probability="chance").take(slice(count))
    estimate = tfl.estimate_return(by_age, data)
    assert estimate.verdict == "cannot tell" and "too few" in str(estimate)


@pytest.mark.parametrize("lengths", ["equal", "any", "cut"])
def test_episodes_of_a_table_count_as_long_as_they_last(lengths):
    """Their ends cannot be told from the observations. Cut ones would have gone on."""
    table = visits(12_000, seed=1, noise=0.3)
    table["customer"], table["day"] = np.divmod(np.arange(12_000), 12)
    days = (
        np.full(1000, 12) if lengths == "equal" else np.random.default_rng(0).integers(2, 13, 1000)
    )
    table = table[table["day"] < days[table["customer"]]].assign(left=False)
    ends = {"terminated": "left"} if lengths == "cut" else {}
    data = tfl.Dataset.from_table(
        table, **ROLES, episode="customer", time="day", probability="chance", **ends
    )
    estimate = tfl.estimate_return(by_age, data, 0.8)
    steps = 5 if lengths == "cut" else np.mean(1 - 0.8**days) / 0.2
    assert holds(estimate.interval, 3.5 * steps) and holds(estimate.gain_interval, 0.575 * steps)
    assert estimate.logged_return == pytest.approx(2.925 * steps, rel=0.02)
    assert np.ptp(estimate.gain_interval) < 0.3 * steps
    with pytest.raises(tfl.errors.SettingsError, match="give gamma"):
        tfl.estimate_return(by_age, data)


@pytest.mark.slow
@pytest.mark.parametrize("exploring", [0.7, 0.05])
@pytest.mark.parametrize("steps", [1, 10])
@pytest.mark.parametrize("continuous", [False, True])
def test_intervals_mostly_hold_the_truth(continuous, steps, exploring):
    shop = Shop(0, continuous, steps, exploring)
    rule, logs = shop.rule(0.5), (shop.log(2000 // steps, seed) for seed in range(8))
    truth = shop.value(rule, 20_000)
    found = [tfl.estimate_return(shop.policy(rule), x, GAMMA, max_unsupported=1) for x in logs]
    assert sum(holds(x.interval, truth) for x in found) >= 6


@pytest.fixture(scope="module")
def memorised():
    """A bandit that has learnt by heart the rewards of a log which is pure noise."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(700, 9)), columns=[*"abcdefgh", "profit"])
    table["offer"] = random.choice(["x", "y"], 700)
    roles = ROLES | {"observation": [*"abcdefgh"]}
    train, test = tfl.Dataset.from_table(table, **roles).split(0.5)
    agent = tfl.Bandit(train, seed=0, shrinkage=0, learning_rate=0.01, batch_size=64)
    agent.fit_offline(train, 1000, verbose=0)
    return agent, train, test, tfl.Dataset.from_table(table[::-1], **roles)


def test_a_policy_is_not_flattered_by_the_rows_that_it_was_trained_on(memorised):
    agent, train, test, everything = memorised
    assert tfl.estimate_return(agent.act, train).verdict == "better"  # A function has no past.
    fair = tfl.estimate_return(agent, test)
    assert holds(fair.interval, 0) and "trained" not in str(fair)
    for policy in (agent, tfl.load(agent.save("a.tfl")), tfl.load_policy(agent.export("model"))):
        alone, mixed = (tfl.estimate_return(policy, x) for x in (train, everything))
        assert alone.verdict == "cannot tell" and "trained on these very" in str(alone)
        assert abs(alone) < 0.2
        assert mixed.episodes == 350 and "Left out: 350 episodes" in str(mixed)
        assert mixed.logged_return == pytest.approx(fair.logged_return)


def test_new_rows_that_only_look_like_trained_ones_are_kept():
    def log(seed):
        table = visits(600, seed)
        table["profit"] = table["profit"] > 3
        return tfl.Dataset.from_table(table, **ROLES | {"observation": "region"})

    train, test = log(0).split(0.5)
    agent = small("DQN", train, num_envs=1)
    agent.fit_offline(train, 1, verbose=0)
    assert tfl.estimate_return(agent, log(1)).episodes == 600
    assert tfl.estimate_return(agent, test + train).episodes == 300


def test_actions_of_several_columns():
    table, random = visits(6000), np.random.default_rng(1)
    table["price"] = random.uniform(10, 20, 6000)
    table["profit"] -= np.square(table["price"] - 14) / 10
    data = tfl.Dataset.from_table(table, **ROLES | {"action": ["offer", "price"]})
    estimate = tfl.estimate_return(lambda row: {"offer": by_age(row), "price": 14.0}, data)
    assert holds(estimate.interval, 3.5) and estimate.verdict == "better"


def test_it_is_a_number_with_a_picture_and_plain_data():
    estimate = tfl.estimate_return(by_age, tfl.Dataset.from_table(visits(), **ROLES))
    assert f"{estimate:.1f}" == "3.5" and float(f"{estimate}") == estimate
    stored = json.loads(json.dumps(estimate.as_dict(), allow_nan=False))
    assert (stored["verdict"], stored["interval"]) == ("better", list(estimate.interval))
    returns, gain = estimate.plot("estimate.png").axes
    assert tuple(returns.lines[2].get_xdata()) == estimate.interval
    assert tuple(gain.lines[0].get_xdata()) == estimate.gain_interval


def test_a_table_that_follows_all_for_the_same_time_shows_a_limit():
    estimate = tfl.estimate_return(lambda row: "voucher", customers(6, lambda _: 0), 0.9)
    assert estimate.max_steps == 5
    assert holds(estimate.interval, sum(0.72**step for step in range(5)))


def test_those_who_left_in_a_tables_last_month_do_not_count_for_more_than_those_who_stayed():
    data = customers(8, lambda random: random.integers(8))
    estimate = tfl.estimate_return(lambda row: "voucher", data, 0.9)
    assert estimate.max_steps is None
    assert estimate == pytest.approx(1 / (1 - 0.9 * 0.8), rel=0.04)
    assert estimate.logged_return == pytest.approx(1 / (1 - 0.9 * 0.75), rel=0.04)


def test_a_rare_click_keeps_its_digits_beside_a_wide_interval():
    table = visits(1000).assign(profit=0.0)
    table.loc[table.index[table["offer"] == "none"][:4], "profit"] = 1
    data = tfl.Dataset.from_table(table, **ROLES, probability="chance")
    assert "against 0.0040 for" in str(tfl.estimate_return(lambda row: "voucher", data))


def test_rewards_of_other_actions_narrow_the_interval_where_only_one_is_right():
    images, right = load_digits(return_X_y=True)
    random, ended = np.random.default_rng(0), np.ones(len(right), bool)
    guessed, new = (
        np.where(random.random(len(right)) < share, right, random.integers(10, size=len(right)))
        for share in (0, 0.6)
    )
    log = tfl.Dataset.from_arrays(
        *(images, guessed, guessed == right, images, ended, ~ended),
        probabilities=np.full(len(right), 0.1),
        observation_space=spaces.Box(0, 16, (64,)),
        action_space=spaces.Discrete(10),
    )
    answers = dict(zip(map(tuple, images), new, strict=True))
    estimate = tfl.estimate_return(lambda image: answers[tuple(image)], log)
    assert holds(estimate.interval, np.mean(new == right))
    assert np.ptp(estimate.interval) < 0.07
