"""What depends on the order of the rows refuses a log in another order. The rest takes it."""

import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small
from tests.helpers.goals import March
from tests.helpers.logs import ORDERS, SHOP, pick, shops
from tfagents_lite.experience.transitions import Transitions


@pytest.mark.parametrize("levels", [None, 2, 40])
@pytest.mark.parametrize("order", ORDERS)
def test_rows_in_another_order_give_no_episodes(order, levels):
    log = pick(shops(levels), ORDERS[order])
    with pytest.raises(tfl.errors.DataError, match="order of the rows.*Sort the log by episode"):
        log.returns()
    assert "not in the order" in repr(log)


def test_the_refusal_says_what_is_out_of_order():
    assert "newest first" in pick(shops(), ORDERS["newest first"]).order.problem
    assert "Row 20 continues row 0" in pick(shops(), ORDERS["by date"]).order.problem
    weeks = np.arange(400).reshape(20, 4, 5).transpose(1, 0, 2).ravel()
    assert "Row 100 continues row 4" in pick(shops(), weeks).order.problem


@pytest.mark.parametrize("levels", [None, 2, 40])
def test_missing_rows_and_episodes_in_any_order_are_no_disorder(levels):
    rows, random = np.arange(400), np.random.default_rng(0)
    turned = rows.reshape(20, 20)[::-1].ravel()
    for kept in (turned, rows[rows % 20 < 19], rows[random.random(400) > 0.2]):
        assert pick(shops(levels), kept).order.problem is None


def test_a_signal_on_a_large_offset_tells_rows_and_logs_apart():
    logs = [shops() | {k: 1.7e9 + x * shops()[k] for k in shops() if "obs" in k} for x in (1, -1)]
    assert pick(logs[0], ORDERS["by date"]).order.problem
    assert len(pick(logs[0], slice(None)).episodes) == 20
    assert len({Transitions(pick(x, slice(None))).fingerprint for x in logs}) == 2


def learn(agent, method, log):
    return (
        agent.remember(log) if method == "remember" else getattr(agent, method)(log, 2, verbose=0)
    )


@pytest.mark.parametrize(
    ("name", "value", "methods"),
    [
        ("n_step", 3, ["fit_offline", "remember"]),
        ("frame_stack", 2, ["fit_offline", "remember", "imitate"]),
        ("memory", "gru", ["fit_offline", "remember", "imitate"]),
    ],
)
def test_a_setting_that_joins_rows_refuses_them_out_of_order(name, value, methods):
    agent = small("DQN", **SHOP, **{name: value})
    for method in methods:
        with pytest.raises(tfl.errors.DataError, match=f"{name} depends on the order of the rows"):
            learn(agent, method, pick(shops(), ORDERS["by date"]))
    assert (agent.offline_updates, len(agent.experience.buffer)) == (0, 0)


def test_hindsight_refuses_rows_out_of_order():
    log, agent = tfl.record(None, March, 10, seed=0), small("DQN", March, hindsight=4)
    columns = {k: x for k, x in vars(log).items() if isinstance(x, np.ndarray | dict)}
    turned = tfl.Dataset.from_arrays(
        **{
            k: {key: part[::-1] for key, part in x.items()} if isinstance(x, dict) else x[::-1]
            for k, x in columns.items()
        }
    )
    for method in ("fit_offline", "remember"):
        with pytest.raises(tfl.errors.DataError, match="hindsight depends on the order"):
            learn(agent, method, turned)


@pytest.mark.slow
def test_shuffled_steps_do_where_order_does_not_matter():
    log = pick(shops(), ORDERS["shuffled"])
    agent = tfl.DQN(**SHOP, hidden_units=(8,), jit_compile=False)
    assert agent.settings.n_step > 1
    learn(agent, "fit_offline", log)
    agent = tfl.load(agent.save("agent.tfl"))
    learn(agent, "remember", log)
    agent.configure(n_step=5)
    learn(agent, "imitate", log)
    assert (agent.offline_updates, len(agent.experience.buffer)) == (4, 400)


def test_a_dict_of_masks_is_read_as_the_env_gives_it():
    task = SHOP | {"action_space": spaces.Dict(job=spaces.Discrete(2), tool=spaces.Discrete(2))}
    steps = shops() | {"actions": {"job": np.zeros(400), "tool": np.ones(400)}}
    masks = {"tool": np.tile([0, 1], (400, 1)), "job": np.ones((400, 2))}
    log = tfl.Dataset.from_arrays(**steps, action_masks=masks, **task)
    assert Transitions(log).frames(np.arange(1))["action_mask"].tolist() == [[1, 1, 0, 1]]
