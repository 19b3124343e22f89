"""The options that say how to read a table. It must not import TensorFlow at its top."""

import ast
import contextlib
import csv
import glob
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tfagents_lite as tfl
from tfagents_lite.errors import DataError, NotFoundError, SettingsError

NAME_LISTS = ("observation", "action", "categories")
# The arguments of `Dataset.from_table`.
COLUMN_KEYS = (
    *NAME_LISTS,
    *("reward", "episode", "time", "terminated", "probability"),
    *("action_space", "decimal", "time_format"),
)
_SPACE = re.compile(r"(?i)discrete\( *([1-9]\d{0,5}) *\)|box\(([^,]+),([^,]+)\)")


def is_table(name: str | None) -> bool:
    return bool(re.search(r"(?i)\.((csv|tsv|txt)(\.gz)?|parquet|pq)$", name or ""))


def column_names(value: Any) -> list[str]:
    """Text is read like a line of a CSV file, so a name with a comma goes in double quotes."""
    if not isinstance(value, list):
        value = [
            x for row in csv.reader(str(value).splitlines(), skipinitialspace=True) for x in row
        ]
    return [name for x in value if (name := str(x).strip())]


def _flags(keys: Iterable[str]) -> str:
    return ", ".join(f"--{key.replace('_', '-')}" for key in keys)


def _header(path: Path) -> list[str]:
    """The file's columns, if they are easily found."""
    import duckdb

    with contextlib.suppress(OSError, ValueError, csv.Error, duckdb.Error):
        if path.suffix.lower() in (".parquet", ".pq"):
            return duckdb.read_parquet(glob.escape(str(path)), hive_partitioning=False).columns
        with path.open(encoding="utf-8-sig") as file:
            for line in file.read(2**16).splitlines():
                cells = next(csv.reader([line], delimiter=max(",;\t|", key=line.count)))
                if len(names := column_names(cells)) > 2:  # Fewer make a title.
                    return names
    return []


def require_columns(data: str | None, columns: Mapping[str, Any]) -> None:
    """Refuse column options without a table, and a table without those that it needs."""
    if not (data and is_table(data)):
        if columns:
            raise SettingsError(
                f"{_flags(columns)} would have no effect without a table. Give --data a CSV, TSV "
                "or Parquet file."
            )
    elif missing := [key for key in ("observation", "action", "reward") if key not in columns]:
        if not (path := Path(data).expanduser()).is_file():
            raise NotFoundError(f"There is no file at {path}.")
        has = f" It has: {', '.join(map(repr, names)):.2000}." if (names := _header(path)) else ""
        raise SettingsError(f"{data} is a table, so name its columns with {_flags(missing)}.{has}")


def _action_space(text: str, count: int) -> Any:
    """The space of `count` action columns, each of which is as `text` says."""
    from gymnasium import spaces

    with contextlib.suppress(ValueError):
        if (found := _SPACE.fullmatch(text)) and found[1]:
            return spaces.MultiDiscrete([int(found[1])] * count)
        if found and float(found[2]) < float(found[3]):
            return spaces.Box(float(found[2]), float(found[3]), (count,) * (count > 1))
    raise SettingsError(f"action_space={text!r:.80}: expected Discrete(N) or Box(LOW,HIGH).")


def _with_flags(message: str) -> str:
    """The advice of `from_table`, as it is followed on the command line."""

    def categories(found: re.Match[str]) -> str:
        name = ast.literal_eval(found[1])
        cell = '"' + name.replace('"', '""') + '"' if re.search('[,"]', name) else name
        return f"--categories={shlex.quote(cell)}"

    text = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    message = re.sub(rf"from_table categories=\[({text})\]", categories, message)
    message = message.replace("from_table decimal='.' or decimal=", "--decimal '.' or --decimal ")
    return message.replace("from_table a time_format", "a --time-format")


def read_table(name: str, columns: Mapping[str, Any]) -> "tfl.Dataset":
    options = dict(columns)
    if "action_space" in options:
        options["action_space"] = _action_space(options["action_space"], len(options["action"]))
    try:
        return tfl.Dataset.from_table(name, **options)
    except DataError as error:
        raise DataError(_with_flags(str(error))) from None
