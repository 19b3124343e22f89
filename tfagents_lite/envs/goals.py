"""Calling a goal env's `compute_reward`, for the reward that another goal would have given.

Its methods may have effects, so they are called on a stand-in: a copy that duplicates each
attribute only when a method first reads it. A whole env is often slow or impossible to copy.
"""

import collections
import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, VectorWrapper

from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.pools import copied
from tfagents_lite.errors import EnvError, SpaceError
from tfagents_lite.spaces.description import nest_like
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import Task

_SHARED = (
    *(type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc),
    *(type, types.ModuleType, type(threading.Lock()), type(threading.RLock())),
)
_PENDING = "_tfagents_lite_pending"
# Containers above `_SMALL` entries, and C objects, are copied only once in `_REFRESH` stand-ins.
_SMALL, _REFRESH = 1000, 1000
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
REWARD, TERMINATED = "compute_reward", "compute_terminated"
# A batch of goals: one array for each leaf.
Goal = Sequence[np.ndarray]
# Each step's `info`, or None where it is not known.
Infos = Sequence[dict[Any, Any] | None]
# A method is called on batches once a batch of this size has agreed with single calls.
_TRIAL_SIZE, _TRIALS = 8, 20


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


def goal_fields(task: Task) -> tuple[list[Field], list[Field]]:
    """The leaves of the achieved goal and of the desired one, in one order."""
    found = {key: [f for f in task.inputs if f.path[:1] == (key,)] for key in (ACHIEVED, DESIRED)}
    if missing := [key for key, fields in found.items() if not fields]:
        raise SpaceError(
            f"hindsight needs a Dict observation with {ACHIEVED!r} and {DESIRED!r}, but "
            f"{task.env_space} lacks {' and '.join(map(repr, missing))}."
        )
    achieved, desired = (
        [(f.path[1:], f.shape, f.dtype.kind) for f in fields] for fields in found.values()
    )
    if achieved != desired:
        raise SpaceError(f"hindsight needs {ACHIEVED!r} and {DESIRED!r} to be of one form.")
    return found[ACHIEVED], found[DESIRED]


def chain_of(env: Any) -> list[Any]:
    """The layers of `env`, outermost first, down to a vector env's first single env."""
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        return [env, *chain_of(env.env)]
    if isinstance(env, AsyncVectorEnv):
        raise EnvError(f"{REWARD} cannot be reached in an AsyncVectorEnv. Use subprocess=True.")
    vector = isinstance(env, gymnasium.vector.VectorEnv) and hasattr(env, "envs")
    return [env, *(chain_of(env.envs[0]) if vector else ())]


def find_method(chain: Sequence[Any], name: str) -> tuple[Any, Sequence[Any]]:
    """The outermost method of that name, or None, and the wrappers around its owner."""
    for depth, layer in enumerate(chain):
        if hasattr(layer, name):
            method = getattr(layer, name)
            if not callable(method) or getattr(method, "__isabstractmethod__", False):
                break
            owner = getattr(method, "__self__", None)  # A wrapper may only pass it on.
            return method, chain[: next((i for i, x in enumerate(chain) if x is owner), depth)]
    return None, ()


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays are equal but for rounding, in any units."""
    scale = np.max(np.abs(first), initial=0, where=np.isfinite(first))
    return first.shape == second.shape and np.allclose(first, second, 0, 1e-5 * scale, True)


class Info(dict[Any, Any]):
    """A step's `info`, which adds the keys that are read to `asked`."""

    def __init__(self, entries: Any, asked: set[Any]) -> None:
        super().__init__(entries or ())
        self.asked = asked
        self.missing: list[Any] = []

    def __contains__(self, key: Any) -> bool:
        self.asked.add(key)
        if not (found := super().__contains__(key)):
            self.missing.append(key)
        return found

    def __getitem__(self, key: Any) -> Any:
        self.__contains__(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __bool__(self) -> bool:
        return True  # So that `info and info["key"]` tells its key even where `info` is unknown.

    def __iter__(self) -> Iterator[Any]:
        self.asked.update(super().keys())
        return super().__iter__()

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())


class Codec(NamedTuple):
    """Plain data as a line of text, and back. `dumps` raises `TypeError` for other data."""

    dumps: Callable[[Any], str]
    loads: Callable[[str], Any]


