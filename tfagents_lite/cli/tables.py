"""CSV files in which text stays text, for a CSV reader and for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tfagents_lite.files import atomic_write

_FORMULA = re.compile(r"\s*+[-+=@]|[\t\r]")
_NUMBER = re.compile(r"[-+](?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|inf|Infinity)")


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
