"""Settings files and `--set` arguments, read as people type them."""

import codecs
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfagents_lite.errors import FormatError, NotFoundError, SettingsError

FORMAT_VERSION = 1
MAX_BYTES = 64 * 1024
MAX_LINES = 500
MAX_DEPTH = 16
_ASSIGNMENT = re.compile(r"""\s*([\w."'-][\w."' -]*?)\s*[=:]\s*(.*?)\s*""")
_QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'|#.*""")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _require_shallow(text: str, where: str) -> None:
    depth = 0
    for number, line in enumerate(text.split("\n"), 1):
        bare = _QUOTED.sub("", line)
        deepest = depth + bare.split("=")[0].count(".") * (
            "=" in bare or (bare.lstrip()[:1] == "[" and not depth)
        )
        for character in bare:
            depth += (character in "[{") - (character in "]}")
            deepest = max(deepest, depth)
        if deepest > MAX_DEPTH:
            raise SettingsError(f"{where}, line {number}: nested more than {MAX_DEPTH} deep.")


def parse_value(text: str) -> Any:
    """A TOML or JSON value, or else the text itself, for the setting's own type to read."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    _require_shallow(f"value = {text}", text[:40])
    for parse in (lambda: tomllib.loads(f"value = {text}")["value"], lambda: json.loads(text)):
        try:
            return parse() if "\n" not in text else text
        except ValueError:
            continue
    return text.strip(_CURLY_QUOTES)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """`NAME=VALUE` arguments. `env_kwargs.NAME=VALUE` sets one of the env's."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        head, dot, inner = name.strip().partition(".")
        head = plain_name(head)
        if not equals or not head:
            raise SettingsError(f"--set {assignment}: expected NAME=VALUE.")
        table, key = (values.setdefault(head, {}), inner) if dot else (values, head)
        if not isinstance(table, dict) or key in table:
            raise SettingsError(f"--set {name.strip()} is given twice.")
        table[key] = parse_value(text)
    return values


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


def _mend(line: str) -> str:
    """Rewrite a line such as `steps = 50k` or `Batch size: 64` as the TOML that it means."""
    match = _ASSIGNMENT.fullmatch(line)
    if match is None:
        return line
    name, text = re.sub(r"(?<=\w) +(?=\w)", "_", match[1]), match[2]
    if text[:1] in ("", '"', "'", "{") or (text[0] == "[" and "]" not in text):
        return f"{name} = {text}"
    value = parse_value(text.split("#")[0])
    return f"{name} = {json.dumps(value, ensure_ascii=False, default=str)}"


class Config:
    """A settings file: its values, in one flat table, and the line on which each is set."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = _decode(path)
        self._lines = text.split("\n")
        if sum(bool(_QUOTED.sub("", line).strip()) for line in self._lines) > MAX_LINES:
            raise SettingsError(f"{path} has over {MAX_LINES} lines, too many for a settings file.")
        _require_shallow(text, str(path))
        self.values: dict[str, Any] = {}
        self._take(self._parse(), top=True)
        self.values.pop("versions", None)
        self.is_record = "format_version" in self.values
        version = self.values.pop("format_version", FORMAT_VERSION)
        if str(version).strip() not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
            raise FormatError(
                f"{self.where('format_version')}: the format is {version!r}, and this release "
                f"reads up to {FORMAT_VERSION}. If the file is newer, upgrade tfagents_lite."
            )

    def _parse(self) -> dict[str, Any]:
        lines, mended = list(self._lines), set()
        while True:
            try:
                return tomllib.loads("\n".join(lines) + "\n")
            except tomllib.TOMLDecodeError as error:
                cause, _, place = str(error).rpartition(" (at ")
                number = int(re.findall(r"\d+", place)[0]) if "line" in place else len(lines)
                number = min(number, len(lines))
                if number in mended:
                    cause = "this is set twice" if "overwrite" in cause else cause.lower()
                    shown = self._lines[number - 1].strip()[:60]
                    raise SettingsError(f"{self.path}, line {number}: {cause}: {shown}") from None
                mended.add(number)
                lines[number - 1] = _mend(lines[number - 1])
            except (ValueError, RecursionError):
                raise SettingsError(
                    f"{self.path} has a value that is too long or too deep."
                ) from None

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
        for number, line in reversed(list(enumerate(self._lines, 1))):
            words = re.split(r"[=:.\]]", line.strip().lstrip("["))[0]
            if plain_name(words.strip("\"' ")) == name:
                return f"{self.path}, line {number}"
        return str(self.path)
