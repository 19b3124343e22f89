"""An exported policy on a server."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.recipe import Recipe
from tfagents_lite.errors import SpaceError
from tfagents_lite.serving.exported import ExportedPolicy
from tfagents_lite.serving.rest import Server
from tfagents_lite.serving.wire import Wire, mask_name, wire_name
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.description import identifiers
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.task import NEXT_STATE, Arrays, Memory, Task, tensor_names


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping | tuple):
        for key in sorted(value, key=str) if isinstance(value, Mapping) else range(len(value)):
            yield from _leaves(value[key], (*path, key))
    else:
        yield path, value


def _plain(action: np.ndarray) -> Any:
    return int(action) if action.ndim == 0 and action.dtype.kind == "i" else np.asarray(action)


class ServedPolicy(ExportedPolicy):
    """A server tells only its inputs' names and shapes, so the nesting is read off the caller's."""

    _run: Server

    def __init__(self, server: Server, action_space: gymnasium.Space | None) -> None:
        self._run, self._parts = server, [x for x in server.outputs if x.startswith("action")]
        self._declared = None if action_space is None else self._fitting(Actions(action_space))
        self._wanted, self._memory = dict(server.inputs), None
        if NEXT_STATE in server.outputs:
            size, reward = self._wanted.pop("state")[1][0], self._wanted.pop("reward", None)
            self._memory = Memory(size, reward is not None)

    def _policy_memory(self) -> Memory | None:
        return self._memory

    def _names(self, paths: list[Any]) -> list[str]:
        return [wire_name(name, self._memory is not None) for name in tensor_names(paths)]

    def _fitting(self, actions: Actions) -> Actions:
        names = [part.name for part in actions.nesting.parts] if actions.nesting else ["action"]
        if sorted(names) != sorted(self._parts):
            raise SpaceError(f"The served policy gives {self._parts}, not {actions.space}.")
        return actions

    def _member(self, outputs: Arrays) -> Any:
        if (actions := self._declared) is not None:
            row = (actions.nesting.join(outputs) if actions.nesting else outputs["action"])[0]
            actions.encode(actions.member(row))  # Raises if it is of another space.
            return actions.member(row)
        parts = {name.removeprefix("action_"): _plain(outputs[name][0]) for name in self._parts}
        if parts.keys() == set(map(str, range(len(parts)))):
            return tuple(parts[str(index)] for index in range(len(parts)))
        return parts["action"] if self._parts == ["action"] else parts

    def _mask_input(self, path: tuple[Any, ...]) -> str:
        """The input for a piece of a mask: that of its part of the action, if it has its own."""
        outputs = (identifiers([("action", *path[:end])])[0] for end in range(len(path), 0, -1))
        return next((name for name in map(mask_name, outputs) if name in self._wanted), MASK)

    def _masks(self, mask: Any, batched: bool) -> dict[str, Any]:
        """A mask, which may come in pieces, as one array per input."""
        if not (
            isinstance(mask, Mapping) or (isinstance(mask, tuple) and not np.isscalar(mask[0]))
        ):
            return {MASK: mask}
        found: dict[str, list[np.ndarray]] = {}
        for path, x in _leaves(mask):
            if x is not None:
                flags = np.reshape(x, (len(x), -1) if batched else -1)
                found.setdefault(self._mask_input(path), []).append(flags)
        return {name: np.hstack(pieces) for name, pieces in found.items()}

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        wanted = self._wanted
        seen = {name for name in wanted if name.partition("__")[0] != MASK}
        lone = seen == {"observation"} and not isinstance(observation, Mapping)
        leaves = {(): observation} if lone else dict(_leaves(observation))
        paths = [path for path in leaves if path[:1] != (MASK,)]
        given = {name: leaves[path] for name, path in zip(self._names(paths), paths, strict=True)}
        if mask is None and isinstance(observation, Mapping):
            mask = observation.get(MASK)
        if mask is not None:
            given |= self._masks(mask, batched)
        if given.keys() != wanted.keys():
            raise SpaceError(f"The served policy takes {sorted(wanted)}, not {sorted(given)}.")
        inputs = {}
        for name, (dtype, shape) in wanted.items():
            values = np.asarray(given[name]) if batched else np.asarray(given[name])[None]
            if values.shape[1:] != shape or not values.ndim:
                raise SpaceError(f"Each {name} must have shape {shape}, not {values.shape[1:]}.")
            with np.errstate(invalid="ignore"):
                inputs[name] = values.astype(dtype)
            if dtype.kind != "f" and (inputs[name] != values).any():
                raise SpaceError(f"{name} holds values that are not {dtype}.")
        return inputs

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> Arrays:
        self._fitting(task.actions)
        results = super()._actions(task, fields, draw)
        actions = results["action"]
        for action in map(task.actions.member, actions) if task.actions.nesting else actions:
            task.actions.encode(action)  # Raises if the model was made for another action space.
        return results

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        maker = EnvMaker(env, {**(kwargs or {}), **extra}, Recipe().but(**shaping))
        wanted = {name: shape for name, (_, shape) in self._wanted.items()}
        if isinstance(space := maker.spaces[0], gymnasium.spaces.Dict):
            # Training may have left some keys out.
            names = {key: self._names([(key,)])[0] for key in space}
            keys = [
                k
                for k, name in names.items()
                if any(f"{x}_".startswith(f"{name}_") for x in wanted)
            ]
            maker.recipe = dataclasses.replace(maker.recipe, observation_keys=keys or None)
        stacks = {shape[0] for shape in wanted.values() if shape}
        for task in map(maker.task, sorted({1, *stacks})):
            if task.actions.nesting:
                task.actions.nesting.sorted_masks = MASK in wanted
            if {name: x.shape for name, x in Wire(task, self._memory).fields.items()} == wanted:
                return maker, task
        maker.close()
        raise SpaceError(f"The served policy takes {wanted}, which {maker.name} does not give.")
