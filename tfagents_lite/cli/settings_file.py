"""Settings as people type them: one `NAME=VALUE`, or a file of them.

A value that is not TOML is text, for the type of its setting to read.
"""

import json
import re
import shlex
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from tfagents_lite.cli.tables import COLUMN_KEYS
from tfagents_lite.envs.secrets import SECRET, TEXT, Unsaved, is_secret
from tfagents_lite.errors import FormatError, NotFoundError, SettingsError
from tfagents_lite.values import DottedNumber, parse_number, read_float

SETTINGS = "settings.toml"
# The settings that the run last trained with. `resume` compares them to find edits.
APPLIED = ".applied.toml"
MAX_DEPTH = 16
# The settings that hold the env's own values, of which `--set` can change one.
TABLES = ("env_kwargs", "reset_options")
# A quote that is never closed takes the rest of its line, which keeps the search linear.
QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*'|#.*""")
# TOML has no null, so a record spells one of env_kwargs that is None this way.
NONE = {"$none": True}
_GAPS = {repr(gap): gap for gap in (SECRET, TEXT)}
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
_THOUSANDS = re.compile(r"\d{1,3}(?:\.\d{3})+")
# A version, an address or a date, which is no number.
_SEVERAL_PARTS = re.compile(r"\d+(?:[-./]\d+){2,}")
_WORDS = {
    **dict.fromkeys(("yes", "y", "on"), "true for the flag"),
    **dict.fromkeys(("no", "n", "off"), "false for the flag"),
    **dict.fromkeys(("none", "null", "nil"), "null for Python's None"),
    **dict.fromkeys(("inf", "+inf", "infinity"), "inf for the number"),
    **dict.fromkeys(("-inf", "-infinity"), "-inf for the number"),
    "nan": "nan for the number",
}
FORMAT_VERSION = 3
MAX_BYTES = 64 * 1024
MAX_LINES = 500
_KEY = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
_NAME = rf"(?!\d){_KEY}(?:(?:\.|[^\S\n])++{_KEY})*+"
_LONG_TEXT = "|".join(f"{quotes}(?s:.*?){quotes}" for quotes in ('"""', "'''"))
# A table's header, or a name and its value. Text of several lines is matched whole, to skip it.
_STATEMENT = re.compile(
    rf"^[^\S\n]*+(?:{_LONG_TEXT}|\[(?P<table>{_NAME})\]"
    rf"|(?P<name>{_NAME})[^\S\n]*+[=:][^\S\n]*+(?P<value>{_LONG_TEXT}|.*))",
    re.MULTILINE,
)


class Patch(dict[str, Any]):
    """Some keys of a table, from `TABLE.KEY=VALUE`, as against the whole of it."""


def run_of(source: str) -> Path | None:
    """The run that `source` is, or is an export or a checkpoint of."""
    path = Path(source)
    return next((x for x in (path, *path.parents[:2]) if (x / APPLIED).is_file()), None)


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def require_shallow(text: str, where: str) -> None:
    depth = 0
    for number, line in enumerate(text.split("\n"), 1):
        bare = QUOTED.sub("", line)
        deepest = depth + bare.split("=")[0].count(".") * (
            "=" in bare or (bare.lstrip()[:1] == "[" and not depth)
        )
        for character in bare:
            depth += (character in "[{") - (character in "]}")
            deepest = max(deepest, depth)
        if deepest > MAX_DEPTH:
            raise SettingsError(f"{where}, line {number}: nested more than {MAX_DEPTH} deep.")


def toml_value(text: str) -> Any:
    """The value that `text` spells in TOML, or None."""
    try:
        return tomllib.loads(f"value = {text}", parse_float=read_float)["value"]
    except (ValueError, RecursionError):
        return None


def to_toml_values(value: Any) -> Any:
    """`value` with something that TOML can hold for each None, and each value left out."""
    if isinstance(value, dict):
        return {key: to_toml_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(to_toml_values, value))
    return NONE if value is None else repr(value) if isinstance(value, Unsaved) else value


