"""A table's cells as numbers, categories, flags and times, however people spelt them."""

import collections
import functools
import re

import numpy as np

from tfagents_lite.errors import DataError
from tfagents_lite.experience.sources import Source
from tfagents_lite.spaces.schema import category_key

MAX_CATEGORIES = 1_000
_BLANKS = (
    "('na', 'n/a', '#n/a', '<na>', 'nan', 'nat', 'null', 'none', '\\n', '-', '\u2013', '\u2014')"
)
_TRUE, _FALSE = "('true', 't', 'yes', 'y')", "('false', 'f', 'no', 'n')"
_DAYS = {
    "%Y-%m-%d %Y/%m/%d %Y.%m.%d %b_%d_%Y %B_%d_%Y": (0, 1),
    "%d_%b_%y %d_%b_%Y %d_%B_%Y %d-%b-%y %d-%b-%Y %d/%b/%Y %d.%m.%y %d.%m.%Y": (0, 1),
    "%d/%m/%y %d/%m/%Y %d-%m-%y %d-%m-%Y": (0,),
    "%m/%d/%y %m/%d/%Y %m-%d-%y %m-%d-%Y": (1,),
}
_CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]
_AFTER_DAY = ["", *(f" {clock}{zone}" for clock in _CLOCKS for zone in ("", "%z", " %z", " %Z"))]
# The formats of a reader who puts the day first, and of one who puts the month first.
_DATES = [
    [
        weekday + day.replace("_", " ") + rest
        for weekday in ("", "%a ", "%A ")
        for days, readers in _DAYS.items()
        for day in days.split() * (reader in readers)
        for rest in _AFTER_DAY
    ]
    for reader in (0, 1)
]
_NAT = "(-9223372036854775807 - 1)"
_NO_DATE = (
    ", which is not a time like the others. Correct the cell, or give from_table a time_format "
    "such as '%d/%m/%Y %H:%M'."
)


def _blank(cell: str) -> str:
    return f"({cell} IS NULL OR lower({cell}) IN {_BLANKS})"


def _number(cell: str, decimal: str) -> str:
    """SQL for the number in a text with this decimal mark, or NULL."""
    group = ("," if decimal == "." else ".") + " '\u2019\xa0\u202f"
    group = group.replace("'", "''")
    bare = f"regexp_replace(replace({cell}, '\u2212', '-'), '\\pZ*\\p{{Sc}}\\pZ*|\\pZ*%$', '')"
    bare = f"regexp_replace({bare}, '^\\((.*)\\)$', '-\\1')"
    form = rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}})([{decimal}]\d*)?"
    digits = f"replace(regexp_replace({bare}, '[{group}]', '', 'g'), ',', '.')"
    spelt = (
        f"CASE WHEN regexp_full_match({bare}, '{form}([eE][+-]?\\d+)?') "
        f"THEN TRY_CAST({digits} || if({cell} LIKE '%\\%' ESCAPE '\\', 'e-2', '') AS DOUBLE) END"
    )
    plain = cell if decimal == "." else f"translate({cell}, ',.', '.x')"
    # DuckDB's own cast is far quicker, but it takes 1_000 and NaN too.
    quick = f"nullif(TRY_CAST(replace({plain}, '_', 'x') AS DOUBLE), 'NaN'::DOUBLE)"
    return f"CASE WHEN {cell} IS NOT NULL THEN coalesce({quick}, {spelt}) END"


def _date(cell: str, formats: list[str], iso: bool = True) -> str:
    """SQL for the microseconds since 1970 of a text, or NULL. `formats` are our own."""
    parts = [
        rf"CASE WHEN regexp_matches({cell}, '^\d{{4}}') THEN TRY_CAST({cell} AS TIMESTAMPTZ) END"
    ]
    parts += [f"try_strptime(replace({cell}, ',', ''), '{x}')::TIMESTAMPTZ" for x in formats]
    return f"epoch_us(coalesce({', '.join(parts[not iso :])}))"


