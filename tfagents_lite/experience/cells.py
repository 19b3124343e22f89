"""A table's cells as numbers, categories, flags and times, however people spelt them."""

import functools
import re
import unicodedata

import numpy as np

from tfagents_lite.errors import DataError
from tfagents_lite.experience.sources import Source
from tfagents_lite.spaces.schema import category_key

MAX_CATEGORIES = 1_000
_BLANKS = (
    "('na', 'n/a', '#n/a', '<na>', 'nan', 'nat', 'null', 'none', '\\n', '-', '\u2013', '\u2014')"
)
_TRUE, _FALSE = "('true', 't', 'yes', 'y')", "('false', 'f', 'no', 'n')"
# Spellings of a day, with _ for a space, and which of the readers below know them.
_DAYS = {
    "%Y-%m-%d %Y/%m/%d %Y.%m.%d %b_%d_%Y %B_%d_%Y %Y-%m %Y/%m %b_%Y %B_%Y": (0, 1, 2),
    "%d_%b_%y %d_%b_%Y %d_%B_%Y %d-%b-%y %d-%b-%Y %d/%b/%Y": (0, 1, 2),
    "%d.%m.%y %d.%m.%Y": (0,),
    "%d/%m/%y %d/%m/%Y %d-%m-%y %d-%m-%Y": (0,),
    "%m/%d/%y %m/%d/%Y %m-%d-%y %m-%d-%Y": (1,),
    "%y/%m/%d %y-%m-%d %y.%m.%d": (2,),
}
_CLOCKS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]
_AFTER_DAY = ["", *(f" {clock}{zone}" for clock in _CLOCKS for zone in ("", "%z", " %z", " %Z"))]
# The formats of readers who put the day, the month and the year first.
_DATES = [
    [
        weekday + day.replace("_", " ") + rest
        for weekday in ("", "%a ", "%A ")
        for days, readers in _DAYS.items()
        for day in days.split() * (reader in readers)
        for rest in _AFTER_DAY
    ]
    for reader in range(3)
]
_DECADE = np.timedelta64(3650, "D")
_NAT = "(-9223372036854775807 - 1)"
_NO_DATE = (
    ", which is not a time like the others. Correct the cell, or give from_table a time_format "
    "such as '%d/%m/%Y %H:%M'."
)


def _folded(text: str) -> str:
    """An accent may be one character or two."""
    return category_key(unicodedata.normalize("NFKC", text))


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
    return rf"coalesce({quick}, CASE WHEN regexp_matches({cell}, '\d') THEN {spelt} END)"


def _strptime(cell: str, form: str) -> str:
    """DuckDB's %Y would take the 1 of 1/2/24 for a year."""
    parsed = f"try_strptime(replace({cell}, ',', ''), '{form}')::TIMESTAMPTZ"
    return f"CASE WHEN {parsed} > TIMESTAMPTZ '1000-01-01' THEN {parsed} END"


def _date(cell: str, formats: list[str]) -> str:
    """SQL for the microseconds since 1970 of an ISO date or one in `formats`, or NULL."""
    iso = rf"CASE WHEN regexp_matches({cell}, '^\d{{4}}') THEN TRY_CAST({cell} AS TIMESTAMPTZ) END"
    return f"epoch_us(coalesce({', '.join([iso, *(_strptime(cell, x) for x in formats)])}))"


