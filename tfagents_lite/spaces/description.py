"""Spaces as strict JSON, for checkpoints, cards and `.keras` files."""

from typing import Any

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import SpaceError


def unsupported(space: Any, role: str) -> SpaceError:
    kinds = "Box, Discrete, MultiDiscrete and MultiBinary"
    if role != "action":
        kinds += ", alone or inside Dict and Tuple"
    return SpaceError(
        f"The {role} space {space!r} is not supported. The Gymnasium spaces {kinds} are."
    )


def _bound(bound: np.ndarray) -> Any:
    # JSON has no infinity, and one number stands for a bound that is the same everywhere.
    values = [str(x) if x in (np.inf, -np.inf) else x for x in bound.ravel().tolist()]
    return values[0] if len(set(values)) == 1 else values


def describe(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {
            "type": "Box",
            "shape": list(space.shape),
            "dtype": np.dtype(space.dtype).name,
            "low": _bound(space.low),
            "high": _bound(space.high),
        }
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": np.dtype(space.dtype).name,
        }
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, spaces.Dict):
        keys = sorted(space.spaces, key=str)
        return {"type": "Dict", "spaces": [[key, describe(space[key])] for key in keys]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(part) for part in space.spaces]}
    raise unsupported(space, "observation")


def rebuild(description: dict[str, Any]) -> spaces.Space:
    match description["type"]:
        case "Box":
            shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
            low, high = (
                np.array(description[end], object).astype(dtype) for end in ("low", "high")
            )
            low, high = (x.reshape(shape) if x.ndim else np.full(shape, x) for x in (low, high))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(
                description["nvec"], np.dtype(description["dtype"]).type, start=description["start"]
            )
        case "MultiBinary":
            shape = tuple(description["shape"])
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Dict":
            return spaces.Dict({key: rebuild(part) for key, part in description["spaces"]})
        case "Tuple":
            return spaces.Tuple([rebuild(part) for part in description["spaces"]])
    raise SpaceError(f"Unknown kind of space: {description['type']!r}.")


def categories(space: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """The first value and the number of values of each element, or None for a Box."""
    if isinstance(space, spaces.Discrete):
        return np.array(space.start, np.int64), np.array(space.n, np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64), space.nvec.astype(np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.full(space.shape, 2, np.int64)
    return None
