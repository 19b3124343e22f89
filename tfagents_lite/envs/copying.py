"""Copying an env object that an agent trains on, so that it can play in another."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from tfagents_lite.envs.environment import Environment
from tfagents_lite.envs.wrappers import is_game, layers, normalizers
from tfagents_lite.errors import UsageError

_PLAIN = (bool, int, float, str, tuple, np.ndarray, np.generic)


def _outline(env: Any) -> dict[str, Any]:
    """The class and the plain public attributes of each layer."""
    outline: dict[str, Any] = {}
    for depth, layer in enumerate(layers(env)):
        outline[f"wrapper {depth}"] = type(layer).__name__
        for name, value in getattr(layer, "__dict__", {}).items():
            if isinstance(value, _PLAIN) and not name.startswith("_"):
                outline[f"{type(layer).__name__}.{name}"] = copy.copy(value)
    return outline


def require_separate(trained: Iterable[Any], others: Iterable[Any]) -> None:
    """Refuse `others` if one is, or wraps, a training env. TensorFlow envs can be shared."""
    used = {id(layer) for env in trained for layer in layers(env)}
    found = (layer for env in others for layer in layers(env))
    if any(id(layer) in used and not isinstance(layer, Environment) for layer in found):
        raise UsageError(
            "This is the env object that the agent trains on, and playing in it would cut into "
            "the training episodes. Pass another env, or a function that makes a new one each "
            "time. If there is only one, save the agent, load it without an env, and pass it then."
        )


def _no_copy(cause: str) -> UsageError:
    return UsageError(
        f"This agent trains on an env object, which cannot be copied to play in: {cause}. "
        "Pass another one as env, or build the agent on an id or a function."
    )


def _require_alike(outline: dict[str, Any], other: Any, source: str) -> None:
    fresh = _outline(other)
    for name in [name for name in outline | fresh if name in fresh or name.startswith("wrapper ")]:
        if not data_equivalence(outline.get(name), fresh.get(name), exact=True):
            other.close()
            raise _no_copy(f"{name} differs from what {source} gives")


def _game_copier(env: Any) -> Callable[..., Any]:
    """A PettingZoo env has no spec, so it is pickled as it is now."""
    outline, pickled, failure = _outline(env), b"", None
    try:
        pickled = cloudpickle.dumps(env)
    except Exception as error:  # An env can hold anything.
        failure = _no_copy(f"it cannot be pickled ({error})")

    def make() -> Any:
        if failure:
            raise failure
        # Many pickle only their constructor's arguments.
        _require_alike(outline, other := cloudpickle.loads(pickled), "its constructor")
        return other

    return make


def copier(env: Any) -> Callable[..., Any]:
    """A function that makes a copy of `env` from its spec, or raises if the copy would differ."""
    if is_game(env):
        return _game_copier(env)
    spec, outline = getattr(env, "spec", None), _outline(env)
    stateful = any(map(normalizers, layers(env)))

    def make(render_mode: str | None = None) -> gymnasium.Env:
        if stateful or not isinstance(env, gymnasium.Env) or spec is None:
            raise _no_copy("a wrapper keeps statistics" if stateful else "it has no spec")
        try:
            other = gymnasium.make(spec)
        except (ValueError, TypeError, ImportError, AttributeError, gymnasium.error.Error) as error:
            raise _no_copy(f"its spec does not make it again ({error})") from None
        _require_alike(outline, other, "its spec")
        if render_mode is None:
            return other
        other.close()
        return gymnasium.make(spec, render_mode=render_mode)

    return make
