"""The named columns of a file or a DataFrame, copied into a private DuckDB table."""

import contextlib
import csv
import difflib
import glob
import gzip
import io
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite.errors import DataError, NotFoundError, SettingsError
from tfagents_lite.spaces.schema import category_key

_HEADER_LINES = 100
_THREADS = 4


def position(name: Any, header: Sequence[Any], where: str = "The table") -> int:
    """Where a column is. Letter case and outer spaces count only between two that match."""
    found = [at for at, x in enumerate(header) if category_key(x) == category_key(name)]
    found = [at for at in found if header[at] == name] or found
    if len(found) > 1:
        raise DataError(f"{where} has two columns called {name!r}. Rename or drop one.")
    if not found:
        keys = {category_key(x): x for x in header}
        close = difflib.get_close_matches(category_key(name), keys, 1)
        hint = f"Did you mean {keys[close[0]]!r}?" if close else f"It has {list(header)!r:.300}."
        raise DataError(f"{where} has no column {name!r}. {hint}")
    return found[0]


def _header(path: Path, names: Sequence[str]) -> tuple[list[str], str, int]:
    """The first line that has most of `names`: its cells, its delimiter and the lines above it."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        start = file.read(2**20).decode("utf-8-sig", "replace")
    if "\0" in start:
        raise DataError(f"{path.name} is not UTF-8 text. Save it as CSV UTF-8, or as Parquet.")
    wanted, lines = set(map(category_key, names)), []
    for delimiter in ",;\t|":
        rows = csv.reader(
            io.StringIO(start, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        with contextlib.suppress(csv.Error):
            for above, cells in enumerate(itertools.islice(rows, _HEADER_LINES)):
                lines.append((cells, delimiter, above))
    if not lines:
        raise DataError(f"{path.name} has no header and no rows.")
    return max(lines, key=lambda x: (len(wanted & set(map(category_key, x[0]))), len(x[0]) > 1))


class Source:
    """The table `log`, with a column `c0`, `c1`, ... for each of `names`, in the source's order.

    No name or path is ever part of a query. Text is trimmed, and empty text is NULL.
    """

    def __init__(self, connection: Any, given: Any, names: Sequence[str]) -> None:
        self.connection, self.names = connection, list(names)
        self.delimiter: str | None = None
        relation, places = self._open(given)
        self.types = [str(relation.types[at].id) for at in places]
        cells = []
        for index, at in enumerate(places):
            cell = f"#{at + 1}"
            if self.types[index] in ("list", "array", "struct", "map", "blob"):
                raise DataError(f"Column {names[index]!r} must hold one number or text in a row.")
            if self.types[index] in ("varchar", "enum", "boolean", "uuid", "null", '"null"'):
                cell = f"nullif(trim({cell}::VARCHAR, ' \t\r\n\xa0'), '')"
                self.types[index] = "varchar"
            elif self.types[index] in ("float", "double"):
                # Through text, a float32's 0.1 stays 0.1.
                cell += "::VARCHAR::DOUBLE" * (self.types[index] == "float")
                cell = f"nullif({cell}, 'NaN'::DOUBLE)"
            cells.append(f"{cell} AS c{index}")
        relation.project(", ".join(cells)).create("log")
        empty = " AND ".join(f"c{index} IS NULL" for index in range(len(names)))
        connection.execute(f"DELETE FROM log WHERE {empty}")
        self.count: int = self.one("SELECT count(*) FROM log")[0]
        if not self.count:
            raise DataError("A dataset needs at least one step, but the table has no rows.")

    def _open(self, given: Any) -> tuple[Any, list[int]]:
        """A relation, and the positions of `names` in it."""
        if isinstance(given, str | os.PathLike):
            return self._open_file(Path(given).expanduser().absolute())
        if hasattr(given, "iloc") and hasattr(given, "columns"):
            # Its other columns may hold objects that DuckDB cannot read.
            chosen = given.iloc[:, [position(x, list(given.columns)) for x in self.names]]
            chosen = chosen.set_axis([f"c{at}" for at in range(len(self.names))], axis=1)
            return self.connection.from_df(chosen), list(range(len(self.names)))
        header = getattr(given, "column_names", None) or getattr(given, "columns", None)
        if header is None or not hasattr(given, "__arrow_c_stream__"):
            raise SettingsError(
                "from_table needs the path of a CSV, TSV or Parquet file, or a pandas, Polars or "
                f"Arrow table, not {given!r:.60}."
            )
        places = [position(x, header) for x in self.names]
        return self.connection.from_arrow(given.__arrow_c_stream__()), places

    def _open_file(self, path: Path) -> tuple[Any, list[int]]:
        if not path.is_file():
            raise NotFoundError(f"There is no file at {path}.")
        # DuckDB would expand a pattern, and take a folder called `a=1` for a column.
        exact = glob.escape(str(path))
        with path.open("rb") as file:
            parquet = file.read(4) == b"PAR1"
        if parquet:
            relation = self.connection.read_parquet(exact, hive_partitioning=False)
            header = relation.columns
        else:
            header, self.delimiter, above = _header(path, self.names)
            relation = self.connection.read_csv(
                exact,
                columns={f"c{at}": "VARCHAR" for at in range(len(header))},
                delimiter=self.delimiter,
                skiprows=above + 1,
                header=False,
                auto_detect=False,
                hive_partitioning=False,
                quotechar='"',
                escapechar='"',
                compression="gzip" if path.suffix.lower() == ".gz" else "none",
            )
        return relation, [position(x, header, path.name) for x in self.names]

    def all(self, query: str, *values: Any) -> list[Any]:
        return list(self.connection.execute(query, values).fetchall())

    def one(self, query: str, *values: Any) -> Any:
        return self.connection.execute(query, values).fetchone()

    def array(self, expression: str, *values: Any) -> np.ndarray:
        """The value in each row of an expression that is never NULL."""
        found = self.connection.execute(f"SELECT {expression} AS x FROM log", values)
        return np.asarray(found.fetchnumpy()["x"])

    def row(self, row: int) -> str:
        """What the user calls a row. Those of a DataFrame or a Parquet file count from 0."""
        (number,) = self.one("SELECT rowid FROM log LIMIT 1 OFFSET ?", int(row))
        return f"{number + 1:,} below the header" if self.delimiter else f"{number:,}"

    def text(self, column: int, row: int) -> str | None:
        found = self.one(f"SELECT c{column}::VARCHAR FROM log LIMIT 1 OFFSET ?", int(row))[0]
        return None if found is None else str(found)

    def refuse(self, column: int, bad: np.ndarray, why: str) -> None:
        """Raise for the first row that is `bad`, if there is one."""
        if bad.any():
            text = self.text(column, row := int(bad.argmax()))
            value = "blank" if text is None else f"{text!r:.60}"
            raise DataError(f"Row {self.row(row)}: column {self.names[column]!r} is {value}{why}")


def _cause(error: Exception) -> str:
    """DuckDB's message, without its advice on options that `from_table` does not have."""
    text = re.split(r"\n\s*\n|Possible", str(error))[0]
    if "unicode" in text.lower():
        return f"{text.splitlines()[0]!r}. It is not UTF-8 text, so save it as CSV UTF-8"
    return f"{' '.join(text.split())!r:.400}"


@contextlib.contextmanager
def opened(given: Any, names: Sequence[str]) -> Iterator[Source]:
    """A large table overflows into a temporary folder, which goes when the block ends."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="tfagents_lite-") as folder:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": folder,
            "threads": min(_THREADS, os.cpu_count() or 1),
            "memory_limit": f"{300 + 4 * _THREADS * len(names)}MB",
        }
        try:
            with duckdb.connect(config=config) as connection:
                connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
                yield Source(connection, given, names)
        except NotFoundError:
            raise
        except (duckdb.Error, OSError, EOFError) as error:
            name = Path(given).name if isinstance(given, str | os.PathLike) else "the table"
            raise DataError(f"Cannot read {name}: {_cause(error)}.") from None
