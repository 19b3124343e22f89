"""The named columns of a file or a DataFrame, copied into a private DuckDB table."""

import contextlib
import csv
import difflib
import functools
import glob
import gzip
import io
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite.errors import DataError, NotFoundError, SettingsError
from tfagents_lite.spaces.schema import category_key

_HEADER_LINES = 100
_HEADER_BYTES = 2**20
_THREADS = 4
_BLOCK_ROWS = 2**20
_SPACES = " \t\r\n\xa0"


def _duckdb() -> Any:
    """Imported only once a table is read."""
    import duckdb

    return duckdb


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


def _bytes_of(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _below(path: Path, line: int, copy: Path) -> Path:
    """A copy of what follows a line. DuckDB's own skipping loses rows after some titles."""
    with _bytes_of(path) as file, copy.open("wb") as rest:
        rest.writelines(file.read(_HEADER_BYTES).splitlines(keepends=True)[line:])
        shutil.copyfileobj(file, rest)
    return copy


def _header(path: Path, names: Sequence[str]) -> tuple[list[str], str, int]:
    """The first line that has most of `names`: its cells, its delimiter and its number."""
    with _bytes_of(path) as file:
        start = file.read(_HEADER_BYTES).decode("utf-8-sig", "replace")
    if "\0" in start:
        raise DataError(f"{path.name} is not UTF-8 text. Save it as CSV UTF-8, or as Parquet.")
    wanted, lines = set(map(category_key, names)), []
    for delimiter in ",;\t|":
        rows = csv.reader(
            io.StringIO(start, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        with contextlib.suppress(csv.Error):
            for cells in itertools.islice(rows, _HEADER_LINES):
                lines.append((cells, delimiter, rows.line_num))
    if not lines:
        raise DataError(f"{path.name} has no header and no rows.")
    return max(lines, key=lambda x: (len(wanted & set(map(category_key, x[0]))), len(x[0]) > 1))


def _trimmed(cell: str) -> str:
    """Trimming is slow, and few cells need it."""
    padded = " OR ".join(f"{end}({cell}, '{x}')" for x in _SPACES for end in ("prefix", "suffix"))
    return f"CASE WHEN {padded} THEN trim({cell}, '{_SPACES}') ELSE {cell} END"


class Source:
    """The table `log`, with a column `c0`, `c1`, ... for each of `names`, in the source's order.

    No name or path is ever part of a query. Text is trimmed, and empty text is NULL.
    """

    def __init__(self, connection: Any, given: Any, names: Sequence[str], folder: Path) -> None:
        self.connection, self.names, self._folder = connection, list(names), folder
        self.delimiter: str | None = None
        self.types: list[str] = []
        if isinstance(given, str | os.PathLike):
            self._copy_file(Path(given).expanduser().absolute())
        else:
            self._copy(*self._frame(given))
        self._size: int = self.one("SELECT count(*) FROM log")[0]
        empty = " AND ".join(f"c{index} IS NULL" for index in range(len(names)))
        self.count: int = self._size - self.one(f"DELETE FROM log WHERE {empty}")[0]
        if not self.count:
            raise DataError("A dataset needs at least one step, but the table has no rows.")

    def _copy(self, relation: Any, places: list[int]) -> None:
        self.types = []
        cells: list[str] = []
        for name, at in zip(self.names, places, strict=True):
            kind, cell = str(relation.types[at].id), f"#{at + 1}"
            if kind in ("list", "array", "struct", "map", "blob"):
                raise DataError(f"Column {name!r} must hold one number or text in each row.")
            if kind in ("varchar", "enum", "boolean", "uuid"):
                kind, cell = "varchar", f"nullif({_trimmed(cell + '::VARCHAR')}, '')"
            elif kind in ("float", "double"):
                # Through text, a float32's 0.1 stays 0.1.
                cell = f"nullif({cell}{'::VARCHAR' * (kind == 'float')}::DOUBLE, 'NaN'::DOUBLE)"
            cells.append(f"{cell} AS c{len(cells)}")
            self.types.append(kind)
        relation.project(", ".join(cells)).create("log")

    def _frame(self, given: Any) -> tuple[Any, list[int]]:
        """A relation, and the positions of `names` in it."""
        if hasattr(given, "iloc") and hasattr(given, "columns"):
            # Its other columns may hold objects that DuckDB cannot read.
            chosen = given.iloc[:, [position(x, list(given.columns)) for x in self.names]]
            chosen = chosen.set_axis([f"c{at}" for at in range(len(self.names))], axis=1)
            # DuckDB reads neither periods nor categories such as those of `pandas.cut`.
            odd = [x for x in chosen if str(chosen[x].dtype).startswith(("category", "period"))]
            chosen = chosen.astype(dict.fromkeys(odd, "string"))
            return self.connection.from_df(chosen), list(range(len(self.names)))
        if not (hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns")):
            raise SettingsError(
                "from_table needs the path of a CSV, TSV or Parquet file, or a pandas, Polars or "
                f"Arrow table, not {given!r:.60}."
            )
        header = getattr(given, "column_names", given.columns)
        places = [position(x, header) for x in self.names]
        kept = sorted(set(places))
        chosen = given.select(kept) if hasattr(given, "column_names") else given[:, kept]
        return self.connection.from_arrow(chosen.__arrow_c_stream__()), [*map(kept.index, places)]

    def _copy_file(self, path: Path) -> None:
        if not path.is_file():
            raise NotFoundError(f"There is no file at {path}.")
        with path.open("rb") as file:
            parquet = file.read(4) == b"PAR1"
        # DuckDB would expand a pattern, and take a folder called `a=1` for a column.
        if parquet:
            relation = self.connection.read_parquet(glob.escape(str(path)), hive_partitioning=False)
            self._copy(relation, [position(x, relation.columns, path.name) for x in self.names])
            return
        header, self.delimiter, line = _header(path, self.names)
        places = [position(x, header, path.name) for x in self.names]
        name = path.name
        if line > 1:
            path = _below(path, line, self._folder / "rows.csv")
        read = functools.partial(
            self.connection.read_csv,
            glob.escape(str(path)),
            delimiter=self.delimiter,
            skiprows=int(line == 1),
            header=False,
            auto_detect=False,
            hive_partitioning=False,
            quotechar='"',
            escapechar='"',
            compression="gzip" if path.suffix.lower() == ".gz" else "none",
        )
        columns = {f"c{at}": "VARCHAR" for at in range(len(header))}
        try:
            self._copy(read(columns=columns), places)
        except _duckdb().InvalidInputException as error:
            # Mixed line ends and lines of spaces need the lenient reader. It would also pass a
            # short or long row, or let an open quote swallow rows, so those are looked for.
            lenient: dict[str, Any] = {
                "strict_mode": False,
                "null_padding": True,
                "parallel": False,
                "lineterminator": r"\n",
            }
            relation = read(columns=columns | {"more": "VARCHAR"}, na_values="\x01", **lenient)
            text = f"concat({', '.join(columns)})"
            named = max(at for at, x in enumerate(header) if x.strip() or at in places)
            short = f"c{named} IS NULL AND trim({text}) != ''"
            odd = relation.filter(f"more IS NOT NULL OR {short} OR contains({text}, chr(10))")
            if odd.limit(1).fetchall():
                raise DataError(
                    f"Cannot read {name}: {_cause(error, line * (line > 1))}."
                ) from None
            self._copy(relation, places)

    def shrink(self) -> None:
        """Give back the memory that only reading and sorting need."""
        self.connection.execute("SET memory_limit = '128MB'")

    def all(self, query: str, *values: Any) -> list[Any]:
        return list(self.connection.execute(query, values).fetchall())

    def one(self, query: str, *values: Any) -> Any:
        return self.connection.execute(query, values).fetchone()

    def array(self, expression: str, *values: Any) -> np.ndarray:
        """The value in each row of an expression that is never NULL."""
        found, filled = np.empty(0), 0
        # In blocks, since DuckDB holds several copies of a result.
        for start in range(0, self._size, _BLOCK_ROWS):
            rows = f"rowid >= {start} AND rowid < {start + _BLOCK_ROWS}"
            query = f"SELECT {expression} AS x FROM log WHERE {rows}"
            block = self.connection.execute(query, values).fetchnumpy()["x"]
            found = found if start else np.empty(self.count, block.dtype)
            found[filled : filled + len(block)] = block
            filled += len(block)
        return found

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


def _cause(error: Exception, lines_cut: int = 0) -> str:
    """DuckDB's message, without its advice on options that `from_table` does not have."""
    text = " ".join(re.split("Possible|This can happen", str(error))[0].split())
    text = re.sub(r"(Original Line: .{100}).+(?= Value with| Expected| Invalid)", r"\1...", text)
    text = re.sub(r"(?<=on Line: )\d+", lambda x: str(int(x[0]) + lines_cut), text, count=1)
    if "unicode" in text.lower():
        return f"{text!r:.300}. It is not UTF-8 text, so save it as CSV UTF-8"
    if "state machine" in text:
        return "its lines end in different ways, and a row is broken or has a line break in it"
    return f"{text!r:.400}"


@contextlib.contextmanager
def opened(given: Any, names: Sequence[str]) -> Iterator[Source]:
    """A large table overflows into a temporary folder, which goes when the block ends."""
    duckdb = _duckdb()
    with tempfile.TemporaryDirectory(prefix="tfagents_lite-") as folder:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": folder,
            "threads": min(_THREADS, os.cpu_count() or 1),
            "memory_limit": f"{200 + 4 * _THREADS * len(names)}MB",
        }
        try:
            with duckdb.connect(config=config) as connection:
                connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
                yield Source(connection, given, names, Path(folder))
        except NotFoundError:
            raise
        except (duckdb.Error, OSError, EOFError) as error:
            name = Path(given).name if isinstance(given, str | os.PathLike) else "the table"
            raise DataError(f"Cannot read {name}: {_cause(error)}.") from None
