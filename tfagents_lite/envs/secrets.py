"""Keeping a user's secrets out of every file, and their other text out of what gets shared.

A value that is left out leaves a gap, an `Unsaved`, which the user fills in when they load.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from tfagents_lite.errors import SettingsError

# The modules of the simulators that are known to hold no secrets and to have no effects.
SIMULATORS = ("gymnasium.envs.", "ale_py.")

# The key under which an `Unsaved` stands for all the kwargs.
ALL = "*"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These are matched against a name's words, joined by underscores.
_PASSWORD = re.compile(r"(password|passwd|passphrase|passcode)s?(_|$)|(^|_)pwd$|_pass$")
_CREDENTIAL = re.compile(
    r"secrets?(_|$)|token(_|$)|(^|_)(key|credentials?|authorization|cookies?|jwt)(_|$)|(^|_)auth$"
    r"|(api|app|access|auth|private|secret|license|refresh)_?(key|token)s?(_|$)"
)
# Keys of dicts and tables, tokens of text, and facts about a secret such as where it is kept.
_HARMLESS = re.compile(
    r"^(obs|observation|action|reward|goal|state|mask|info|stats|render|image|pixels?|sort|index"
    r"|dict|column|time|date|target|label|group|primary|foreign|cache|public)_key$"
    r"|^(bos|eos|pad|unk|sep|mask|start|stop|end)_token$"
    r"|_(file|filename|path|dir|name|type|kind|mode|format|column|field|colou?r|var|url)$"
)
_URL_PASSWORD = re.compile(r"://[^/\s:]*+:(?!\d++/)[^\s@]{1,512}+@")
_AUTH_HEADER = re.compile(r"\bBearer \S|-----BEGIN [A-Z ]*PRIVATE KEY")
# As in a URL's query, a connection string, a command line or JSON.
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]++)(?:\s*+=|[\"']\s*+:)\s*+[^\s&;]")
_SEQUENCES = (list, tuple, set, frozenset)


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands in for a value that was not stored."""

    reason: str

    def __repr__(self) -> str:
        return {SECRET: "<secret>", TEXT: "<text>"}.get(self, "<custom>")


SECRET = Unsaved("it is a secret")
TEXT = Unsaved("an export holds no text of your own")


def gaps(arguments: Mapping[Any, Any]) -> dict[tuple[Any, ...], Unsaved]:
    """Each gap, by the keys that lead to it through nested dicts."""
    found: dict[tuple[Any, ...], Unsaved] = {}
    for key, value in arguments.items():
        if isinstance(value, Unsaved):
            found[key,] = value
        elif isinstance(value, dict):
            found |= {(key, *path): gap for path, gap in gaps(value).items()}
    return found


def _example(arguments: Mapping[Any, Any]) -> str:
    """The gaps alone, as a dict to type."""
    keys = dict.fromkeys(path[0] for path in gaps(arguments))
    inner = {k: _example(arguments[k]) if isinstance(arguments[k], dict) else "..." for k in keys}
    return "{" + ", ".join(f"{key!r}: {text}" for key, text in inner.items()) + "}"


def describe_gaps(arguments: Mapping[Any, Any]) -> str:
    names = {".".join(map(str, path)): gap for path, gap in gaps(arguments).items()}
    return ", ".join(f"{name!r} ({gap.reason})" for name, gap in names.items())


def require_saved(arguments: Mapping[str, Any], setting: str = "env_kwargs") -> None:
    """Refuse to make an env from arguments with gaps, since that would be another task."""
    if isinstance(lost := arguments.get(ALL), Unsaved):
        raise SettingsError(
            f"Training's {setting} could not be stored ({lost.reason}). Pass all {setting} again."
        )
    if causes := describe_gaps(arguments):
        raise SettingsError(
            f"Of training's {setting}, {causes} could not be stored. "
            f"Pass {setting} again, as in {setting}={_example(arguments)}."
        )


