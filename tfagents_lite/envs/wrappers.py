"""Wrappers: those that the library must know about, and those that the settings add.

Subprocesses import this, so it stays free of TensorFlow.
"""

import contextlib
import copy
import dataclasses
import difflib
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from tfagents_lite.envs.secrets import (
    SIMULATORS,
    describe_gaps,
    fill_in,
    only_fills_gaps,
    redacted,
    require_saved,
)
from tfagents_lite.errors import EnvError, SettingsError, SpaceError

# The settings that are passed to an env or its wrappers.
ENV_SETTINGS = ("env_kwargs", "wrappers", "reset_options")

# Set in `info` by a step that costs a life, where the user wants that to end an episode.
LIFE_LOST = "tfagents_lite/life_lost"
# The keys of `info` by which an env says that an episode succeeded.
SUCCESS = ("is_success", "success")
# Wrappers with running statistics: the attribute that holds them, and the setting to use instead.
_NORMALIZERS = {
    "NormalizeObservation": ("obs_rms", "normalize_observations"),
    "NormalizeReward": ("return_rms", "normalize_rewards"),
}
_CALL = re.compile(r"([^(]+?)\s*(?:\((.*)\))?", re.S)
_FORMS = "a wrapper's name, a callable, or either with its arguments, as in ('TimeLimit', {...})"
_HARMLESS_WRAPPERS = ("gymnasium.wrappers.", "gymnasium.vector.", "tfagents_lite.envs.")
_GAMES = ("pettingzoo.", "mpe2.")
# Gymnasium's wrappers that call a user's function or write files.
_WITH_EFFECTS = {"TransformAction", "TransformObservation", "TransformReward", "RecordVideo"}


def success_in(info: Any) -> bool | None:
    return next((bool(np.all(info[key])) for key in SUCCESS if info and key in info), None)


def info_number(key: str, info: Mapping[str, Any]) -> float | None:
    """The mean of `info[key]`, or None if it is absent or not finite."""
    try:
        value = float(np.mean(info.get(key, np.nan)))
    except (TypeError, ValueError):
        raise SpaceError(f"info[{key!r}] is {info[key]!r:.60}, not a number") from None
    return value if np.isfinite(value) else None


def success_rate(infos: Sequence[Any]) -> float | None:
    found = list(map(success_in, infos))
    return None if set(found) <= {None} else sum(map(bool, found)) / len(found)


def is_game(env: Any) -> bool:
    """Whether it is a PettingZoo env, of either API."""
    return any(base.__module__ == "pettingzoo.utils.env" for base in type(env).__mro__)


def is_pgx_game(env: Any) -> bool:
    return type(env).__module__ == "tfagents_lite.envs.games.pgx_game"


def layers(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps in this process, outermost first."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        for inner in env.envs:
            yield from layers(inner)
    elif is_game(env):
        for inner in filter(is_game, map(vars(env).get, ("env", "aec_env"))):
            yield from layers(inner)


def normalizers(layer: Any) -> dict[str, str]:
    """The normalising wrappers that `layer` is, or runs in its processes, with their settings."""
    return {
        name: setting
        for name, (statistics, setting) in _NORMALIZERS.items()
        if isinstance(layer, getattr(wrappers, name) | getattr(wrappers.vector, name))
        or (isinstance(layer, AsyncVectorEnv) and any(layer.call("has_wrapper_attr", statistics)))
    }


def life_counter(env: Any) -> wrappers.AtariPreprocessing | None:
    """The wrapper of a single env that would end its game at the first lost life."""
    for layer in layers(env):
        if isinstance(layer, wrappers.AtariPreprocessing) and layer.terminal_on_life_loss:
            return layer
    return None


def life_counters(env: SyncVectorEnv | AsyncVectorEnv) -> list[bool]:
    """Which of a vector env's games would end at the first lost life."""
    name = "terminal_on_life_loss"
    return list(env.get_attr(name)) if all(env.call("has_wrapper_attr", name)) else []


class Wrapper(dict[str, Any]):
    """A wrapper's name under the key `wrapper`, and its arguments. That is all that a file holds.

    A name with a colon is the user's own code. `make` is None until that code is given again.
    """

    make: Callable[..., Any] | None = None

    @classmethod
    def read(cls, given: Any) -> Self:
        if isinstance(given, cls):
            return given
        if isinstance(given, Mapping) and "wrapper" in given:
            given = given["wrapper"], {k: x for k, x in given.items() if k != "wrapper"}
        maker, arguments = given if _is_pair(given) else (given, {})
        if isinstance(maker, str):
            name, written = _parse_call(maker)
            return cls(
                wrapper=name if ":" in name else _gymnasium_name(name), **written, **arguments
            )
        if not callable(maker):
            raise ValueError(f"expected {_FORMS}")
        name = getattr(maker, "__name__", type(maker).__name__)
        if maker is getattr(gymnasium.wrappers, name, None):
            return cls(wrapper=name, **arguments)
        wrapper = cls(wrapper=f"{maker.__module__}:{name}", **arguments)
        wrapper.make = maker
        return wrapper

    @property
    def is_own(self) -> bool:
        return ":" in self["wrapper"]

    def __repr__(self) -> str:
        return repr(redacted("wrappers", self, None))

    def wrap(self, env: Any) -> Any:
        arguments = {key: value for key, value in self.items() if key != "wrapper"}
        make = self.make or getattr(gymnasium.wrappers, self["wrapper"])
        try:
            return make(env, **arguments)
        except (TypeError, ValueError, AssertionError) as error:
            raise EnvError(
                f"The wrapper {self['wrapper']} cannot wrap this env: {error}"
            ) from error


def _is_pair(given: Any) -> bool:
    pair = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Mapping)
    return pair and "wrapper" not in given[1]


