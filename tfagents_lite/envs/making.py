"""Making one Gymnasium env. Subprocesses import this, so it stays free of TensorFlow."""

import dataclasses
import difflib
import inspect
import struct
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tfagents_lite.errors import EnvError, import_extra, missing_extra

Factory = Callable[[], gymnasium.Env]
_PREPROCESSING = ("noop_max", "screen_size", "terminal_on_life_loss", "grayscale_obs")
_OLD_GYM = (
    "Port it to Gymnasium: subclass gymnasium.Env and use gymnasium.spaces, return "
    "(observation, info) from reset(seed=None, options=None), and return (observation, reward, "
    "terminated, truncated, info) from step. Or wrap it unchanged in shimmy's "
    "GymV21CompatibilityV0(env=env)."
)


def old_gym_error(sign: str) -> EnvError:
    return EnvError(f"This env follows the old gym API: {sign}. {_OLD_GYM}")


def is_atari(spec: EnvSpec | None) -> bool:
    return spec is not None and str(spec.entry_point).startswith("ale_py")


def find_spec(name: str) -> EnvSpec:
    """Look up a Gymnasium id, in any letter case. `module:Id` imports the module first."""
    module, _, wanted = name.strip().rpartition(":")
    if module:
        try:
            __import__(module)
        except ImportError as error:
            raise EnvError(f"Cannot import {module!r} for the env {name!r}: {error}") from error
    if wanted.lower().startswith("ale/") or "noframeskip" in wanted.lower():
        import_extra("ale_py", wanted, "atari")
    known = {key.lower(): key for key in gymnasium.registry}
    if wanted in gymnasium.registry or wanted.lower() in known:
        return gymnasium.registry.get(wanted) or gymnasium.registry[known[wanted.lower()]]
    close = difflib.get_close_matches(wanted.lower(), known, 3)
    hint = f" Did you mean {' or '.join(known[key] for key in close)}?" if close else ""
    hint += "" if module else f" If a package registers it, write package:{wanted}."
    raise EnvError(f"No Gymnasium env is registered as {wanted!r}.{hint}")


def portable(spec: EnvSpec) -> EnvSpec:
    """A spec that another process can make, even if the env lives in the user's script."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def make_registered(spec: EnvSpec, **kwargs: Any) -> gymnasium.Env:
    try:
        if is_atari(spec) and "obs_type" not in kwargs:
            return _make_atari(spec, kwargs)
        # The checker only warns, and the library's own checks name the fault.
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})
    except gymnasium.error.DependencyNotInstalled as error:
        for extra in ("box2d", "mujoco"):
            if extra in str(spec.entry_point):
                raise missing_extra(spec.id, extra) from error
        raise
    except TypeError as error:
        # Gymnasium appends the kwargs' values, which may hold secrets.
        cause = str(error).split(" was raised from")[0]
        if kwargs and "unexpected keyword argument" in cause:
            names = ", ".join(kwargs)
            raise EnvError(f"{spec.id} does not take env_kwargs {names}: {cause}") from None
        error.args = (cause,)
        raise


def _make_atari(spec: EnvSpec, kwargs: dict[str, Any]) -> gymnasium.Env:
    ale = import_extra("ale_py", spec.id, "atari")
    import_extra("cv2", spec.id, "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Warning)
    options = {name: kwargs.pop(name) for name in _PREPROCESSING if name in kwargs}
    skip = kwargs.pop("frameskip", 4)
    env = gymnasium.make(spec, frameskip=1, **{"disable_env_checker": True, **kwargs})
    env.unwrapped.load_game = QuickLoad(env.unwrapped)  # type: ignore[attr-defined]
    return gymnasium.wrappers.AtariPreprocessing(env, frame_skip=skip, **options)


def require_env(env: Any) -> None:
    """Refuse anything that is not a single Gymnasium env, and say how to convert it."""
    if hasattr(type(env), "agent_iter") or hasattr(env, "possible_agents"):
        raise EnvError(
            "An env of several agents must derive from PettingZoo's AECEnv or ParallelEnv."
        )
    if any(base.__module__.split(".")[0] == "gym" for base in type(env).__mro__):
        raise old_gym_error("it derives from gym.Env")
    if any(base.__module__.split(".")[0] in ("gymnax", "pgx") for base in type(env).__mro__):
        raise EnvError("This is a JAX env. Give it as tfl.envs.from_jax(env).")
    if not (callable(getattr(env, "reset", None)) and callable(getattr(env, "step", None))):
        raise EnvError(
            f"{env!r:.80} is not an environment. Give a Gymnasium id, an env, a function that "
            "returns one, a VectorEnv, a PettingZoo env or a tfl.envs.Environment."
        )
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if type(space).__module__.split(".")[0] == "gym":
            raise old_gym_error(f"its {name} comes from gym.spaces")
        if not isinstance(space, gymnasium.Space):
            raise EnvError(f"The env's {name} is {space!r}, not a Gymnasium space.")
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
    if "seed" not in parameters and all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
        raise old_gym_error("its reset takes no seed")


def mask_method(env: Any) -> Callable[[], Any] | None:
    if isinstance(env, gymnasium.Env) and env.has_wrapper_attr("action_masks"):
        found = env.get_wrapper_attr("action_masks")
    else:
        found = getattr(env, "action_masks", None)
    return found if callable(found) else None


def _with_length(text: bytes) -> bytes:
    return struct.pack("<i", len(text)) + text


def _ale_generator(seed: int) -> bytes:
    """A new generator, as ALE writes it."""
    _, words, position, *_ = np.random.RandomState(seed % 2**32).get_state()
    return _with_length(" ".join(map(str, [*words.tolist(), position])).encode())  # type: ignore[attr-defined]


def _reseeder(state: bytes, seed: int) -> Callable[[int], bytes] | None:
    """From a newly loaded game's state, the one of any other seed. None if ALE's format differs."""
    before, old, after = state.partition(_ale_generator(seed))
    end = len(before) + len(old)
    # The generator ends a longer string, whose length comes first.
    starts = (at for at in range(end - 4) if before[at : at + 4] == struct.pack("<i", end - at - 4))
    at = next(starts, None) if old else None
    if at is None:
        return None
    return lambda new: before[:at] + _with_length(before[at + 4 :] + _ale_generator(new)) + after


class QuickLoad:
    """Replaces an `AtariEnv`'s `load_game`, to seed an episode without reading the ROM again.

    ALE takes a seed only when it loads a ROM, which takes ten times as long as a reset. Newly
    loaded games differ only in the generator behind their sticky actions, so this swaps that.
    It does so only after it has matched the state of one real load.
    """

    def __init__(self, env: Any) -> None:
        self._ale, self._load = env.ale, env.load_game
        self._reseed: Callable[[int], bytes] | None = None
        self._checked: bool | None = None

    def __call__(self) -> None:
        import ale_py

        seed = self._ale.getInt("random_seed")
        if self._checked and self._reseed:
            self._ale.restoreState(ale_py.ALEState(self._reseed(seed)))
            return
        self._load()
        state = self._ale.cloneState(include_rng=True).serialize()
        if self._checked is None and self._reseed is None:
            self._reseed, self._first = _reseeder(state, seed), seed
        elif self._checked is None and self._reseed and seed != self._first:
            self._checked = self._reseed(seed) == state