class Cells:
    """Reads whole columns of a `Source`, each by its position, and refuses what does not fit."""

    def __init__(self, source: Source, decimal: str | None) -> None:
        self.source, self._decimal = source, decimal

    def _is_text(self, column: int) -> bool:
        return self.source.types[column] == "varchar"

    def _is_time(self, column: int) -> bool:
        return self.source.types[column].startswith(("date", "time", "interval"))

    def filled(self, column: int) -> np.ndarray:
        """Which cells have anything in them."""
        return self.source.array(f"c{column} IS NOT NULL")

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
        if self._is_time(column):
            return np.full(self.source.count, np.nan), self.filled(column)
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
        if self._is_text(column) and np.isnan(values).all():
            return None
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

    def _format(self, text: str, reader: int) -> str | None:
        """The first of a reader's formats that fits a text."""
        years = ", ".join(f"year(try_strptime($1, '{x}'))" for x in _DATES[reader])
        (years,) = self.source.one(f"SELECT [{years}]", text.replace(",", ""))
        fits = (x for x, year in zip(_DATES[reader], years, strict=True) if (year or 0) > 1000)
        return next(fits, None)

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
        return found[1] is not None or any(self._format(found[0], x) for x in range(3))

    def categories(self, column: int) -> tuple[tuple[str, ...], np.ndarray]:
        """The commonest spelling of each, in sorted order, and codes in which 0 is a blank."""
        source, cell, most = self.source, self._as_text(column), 20 * MAX_CATEGORIES
        known = f"FROM log WHERE {cell} IS NOT NULL"
        counted = source.all(
            f"SELECT {cell} AS x {known} GROUP BY x ORDER BY count(*) DESC, x LIMIT {most}"
        )
        spelt = {_folded(text): text for (text,) in reversed(counted) if _folded(text)}
        if len(spelt) > MAX_CATEGORIES or len(counted) == most:
            raise DataError(
                f"Column {source.names[column]!r} has over {MAX_CATEGORIES:,} different texts, "
                f"such as {counted[0][0]!r:.60}, so it seems to be an id. Leave it out, or group "
                "its values."
            )
        texts = sorted(spelt if spelt.keys() <= {"false", "true"} else spelt.values(), key=_folded)
        code_of = {_folded(text): code for code, text in enumerate(texts, 1)}
        source.all(f"CREATE OR REPLACE TYPE seen AS ENUM (SELECT DISTINCT {cell} {known})")
        (seen,) = source.one("SELECT enum_range(NULL::seen)::VARCHAR[]")
        codes = np.array([0, *(code_of.get(_folded(x), 0) for x in seen)], np.int32)
        places = source.array(f"coalesce(enum_code({cell}::seen)::INTEGER + 1, 0)")
        return tuple(texts), codes[places]

    def _as_text(self, column: int) -> str:
        """pandas turns whole numbers into floats when one is missing, so 7.0 is 7."""
        if self.source.types[column] in ("float", "double"):
            return rf"regexp_replace(c{column}::VARCHAR, '\.0$', '')"
        return f"c{column}::VARCHAR"

    def _whole(self, column: int) -> np.ndarray | None:
        """A column of plain whole numbers, exactly."""
        text = self._as_text(column)
        same = f"TRY_CAST({text} AS BIGINT)::VARCHAR IS NOT DISTINCT FROM {text}"
        if self.source.one(f"SELECT 1 FROM log WHERE NOT ({same}) LIMIT 1"):
            return None
        return self.source.array(f"{text}::BIGINT")

    def ids(self, column: int) -> np.ndarray:
        """A number for each row, which equal ids share, in the order of the ids."""
        source, text = self.source, self._as_text(column)
        blank = f"{text} IS NULL OR lower({text}) IN ('n/a', '#n/a', 'nan', 'null')"
        source.refuse(column, source.array(blank), ", but every row needs an episode.")
        if (whole := self._whole(column)) is not None:
            return whole
        rank = f"(dense_rank() OVER (ORDER BY {text}))::UINTEGER"
        query = f"SELECT rowid::UINTEGER AS place, {rank} AS rank FROM log"
        ranked = source.connection.execute(query).fetchnumpy()
        ranks = np.zeros(ranked["place"].max() + 1, np.uint32)
        ranks[ranked["place"]] = ranked["rank"]
        return np.asarray(ranks[ranks > 0])  # Empty rows have left gaps.

    def times(self, column: int, time_format: str | None) -> np.ndarray:
        """Numbers, or `datetime64` in UTC."""
        source, cell = self.source, f"c{column}"
        blank = _blank(cell) if self._is_text(column) else f"{cell} IS NULL"
        source.refuse(column, source.array(blank), ", but every row needs a time.")
        if self._is_time(column):
            if time_format:
                name = source.names[column]
                raise DataError(f"Column {name!r} holds times, not text. Leave out time_format.")
            return source.array(f"epoch_us({cell})").view("datetime64[us]")
        if time_format:
            found = self._instants(f"epoch_us(try_strptime({cell}::VARCHAR, $1))", time_format)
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

    def _instants(self, expression: str, *values: str) -> np.ndarray:
        found = self.source.array(f"coalesce({expression}, {_NAT})", *values)
        return found.view("datetime64[us]")

    def _reading(self, column: int, reader: int) -> tuple[np.ndarray, bool]:
        """The dates as one reader takes them, and whether the others would agree."""
        source = self.source
        formats = list(_CLOCKS) if re.match(r"\d\d?:", source.text(column, 0) or "") else []
        while (unread := np.isnat(found := self._instants(_date(f"c{column}", formats)))).any():
            more = self._format(source.text(column, int(unread.argmax())) or "", reader)
            if more is None or more in formats:
                return found, False
            formats.append(more)
        return found, all({*formats} <= {*known, *_CLOCKS} for known in _DATES)

    def _dates(self, column: int) -> np.ndarray:
        source, (found, agreed) = self.source, self._reading(column, 0)
        if agreed:
            return found
        readings = [found, *(self._reading(column, reader)[0] for reader in (1, 2))]
        whole = [x for x in readings if not np.isnat(x).any()]
        if not whole:
            source.refuse(column, max(map(np.isnat, readings), key=np.argmax), _NO_DATE)
        # Days taken for years of two digits spread a log over decades.
        longest = max(_DECADE, 3 * min(map(np.ptp, whole)))
        chosen, *others = (x for x in whole if np.ptp(x) <= longest)
        for other in others:
            if (np.diff(other[np.argsort(chosen)]) < np.timedelta64(0)).any():
                source.refuse(
                    column,
                    chosen != other,
                    ", which may have the day, the month or the year first, and the order of the "
                    "rows depends on it. Give from_table a time_format, such as '%d/%m/%Y'.",
                )
        return chosen
