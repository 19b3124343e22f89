"""The Gymnasium wrappers that the library must know about. Subprocesses import this."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

# Set in `info` by a step that costs a life, where the user wants that to end an episode.
LIFE_LOST = "tfagents_lite/life_lost"
# The keys of `info` by which an env says that an episode succeeded.
SUCCESS = ("is_success", "success")
# Wrappers with running statistics: the attribute that holds them, and the setting to use instead.
_NORMALIZERS = {
    "NormalizeObservation": ("obs_rms", "normalize_observations"),
    "NormalizeReward": ("return_rms", "normalize_rewards"),
}


def success_in(info: Any) -> bool | None:
    return next((bool(np.all(info[key])) for key in SUCCESS if info and key in info), None)


def success_rate(infos: Sequence[Any]) -> float | None:
    found = list(map(success_in, infos))
    return None if set(found) <= {None} else sum(map(bool, found)) / len(found)


def layers(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps in this process, outermost first."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        for inner in env.envs:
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
