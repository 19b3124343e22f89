"""Learning from a table that stops at a date, when some customers have yet to leave."""

import numpy as np
import pandas as pd
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import small
from tests.helpers.logs import customers
from tfagents_lite.errors import DataError
from tfagents_lite.experience.cutoff import fair_rows

ROLES = {"observation": "stage", "action": "offer", "reward": "bought", "episode": "id"}
FIRST_MONTHS = {"together": lambda random: 0, "staggered": lambda random: random.integers(4)}


def funnel():
    """Everyone has three rows, and a third of them buy on the last."""
    rows = [
        (person, stage, ["none", "voucher"][(person + stage) % 2], stage == 2 and person % 3 == 0)
        for person in range(60)
        for stage in range(3)
    ]
    table = pd.DataFrame(rows, columns=["id", "stage", "offer", "done"])
    return table.assign(bought=10.0 * table["done"])


@pytest.mark.parametrize("arrivals", FIRST_MONTHS)
def test_as_many_leave_in_the_replay_as_in_the_shop(arrivals):
    data = customers(4, FIRST_MONTHS[arrivals], count=12_000)
    assert data.terminated.mean() > 0.275
    agent = small("DQN", data, replay_capacity=40_000, num_envs=1)
    agent.remember(data)
    assert agent.experience.dataset().terminated.mean() == pytest.approx(0.25, abs=0.008)


@pytest.mark.parametrize(("name", "n_step"), [("DQN", 1), ("DQN", 3), ("IQL", 1)])
def test_values_are_those_of_the_shop(name, n_step):
    data = customers(3, FIRST_MONTHS["together"], count=8000)
    settings = {"hidden_units": (16,), "learning_rate": 0.01, "batch_size": 256, "n_step": n_step}
    agent = getattr(tfl, name)(data, gamma=0.9, seed=0, **settings)
    agent.fit_offline(data, 6000, verbose=0)
    values = agent.value({"age": np.linspace(-1, 1, 20), "region": ["north"] * 20})
    assert values.mean() == pytest.approx(1 / (1 - 0.9 * 0.8), rel=0.08)


@pytest.mark.parametrize("method", ["fit_offline", "remember"])
def test_a_table_whose_ends_all_lie_in_its_last_period_is_refused(method):
    data = tfl.Dataset.from_table(funnel(), **ROLES, terminated="done")
    agent = small("DQN", data, num_envs=1)
    with pytest.raises(DataError, match=r"20 of the 20 rows that 'done' marks.*leave out"):
        agent.fit_offline(data, 1, verbose=0) if method == "fit_offline" else agent.remember(data)
    assert agent.offline_updates == 0


def test_a_table_of_whole_episodes_keeps_every_row():
    table = funnel()
    unmarked = tfl.Dataset.from_table(table, **ROLES)
    marked = tfl.Dataset.from_table(table.assign(done=table.stage == 2), **ROLES, terminated="done")
    assert len(fair_rows(unmarked)) == len(fair_rows(marked)) == len(table)