def from_toml_values(value: Any) -> Any:
    if isinstance(value, dict):
        return (
            None if value == NONE else {key: from_toml_values(item) for key, item in value.items()}
        )
    if isinstance(value, list):
        return list(map(from_toml_values, value))
    return _GAPS.get(value, value) if isinstance(value, str) else value


def toml_text(value: Any) -> str:
    """`value` in TOML, on one line."""
    value = to_toml_values(value)
    if isinstance(value, dict):
        pairs = (tomli_w.dumps({key: 0})[:-2] + toml_text(item) for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml_text, value)) + "]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip("\n")


def parse_value(text: str) -> Any:
    """A TOML or JSON value, or else the text itself, for the setting's own type to read."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    require_shallow(f"value = {text}", "A value")
    if "\n" in text:
        return text
    # An argument has no comments, so TOML must not take the end of 3#2.csv for one.
    comment = any(part.startswith("#") for part in QUOTED.findall(text))
    if not comment and (value := toml_value(text)) is not None:
        return value
    try:
        return json.loads(text, parse_float=read_float)
    except (ValueError, RecursionError):
        return text.strip(_CURLY_QUOTES)


def _other_meaning(text: str) -> str | None:
    """How to write what unquoted text may have been meant as."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return f"{parse_number(text)!r} for the number"
    except ValueError:
        numeric = re.fullmatch(r"(?=.*\d)[-+\d.,;_'/% ]+(?:[eE][-+]?\d+)?[kKmM]?", text)
        if numeric and (_THOUSANDS.fullmatch(text) or not _SEVERAL_PARTS.fullmatch(text)):
            return "a number as 9.8 or 9800, a list as [9, 8]"
    return 'a list as [1, 2] or ["a", "b"]' if "," in text or text[:1] in tuple("[({") else None


def holds_secret(name: str, text: str) -> bool:
    return is_secret(name, text) or is_secret("", re.sub(r":(?!//)", "=", text))


def excerpt(text: str, length: int) -> str:
    """The start of what the user typed, for a message. Of a secret, only its name is left."""
    if holds_secret("", text):
        return re.split("[=:]", text)[0][:length] + "..."
    return text[:length]


def env_value(value: Any, where: str, typed: str = "", name: str = "") -> Any:
    """One of the env's own values, which have no type to be read by. It must mean one thing."""
    if isinstance(value, dict):
        return {key: env_value(item, where) for key, item in value.items()}
    if isinstance(value, list):
        return [env_value(item, where) for item in value]
    if isinstance(value, DottedNumber):
        if repr(value).endswith("0"):
            raise SettingsError(
                f"{where}: the dot in {value!r} could mark decimals or thousands. "
                f"Write {float(value)} or {round(value * 1000)}."
            )
        return float(value)
    if value and value == typed.strip() and (other := _other_meaning(value[:80])):
        if value.lower() not in _WORDS and holds_secret(name, value):
            raise SettingsError(f"{where}: this could be more than text. Put it in double quotes.")
        shown = json.dumps(value[:80], ensure_ascii=False)
        in_shell = f" (in a shell, {shlex.quote(shown)})" if where.startswith("--") else ""
        raise SettingsError(
            f"{where}: {value[:80]} could mean two things. "
            f"Write {other}, or {shown} for the text{in_shell}."
        )
    return value


