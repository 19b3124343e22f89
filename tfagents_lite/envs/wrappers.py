"""The Gymnasium wrappers that the library must know about. Subprocesses import this."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

# Set in `info` by a step that costs a life, where the user wants that to end an episode.
LIFE_LOST = "tfagents_lite/life_lost"


def layers(env: Any) -> Iterator[Any]:
    """`env` and all that it wraps in this process, outermost first."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        for inner in env.envs:
            yield from layers(inner)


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
