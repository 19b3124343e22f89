"""`progress.csv`: one row per epoch, and one column per tag."""

import csv
import math
from pathlib import Path
from typing import Any

from tfagents_lite.cli.tables import csv_bytes, read_lines
from tfagents_lite.errors import FormatError, NotFoundError
from tfagents_lite.files import atomic_write, storage_errors
from tfagents_lite.reporting.history import History
from tfagents_lite.running.hooks import Callback

NAME = "progress.csv"
_STEPS = "train/steps"


def _rows(path: Path) -> list[dict[str, float]]:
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
    if not (run / NAME).is_file():
        raise NotFoundError(f"{run} has no {NAME}. Give a folder that `train` wrote.")
    history = History()
    for row in _rows(run / NAME):
        history.add(int(row[_STEPS]), row)
    return history


class ProgressFile(Callback):
    """Unlike Keras's CSVLogger, it drops the rows that a resumed run will write again."""

    turn = 1
    needs_all_tags = True

    def __init__(self, run: Path) -> None:
        super().__init__()
        self._path = run / NAME
        self._rows: list[dict[str, float]] = []
        self._columns: list[str] = []

    def on_train_begin(self, logs: Any = None) -> None:
        if self._path.exists():
            self._rows = [
                row for row in _rows(self._path) if row[_STEPS] <= self.model.timeline_step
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
