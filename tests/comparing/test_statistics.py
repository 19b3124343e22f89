import numpy as np
import pytest

from tfagents_lite.comparing.statistics import probability_of_improvement, summarize


def test_the_interquartile_mean_ignores_the_outer_quarters():
    summary = summarize([-1000, 1, 2, 3, 4, 9, 10, 5000])
    assert (summary.median, summary.interquartile_mean) == (3.5, 4.5)
    assert -1000 < summary.low < 4.5 < summary.high < 5000


@pytest.mark.parametrize("scores", [[500], [480, 500], [500] * 3, [500] * 4])
def test_too_few_or_tied_scores_give_no_interval(scores):
    assert summarize(scores)[2:] == (None, None)


def test_three_scores_get_about_students_interval():
    assert summarize([1, 2, 3]).high == pytest.approx(2 + 4.3027 / 3**0.5, abs=0.1)


def test_one_failed_seed_widens_the_interval_of_tied_scores():
    assert summarize([500] * 5)[2:] == (500, 500)
    assert summarize([9, 500, 500, 500, 500]).low < 400


def test_a_tie_counts_as_half_an_improvement():
    assert probability_of_improvement([1, 3], [1, 2]) == (0.5 + 0 + 1 + 1) / 4


@pytest.mark.parametrize("seeds", [3, 4, 5, 10])
def test_the_interval_holds_the_truth_about_as_often_as_it_says(seeds):
    found = map(summarize, np.random.default_rng(0).normal(size=(400, seeds)))
    assert 0.9 < np.mean([x.low < 0 < x.high for x in found]) < 0.995