class Cells:
    """Reads whole columns of a `Source`, each by its position, and refuses what does not fit."""

    def __init__(self, source: Source, decimal: str | None) -> None:
        self.source, self._decimal = source, decimal

    def _is_text(self, column: int) -> bool:
        return self.source.types[column] == "varchar"

    def _is_time(self, column: int) -> bool:
        return self.source.types[column].startswith(("date", "time"))

    def _floats(self, expression: str) -> np.ndarray:
        return self.source.array(f"coalesce({expression}, 'NaN'::DOUBLE)")

    def _marks(self, column: int) -> tuple[int, int, int]:
        """How many cells need a decimal point, need a comma, and differ with each."""
        point, comma = (_number(f"c{column}", mark) for mark in ".,")
        return tuple(
            self.source.one(
                "SELECT count(p) FILTER (c IS NULL), count(c) FILTER (p IS NULL), "
                f"count(*) FILTER (p != c) FROM (SELECT {point} AS p, {comma} AS c FROM log "
                f"WHERE c{column} LIKE '%.%' OR c{column} LIKE '%,%' LIMIT 100000)"
            )
        )

    @functools.cached_property
    def _usual_mark(self) -> str | None:
        """The decimal mark of the columns that leave no doubt."""
        counts = [self._marks(x) for x in range(len(self.source.names)) if self._is_text(x)]
        marks = {"." if point > comma else "," for point, comma, _ in counts if point or comma}
        return marks.pop() if len(marks) == 1 else None

    def _mark(self, column: int) -> str:
        if self._decimal:
            return self._decimal
        point, comma, both = self._marks(column)
        if point or comma or not both:
            return "," if comma > point else "."
        if self._usual_mark:
            return self._usual_mark
        # Files with semicolons come from countries where a point may group thousands.
        doubtful = "[.,]" if self.source.delimiter == ";" else ","
        why = ", which may have decimals or thousands. Give from_table decimal='.' or decimal=','."
        found = self.source.array(f"coalesce(regexp_matches(c{column}, '{doubtful}'), false)")
        self.source.refuse(column, found, why)
        return "."

    def _parsed(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Floats with NaN for what is not a number, and which of those are words, not blanks."""
        cell = f"c{column}"
        if self._is_time(column) or self.source.types[column] == "interval":
            return np.full(self.source.count, np.nan), self.source.array(f"{cell} IS NOT NULL")
        if not self._is_text(column):
            return self._floats(f"{cell}::DOUBLE"), np.zeros(self.source.count, bool)
        values = self._floats(_number(cell, self._mark(column)))
        words = np.isnan(values)
        return values, words & ~self.source.array(_blank(cell)) if words.any() else words

    def _finite(self, column: int, values: np.ndarray) -> np.ndarray:
        huge = np.abs(values) > np.finfo(np.float32).max
        self.source.refuse(column, huge, ", which is not a finite float32.")
        return values

    def numbers(self, column: int, flags: bool = False) -> np.ndarray:
        """NaN is a blank. With `flags`, yes and true are 1, and no and false are 0."""
        values, words = self._parsed(column)
        if flags and words.any() and self._is_text(column):
            cell = f"lower(c{column})"
            said = self._floats(
                f"CASE WHEN {cell} IN {_TRUE} THEN 1 WHEN {cell} IN {_FALSE} THEN 0 END"
            )
            values, words = np.where(words, said, values), words & np.isnan(said)
        what = "a number, nor yes or no" if flags else "a number"
        self.source.refuse(column, words, f", which is not {what}. Correct the cell.")
        return self._finite(column, values)

    def numbers_unless_text(self, column: int) -> np.ndarray | None:
        """None for a column of categories. One that is mostly numbers must be nothing else."""
        values, words = self._parsed(column)
        if not words.any():
            return self._finite(column, values)
        numbers = values[~np.isnan(values)]
        kinds = self.source.one(f"SELECT approx_count_distinct(c{column}) FROM log")[0]
        if len(numbers) >= words.sum() or len(np.unique(numbers)) > max(2, kinds / 2):
            self.source.refuse(
                column,
                words,
                ", in a column of numbers. Correct the cell or leave it blank. If these are "
                f"codes, give from_table categories={[self.source.names[column]]}.",
            )
        return None

    def _formats(self, text: str) -> list[list[str]]:
        """For each of the two readers, the first format that fits a text, if any."""
        text = text.replace(",", "")
        tried = (
            f"[{', '.join(f'try_strptime($1, {x!r}) IS NULL' for x in ours)}]" for ours in _DATES
        )
        failures = self.source.one(f"SELECT {', '.join(tried)}", text)
        return [
            [x for x, failed in zip(ours, fails, strict=True) if not failed][:1]
            for ours, fails in zip(_DATES, failures, strict=True)
        ]

    def holds_dates(self, column: int) -> bool:
        """Judged by its first value."""
        if not self._is_text(column):
            return self._is_time(column)
        cell = f"c{column}"
        found = self.source.one(
            f"SELECT {cell}, {_date(cell, [])} FROM log WHERE NOT {_blank(cell)} LIMIT 1"
        )
        if not (found and re.search(r"\d.*[-/. ].*\d\d", found[0])):
            return False
        return found[1] is not None or any(self._formats(found[0]))

    def categories(self, column: int) -> tuple[tuple[str, ...], np.ndarray]:
        """The commonest spelling of each, in sorted order, and codes in which 0 is a blank."""
        source, cell = self.source, self._as_text(column)
        counted = source.all(
            f"SELECT {cell} AS x, count(*) AS n FROM log WHERE x IS NOT NULL GROUP BY x "
            f"ORDER BY n DESC, x LIMIT {20 * MAX_CATEGORIES}"
        )
        spellings = collections.defaultdict(list)
        for text, _ in counted:
            spellings[category_key(text)].append(text)
        keys = sorted(spellings.keys() - {""})
        if len(keys) > MAX_CATEGORIES or len(counted) == 20 * MAX_CATEGORIES:
            raise DataError(
                f"Column {source.names[column]!r} has over {MAX_CATEGORIES:,} different texts, such "
                f"as {counted[0][0]!r:.60}, so it seems to be an id. Leave it out, or group them."
            )
        code_of = {key: code for code, key in enumerate(keys, 1)}
        source.all(
            f"CREATE OR REPLACE TYPE seen AS ENUM (SELECT DISTINCT {cell} FROM log WHERE {cell} IS NOT NULL)"
        )
        texts = source.one("SELECT enum_range(NULL::seen)::VARCHAR[]")[0]
        codes = np.array([0, *(code_of.get(category_key(x), 0) for x in texts)], np.int32)
        places = source.array(f"coalesce(enum_code({cell}::seen)::INTEGER + 1, 0)")
        boolean = {*keys} <= {"false", "true"}
        return tuple(key if boolean else spellings[key][0] for key in keys), codes[places]

    def _as_text(self, column: int) -> str:
        """pandas turns whole numbers into floats when one is missing, so 7.0 is 7."""
        if self.source.types[column] in ("float", "double"):
            return rf"regexp_replace(c{column}::VARCHAR, '\.0$', '')"
        return f"c{column}::VARCHAR"

    def _whole(self, column: int) -> np.ndarray | None:
        """A column of plain whole numbers, exactly."""
        text = self._as_text(column)
        other = f"SELECT 1 FROM log WHERE TRY_CAST({text} AS BIGINT)::VARCHAR IS DISTINCT FROM {text} LIMIT 1"
        return None if self.source.one(other) else self.source.array(f"{text}::BIGINT")

    def ids(self, column: int) -> np.ndarray:
        """A number for each row, which equal ids share, in the order of the ids."""
        source, text = self.source, self._as_text(column)
        blank = f"{text} IS NULL OR lower({text}) IN ('n/a', '#n/a', 'nan', 'null')"
        source.refuse(column, source.array(blank), ", but every row needs an episode.")
        if (whole := self._whole(column)) is not None:
            return whole
        ranked = source.connection.execute(
            f"SELECT rowid AS place, dense_rank() OVER (ORDER BY {text}) AS rank FROM log"
        ).fetchnumpy()
        return np.asarray(ranked["rank"][np.argsort(ranked["place"])])

    def times(self, column: int, time_format: str | None) -> np.ndarray:
        """Numbers, or `datetime64` in UTC."""
        source, cell = self.source, f"c{column}"
        source.refuse(
            column,
            source.array(
                _blank(f"{cell}::VARCHAR") if self._is_text(column) else f"{cell} IS NULL"
            ),
            ", but every row needs a time.",
        )
        if self._is_time(column) or source.types[column] == "interval":
            if time_format:
                raise DataError(
                    f"Column {source.names[column]!r} holds times, not text, so leave out time_format."
                )
            return source.array(f"epoch_us({cell})").view("datetime64[us]")
        if time_format:
            parsed = f"epoch_us(try_strptime({cell}::VARCHAR, $1))"
            found = source.array(f"coalesce({parsed}, {_NAT})", time_format).view("datetime64[us]")
            source.refuse(column, np.isnat(found), f", which does not fit {time_format!r}.")
            return found
        first = source.text(column, 0) or ""
        if self.holds_dates(column) or ":" in first:
            return self._dates(column)
        if (whole := self._whole(column)) is not None:
            return whole
        values, words = self._parsed(column)
        source.refuse(column, words, _NO_DATE)
        return self._finite(column, values)

    def _dates(self, column: int) -> np.ndarray:
        source, cell = self.source, f"c{column}"
        clocks = _CLOCKS if re.match(r"\d\d?:", source.text(column, 0) or "") else []
        readings = []
        for reader in (0, 1):
            formats = list(clocks)
            while True:
                found = source.array(f"coalesce({_date(cell, formats)}, {_NAT})").view(
                    "datetime64[us]"
                )
                unread = np.isnat(found)
                more = (
                    unread.any()
                    and self._formats(source.text(column, int(unread.argmax())) or "")[reader]
                )
                if not more or more[0] in formats:
                    break
                formats += more
            if not unread.any() and all(x in _DATES[1 - reader] + clocks for x in formats):
                return found
            readings.append(found)
        whole = [x for x in readings if not np.isnat(x).any()]
        if not whole:
            source.refuse(column, max(map(np.isnat, readings), key=np.argmax), _NO_DATE)
        if len(whole) == 2 and (np.diff(whole[1][np.argsort(whole[0])]) < np.timedelta64(0)).any():
            source.refuse(
                column,
                whole[0] != whole[1],
                ", which may have the day or the month first, and the order of the rows depends on "
                "it. Give from_table a time_format, such as '%d/%m/%Y' or '%m/%d/%Y'.",
            )
        return whole[0]
