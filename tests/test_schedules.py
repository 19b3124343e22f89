import pytest

import tfagents_lite as tfl
from tfagents_lite.schedules import Exponential, Linear, parse


def test_schedules_reach_their_floor_and_stay():
    assert [float(Linear(1, 0.2, 100)(s)) for s in (0, 50, 900)] == pytest.approx([1, 0.6, 0.2])
    decay = Exponential(1, 0.01, 100)
    assert [float(decay(s)) for s in (0, 50, 900)] == pytest.approx([1, 0.1, 0.01])


def test_a_schedule_survives_being_text():
    assert parse(" Linear(1, 5e-2, 10k) ") == parse(str(Linear(1, 0.05, 10_000)))
    assert parse("linear(1,0.05,10k)") == Linear(1, 0.05, 10_000) != Exponential(1, 0.05, 10_000)


def test_exponential_decay_to_zero_is_refused():
    with pytest.raises(tfl.Error, match="above 0"):
        Exponential(1, 0, 10)


@pytest.mark.filterwarnings("error")
def test_dumped_settings_keep_the_kind_of_each_schedule():
    given = {"epsilon": "exponential(1, 0.1, 50)", "learning_rate": "linear(0.01, 0, 50)"}
    settings = tfl.DQN.Settings.read("DQN", given)
    assert tfl.DQN.Settings.read("DQN", settings.model_dump(include=set(given))) == settings
