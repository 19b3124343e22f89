"""Columns are matched by name, and what a column hides is not read as data."""

import functools

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small
from tests.helpers.envs import Random
from tests.helpers.logs import SPACES, walk
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.spaces.fields import column_positions

ROWS = np.arange(12)


def table(name, columns=("shop", "day")):
    return pd.DataFrame(walk()[name], columns=columns)


def named(**changes):
    tables = {name: table(name) for name in ("observations", "next_observations")}
    return tfl.Dataset.from_arrays(**walk() | tables | SPACES | changes)


def next_frames(log, task=None):
    return np.hstack(list(Transitions(log, task).frames(ROWS, outcome=True).values()))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["b", "a"], [1, 0]),
        (["next_b", "next_a"], [1, 0]),
        (["b'", "a'"], [1, 0]),
        (["b", "next_a"], [1, 0]),
        (["b", "c"], None),
        (["next_b", "later_a"], None),
        (["a"], None),
    ],
)
def test_names_match_as_a_set_or_with_one_affix(given, expected):
    assert column_positions(["a", "b"], given) == expected


@pytest.mark.parametrize("names", [("shop", "day"), ("next_shop", "next_day")])
@pytest.mark.parametrize("nested", [False, True])
def test_next_observations_are_matched_by_name(names, nested):
    before, after = table("observations"), table("next_observations", names).iloc[:, ::-1]
    space = SPACES["observation_space"]
    if nested:
        before, after, space = {"x": before}, {"x": after}, spaces.Dict(x=space)
    log = named(observations=before, next_observations=after, observation_space=space)
    np.testing.assert_equal(next_frames(log), walk()["next_observations"])
    assert log.starts.tolist() == [0, 4, 8]


def test_next_masks_are_matched_by_name():
    masks = pd.DataFrame({"stay": ROWS % 2 == 0, "go": ROWS % 2 == 1})
    log = named(action_masks=masks, next_action_masks=~masks[["go", "stay"]])
    assert next_frames(log)[:2, 2:].tolist() == [[0, 1], [1, 0]]


def test_an_agent_and_its_export_know_the_columns_that_it_learnt_from():
    agent, seen = small("DQN", **SPACES), table("observations")
    agent.fit_offline(named(), 2, verbose=0)
    turned, expected = seen[["day", "shop"]], agent.predict(seen.to_numpy())
    assert not np.allclose(agent.value(turned.to_numpy()), agent.value(seen))
    np.testing.assert_equal(agent.value(turned), agent.value(seen))
    rows = [row for _, row in turned.iterrows()]
    env = functools.partial(Random, *SPACES.values())
    loaded = tfl.load(agent.save("agent.tfl"), env)
    loaded.configure(gamma=0.5)
    for policy in (agent, loaded, tfl.load_policy(loaded.export("model"))):
        for batch in (turned, rows, turned.to_records(index=False)):
            for name, values in policy.predict(batch).items():
                np.testing.assert_allclose(values, expected[name], rtol=1e-5, atol=1e-6)
    task = agent.policy.task
    assert task.read(rows[1], None, batched=False)["observation"].tolist() == [[0, 1]]


@pytest.mark.parametrize("next_names", [("shop", "day"), ("a", "b")])
def test_a_second_log_is_read_in_the_order_of_the_first(next_names):
    task = {"action_space": spaces.Box(0, 99, (2,))}
    actions = table("observations", ("valve", "fan"))
    agent = small("TD3", **SPACES | task)
    agent.remember(named(actions=actions, **task))
    second = named(
        observations=table("observations").iloc[:, ::-1],
        next_observations=table("next_observations", next_names).iloc[:, ::-1],
        actions=actions[["fan", "valve"]],
        **task,
    )
    steps = agent.acting_on(second)[0]
    np.testing.assert_equal(steps.frames(ROWS)["observation"], walk()["observations"])
    np.testing.assert_equal(next_frames(second, steps.task), walk()["next_observations"])
    np.testing.assert_equal(steps.raw_actions(ROWS), actions.to_numpy())


@pytest.mark.parametrize("name", ["rewards", "observations", "actions", "terminated"])
@pytest.mark.parametrize("dress", [lambda x: x, list])
def test_a_masked_value_is_refused_by_row(name, dress):
    values = walk()[name].astype(float)
    values.reshape(12, -1)[7, -1] = -9999
    with pytest.raises(tfl.errors.DataError, match=f"Row 7: {name} is masked"):
        named(**{name: dress(np.ma.masked_equal(values, -9999))})


def test_a_masked_array_is_read_if_nothing_is_masked_and_acted_on_only_then():
    log = named(rewards=np.ma.masked_equal(walk()["rewards"], -9999))
    assert log.rewards.tolist() == ROWS.tolist()
    hidden = np.ma.masked_equal([[0, -9999]], -9999)
    for batch in (hidden, list(hidden)):
        with pytest.raises(tfl.Error, match="observation has masked values"):
            log.task().read(batch, None, batched=True)


@pytest.mark.parametrize(
    "names",
    [
        pd.MultiIndex.from_tuples([("shop", "id"), ("time", 1)]),
        pd.date_range("2024-01-01", periods=2),
        pd.Index([np.int64(4), np.float32(0.5)], object),
    ],
)
def test_a_table_with_any_column_names_is_saved_and_loads(names):
    log = named(**{name: table(name, names) for name in ("observations", "next_observations")})
    loaded = tfl.Dataset.load(log.save("log.npz"))
    np.testing.assert_equal(next_frames(loaded), walk()["next_observations"])
    assert Transitions(loaded).column_names() == Transitions(log).column_names()


def test_the_first_level_of_names_gives_the_keys_of_a_dict():
    names, box = pd.MultiIndex.from_tuples([("b", "x"), ("a", "x")]), spaces.Box(0, 99, (1,))
    tables = {name: table(name, names) for name in ("observations", "next_observations")}
    log = named(**tables, observation_space=spaces.Dict(a=box, b=box))
    np.testing.assert_equal(next_frames(log), walk()["next_observations"][:, ::-1])


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(tfl.errors.DataError, match="two columns called 'day'"):
        named(observations=table("observations", ("day", "day")))


def test_save_replaces_a_dataset_but_not_the_users_own_arrays():
    np.savez("raw.npz", **walk())
    with pytest.raises(tfl.errors.StorageError, match="raw.npz exists"):
        named().save("raw.npz")
    with np.load("raw.npz") as raw:
        assert raw["rewards"].tolist() == ROWS.tolist()
    named().save("log.npz")
    assert tfl.Dataset.load(named(rewards=-ROWS).save("log.npz")).rewards[-1] == -11