class Goals:
    """Calls an env's `compute_reward` and any `compute_terminated`, on stand-ins for that env.

    These methods may have effects, such as dealing the next goal, which must not reach training.
    """

    def __init__(self, task: Task, name: str, stand_in: Callable[[], Any], codec: Codec) -> None:
        assert isinstance(task.env_space, spaces.Dict)
        self.name, self._stand_in, self._codec = name, stand_in, codec
        self.space, self.fields = task.env_space[ACHIEVED], goal_fields(task)[0]
        self.asked: set[Any] = set()
        """The keys of `info` that the methods have read."""
        self.missing: dict[int, Any] = {}
        """For the last call, a key that was read and not found, by row."""
        self._batched: dict[str, bool] = {}
        self._trials: collections.Counter[str] = collections.Counter()
        self._recent: list[collections.deque[dict[Any, Any]]] = []
        self.knows_ends = True
        self.refresh()
        if self._methods[REWARD][0] is None:
            raise self._no_reward()

    def _no_reward(self) -> EnvError:
        return EnvError(
            f"hindsight needs {self.name} to have {REWARD}(achieved_goal, desired_goal, info)."
        )

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            yield
        except UncopyableError as error:
            raise EnvError(
                f"hindsight calls {self.name}'s {REWARD} and {TERMINATED} on a copy, so that "
                f"they cannot change an episode in progress, but they use {error}, which cannot "
                "be copied. Give an id or a function that makes the env, with subprocess=True."
            ) from error

    def refresh(self) -> None:
        """Take a stand-in for the env as it is now."""
        with self._copying():
            self.chain = chain_of(self._stand_in())
            self._methods = {name: find_method(self.chain, name) for name in (REWARD, TERMINATED)}
        self.knows_ends &= self._methods[TERMINATED][0] is not None

    def wrappers_around(self, name: str) -> Sequence[Any]:
        return self._methods[name][1]

    def watch(self, envs: Envs, steps: int) -> None:
        """Keep the `info` of each env's last `steps` steps."""
        self._recent = [collections.deque(maxlen=steps) for _ in range(envs.size)]
        envs.watch_info, envs.pool.whole_info = self._keep_info, True

    def _keep_info(self, row: int, info: Any) -> None:
        self._recent[row].append({key: copied(x) for key, x in (info or {}).items()})

    def take_infos(self, steps: int, envs: int) -> Infos:
        """Those of the rollout that has just been played, in the order of `[time, envs]`."""
        if len(self._recent) != envs or any(len(kept) != steps for kept in self._recent):
            return [None] * (steps * envs)
        return [kept.popleft() for _ in range(steps) for kept in self._recent]

    def to_text(self, info: dict[Any, Any] | None) -> str:
        """The entries of `info` that the methods read; empty if they read none."""
        if info is None or not self.asked:
            return ""
        entries = {key: value for key, value in info.items() if key in self.asked}
        try:
            return self._codec.dumps(entries)
        except TypeError as error:
            raise EnvError(
                f"hindsight must store the entries {list(entries)} of info, which {self.name}'s "
                f"{REWARD} reads, but {error}. Use numbers, text or arrays."
            ) from None

    def from_texts(self, texts: Sequence[str]) -> Infos:
        return [self._codec.loads(text) if text else None for text in texts]

    def nested(self, leaves: Sequence[Any]) -> Any:
        found = {field.path[1:]: x for field, x in zip(self.fields, leaves, strict=True)}
        return nest_like(self.space, found.__getitem__)

    def _typed(self, goal: Goal) -> Goal:
        return [x.astype(field.space.dtype) for field, x in zip(self.fields, goal, strict=True)]

    def each(self, name: str, achieved: Any, desired: Any, infos: Infos) -> np.ndarray:
        """One call for each pair of single goals. NaN where it fails for want of an `info`."""
        method, results = self._methods[name][0], np.full(len(infos), np.nan)
        for row, pair in enumerate(zip(achieved, desired, strict=True)):
            info = Info(infos[row], self.asked)
            try:
                result = method(*pair, info)
                if result is None:
                    raise NotImplementedError
                results[row] = np.asarray(result, np.float64).item()
            except Exception as error:
                if not info.missing or isinstance(error, UncopyableError):
                    raise
            if info.missing:
                self.missing[row] = info.missing[0]
        return results

    def _together(self, name: str, *goals: Goal) -> np.ndarray:
        infos = np.empty(len(goals[0][0]), object)
        infos.fill(Info(None, self.asked))
        typed = (self.nested(self._typed(goal)) for goal in goals)
        return np.asarray(self._methods[name][0](*typed, infos), np.float64)

    def _ask(self, name: str, achieved: Goal, desired: Goal, infos: Infos) -> np.ndarray:
        """The convention asks for batches, but many envs, Gymnasium-Robotics' too, take none."""
        self.missing, plain = {}, self.fields[0].path == (ACHIEVED,)
        if self._batched.get(name) and len(infos) >= _TRIAL_SIZE and not self.asked:
            with contextlib.suppress(Exception):  # Single calls will raise it, or read the info.
                found = self._together(name, achieved, desired)
                if not self.asked:
                    return found
        first, second = (
            goal[0] if plain else map(self.nested, zip(*goal, strict=True))
            for goal in map(self._typed, (achieved, desired))
        )
        results = self.each(name, first, second, infos)
        if name in self._batched or self.asked or len(infos) < _TRIAL_SIZE:
            return results
        with contextlib.suppress(Exception):
            if agree(results, found := self._together(name, achieved, desired)):
                self._trials[name] += 1
                if np.ptp(results) > 0 or self._trials[name] == _TRIALS:
                    self._batched[name] = True
                return found
        self._batched[name] = False
        return results

    def rewards(self, achieved: Goal, desired: Goal, infos: Infos) -> np.ndarray:
        """What `compute_reward` gives."""
        try:
            with self._copying():
                return self._ask(REWARD, achieved, desired, infos)
        except NotImplementedError as error:
            raise self._no_reward() from error

    def wrapped(self, rewards: np.ndarray) -> np.ndarray:
        """`rewards` after the reward wrappers that lie around `compute_reward`."""
        for layer in reversed(self.wrappers_around(REWARD)):
            if isinstance(layer, gymnasium.RewardWrapper):
                known, rewards = np.isfinite(rewards), rewards.copy()
                values, places = np.unique(rewards[known], return_inverse=True)
                with self._copying():
                    changed = [np.asarray(layer.reward(x)).item() for x in values.tolist()]
                rewards[known] = np.array(changed, np.float64)[places]
        return rewards

    def terminations(self, achieved: Goal, desired: Goal, infos: Infos) -> np.ndarray | None:
        """What `compute_terminated` gives, or None if the env has none or leaves it unwritten."""
        if self.knows_ends:
            try:
                with self._copying():
                    return self._ask(TERMINATED, achieved, desired, infos)
            except NotImplementedError:
                self.knows_ends = False
        return None
