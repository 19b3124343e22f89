"""Copies of an env whose methods can be called without changing the env itself.

A whole env is often slow or impossible to copy. A stand-in copies each attribute only when a
method first reads it, so it is cheap to make anew, and sees the env's present values.
"""

import collections
import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tfagents_lite.errors import EnvError

_SHARED = (
    *(type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc),
    *(type, types.ModuleType, type(threading.Lock()), type(threading.RLock())),
)
_PENDING = "_tfagents_lite_pending"
# Larger containers and objects from extensions are copied once in this many stand-ins.
_SMALL, _REFRESH = 1000, 1000


@functools.lru_cache(256)
def _lazy_class(kind: type) -> Any:
    """A subclass that fills in its attributes as they are read; None if `kind` is not so plain."""
    plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if not plain or slots or hasattr(kind, "__deepcopy__"):
        return None

    def read(self: Any, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        originals, copy_of = own.get(_PENDING, ({}, None))
        whole = name in ("__dict__", "__reduce_ex__")
        for key in list(originals) if whole else [name] if name in originals else ():
            if key not in own:
                own[key] = copy_of(originals[key])
            del originals[key]
        if whole:
            own.pop(_PENDING, None)
        return kind if name == "__class__" else kind.__getattribute__(self, name)  # type: ignore[call-arg]

    # The original's finaliser would close what the env still uses.
    members = {"__getattribute__": read, "__del__": lambda self: None}
    with contextlib.suppress(Exception):
        lazy = type(kind)(kind.__name__, (kind,), members)
        object.__new__(lazy)  # Raises for a class with state in C.
        return lazy
    return None


class UncopyableError(EnvError):
    """A method reads something that a stand-in could only share with the env."""


class StandIns:
    """Makes stand-ins. With `share`, they use the env's own object where it cannot be copied."""

    def __init__(self, share: bool = False) -> None:
        self._share, self._made = share, 0
        self._slow: dict[int, tuple[Any, Any]] = {}

    def of(self, env: Any) -> Any:
        self._made += 1
        if self._made % _REFRESH == 0 or len(self._slow) > _REFRESH:
            self._slow = {}
        return self._copy(env, {})

    def _copy(self, value: Any, memo: dict[int, Any]) -> Any:
        if isinstance(value, _SHARED) or type(value) is object:
            return value
        if id(value) not in memo:
            memo[id(value)] = self._new(value, memo)
        return memo[id(value)]

    def _new(self, value: Any, memo: dict[int, Any]) -> Any:
        copy_of: Callable[[Any], Any] = functools.partial(self._copy, memo=memo)
        kind: Any = type(value)
        if kind is np.ndarray and value.size <= _SMALL and value.dtype != object:
            return value.copy()
        if kind in (list, tuple, set, frozenset) and len(value) <= _SMALL:
            return kind(map(copy_of, value))
        if kind is dict and len(value) <= _SMALL:
            new: dict[Any, Any] = {}
            memo[id(value)] = new
            new.update((copy_of(key), copy_of(item)) for key, item in value.items())
            return new
        if kind is types.MethodType:
            return types.MethodType(value.__func__, copy_of(value.__self__))
        if kind is functools.partial:
            keywords = {key: copy_of(item) for key, item in value.keywords.items()}
            return kind(copy_of(value.func), *map(copy_of, value.args), **keywords)
        if kind is types.FunctionType:
            return self._closure(value, memo) if value.__closure__ else value
        if hasattr(value, "__dict__") and (lazy := _lazy_class(kind)):
            stand_in = object.__new__(lazy)
            object.__getattribute__(stand_in, "__dict__")[_PENDING] = dict(vars(value)), copy_of
            return stand_in
        return self._deep(value, memo)

    def _closure(self, function: Any, memo: dict[int, Any]) -> Any:
        """A function may reach the env through the variables that it closes over."""
        cells = tuple(types.CellType() for _ in function.__closure__)
        memo[id(function)] = new = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        new.__kwdefaults__ = function.__kwdefaults__
        for cell, old in zip(cells, function.__closure__, strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held = old.cell_contents
                cell.cell_contents = self._copy(held, memo)
        return new

    def _deep(self, value: Any, memo: dict[int, Any]) -> Any:
        if id(value) in self._slow:
            return self._slow[id(value)][1]
        try:
            new = copy.deepcopy(value, dict(memo))
        except Exception as error:
            if not self._share:
                raise UncopyableError(f"a {type(value).__name__}") from error
            new = value
        if not (isinstance(value, dict | collections.deque) and len(value) <= _SMALL):
            self._slow[id(value)] = value, new
        return new