def parse_assignments(assignments: Sequence[str], flag: str = "--set") -> dict[str, Any]:
    """`NAME=VALUE` arguments. `env_kwargs.NAME=VALUE` sets one of the env's."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        head, dot, inner = name.strip().partition(".")
        head = plain_name(head)
        if not equals or not head:
            raise SettingsError(f"{flag} {excerpt(assignment, 200)}: expected NAME=VALUE.")
        table, key = (values.setdefault(head, Patch()), inner) if dot else (values, head)
        if not isinstance(table, dict) or key in table:
            raise SettingsError(f"{flag} {name.strip()} is given twice.")
        table[key] = parse_value(text)
        if head in TABLES:
            where, typed = f"{flag} {name.strip()}", text if dot else ""
            table[key] = from_toml_values(env_value(table[key], where, typed, key))
            if not dot and isinstance(table[key], str) and holds_secret("", text):
                raise SettingsError(f'{where}: expected a table, such as {{name = "text"}}.')
    return values


# Where any text is a valid value, so that a # may belong to it.
_FREE_TEXT = (*TABLES, "env", "data", "info_keys", *COLUMN_KEYS)


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise NotFoundError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    if len(text) > MAX_BYTES or len(re.findall(r"(?m)^[ \t]*+[^#\s]", text)) > MAX_LINES:
        raise SettingsError(
            f"{path} is over {MAX_BYTES // 1024} KiB or {MAX_LINES} lines, too large for settings."
        )
    require_shallow(text, str(path))
    return text + "\n"


class SettingsFile:
    """A settings file: its `values`, in one flat table, and the line on which each is set."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[str, int] = {}
        self._table: list[str] = []
        text = _read_text(path)
        try:
            tables = tomllib.loads(_STATEMENT.sub(self._as_toml, text), parse_float=read_float)
        except SettingsError:
            raise
        except ValueError as error:
            cause = re.sub("Cannot (overwrite|declare).*(?= .at)", "this is set twice", str(error))
            found = re.fullmatch(r"(.*) \(at line (\d+).*", cause)
            line, cause = (f", line {found[2]}", found[1]) if found else ("", cause)
            raise SettingsError(f"{path}{line}: {cause.lower()[:100]}.") from None
        self.values: dict[str, Any] = {}
        for key, value in tables.items():
            nested = plain_name(key) == "settings" and isinstance(value, dict)
            for name, item in value.items() if nested else [(key, value)]:
                self._take(plain_name(name), item)
        self.values.pop("versions", None)
        self.is_record = "format_version" in self.values
        version = self.values.pop("format_version", FORMAT_VERSION)
        if str(version).removesuffix(".0") not in map(str, range(1, FORMAT_VERSION + 1)):
            raise FormatError(
                f"{self.where('format_version')}: the format is {version!r}, and this release "
                f"reads up to {FORMAT_VERSION}. If the file is newer, upgrade tfagents_lite."
            )
        self.version = int(float(version))

    def _as_toml(self, match: re.Match[str]) -> str:
        """Note a statement's line, and rewrite one such as `Batch size: 1k` as TOML."""
        name = re.sub(r"(?<=\w)\s+(?=\w)", "_", match["table"] or match["name"] or "")
        keys = [key.strip("\"' ") for key in name.split(".")]
        if match["table"]:
            self._table, keys = keys, []
        path = self._table + keys
        setting, key, *_ = [*path[plain_name(path[0]) == "settings" :], "", ""]
        setting, line = plain_name(setting), match.string.count("\n", 0, match.start()) + 1
        self._lines[setting] = self._lines[f"{setting}.{key}"] = line
        if not match["name"]:
            return match[0]
        typed = match["value"].strip()
        goes_on = typed[:1] in ("", '"', "'", "{") or typed.count("[") > typed.count("]")
        if goes_on or toml_value(typed) is not None:
            return f"{name} = {typed}"
        text, sign, comment = typed.partition("#")
        value, where = parse_value(text), f"{self.path}, line {line}"
        free_text = sign and setting in _FREE_TEXT and isinstance(value, str)
        if free_text and (comment[:1].isdigit() or not text[-1:].isspace()):
            raise SettingsError(
                f"{where}: the # could start a comment or belong to the value; "
                "put the value in quotes."
            )
        if setting in TABLES and key:
            value = env_value(value, where, text, key)
        return f"{name} = {toml_text(value)}"

    def _take(self, name: str, value: Any) -> None:
        if name in self.values:
            raise SettingsError(f"{self.where(name)}: {name} is set twice.")
        if name in TABLES and isinstance(value, dict):
            value = {key: env_value(x, self.where(f"{name}.{key}")) for key, x in value.items()}
        self.values[name] = from_toml_values(value)

    def where(self, name: str) -> str:
        line = self._lines.get(name) or self._lines.get(name.partition(".")[0])
        return f"{self.path}, line {line}" if line else str(self.path)
