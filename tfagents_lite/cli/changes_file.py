"""`changes.csv`: what was changed in a run, and at which step."""

import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from tfagents_lite.cli.tables import read_lines, write_table
from tfagents_lite.errors import FormatError
from tfagents_lite.values import printable

NAME = "changes.csv"


def _cell(value: Any) -> str:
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
        return cls(entry["step"], entry["setting"], _cell(entry["before"]), _cell(entry["after"]))

    def __str__(self) -> str:
        same = self.before == self.after
        what = "counts as changed" if same else f"changes from {self.before} to {self.after}"
        return printable(f"At step {self.step:,}, {self.setting} {what}.")


def read_changes(run: Path) -> list[Change]:
    path = run / NAME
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
    write_table(run / NAME, [Change._fields, *changes])
