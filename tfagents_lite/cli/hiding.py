"""Keeping secrets out of the command line's files, and a user's text out of what it shows."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from tfagents_lite.cli.names import names_code
from tfagents_lite.cli.settings_file import TABLES, from_toml_values, toml_text
from tfagents_lite.envs.secrets import (
    SECRET,
    Unsaved,
    fill_in,
    gaps,
    is_secret,
    redacted,
    without_secrets,
)
from tfagents_lite.envs.wrappers import checked_wrappers
from tfagents_lite.errors import Error, SettingsError

# Anything shorter would be found all over a message.
_SHORTEST_SECRET = 4


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as a file may hold them."""
    kept = {name: without_secrets(value, name) for name, value in settings.items()}
    if kept.get("wrappers") is SECRET:
        kept["wrappers"] = list(map(without_secrets, checked_wrappers(settings["wrappers"])))
    return kept


def showable(name: str, value: Any, env: str) -> Any:
    """A setting of a run on `env`, as it may be printed or logged."""
    from tfagents_lite.envs.maker import canonical_id

    env_id = None
    with contextlib.suppress(Error):
        env_id = None if names_code(env) else canonical_id(env)
    return redacted(name, value, env_id)


def _wrappers(given: Any) -> list[dict[str, Any]]:
    return [from_toml_values(dict(wrapper)) for wrapper in checked_wrappers(given)]


def _wrapper_flag(wrapper: Mapping[str, Any]) -> str:
    arguments = toml_text({key: value for key, value in wrapper.items() if key != "wrapper"})
    return f"--wrapper={wrapper['wrapper']}" + (f"({arguments[1:-1]})" if len(wrapper) > 1 else "")


def _secret_parts(table: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are secrets, or stand in for one, with the dicts that lead to them."""
    parts = {}
    for key, value in table.items():
        if value is SECRET or without_secrets(value, key) is SECRET:
            parts[key] = value
        elif isinstance(value, dict) and (inner := _secret_parts(value)):
            parts[key] = inner
    return parts


def unrecorded_flags(settings: Mapping[str, Any], shown: bool) -> list[str]:
    """The arguments that add what a record cannot: secrets, and the user's own wrappers.

    Those to be `shown` have `<secret>` and `<text>` in place of such values.
    """
    flags = []
    for name in (name for name in TABLES if isinstance(settings.get(name), dict)):
        for key, value in _secret_parts(settings[name]).items():
            text = toml_text(without_secrets(value, key) if shown else value)
            flags.append(f"--set={name}.{key}={text}")
    wrappers = _wrappers(settings.get("wrappers"))
    if any(":" in x["wrapper"] or _secret_parts(x) for x in wrappers):
        flags += map(_wrapper_flag, redacted("wrappers", wrappers, None) if shown else wrappers)
    return flags


def _filled(given: Any, recorded: Any) -> Any:
    if isinstance(given, dict) and isinstance(recorded, dict):
        return {key: _filled(x, recorded.get(key, x)) for key, x in given.items()}
    return recorded if isinstance(given, Unsaved) else given


def filled_table(given: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `recorded`. A dict with a secret in it is added to, and any other replaced."""
    replaced = {key: without_secrets(x, key) for key, x in recorded.items() if key in given}
    return {**recorded, **fill_in(replaced, given)}


def filled_wrappers(given: Any, recorded: Any) -> Any:
    """The `given` wrappers, with the recorded value for each `<text>` of a printed command."""
    wrappers = _wrappers(given)
    if wrappers == checked_wrappers(given):
        return given
    for index, old in enumerate(checked_wrappers(recorded)[: len(wrappers)]):
        if old["wrapper"] == wrappers[index]["wrapper"]:
            wrappers[index] = _filled(wrappers[index], old)
    return wrappers


def require_given(settings: Mapping[str, Any]) -> None:
    """Ask by name for the values that a record leaves out."""
    tables = {name: settings[name] for name in TABLES if isinstance(settings.get(name), dict)}
    wrappers = _wrappers(settings.get("wrappers"))
    missing = [".".join(map(str, path)) for path in gaps(tables)]
    missing += [f"{x['wrapper']}'s {'.'.join(path)}" for x in wrappers for path in gaps(x)]
    if missing:
        raise SettingsError(
            f"No file holds a secret, so give {', '.join(missing)} again, by filling in: "
            + shlex.join(unrecorded_flags(settings, shown=True))
        )


def _secrets(value: Any, name: str = "", inside: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets(item, key, inside or is_secret(name, value))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, name, inside)
    elif inside or is_secret(name, value):
        yield str(value)


def scrubbed(text: str, settings: Mapping[str, Any]) -> str:
    """`text`, such as an env's error, without the secrets among these settings."""
    for secret in sorted(_secrets(dict(settings)), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, repr(SECRET))
    return text
