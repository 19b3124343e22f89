from tfagents_lite.reporting.statistics import summarize


def test_the_interquartile_mean_ignores_the_outer_quarters():
    summary = summarize([-1000, 1, 2, 3, 4, 9, 10, 5000])
    assert (summary.median, summary.interquartile_mean) == (3.5, 4.5)
    assert -1000 < summary.low < 4.5 < summary.high < 5000
