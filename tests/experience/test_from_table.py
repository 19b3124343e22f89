"""A table gives the right steps however it was saved, or is refused by column and row."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tfagents_lite.errors import DataError, NotFoundError, SettingsError
from tfagents_lite.experience import importing, sources
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.spaces.schema import ActionColumn, Categories, Numbers, Schema

VISITS = """\
customer,date,age,region,spent,offer,profit,left,propensity
bo,2024-02-01,52,south,1200.5,none,0.5,false,0.5
al,2024-01-20,31,north,,voucher,2,true,0.25
bo,2024-03-05,53,,7,,,false,
al,2024-01-03,30,north,20,none,-1.5,false,1
bo,2024-01-15,51,NA,3,voucher,4,false,0.75
"""
ROLES = {
    "observation": ["age", "region", "spent"],
    "action": "offer",
    "reward": "profit",
    "episode": "customer",
    "time": "date",
    "terminated": "left",
    "probability": "propensity",
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text=VISITS, name="visits.csv", **changes):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tfl.Dataset.from_table(name, **ROLES | changes)


def replaced(*pairs, text=VISITS):
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


def dated(*dates):
    days = ("2024-01-03", "2024-01-15", "2024-01-20", "2024-02-01", "2024-03-05")
    return replaced(*zip(days, dates, strict=True))


def simple(x=0.5, a="go", r=1.0, t=None, **options):
    """A dataset of one-step episodes."""
    table = pd.DataFrame({"x": x, "a": a, "r": r, "t": t})
    time = None if t is None else "t"
    return tfl.Dataset.from_table(
        table, observation="x", action="a", reward="r", time=time, **options
    )


def require_visits(data):
    assert data.schema == Schema(
        (
            Numbers("age", 51.0),
            Categories("region", ("NA", "north", "south")),
            Numbers("spent", 13.5, flagged=True),
        ),
        (ActionColumn("offer", ("none", "voucher")),),
    )
    assert data.observations["age"].tolist() == [[30], [31], [51], [52]]
    assert data.next_observations["age"].tolist() == [[31], [31], [52], [53]]
    assert data.observations["region"].tolist() == [2, 2, 1, 3]
    assert data.next_observations["region"].tolist() == [2, 2, 3, 0]
    assert data.observations["spent"].tolist() == [[20, 0], [13.5, 1], [3, 0], [1200.5, 0]]
    assert data.actions.tolist() == [0, 1, 1, 0]
    assert data.rewards.tolist() == [-1.5, 2, 4, 0.5]
    assert data.probabilities.tolist() == [1, 0.25, 0.75, 0.5]
    assert data.terminated.tolist() == [False, True, False, False]
    assert data.truncated.tolist() == [False, False, False, True]
    days = data.times.astype("datetime64[D]").astype(str).tolist()
    assert days == ["2024-01-03", "2024-01-20", "2024-01-15", "2024-02-01"]
    assert data.episodes == [slice(0, 2), slice(2, 4)]


SEMICOLONS = replaced((",", ";"), (".", ","))
HEADER, ROWS = VISITS.split("\n", 1)
SAVED = {
    "clean": VISITS,
    "rows reversed": "\n".join([HEADER, *ROWS.splitlines()[::-1]]),
    "tabs": replaced((",", "\t")),
    "semicolons": SEMICOLONS,
    "points for thousands": replaced(("1200,5", "1.200,5"), text=SEMICOLONS),
    "spaces for thousands": replaced(("1200,5", "1\xa0200,5 €"), text=SEMICOLONS),
    "money": replaced(("1200.5", '"$1,200.50"'), ("-1.5", "(1.5)"), ("0.25", "25%")),
    "bom and crlf": "\ufeff" + replaced(("\n", "\r\n")),
    "doubled returns, as from Python's csv on Windows": replaced(("\n", "\r\r\n")),
    "old Mac line ends, and lines of spaces": replaced(("\n", "\r  \r")),
    "mixed line ends": replaced(("0.25\n", "0.25\r\n")),
    "empty rows": replaced(("0.25\n", "0.25\n\n,,,,,,,,\n   \n")),
    "title": '"Visits,\nof 2024",,,,,,,,\r\n\r\n' + replaced(("\n", "\r\n")),
    "names": HEADER.upper().replace(",", " , ") + "\n" + ROWS,
    "flags": replaced(("true", "Yes"), (",false,0.5", ",0,0.5"), (",false,1", ",,1")),
    "blanks": replaced(("north,,", "north,N/A,"), (",7,,,false,", ",7,,null,false,NA")),
    "padding": replaced((",north,20", ", north ,20 "), ("al,2024-01-03", " al, 2024-01-03")),
    "day first": dated("3/1/24", "15/1/24", "20/1/24", "1/2/24", "5/3/24"),
    "month first": dated("01/03/2024", "01/15/2024", "01/20/2024", "02/01/2024", "03/05/2024"),
    "year first": dated("24-01-03", "24-01-15", "24-01-20", "24-02-01", "24-03-05"),
    "points in dates": dated("03.01.24", "15.01.24", "20.01.24", "01.02.24", "05.03.24"),
    "mixed dates": dated(
        '"Jan 3, 2024"', "15.01.2024 9:30", "20-Jan-24", "2024-01-31T23:00-02:00", "5 March 2024"
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_steps(form):
    require_visits(read(SAVED[form]))


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "parquet", "gzip"])
def test_every_kind_of_source_gives_the_same_steps(kind):
    Path("a.csv").write_text(VISITS)
    Path("a.csv.gz").write_bytes(gzip.compress(VISITS.encode()))
    frame = pd.read_csv("a.csv", keep_default_na=False, na_values="", parse_dates=["date"])
    frame = frame.astype({"region": "category", "propensity": "float32"})
    frame.to_parquet("a.parquet")
    polars = pl.from_pandas(frame).with_columns(unused=None)
    given = {"pandas": frame, "polars": polars, "arrow": pa.table(frame)}
    given |= {"parquet": Path("a.parquet"), "gzip": "a.csv.gz"}
    data = tfl.Dataset.from_table(given[kind], **ROLES)
    require_visits(data)
    Transitions(data)


def test_columns_are_fetched_in_blocks_past_empty_rows(monkeypatch):
    monkeypatch.setattr(sources, "_BLOCK_ROWS", 2)
    require_visits(read(SAVED["empty rows"]))


def test_paths_and_names_are_only_text():
    Path("age=9").mkdir()
    Path("age=9/v1.csv").write_text("another file")
    name = "x\"; DROP TABLE log; --'"
    text = replaced(("profit", '"' + name.replace('"', '""') + '"'))
    require_visits(read(text, "age=9/v[1].csv", reward=name))
    assert sorted(x.name for x in Path().rglob("*")) == ["age=9", "v1.csv", "v[1].csv"]
    with pytest.raises(NotFoundError):
        tfl.Dataset.from_table("age=9/*.csv", **ROLES)


def test_duckdb_fetches_no_extension():
    with sources.opened(pd.DataFrame({"x": [1]}), ["x"]) as source:
        for setting in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert source.one("SELECT current_setting(?)", setting) == (False,)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",52,", ",old,", r"Row 1 below the header: column 'age' is 'old', in a column of numbers"),
        (",52,", ",inf,", "Row 1 .* 'age' is 'inf'"),
        (",52,", ",5_2,", "Row 1 .* 'age' is '5_2'"),
        (",4,", ",lots,", "Row 5 .* 'profit' is 'lots'"),
        (",4,", ",,", "Row 5 .* 'profit' is blank"),
        ("3,voucher", "3,", "Row 5 .* 'offer' is blank"),
        ("0.75", "0", "Row 5 .* 'propensity' is '0', but"),
        ("0.75", "1.5", "Row 5 .* 'propensity' is '1.5', but"),
        ("0.75", "", "Row 5 .* 'propensity' is blank"),
        ("al,2024-01-03", "\n,,,,,,,,\n,2024-01-03", "Row 5 .* 'customer' is blank"),
        ("2024-01-03", "", "Row 4 .* 'date' is blank"),
        ("2024-01-03", "soon", "Row 4 .* 'date' is 'soon'.*time_format"),
        ("2024-01-03", "2024-01-20", "Row 4 .* 'date' .* row 2 .* 'customer' 'al'"),
        (",false,1", ",true,1", "Row 4 .* 'left' is 'true', but its episode has later rows"),
        (",false,1", ",2,1", "Row 4 .* 'left' is '2', which is not true or false"),
        ("region", "regoin", "no column 'region'. Did you mean 'regoin'"),
        ("spent", "age", "two columns called 'age'"),
        ("1200.5", "1,200.5", "Line: 2"),
        (",none,0.5,false,0.5", "", "Line: 2"),
        ("false,0.5", 'false,"0.5', "quote"),
        (ROWS, "", "no rows"),
    ],
)
def test_a_bad_cell_is_refused_by_column_and_row(old, new, message):
    with pytest.raises(DataError, match=message):
        read(replaced((old, new)))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_by_name(encoding):
    with pytest.raises(DataError, match="not UTF-8"):
        read(replaced(("south", "süd")).encode(encoding))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": ["age", "Customer"]}, "'customer' is the episode"),
        ({"observation": ["profit"]}, "'profit' is the reward"),
        ({"observation": ["offer"]}, "'offer' is the action"),
        ({"observation": ["propensity"]}, "'propensity' is the probability"),
        ({"observation": ["date"]}, "Row 1 .* 'date' is '2024-02-01', a date"),
        ({"observation": ["age", "AGE"]}, "twice"),
        ({"observation": ["action_mask"]}, "cannot be called 'action_mask'"),
        ({"observation": []}, "observation must be"),
        ({"reward": ["profit"]}, "reward must be"),
        ({"categories": ["profit"]}, "categories has 'profit'"),
        ({"decimal": ";"}, "decimal must be"),
        ({"time": None, "time_format": "%d"}, "needs time"),
        ({"time_format": "%d/%m/%Y"}, "Row 1 .* does not fit"),
        ({"action_space": spaces.Discrete(3)}, "2 labels"),
        ({"action_space": spaces.Box(0, 1, (2,))}, "action_space must"),
    ],
)
def test_arguments_that_cannot_take_effect_are_refused(changes, message):
    with pytest.raises((DataError, SettingsError), match=message):
        read(**changes)


def test_dates_in_doubt_are_refused_only_if_the_order_depends_on_it():
    text = dated("03/01/2024", "04/01/2024", "05/01/2024", "01/02/2024", "05/03/2024")
    with pytest.raises(DataError, match=r"Row 1 .* '01/02/2024'.*time_format"):
        read(text)
    assert read(text, time_format="%d/%m/%Y").rewards.tolist() == [-1.5, 2, 4, 0.5]
    assert simple(r=[2, 1], t=["01/03/2024", "01/02/2024"]).rewards.tolist() == [1, 2]


def test_a_decimal_mark_in_doubt_comes_from_other_columns_or_the_caller():
    def observed(text, **options):
        Path("a.csv").write_text(text)
        data = tfl.Dataset.from_table("a.csv", observation="x", action="a", reward="r", **options)
        return data.observations["x"].item()

    assert observed("x,a,r\n1.250,go,1") == 1.25
    assert observed("x;a;r\n1.250;go;0,5") == 1250
    assert observed('x,a,r\n"1,250",go,0.5') == 1250
    assert observed("x;a;r\n1,250;go;1", decimal=",") == 1.25
    for text in ("x;a;r\n1.250;go;1", 'x,a,r\n"1,250",go,1'):
        with pytest.raises(DataError, match=r"Row 1 .* 'x' is '1.250'.*decimal="):
            observed(text)


def test_without_episode_each_row_ends_and_time_only_orders():
    data = simple(x=[1.5, 2.5, 3.5], t=[2**60 + 1, 2**60, 2**60 + 1])
    assert data.observations["x"].ravel().tolist() == [2.5, 1.5, 3.5]
    assert data.terminated.all()
    assert data.next_observations["x"] is data.observations["x"]


def test_without_time_and_terminated_episodes_keep_the_files_order_and_end():
    data = read(replaced((",7,,,false,", ",7,none,9,false,1")), time=None, terminated=None)
    assert data.rewards.tolist() == [0.5, 9, 4, 2, -1.5]
    assert data.terminated.tolist() == [False, False, True, False, True]
    assert not data.truncated.any()


def test_categories_fold_to_their_commonest_spelling():
    data = simple(x=["NORTH", "North", "North ", "None", None, "e\u0301", "é", "é"])
    assert data.schema.observation[0].values == ("None", "North", "é")
    assert data.observations["x"].tolist() == [2, 2, 2, 1, 0, 3, 3, 3]


def test_none_is_a_label_and_pandas_own_types_are_read():
    months = pd.period_range("2024-01", periods=2, freq="M")[::-1]
    data = simple(x=pd.cut([1, 5], [0, 2, 9]), a="none", r=["yes", "no"], t=months)
    assert data.schema.observation[0].values == ("(0, 2]", "(2, 9]")
    assert (data.schema.action[0].labels, data.rewards.tolist()) == (("none",), [0, 1])


def test_codes_are_categories_when_asked():
    with pytest.raises(DataError, match=r"Row 2: column 'x' is '3\+'.*categories=\['x'\]"):
        simple(x=["1", "2", "3+"])
    assert simple(x=["1", "2", "3+"], categories="x").schema.observation[0].values == (
        "1",
        "2",
        "3+",
    )
    assert simple(x=[7, None, 10], categories="X").schema.observation[0].values == ("10", "7")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.random.default_rng(0).permutation(50) + 1000, "row counter"),
        ([f"user{x}x" for x in range(50)], "nearly every row"),
        ([f"user{x // 3}x" for x in range(3003)], "over 1,000"),
        ([f"{x // 3} kg" for x in range(150)], "a number with a unit"),
        (["unknown"] * 80 + [str(x) for x in range(20)], "in a column of numbers"),
        (pd.date_range("2024-01-01", periods=3), "a date"),
        (["3 Jan 2024"] * 3, "a date"),
        ([np.nan] * 3, "blank in every row"),
        ([[1, 2]] * 3, "one number or text"),
    ],
)
def test_what_a_policy_cannot_learn_from_is_refused(values, message):
    with pytest.raises(DataError, match=f"'x'.*{message}"):
        simple(x=values)


def test_amounts_that_all_differ_are_honest_unless_named_as_a_key():
    cents = np.random.default_rng(0).choice(10**7, 200, replace=False)
    assert simple(x=cents).schema.observation == (Numbers("x", np.median(cents)),)
    table = pd.DataFrame({"order_id": cents, "a": 1, "r": 1})
    with pytest.raises(DataError, match=r"'order_id'.*an id"):
        tfl.Dataset.from_table(table, observation="order_id", action="a", reward="r")


def test_only_what_float32_would_blur_is_wide():
    assert simple(x=[1e9 + 0.5, 1e9 + 1]).observations["x"].ravel().tolist() == [1e9 + 0.5, 1e9 + 1]
    assert simple(x=[0.5, 1e9]).observations["x"].dtype == np.float32


@pytest.mark.parametrize(
    ("logged", "labels", "actions"),
    [
        ([True, False, True], (False, True), [1, 0, 1]),
        ([10.0, 5.0, 10.0], (5, 10), [1, 0, 1]),
        (np.float32([0.2, 0.1] * 3), (0.1, 0.2), [1, 0] * 3),
        (["b", "A", "a", "a"], ("a", "b"), [1, 0, 0, 0]),
    ],
)
def test_few_actions_are_labels_of_their_own_type(logged, labels, actions):
    data = simple(a=logged)
    assert repr(data.schema.action[0].labels) == repr(labels)
    assert (data.action_space, data.actions.tolist()) == (spaces.Discrete(2), actions)


@pytest.mark.parametrize("logged", [[0.5, 2.5, 1.25], list(range(101)) * 5, list(range(40))])
def test_other_numbers_are_a_range(logged):
    data = simple(a=logged)
    assert data.action_space == spaces.Box(min(logged), max(logged), ())
    assert data.actions.tolist() == logged
    Transitions(data)


def test_action_space_overrides_and_is_checked():
    assert simple(a=[3, 1], action_space=spaces.Discrete(5)).actions.tolist() == [3, 1]
    assert simple(a=[30, 10], action_space=spaces.Discrete(2)).actions.tolist() == [1, 0]
    box = spaces.Box(0, 4, (1,))
    data = simple(a=[3, 1], action_space=box)
    assert (data.action_space, data.actions.tolist()) == (box, [[3], [1]])
    for space in (box, spaces.Discrete(5)):
        with pytest.raises(DataError, match="Row 1: column 'a' is '5', which is not in"):
            simple(a=[3, 5], action_space=space)


def test_several_action_columns_are_a_dict():
    data = read(observation="region", action=["offer", "age"], categories="age")
    assert data.action_space == spaces.Dict(offer=spaces.Discrete(2), age=spaces.Discrete(4))
    data = read(
        observation="region", action=["profit", "age"], action_space=spaces.Box(-2, 60, (2,))
    )
    assert data.actions["age"].tolist() == [30, 31, 51, 52]
    Transitions(data)


def test_printing_shows_how_each_column_was_understood():
    data = read(replaced(("south", "\x1b[2Jsouth")))
    assert str(data).splitlines() == [
        repr(data),
        "column      role         read as",
        "age         observation  numbers, 30 to 52",
        r"region      observation  3 categories: north (2), \x1b[2Jsouth (1), NA (1)",
        "spent       observation  numbers, 3 to 1,200.5; 1 blank, flagged and filled with 13.5",
        "offer       action       2 labels: none (2), voucher (2)",
        "profit      reward       numbers, -1.5 to 4; mean 1.25",
        "customer    episode      2 episodes of 2 steps",
        "date        time         dates, 2024-01-03 to 2024-02-01",
        "left        terminated   1 terminated, 1 truncated",
        "propensity  probability  numbers, 0.25 to 1",
    ]


def test_only_a_slow_load_shows_progress(monkeypatch, capsys):
    read()
    monkeypatch.setattr(importing, "_SLOW_SECONDS", 0)
    read(verbose=False)
    assert capsys.readouterr() == ("", "")
    read()
    assert "reading the table" in capsys.readouterr().err
