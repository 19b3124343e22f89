"""What a log tried, and the conservatism that follows from it."""

import dataclasses

import numpy as np
import pytest

import tfagents_lite as tfl
from benchmarks.simulated import Shop
from tfagents_lite.experience.coverage import Coverage, Vectors
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.running.offline import chosen_conservatism


@pytest.mark.parametrize(
    ("continuous", "exploring", "least", "most"),
    [
        (False, 1, 0, 0),
        (False, 0.2, 0, 0.05),
        (False, 0, 1, 11),
        (True, 1, 0, 0),
        (True, 0.03, 1, 11),
    ],
)
def test_conservatism_grows_as_the_log_narrows(continuous, exploring, least, most):
    log = Shop(0, continuous, 1, exploring).log(4000, probabilities=False)
    assert least <= chosen_conservatism(Transitions(log)) <= most


def test_a_rule_that_trees_fit_badly_is_still_seen_not_to_explore():
    log = Shop(109, False, 10, 0, skill=1).log(3000, probabilities=False)
    assert chosen_conservatism(Transitions(log)) > 2


def test_a_mix_of_two_continuous_policies_is_not_cloned():
    first, second = (Shop(0, True, 1, 0.15, skill).log(3000, skill) for skill in (0, 1))
    assert 0.1 < chosen_conservatism(Transitions(first + second)) < 0.5


def test_a_log_whose_probabilities_are_all_one_tried_nothing_else():
    log = dataclasses.replace(Shop(0, False, 1, 1).log(500), probabilities=np.ones(500))
    assert chosen_conservatism(Transitions(log)) == 10.4


def test_the_fitted_probabilities_are_near_the_true_ones():
    log, random = Shop(0, False, 1, 0.4).log(8000), np.random.default_rng(0)
    coverage = Coverage(Vectors(Transitions(log), random), np.arange(8000), random)
    share = coverage.tries(coverage.logged).share
    assert np.median(np.abs(share - log.probabilities)) < 0.05


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["DQN", "Bandit", "IQL"])
def test_the_defaults_take_nine_tenths_of_the_gain_from_a_log_that_tries_everything(name):
    shop = Shop(0, False, 1, 0.6)
    log = shop.log(30_000)
    agent = getattr(tfl, name)(log, seed=0)
    history = agent.fit_offline(log, 8000, verbose=0)
    rules = (lambda seen: agent.predict(seen)["action"], None, shop.best)
    new, old, best = (shop.value(rule, 20_000) for rule in rules)
    assert history.history["train/conservatism"][-1] == 0
    assert (new - old) / (best - old) > 0.87


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DQN", "Bandit", "IQL"])
def test_the_defaults_keep_to_a_good_log_that_tries_nothing_else(name):
    shop = Shop(0, False, 1, 0, skill=1)
    log = shop.log(5000, probabilities=False)
    agent = getattr(tfl, name)(log, seed=0)
    agent.fit_offline(log, 4000, verbose=0)
    assert shop.value(lambda seen: agent.predict(seen)["action"]) > shop.value(None) - 0.03
