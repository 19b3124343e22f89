"""Plain data as strict JSON and back. What JSON lacks is marked, as in `{"$path": "a.csv"}`."""

import base64
import datetime
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tfagents_lite.envs.secrets import Unsaved


def _iso(moment: Any) -> str:
    if not isinstance(getattr(moment, "tzinfo", None), datetime.timezone | None):
        raise TypeError("a named time zone is not plain data")
    return str(moment.isoformat())


def _members(items: Any) -> list[Any]:
    return sorted(items, key=repr)


# By exact type, since a subclass would come back as something else: the marker, how to take the
# value apart, and how to make it again.
_MARKED: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: ("$float", str, float),
    tuple: ("$tuple", list, tuple),
    set: ("$set", _members, set),
    frozenset: ("$frozenset", _members, frozenset),
    dict: ("$dict", lambda x: [list(pair) for pair in x.items()], dict),
    range: ("$range", lambda x: [x.start, x.stop, x.step], lambda x: range(*x)),
    bytes: ("$bytes", lambda x: base64.b64encode(x).decode(), base64.b64decode),
    type(Path()): ("$path", str, Path),
    datetime.date: ("$date", _iso, datetime.date.fromisoformat),
    datetime.time: ("$time", _iso, datetime.time.fromisoformat),
    datetime.datetime: ("$datetime", _iso, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "$timedelta",
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda x: datetime.timedelta(*x),
    ),
    Unsaved: ("$unsaved", lambda x: x.reason, Unsaved),
}
_MAKERS = {marker: make for marker, _, make in _MARKED.values()}


def to_json(value: Any) -> Any:
    """Raises `TypeError` for a value that would not come back as it is."""
    if isinstance(value, np.generic) and value.dtype.kind in "fiubU":
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return {"$array": to_json(value.tolist()), "dtype": value.dtype.name}
    if isinstance(value, dict) and all(isinstance(k, str) and k[:1] != "$" for k in value):
        return {key: to_json(item) for key, item in value.items()}
    if type(value) not in _MARKED:
        raise TypeError(f"{type(value).__name__} is not plain data")
    marker, split, _ = _MARKED[type(value)]
    return {marker: to_json(split(value))}


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        if np.dtype(value["dtype"]).kind not in "fiub":
            raise TypeError(f"an array of {value['dtype']} is not plain data")
        return np.array(from_json(value["$array"]), value["dtype"])
    if marker := next((key for key in value if key in _MAKERS), None):
        return _MAKERS[marker](from_json(value[marker]))
    return {key: from_json(item) for key, item in value.items()}


def for_people(value: Any) -> Any:
    """Strict JSON without markers, so it reads well but may not come back as it was."""
    if isinstance(value, np.ndarray):
        return for_people(value.tolist())
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else _members(value)
        return [for_people(item) for item in items]
    if isinstance(value, dict):
        return {str(key): for_people(item) for key, item in value.items()}
    if isinstance(value, Unsaved):
        return repr(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    return value if isinstance(value, float) and math.isfinite(value) else str(value)