def _parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """`Name`, or `Name(key=value, ...)` with TOML's values."""
    match = _CALL.fullmatch(text.strip())
    if match is not None:
        written = re.sub(r"(?<==)\s*(True|False)\b", lambda x: x[1].lower(), match[2] or "")
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return match[1], tomllib.loads(f"arguments = {{{written}}}")["arguments"]
    raise ValueError("expected a name, or one as in TimeLimit(max_episode_steps=100)")


def _gymnasium_name(name: str) -> str:
    known = {x.lower(): x for x in gymnasium.wrappers.__all__ if x[0].isupper()}
    if name.lower() not in known:
        close = difflib.get_close_matches(name.lower(), known, 1)
        hint = f"did you mean {known[close[0]]}?" if close else "name your own as module:Name"
        raise ValueError(f"Gymnasium has no wrapper {name!r}; {hint}")
    return known[name.lower()]


def read_wrappers(given: Any) -> list[Wrapper]:
    single = not isinstance(given, list | tuple) or _is_pair(given)
    return [] if given is None else list(map(Wrapper.read, [given] if single else given))


def checked_wrappers(given: Any) -> list[Wrapper]:
    """`read_wrappers`, for an argument that is no setting."""
    try:
        return read_wrappers(given)
    except ValueError as error:
        raise SettingsError(f"wrappers: {error}.") from None


class _WithOptions(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._options = dict(options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # A copy, since some envs take their options apart.
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options) | (options or {}))


@dataclasses.dataclass(frozen=True)
class EnvRecipe:
    """The settings that shape an env once it is made."""

    wrappers: Sequence[Wrapper] = ()
    reset_options: Mapping[str, Any] | None = None
    observation_keys: Sequence[str] | None = None

    def overridden(self, options: Any = None, wrappers: Any = None) -> Self:
        """With any of the two that are given in place of its own."""
        if not isinstance(options, Mapping | None):
            raise SettingsError(f"options must be a dict, not {type(options).__name__}.")
        if options and only_fills_gaps(stored := self.reset_options or {}, options):
            options = fill_in(stored, options)
        return dataclasses.replace(
            self,
            reset_options=self.reset_options if options is None else options,
            wrappers=self.wrappers if wrappers is None else checked_wrappers(wrappers),
        )

    def require_code(self) -> None:
        try:
            require_saved(self.reset_options or {}, "reset_options")
        except SettingsError as error:
            raise SettingsError(f"{error} To evaluate, pass them as options.") from None
        for wrapper in self.wrappers:
            if causes := describe_gaps(wrapper):
                raise SettingsError(
                    f"Of the arguments of the wrapper {wrapper['wrapper']}, {causes} could not be "
                    "stored. Give it again with all its arguments, and any other wrappers: as "
                    "wrappers=[...], or on the command line each with --wrapper."
                )
        if lost := [x["wrapper"] for x in self.wrappers if x.is_own and x.make is None]:
            raise SettingsError(
                f"A stored file never imports code, so give the wrapper {lost[0]} again, with any "
                "others: as wrappers=[...], or on the command line each with --wrapper."
            )

    def wrap(self, env: Any) -> Any:
        """One Gymnasium env, in the wrappers. The first is innermost."""
        for wrapper in self.wrappers:
            env = wrapper.wrap(env)
        if is_game(env):
            return env  # `turns` passes the options.
        if self.reset_options and not isinstance(env, gymnasium.Env):
            raise EnvError("reset_options needs an env that derives from gymnasium.Env.")
        return _WithOptions(env, self.reset_options) if self.reset_options else env

    def make(self, factory: Callable[[], Any]) -> Any:
        return self.wrap(factory())


def select_keys(space: gymnasium.Space, keys: Sequence[str] | None, mask: str) -> gymnasium.Space:
    """`space` with only `keys`, and any action mask."""
    if keys is None:
        return space
    if not isinstance(space, gymnasium.spaces.Dict):
        raise SettingsError(f"observation_keys needs a Dict observation space, not {space}.")
    if missing := [key for key in keys if key not in space.spaces]:
        raise SettingsError(
            f"observation_keys has {missing[0]!r}, but the keys are {', '.join(map(repr, space))}."
        )
    return gymnasium.spaces.Dict({k: x for k, x in space.items() if k in keys or k == mask})


def is_simulator(env: Any) -> bool:
    """Whether stepping `env` runs none of the user's code, and so cannot act on the world."""
    return all(
        type(layer).__module__.startswith(SIMULATORS + _GAMES + _HARMLESS_WRAPPERS)
        and type(layer).__name__ not in _WITH_EFFECTS
        and not {"step", "reset"} & vars(layer).keys()
        for layer in layers(env)
    )
