"""Raw rows and labels, to and from a task's arrays."""

import copy
import decimal

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.offers import ENCODED, ROWS, offers
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.running.recording import acting_by
from tfagents_lite.spaces.schema import ActionColumn
from tfagents_lite.spaces.task import Task

TASK = offers().task()
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


def encoded(table, batched=True):
    fields = TASK.read(table, None, batched)
    return {field.path[0]: fields[field.name] for field in TASK.inputs}


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        lambda: COLUMNS,
        lambda: {f" {k.upper()}": x for k, x in reversed(COLUMNS.items())} | {"id": [1, 2, 3]},
        lambda: pd.DataFrame(COLUMNS, index=[5, 3, 9]),
        lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
        lambda: pd.DataFrame(COLUMNS).astype("category"),
        lambda: [row for _, row in pd.DataFrame(COLUMNS).iterrows()],
        lambda: pytest.importorskip("polars").DataFrame(COLUMNS, strict=False),
        lambda: pytest.importorskip("pyarrow").table(COLUMNS),
    ],
)
def test_every_kind_of_table_gives_the_same_fields(make):
    np.testing.assert_equal(encoded(make()), ENCODED)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("Total spent", [None, np.nan, pd.NA, "", " "], [12.5, 1]),
        ("age", [15, " 15.0", "1.5e1", decimal.Decimal(15), np.int8(15), np.array(15)], [15]),
        ("Région", [None, np.nan, pd.NA, "", "south", 8], 0),
        ("Région", [7, 7.0, "7.0", np.int64(7), b"7"], 3),
        ("action", [True, np.True_, "TRUE", "yes", 1], 2),
    ],
)
def test_spellings_of_one_value(name, values, expected):
    for value in values:
        assert encoded(ROWS[0] | {name: value}, False)[name].tolist() == [expected], value


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([{"age": 1}], "'Région' is missing"),
        (COLUMNS | {"age": [1, "1,500", 2]}, "'age' in row 1 is '1,500', which is not a plain"),
        (COLUMNS | {"age": [1, 2, "inf"]}, "'age' in row 2 is 'inf'"),
        (COLUMNS | {"age": np.array([1, -np.inf, 2])}, "'age' in row 1 is -inf"),
        (COLUMNS | {"age": [1]}, "differ in length"),
        ({"AGE": [1], "Age": [1]}, "'age' could be any of"),
        (ROWS[0], "'age' needs one raw value for each row"),
        (ENCODED, "'age' needs one raw value for each row"),
        (np.zeros((3, 4)), "values by column name"),
    ],
)
def test_a_bad_table_is_refused_by_name(table, message):
    with pytest.raises(tfl.errors.SpaceError, match=message):
        encoded(table)


def test_a_rule_gets_raw_rows_and_gives_labels():
    seen, labels = [], iter(["voucher", " CALL", "none"])
    act = acting_by(lambda row: seen.append(row) or next(labels), TASK).act
    fields = Transitions(offers()).fields(np.arange(3))
    assert act(fields, None)["action"].tolist() == [2, 0, 1]
    assert seen == [ROWS[0], ROWS[1] | {"age": 40, "Région": "ÎLE"}, ROWS[2] | {"Région": None}]
    with pytest.raises(tfl.errors.SpaceError, match=r"'offer' in row 0 is 'gift'.*voucher"):
        acting_by(lambda row: "gift", TASK).act(fields, None)


def test_a_rule_without_a_schema_acts_on_every_row():
    task = Task(spaces.Box(0, 9, ()), spaces.Discrete(3), masked=True)
    fields = {"observation": np.array([1.0, 0.0]), "action_mask": np.array([[1, 0, 1], [0, 1, 0]])}
    acting = acting_by(lambda x, action_mask: np.flatnonzero(action_mask)[int(x)], task)
    assert acting.act(fields, None)["action"].tolist() == [2, 1]


def test_several_columns_of_an_action_go_by_name():
    columns = (ActionColumn("price"), ActionColumn("size", (0.1, 2.0)))
    space = spaces.Dict(price=spaces.Box(0, 5, ()), size=spaces.Discrete(2))
    rows = offers(columns, space).task().rows
    assert rows.actions_of([{"SIZE": 2, "price": "1.5"}]).tolist() == [[1, 1.5]]
    assert rows.label_of(np.array([0, 1.5])) == {"price": 1.5, "size": 0.1}
    with pytest.raises(tfl.errors.SpaceError, match="is not in"):
        rows.actions_of([{"size": 2, "price": 6}])


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x.pop("action"),
        lambda x: x["observation"].pop(),
        lambda x: x["observation"][0].update(fill="a"),
        lambda x: x["observation"][0].update(fill=float("nan")),
        lambda x: x["observation"][0].update(flagged=True),
        lambda x: x["observation"][1].update(values="abc"),
        lambda x: x["observation"][1]["values"].pop(),
        lambda x: x["action"][0].update(labels=["a", "b"]),
        lambda x: x["action"][0].update(labels=["a", "b", 3]),
        lambda x: x["action"][0].update(labels=["a", "b", "b"]),
    ],
)
def test_a_damaged_schema_is_a_format_error(damage):
    description = copy.deepcopy(TASK.describe())
    assert Task.rebuild(description).schema == TASK.schema
    damage(description["schema"])
    with pytest.raises(tfl.errors.FormatError, match="damaged"):
        Task.rebuild(description)
