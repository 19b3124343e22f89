"""A fingerprint of an env, which tells whether another is the same task."""

import hashlib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from tfagents_lite.envs.secrets import is_secret
from tfagents_lite.envs.wrappers import is_game, layers

# Wrappers that leave an env's steps as they are.
_PASSIVE = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
}
# Arguments that say how or where an env runs, and not what its task is.
_INCIDENTAL = re.compile(
    r"(^|_)(render|seed|port|host|verbose|debug|log|gui|headless|device|rank|worker|id)(_|$)"
)
_LONGEST = 256


class Identity(NamedTuple):
    """A fingerprint of an env's task. A part that is None or absent is unknown."""

    function: str | None
    spec_id: str | None
    classes: list[str] | None
    arguments: dict[str, list[str]]
    """For each constructor argument, digests of the values that it is known to have had."""

    def differs(self, other: "Identity", by_arguments: bool = True) -> bool:
        """Whether they come from different functions, or a part that both know is not the same."""
        # Without a spec, what a function does to its env may not show.
        if self.function != other.function and not (self.spec_id and other.spec_id):
            return True
        if any(a and b and a != b for a, b in zip(self[:3], other[:3], strict=True)):
            return True
        shared = self.arguments.keys() & other.arguments.keys() if by_arguments else ()
        return any({*self.arguments[k]}.isdisjoint(other.arguments[k]) for k in shared)

    def updated(self, env: Any, assigned: Mapping[str, Sequence[Any]]) -> "Identity":
        """With the `assigned` values, and less the arguments that `env` has changed by itself."""
        now, arguments = _arguments(_task_layers(env)), {}
        for key, digests in self.arguments.items():
            if (name := key.rpartition(".")[2]) in assigned:
                arguments[key] = [*digests, *filter(None, map(_digest, assigned[name]))]
            elif now.get(key, digests) == digests:
                arguments[key] = digests
        return self._replace(arguments=arguments)


def _digest(value: Any) -> str | None:
    """None unless the value is small, plain, and no path or address, which may just have moved."""
    if isinstance(value, np.ndarray | np.generic):
        return _digest(value.tolist()) if value.size <= _LONGEST else None
    if isinstance(value, list | tuple | dict) and len(value) <= _LONGEST:
        items = sorted(value.items(), key=repr) if isinstance(value, dict) else value
        parts = list(map(_digest, items))
        text = None if None in parts else repr(parts)
    elif isinstance(value, str):
        text = None if re.search(r"[/\\]", value) else repr(value)
    elif isinstance(value, int | float):
        text = repr(float(value) if abs(value) < 2**53 else value)
    else:
        text = None
    return text and hashlib.sha256(text.encode()).hexdigest()[:12]


def spec_id_of(env: Any) -> str | None:
    name = getattr(env, "metadata", {}).get("name") if is_game(env) else None
    return name or getattr(getattr(env, "spec", None), "id", None)


def _task_layers(env: Any) -> list[Any]:
    """The wrappers and the env that make the task; of a vector env, its first env's."""
    found = []
    for layer in layers(env):
        if not isinstance(layer, VectorEnv) and type(layer).__name__ not in _PASSIVE:
            found.append(layer)
            if not (isinstance(layer, gymnasium.Wrapper) or is_game(layer)):
                break
    return found


def _digests(owner: str, values: Mapping[str, Any]) -> dict[str, list[str]]:
    digests = {k: _digest(x) for k, x in values.items() if not _INCIDENTAL.search(k)}
    return {f"{owner}.{k}": [x] for k, x in digests.items() if x and not is_secret(k, values[k])}


def _arguments(found: Sequence[Any]) -> dict[str, list[str]]:
    """Each layer's arguments, from its spec or else from attributes of the same names."""
    arguments: dict[str, list[str]] = {}
    for layer in found:
        held, values = getattr(layer, "__dict__", {}), {}
        spec = held.get("spec")
        for kind in reversed(type(layer).__mro__):
            if inspect.isfunction(constructor := vars(kind).get("__init__")):
                for name, parameter in inspect.signature(constructor).parameters.items():
                    unknown = None if spec is None else parameter.default
                    values[name] = held.get(name, held.get(f"_{name}", unknown))
        if type(layer).__module__.startswith("gymnasium.envs."):
            # Their physical constants, such as gravity, are changed by assigning to them.
            values |= {k: x for k, x in held.items() if type(x) in (int, float) and k[0] != "_"}
        given = {k: x for k, x in getattr(spec, "kwargs", {}).items() if k not in held}
        arguments |= _digests(type(layer).__name__, values | given)
    return arguments


def identify(env: Any, maker: Any, kwargs: Mapping[str, Any]) -> Identity:
    """`maker` is the function that made `env` from `kwargs`, if one did."""
    found = _task_layers(env)
    function = getattr(maker, "func", maker)
    name = function.__name__ if inspect.isroutine(function) else ""
    return Identity(
        name if name.isidentifier() else None,
        spec_id_of(found[-1] if found else env),
        [type(layer).__name__ for layer in found] or None,
        _arguments(found) | _digests("", {**getattr(maker, "keywords", {}), **kwargs}),
    )
