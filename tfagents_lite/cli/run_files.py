"""A run's `progress.csv` and `changes.csv`, written so that no spreadsheet runs a cell."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from tfagents_lite.errors import FormatError, NotFoundError
from tfagents_lite.files import atomic_write, storage_errors
from tfagents_lite.running.hooks import Callback, Stage
from tfagents_lite.running.reports import History
from tfagents_lite.values import printable

_FORMULA = re.compile(r"\s*+[-+=@]|[\t\r]")
_NUMBER = re.compile(r"[-+](?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|inf|Infinity)")
PROGRESS = "progress.csv"
_STEPS = "train/steps"
CHANGES = "changes.csv"


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless it follows an apostrophe."""
    risky = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if risky else value


def _line(row: Sequence[Any]) -> str:
    # `csv` quotes only the line breaks that are in its own terminator, so that has to hold both.
    text = io.StringIO(newline="")
    csv.writer(text, lineterminator="\r\n").writerow(map(_cell, row))
    return text.getvalue().removesuffix("\r\n") + "\n"


def csv_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    return "".join(map(_line, rows)).encode(errors="backslashreplace")


def write_table(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with atomic_write(path) as file:
        file.write(csv_bytes(rows))


def read_lines(path: Path) -> io.StringIO:
    """For `csv.reader`, with the line breaks inside cells left as they are."""
    # A crash or a full disk can leave a file filled up with zeros.
    return io.StringIO(path.read_bytes().decode("utf-8-sig").rstrip("\0"), newline="")


def _progress_rows(path: Path) -> list[dict[str, float]]:
    try:
        lines = read_lines(path)
        if _STEPS.startswith(lines.getvalue().strip()):  # A crash can leave it all but empty.
            return []
        reader = csv.DictReader(lines)
        rows = list(reader)
        if rows and None in rows[-1].values():
            rows.pop()  # Cut short by a kill.
        if _STEPS not in (reader.fieldnames or ()):
            raise ValueError(f"it has no column {_STEPS}")
        numbers = [{tag: float(x) for tag, x in row.items() if x and x.strip()} for row in rows]
    except (ValueError, AttributeError, csv.Error) as error:
        raise FormatError(
            f"{path} is not as `train` wrote it: {error}. Restore it, or move it away."
        ) from None
    except OSError as error:
        raise NotFoundError(f"Cannot read {path}: {error.strerror}.") from None
    return [row for row in numbers if _STEPS in row]


def read_history(run: Path) -> History:
    if not (run / PROGRESS).is_file():
        raise NotFoundError(f"{run} has no {PROGRESS}. Give a folder that `train` wrote.")
    history = History()
    for row in _progress_rows(run / PROGRESS):
        history.add(int(row[_STEPS]), row)
    return history


class ProgressFile(Callback):
    """Unlike Keras's CSVLogger, it drops the rows that a resumed run will write again."""

    stage = Stage.LOG
    needs_all_tags = True

    def __init__(self, run: Path) -> None:
        super().__init__()
        self._path = run / PROGRESS
        self._rows: list[dict[str, float]] = []
        self._columns: list[str] = []

    def on_train_begin(self, logs: Any = None) -> None:
        if self._path.exists():
            self._rows = [
                row for row in _progress_rows(self._path) if row[_STEPS] <= self.model.timeline_step
            ]

    def _text(self, rows: list[dict[str, float]], header: bool) -> bytes:
        return csv_bytes(
            [self._columns] * header
            + [
                [
                    f"{row[tag]:.{16 if tag == _STEPS else 7}g}" if tag in row else ""
                    for tag in self._columns
                ]
                for row in rows
            ]
        )

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        row = {tag: value for tag, value in logs.items() if not math.isnan(value)}
        # An evaluation that a signal cut short is made up for at the same step.
        again = bool(self._rows) and self._rows[-1][_STEPS] == row[_STEPS]
        self._rows.append(self._rows.pop() | row if again else row)
        if logs.keys() <= set(self._columns) and not again:
            with storage_errors(self._path), self._path.open("ab") as file:
                file.write(self._text(self._rows[-1:], header=False))
        else:
            tags = {*logs, *(tag for row in self._rows for tag in row)}
            self._columns = [_STEPS, *sorted(tags - {_STEPS})]
            with atomic_write(self._path) as file:
                file.write(self._text(self._rows, header=True))


def _change_text(value: Any) -> str:
    """JSON, without the quotes around text that neither a reader nor a spreadsheet can mistake."""
    plain = isinstance(value, str) and value[:1].isalpha() and value.isprintable()
    return value if plain else json.dumps(value, ensure_ascii=False)


class Change(NamedTuple):
    step: int
    setting: str
    before: str
    after: str

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> Self:
        """From an entry like those of `agent.setting_changes`."""
        return cls(
            entry["step"],
            entry["setting"],
            _change_text(entry["before"]),
            _change_text(entry["after"]),
        )

    def __str__(self) -> str:
        same = self.before == self.after
        what = "counts as changed" if same else f"changes from {self.before} to {self.after}"
        return printable(f"At step {self.step:,}, {self.setting} {what}.")


def read_changes(run: Path) -> list[Change]:
    path = run / CHANGES
    if not path.exists():
        return []
    try:
        rows = [row for row in csv.reader(read_lines(path)) if any(row)]
        return [Change(int(step), name, before, after) for step, name, before, after in rows[1:]]
    except (ValueError, OSError, csv.Error) as error:
        raise FormatError(
            f"{path} is not as `resume` wrote it: {error}. Restore it, or move it away."
        ) from None


def write_changes(run: Path, changes: Iterable[Change]) -> None:
    write_table(run / CHANGES, [Change._fields, *changes])