def fill_in(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with the arguments that a user has passed again. A dict with gaps is merged."""
    filled = {key: value for key, value in stored.items() if key != ALL}
    for key, value in given.items():
        old = filled.get(key)
        merge = isinstance(old, dict) and isinstance(value, dict) and gaps(old)
        filled[key] = fill_in(filled[key], value) if merge else value
    return filled


def only_fills_gaps(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether `given` holds some of the values that `stored` lacks, and nothing else."""
    return bool(given) and all(
        isinstance(old := stored.get(key), Unsaved)
        or (isinstance(old, dict) and isinstance(value, dict) and only_fills_gaps(old, value))
        for key, value in given.items()
    )


def _words(name: Any) -> str:
    return "_".join(_WORD.findall(str(name))).lower()


def _names_secret(name: Any) -> bool:
    words = _words(name)
    named = _PASSWORD.search(words) or _CREDENTIAL.search(words)
    return bool(named) and not _HARMLESS.search(words)


def _holds(value: Any, test: Callable[[Any], bool]) -> bool:
    if isinstance(value, (Mapping, *_SEQUENCES)):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds(item, test) for item in items)
    return test(value)


def is_secret(name: Any, value: Any) -> bool:
    """Whether a value is text under a secret's name, or text such as a URL with a password.

    A list is secret as a whole if anything in it is. A dict's entries have names of their own.
    """
    if _names_secret(name):
        if _holds(value, lambda x: isinstance(x, str | bytes) and len(x) > 0):
            return True
        if type(value) is int and _words(name).endswith(("password", "passcode", "api_key")):
            return True
    if isinstance(value, _SEQUENCES):
        items = (item for item in value if not isinstance(item, int | float))
        return any(without_secrets(item) is not item for item in items)
    if isinstance(value, bytes | os.PathLike):
        value = os.fsdecode(value) if isinstance(value, os.PathLike) else value.decode("latin-1")
    return isinstance(value, str) and bool(
        _URL_PASSWORD.search(value)
        or _AUTH_HEADER.search(value)
        or any(map(_names_secret, _ASSIGNMENT.findall(value)))
    )


def _is_text(name: Any, value: Any) -> bool:
    if isinstance(value, dict) or name == "render_mode":
        return False
    return _holds(value, lambda x: isinstance(x, str | bytes | os.PathLike))


def _replace(name: Any, value: Any, test: Callable[[Any, Any], bool], gap: Unsaved) -> Any:
    if test(name, value):
        return gap
    if not isinstance(value, dict):
        return value
    if any(is_secret("", key) for key in value):
        return SECRET
    entries = {key: _replace(key, item, test, gap) for key, item in value.items()}
    return value if all(entries[key] is value[key] for key in value) else entries


def without_secrets(value: Any, name: str = "") -> Any:
    """`value` as a file may hold it: with `SECRET` for each secret, at any depth."""
    return _replace(name, value, is_secret, SECRET)


def without_text(value: Any, name: str = "") -> Any:
    """`value` as it may be shown: without secrets, and with `TEXT` for other text and paths."""
    return _replace(name, without_secrets(value, name), _is_text, TEXT)


def _redacted_wrapper(wrapper: Any) -> Any:
    if not (isinstance(wrapper, dict) and "wrapper" in wrapper):
        return without_text(wrapper)
    hide = without_text if ":" in str(wrapper["wrapper"]) else without_secrets
    return {key: x if key == "wrapper" else hide(x, key) for key, x in wrapper.items()}


def redacted(name: str, value: Any, env_id: str | None) -> Any:
    """A setting as exports, TensorBoard, logs and printed text may hold it.

    Of the text that a user's env or wrapper is given, only the names are left. `env_id` is
    None for an env that was not given by id.
    """
    if name == "wrappers":
        listed = isinstance(value, list | tuple)
        return list(map(_redacted_wrapper, value)) if listed else _redacted_wrapper(value)
    own = name.partition(".")[0] in ("env_kwargs", "reset_options") and not is_simulator_id(env_id)
    return (without_text if own else without_secrets)(value, name.rpartition(".")[2])


def is_simulator_id(env_id: str | None) -> bool:
    """Whether the id is registered to a known simulator's code, which it does not import."""
    import gymnasium  # Here, since it would double the time that --help takes.

    if env_id is None or env_id.startswith(("tf/", "gymnax/", "pgx/")):
        return env_id is not None
    spec = gymnasium.registry.get(env_id)
    if spec is None:
        return env_id.startswith("ALE/")  # Registered only once ale_py is imported.
    return str(spec.entry_point).startswith(SIMULATORS) and not spec.additional_wrappers
