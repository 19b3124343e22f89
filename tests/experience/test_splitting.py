"""Splitting, joining, storing and recoding datasets keeps what each row means."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tfagents_lite.errors import DataError, SettingsError
from tfagents_lite.experience import tables
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.spaces.schema import Categories, Numbers
from tfagents_lite.spaces.task import Task

RELEASED = Path(__file__).parents[1] / "fixtures" / "v3" / "table.npz"
ROWS = np.arange(30)


def visits():
    """Ten customers of three visits. The first began last, and a row's reward is its number."""
    table = pd.DataFrame(
        {"who": ROWS // 3, "day": (9 - ROWS // 3) + 20 * (ROWS % 3) * (ROWS // 3 + 1)}
    )
    table = table.assign(x=np.where(ROWS % 7, ROWS / 2, np.nan), c=np.where(ROWS % 2, "n", "s"))
    table = table.assign(a=np.where(ROWS % 4, "go", "stop"), r=ROWS, p=(ROWS + 1) / 32)
    roles = {"episode": "who", "time": "day", "probability": "p"}
    return tfl.Dataset.from_table(table, observation=["x", "c"], action="a", reward="r", **roles)


def table(action="a", **columns):
    observed = [name for name in columns if name not in action]
    frame = pd.DataFrame({"a": "go", **columns, "r": 1})
    return tfl.Dataset.from_table(frame, observation=observed, action=action, reward="r")


def arrays(values, **more):
    ends, actions = np.ones(len(values), bool), np.zeros(len(values), int)
    return tfl.Dataset.from_arrays(values, actions, actions, values, ends, ~ends, **more)


def version(path):
    with np.load(path) as file:
        return json.loads(str(file["header"]))["format_version"]


def test_a_split_is_of_whole_episodes_and_follows_its_seed():
    data = visits()
    rest, held = data.split(0.3)
    assert (len(rest.episodes), len(held.episodes), len(held)) == (7, 3, 9)
    assert sorted([*rest.rewards, *held.rewards]) == ROWS.tolist()
    assert held.probabilities.tolist() == ((held.rewards + 1) / 32).tolist()
    assert held.schema == data.schema
    assert held.rewards.tolist() == data.split(0.3, seed=0)[1].rewards.tolist()
    assert held.rewards.tolist() != data.split(0.3, seed=1)[1].rewards.tolist()
    assert [len(data.split(x)[1]) for x in (0.001, 0.999)] == [3, 27]


def test_by_time_holds_out_what_began_latest_even_after_joining_and_saving(tmp_path):
    rest, held = visits().split(0.5)
    data = tfl.Dataset.load((held + rest).save(tmp_path / "a.npz"))
    assert sorted(data.split(0.2, by="time")[1].rewards) == [0, 1, 2, 3, 4, 5]


def test_a_split_that_cannot_be_made_is_refused():
    for share in (0, 1, "0.2"):
        with pytest.raises(SettingsError, match="share"):
            visits().split(share)
    with pytest.raises(SettingsError, match="by must"):
        visits().split(0.5, by="date")
    with pytest.raises(DataError, match="time column"):
        arrays(ROWS).split(0.5, by="time")
    with pytest.raises(DataError, match="one episode"):
        visits().take(slice(3)).split(0.5)
    with pytest.raises(SettingsError, match="one row or more"):
        visits().take(slice(0))


def test_shared_observations_stay_shared(tmp_path):
    rest, held = table(x=[0.5, 1.5, 2.5]).split(0.5)
    data = tfl.Dataset.load((rest + held).save(tmp_path / "a.npz"))
    assert data.observations["x"] is data.next_observations["x"]


def test_probabilities_are_checked_and_need_the_newest_format(tmp_path):
    for bad in (0, 1.5, np.nan):
        with pytest.raises(DataError, match="Row 1: probabilities"):
            arrays([1, 2], probabilities=[1, bad])
    known, unknown = arrays([1, 2], probabilities=[1, 0.5]), arrays([3, 4])
    path = (known + known).save(tmp_path / "a.npz")
    assert (version(path), tfl.Dataset.load(path).probabilities.tolist()) == (3, [1, 0.5, 1, 0.5])
    assert (known + unknown).probabilities is None
    assert version((known + unknown).save(path)) == 1


def test_a_released_file_opens_with_the_same_rows_and_ids():
    stored, (_, fresh) = tfl.Dataset.load(RELEASED), visits().split(0.3, by="time")
    assert str(stored) == str(fresh)
    assert Transitions(stored).fingerprint == Transitions(fresh).fingerprint
    # The file holds the contexts of its day, which depend on every hash.
    np.testing.assert_array_equal(stored.row_ids(), fresh.row_ids())


def test_two_tables_join_into_their_union():
    first = table(x=[1.0, 2.0], c=["n", "s"], a=["go", "stop"])
    second = table(C=["E", "N", None], X=[9.0, None, 8.0], a=["wait", "GO", "GO"])
    both = first + second
    assert both.schema.observation == (Numbers("x", 5.0, True), Categories("c", ("E", "n", "s")))
    assert both.observations["x"].tolist() == [[1, 0], [2, 0], [9, 0], [5, 1], [8, 0]]
    assert both.observations["c"].tolist() == [2, 3, 1, 2, 0]
    assert both.schema.action[0].labels == ("go", "stop", "wait")
    assert both.actions.tolist() == [0, 1, 2, 0, 0]
    np.testing.assert_array_equal(both.row_ids(), np.hstack([first.row_ids(), second.row_ids()]))
    with pytest.raises(DataError, match="no column 'c'"):
        table(x=[1.0]) + first


def test_labels_and_a_range_join_into_a_range():
    both = table(x=[1, 1], a=[0, 7]) + table(x=[1, 1], a=[0.5, 1.5])
    assert (both.action_space, both.actions.tolist()) == (spaces.Box(0, 7, ()), [0, 7, 0.5, 1.5])


def test_another_table_is_recoded_to_the_tasks_schema():
    task = table(x=[1, None, 3], c=["n", "s", "w"], a=["go", "stop", "wait"]).task()
    other = table(C=["W", "e", "s"], more=1, X=[None, 10, 20], a=["WAIT", "stop", "stop"])
    data = Transitions(other, task).dataset
    assert data.schema == task.schema
    assert data.observations["x"].tolist() == [[2, 1], [10, 0], [20, 0]]
    assert data.next_observations["c"].tolist() == [3, 0, 2]
    assert data.actions.tolist() == [2, 1, 1]
    assert data.row_ids()[1].tolist() == other.row_ids()[1].tolist()
    with pytest.raises(DataError, match=r"Row 1 .* 'a' is 'run'"):
        Transitions(table(x=[1, 2], c="n", a=["go", "run"]), task)
    with pytest.raises(DataError, match="no column 'c'"):
        Transitions(table(x=[1, 2]), task)
    with pytest.raises(DataError, match="'x' was read as numbers from one"):
        Transitions(table(x=["low"], c="n"), task)


def test_numbers_are_recoded_between_labels_ranges_and_flags():
    labelled, ranged = table(x=[True] * 6, a=[0.1, 0.7] * 3), table(x=[1, 1], a=[0.7, 0.1])
    data = Transitions(ranged, labelled.task()).dataset
    assert (data.actions.tolist(), data.observations["x"].tolist()) == ([1, 0], [1, 1])
    data = Transitions(table(x=[1] * 6, a=[0.1, 0.7] * 3), ranged.task()).dataset
    assert data.actions.tolist() == [0.1, 0.7] * 3


def test_a_schema_on_one_side_is_refused_unless_it_has_no_codes():
    plain, coded = table(x=[0.5, 1.5], a=[0, 1]), table(x=["n", "s"], a=[0, 1])
    Transitions(plain, Task(plain.observation_space, plain.action_space))
    with pytest.raises(DataError, match="'x' as codes, but the policy"):
        Transitions(coded, Task(coded.observation_space, coded.action_space))
    bare = tfl.Dataset.from_arrays({"x": [1]}, [0], [0], {"x": [1]}, [True], [False])
    with pytest.raises(DataError, match="'x' as codes, but the dataset"):
        Transitions(bare, coded.task())
    with pytest.raises(DataError, match="'x' as codes, but the other"):
        coded + bare


def test_content_ignores_codes_fills_and_dtypes_but_no_value():
    first = table(x=[None, 1, 1, 1, 2], c=["s", "s", "s", "n", "s"], a=["b", "b", "c", "b", "b"])
    second = table(C=["a", "S"], x=[50, None], a=["a", "B"])
    content = first.row_ids()[0]
    assert (content.dtype, len(set(content))) == (np.uint32, 5)
    assert second.row_ids()[0][1] == content[0]
    values = np.array([[0.1, -0.0], [0.0, 0.1]])
    wide, narrow = (arrays(x).row_ids()[0] for x in (values, np.float32(values + 0)))
    assert wide[0] == narrow[0] != wide[1] == narrow[1]


def test_context_covers_64_rows_across_blocks(monkeypatch):
    values = np.zeros(300)
    before = arrays(values).row_ids()[1]
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 128 * 50)
    after = arrays(np.where(np.arange(300) == 120, 1, values)).row_ids()[1]
    assert np.flatnonzero(before != after).tolist() == list(range(120, 184))
    assert len(set(after[120:184])) == 64


def test_context_is_carried_through_taking_and_saving(tmp_path):
    data = arrays(ROWS)
    taken = tfl.Dataset.load(data.take([20, 3, 7]).take([0, 2]).save(tmp_path / "a.npz"))
    np.testing.assert_array_equal(taken.row_ids(), np.array(data.row_ids())[:, [20, 7]])
    assert tfl.Dataset.load(data.save(tmp_path / "a.npz")).contexts is None


def test_minari_takes_a_tables_codes_and_probabilities(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = visits()
    back = tfl.Dataset.from_minari(data.to_minari("shop/a-v0"))
    assert back.observations["c"].tolist() == data.observations["c"].tolist()
    assert back.probabilities.tolist() == data.probabilities.tolist()
    ranged = table(x=[1, 2], a=[0.5, 1.5]).to_minari("shop/b-v0")
    assert tfl.Dataset.from_minari(ranged).actions.tolist() == [0.5, 1.5]
    with pytest.raises(DataError, match="'km/h'"):
        table(**{"km/h": [1]}).to_minari("shop/c-v0")
