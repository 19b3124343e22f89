"""Settings files, read as people type them."""

import codecs
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfagents_lite.cli.assignments import (
    QUOTED,
    TABLES,
    env_value,
    excerpt,
    parse_value,
    plain_name,
    require_shallow,
    toml_value,
    unspelled,
)
from tfagents_lite.errors import FormatError, NotFoundError, SettingsError
from tfagents_lite.values import read_float

FORMAT_VERSION = 3
_VERSIONS = {str(number): number for number in range(1, FORMAT_VERSION + 1)}
MAX_BYTES = 64 * 1024
MAX_LINES = 500
_ASSIGNMENT = re.compile(r"""([\w."' -]++)\s*+[=:](.*)""")
_HEADER = re.compile(r"""\[([\w."' -]++)\]\s*+(?:#.*)?""")
# Where any text is a valid value, so that a # may belong to it.
_FREE_TEXT = (*TABLES, "env", "data", "info_keys")


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise NotFoundError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise SettingsError(
            f"{path} is over {MAX_BYTES // 1024} KiB, too large for a settings file."
        )
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise SettingsError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    return (
        text.replace("\r\n", "\n")
        .replace("\r", "\n")
        .replace("\N{NO-BREAK SPACE}", " ")
        .rstrip("\x1a")
    )


def _load(lines: Sequence[str]) -> dict[str, Any]:
    return tomllib.loads("\n".join(lines) + "\n", parse_float=read_float)


def _fault(error: tomllib.TOMLDecodeError, lines: int) -> tuple[str, int]:
    """The cause, and the number of its line."""
    cause, _, place = str(error).rpartition(" (at ")
    number = int(re.findall(r"\d+", place)[0]) if "line" in place else lines
    return "this is set twice" if "overwrite" in cause else cause.lower(), min(number, lines)


def _line_numbers(lines: Sequence[str]) -> dict[str, int]:
    """The last line that sets each name, and each `env_kwargs.NAME`."""
    numbers: dict[str, int] = {}
    table: list[str] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if match := _HEADER.fullmatch(line) or _ASSIGNMENT.match(line):
            keys = [key.strip("\"' ")[:200] for key in match[1].split(".")[:3]]
            if match.re is _HEADER:
                table, keys = keys, []
            path = table + keys
            if path := path[plain_name(path[0]) == "settings" :]:
                name = plain_name(path[0])
                numbers[name] = numbers[".".join([name, *path[1:2]])] = number
    return numbers


class Config:
    """A settings file: its values, in one flat table, and the line on which each is set."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = _decode(path)
        self._lines = text.split("\n")
        if sum(bool(QUOTED.sub("", line).strip()) for line in self._lines) > MAX_LINES:
            raise SettingsError(f"{path} has over {MAX_LINES} lines, too many for a settings file.")
        require_shallow(text, str(path))
        self._numbers = _line_numbers(self._lines)
        # By the string that stands in for it: the line and the text of each value without quotes.
        self._unquoted: dict[str, tuple[int, str]] = {}
        self.values: dict[str, Any] = {}
        self._take(self._parse(), top=True)
        self.values = {name: unspelled(self._read(x, name)) for name, x in self.values.items()}
        for number, _ in self._unquoted.values():
            raise self._refusal(number, "this is not valid TOML")
        self.values.pop("versions", None)
        self.is_record = "format_version" in self.values
        version = self.values.pop("format_version", FORMAT_VERSION)
        self.version = _VERSIONS.get(str(version).strip().removesuffix(".0"), 0)
        if not self.version:
            raise FormatError(
                f"{self.where('format_version')}: the format is {version!r}, and this release "
                f"reads up to {FORMAT_VERSION}. If the file is newer, upgrade tfagents_lite."
            )

    def _refusal(self, number: int, cause: str) -> SettingsError:
        shown = excerpt(self._lines[number - 1].strip(), 60)
        return SettingsError(f"{self.path}, line {number}: {cause}: {shown}")

    def _mend(self, number: int) -> str:
        """Rewrite a line such as `steps = 50k` or `Batch size: 64` as TOML."""
        line = self._lines[number - 1]
        match = _ASSIGNMENT.fullmatch(line.strip())
        if match is None:
            return line
        name, text = re.sub(r"(?<=\w) +(?=\w)", "_", match[1]), match[2].strip()
        opens = text[:1] in ("", '"', "'", "{") or (text[0] == "[" and "]" not in text)
        if opens or toml_value(text) is not None:
            return f"{name} = {text}"
        self._unquoted[f"\0{number}"] = number, text
        return f'{name} = "\\u0000{number}"'

    def _parse(self) -> dict[str, Any]:
        lines, mended = list(self._lines), 0
        try:
            # Each try starts at the line last mended, so that the file is not read over and over.
            while True:
                start = max(mended - 1, 0)
                try:
                    _load(lines[start:])
                    break
                except tomllib.TOMLDecodeError as error:
                    number = start + _fault(error, len(lines) - start)[1]
                if number == mended:
                    break
                lines[number - 1], mended = self._mend(number), number
            return _load(lines)
        except tomllib.TOMLDecodeError as error:
            cause, number = _fault(error, len(lines))
            raise self._refusal(number, cause[:100]) from None
        except (ValueError, RecursionError):
            raise SettingsError(f"{self.path} has a value that is too long or too deep.") from None

    def _read(self, value: Any, name: str, key: str = "") -> Any:
        """Put back the values that had no quotes, now that it is known what each is for."""
        for_env = name in TABLES and bool(key)
        if isinstance(value, dict):
            return {k: self._read(item, name, key or k) for k, item in value.items()}
        if isinstance(value, list):
            return [self._read(item, name, key) for item in value]
        if not (isinstance(value, str) and value in self._unquoted):
            return env_value(value, self.where(f"{name}.{key}")) if for_env else value
        number, whole = self._unquoted.pop(value)
        where = f"{self.path}, line {number}"
        text, sign, comment = whole.partition("#")
        value = parse_value(text)
        free = sign and name in _FREE_TEXT and isinstance(value, str)
        if free and (comment[:1].isdigit() or not text[-1:].isspace()):
            raise self._refusal(
                number,
                "the # could start a comment or belong to the value; put the value in quotes",
            )
        return env_value(value, where, text, key) if for_env else value

    def _take(self, table: Mapping[str, Any], top: bool) -> None:
        for key, value in table.items():
            name = plain_name(key)
            if top and name == "settings" and isinstance(value, dict):
                self._take(value, top=False)
            elif name in self.values:
                raise SettingsError(f"{self.where(name)}: {name} is set twice.")
            else:
                self.values[name] = value

    def where(self, name: str) -> str:
        number = self._numbers.get(name) or self._numbers.get(name.partition(".")[0])
        return f"{self.path}, line {number}" if number else str(self.path)
