"""Users' text in CSV files, plots and printed commands."""

import csv
import shlex
import types
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.run_files import (
    Change,
    ProgressFile,
    read_changes,
    read_history,
    write_changes,
    write_table,
)
from tfagents_lite.cli.runs import resume_command
from tfagents_lite.envs.wrappers import read_wrappers
from tfagents_lite.running.reports import History, plot

ODD = ["a\rb", "a\r\nb", "a\nb", 'a",b', "a\0b", "a\x1b[2Jb", "a$\\x$"]


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_any_info_key_comes_back_from_the_progress_file_also_after_a_resume():
    logs = {f"info/{key}": float(index) for index, key in enumerate(ODD)}
    for step in (1, 2):
        file = ProgressFile(Path())
        file.set_model(types.SimpleNamespace(timeline_step=step - 1))
        file.on_train_begin()
        file.on_epoch_end(0, logs | {"train/steps": step})
    assert [len(row) for row in rows("progress.csv")] == [len(ODD) + 1] * 3
    expected = {tag: [value] * 2 for tag, value in logs.items()}
    assert read_history(Path()).history == expected | {"train/steps": [1, 2]}


def test_a_change_comes_back_and_prints_on_one_line():
    changes = [Change.of({"step": 1, "setting": x, "before": x, "after": "=1+1"}) for x in ODD]
    write_changes(Path(), changes)
    assert read_changes(Path()) == changes
    assert all(str(change).isprintable() for change in changes)


def test_a_spreadsheet_finds_no_formula_and_numbers_stay_numbers():
    formulas, numbers = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx"], ["-0.5", "-1e-3"]
    write_table(Path("t.csv"), [formulas, [*numbers, -2.5]])
    assert rows("t.csv") == [[f"'{text}" for text in formulas], [*numbers, "-2.5"]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_label_cannot_break_a_picture():
    history = History()
    history.add(1, {"train/return": 1.0, "loss/a\x1bb": 2.0})
    plot({name: [history] for name in ODD}, "curves.svg")
    assert ElementTree.parse("curves.svg").getroot().tag.endswith("svg")


def test_a_printed_command_gives_a_wrapper_its_nested_arguments_again():
    wrappers = [{"wrapper": "my file.py:Shaped", "weights": {"a b": [1, 2.5]}, "on": True}]
    plan = Plan("DQN", "CartPole-v1", settings={"wrappers": wrappers})
    *command, flag = shlex.split(resume_command(Path("-a $run"), plan))
    assert command == ["tfagents-lite", "resume", "./-a $run"]
    assert read_wrappers(flag.removeprefix("--wrapper=")) == wrappers
