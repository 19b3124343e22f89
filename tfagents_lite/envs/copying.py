"""Making another env like one that the user made, where its spec says all there is to say."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from tfagents_lite.envs.environment import Environment
from tfagents_lite.envs.wrappers import layers, normalizers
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
    """Refuse to play in `others` if one is, or wraps, an env of training's. Pure envs may be."""
    used = {id(layer) for env in trained for layer in layers(env)}
    found = (layer for env in others for layer in layers(env))
    if any(id(layer) in used and not isinstance(layer, Environment) for layer in found):
        raise UsageError(
            "This is the env object that the agent trains on, and playing in it would cut into "
            "the training episodes. Pass another env, or a function that makes a new one each "
            "time. If there is only one, save the agent, load it without an env, and pass it then."
        )


def copier(env: Any) -> Callable[..., gymnasium.Env]:
    """Notes how `env` is now. The result makes a copy, or raises if that would be another task."""
    spec, outline = getattr(env, "spec", None), _outline(env)
    stateful = any(map(normalizers, layers(env)))

    def refusal(cause: str) -> UsageError:
        return UsageError(
            f"This agent trains on an env object, which cannot be copied to play in: {cause}. "
            "Pass another one as env, or build the agent on an id or a function."
        )

    def make(render_mode: str | None = None) -> gymnasium.Env:
        if stateful or not isinstance(env, gymnasium.Env) or spec is None:
            raise refusal("a wrapper keeps statistics" if stateful else "it has no spec")
        try:
            other = gymnasium.make(spec)
        except (ValueError, TypeError, ImportError, AttributeError, gymnasium.error.Error) as error:
            raise refusal(f"its spec does not make it again ({error})") from None
        fresh = _outline(other)
        names = [name for name in outline | fresh if name in fresh or name.startswith("wrapper ")]
        for name in names:
            if not data_equivalence(outline.get(name), fresh.get(name), exact=True):
                other.close()
                raise refusal(f"{name} differs from what its spec gives")
        if render_mode is None:
            return other
        other.close()
        return gymnasium.make(spec, render_mode=render_mode)

    return make
