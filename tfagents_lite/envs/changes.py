"""What `agent.envs` has done to the training envs, which new envs need too."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np

from tfagents_lite.errors import UsageError

# The arguments of `EnvPool.access`: "set" or "call", a name, and the values.
Change = tuple[str, str, Sequence[Any]]


def copied(value: Any) -> Any:
    """A copy of containers and arrays, which an env may modify. Other objects are shared."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray | set) else value


@dataclasses.dataclass
class EnvChanges:
    done: list[Change] = dataclasses.field(default_factory=list)
    """In order. Pools that restart their envs share this list, so it changes in place."""
    lost: set[str] = dataclasses.field(default_factory=set)
    """The names of calls and values that earlier envs got and these have not."""
    revision: int = 0

    def add(self, kind: str, name: str, values: Sequence[Any]) -> None:
        if kind == "set":  # An earlier value matters only if a call may have read it.
            for index in reversed(range(len(self.done))):
                if self.done[index][0] == "call":
                    break
                if self.done[index][1] == name:
                    del self.done[index]
        self.done.append((kind, name, copied(values)))
        self.revision += 1

    def forget(self, name: str) -> None:
        if name not in self.lost and all(name != change[1] for change in self.done):
            return
        self.done[:] = [change for change in self.done if change[1] != name]
        self.lost.discard(name)
        self.revision += 1

    @property
    def values(self) -> dict[str, Sequence[Any]]:
        """The last values of each attribute that was set."""
        return {name: values for kind, name, values in self.done if kind == "set"}

    @property
    def missing(self) -> set[str]:
        return self.lost - {name for _, name, _ in self.done}

    def for_new_envs(self, overridden: Collection[str] = ()) -> Self:
        """Values are set again, unless `overridden`. A call may have effects, so it is lost."""
        kept: list[Change] = [("set", k, x) for k, x in self.values.items() if k not in overridden]
        calls = {name for kind, name, _ in self.done if kind == "call"}
        return type(self)(kept, (self.missing | calls) - {*overridden}, self.revision)

    def require_all(self, cause: str, way_out: str) -> None:
        if names := sorted(self.missing):
            raise UsageError(
                f"agent.envs had called or set {', '.join(names)}, and {cause}. {way_out}, or "
                f"use agent.envs.forget({names[0]!r}) if the envs do not need it."
            )
