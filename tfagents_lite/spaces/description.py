"""Taking Gymnasium spaces apart, naming their leaves, and storing them as strict JSON."""

import contextlib
import keyword
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import FormatError, SpaceError

KeyPath = tuple[str | int, ...]
# A few bytes of a file can describe a space of any size. This admits a 4K colour image.
_MAX_BYTES = 2**26
_CATEGORY_BYTES = 4
# What each leaf counts for at least, which limits their number.
_LEAF_BYTES = 2**14
# NumPy refuses more, so no more need be multiplied.
_MAX_AXES = 64


def label(role: str, path: KeyPath) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def space_leaves(
    space: spaces.Space, role: str, path: KeyPath = ()
) -> Iterator[tuple[KeyPath, spaces.Space]]:
    """A Dict's parts come in the order of their keys."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from space_leaves(space[key], role, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from space_leaves(part, role, (*path, index))
    elif isinstance(space, spaces.Box) or categories(space) is not None:
        yield path, space
    else:
        raise unsupported(space, label(role, path))


def nest_like(space: spaces.Space, value_at: Callable[[KeyPath], Any], path: KeyPath = ()) -> Any:
    """One value per leaf, in dicts and tuples as `space` has them."""
    if isinstance(space, spaces.Dict):
        return {key: nest_like(part, value_at, (*path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest_like(part, value_at, (*path, i)) for i, part in enumerate(space.spaces))
    return value_at(path)


def value_at_path(value: Any, path: KeyPath) -> Any:
    for key in path:
        value = value[key]
    return value


def identifiers(paths: list[KeyPath], reserved: Collection[str] = ()) -> list[str]:
    """Unique lower-case identifiers. A path that already is one keeps it."""
    plain = ["_".join(map(str, path)) for path in paths]
    names: dict[int, str] = {}
    taken: set[str] = set()
    for index in sorted(
        range(len(paths)), key=lambda i: not re.fullmatch(r"[a-z]\w*", plain[i], re.A)
    ):
        base = re.sub(r"[^a-z0-9_]", "_", plain[index].lower())
        if not base[:1].isalpha() or keyword.iskeyword(base) or base in reserved:
            base = f"observation_{base}" if base else "observation"
        name, copies = base, 1
        while name in taken:
            copies += 1
            name = f"{base}_{copies}"
        names[index] = name
        taken.add(name)
    return [names[index] for index in range(len(paths))]


def unsupported(space: Any, role: str) -> SpaceError:
    kinds = "Box, Discrete, MultiDiscrete and MultiBinary, alone or inside Dict and Tuple"
    return SpaceError(
        f"The {role} space {space!r} is not supported. The Gymnasium spaces {kinds} are."
    )


def _bound(bound: np.ndarray) -> Any:
    # JSON has no infinity, and one number stands for a bound that is the same everywhere.
    values = [str(x) if x in (np.inf, -np.inf) else x for x in bound.ravel().tolist()]
    return values[0] if len(set(values)) == 1 else values


def describe(space: spaces.Space, ordered: bool = False) -> dict[str, Any]:
    """A Dict's keys are sorted, so that equal spaces give equal results, unless `ordered`."""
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
        keys = list(space.spaces) if ordered else sorted(space.spaces, key=str)
        return {"type": "Dict", "spaces": [[key, describe(space[key], ordered)] for key in keys]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(part, ordered) for part in space.spaces]}
    raise unsupported(space, "observation")


def _count(value: Any, name: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} holds {value!r:.40}, not a whole number above 0")
    return value


def _bytes_needed(description: Any) -> int:
    """About how much memory one value of this space takes, found without making it."""
    match description["type"]:
        case "Dict":
            return sum(_bytes_needed(part) for _, part in description["spaces"])
        case "Tuple":
            return sum(map(_bytes_needed, description["spaces"]))
        case "Discrete":
            size = _count(description["n"], "n") * _CATEGORY_BYTES
        case "MultiDiscrete":
            counts = np.array(description["nvec"], object).flat
            size = sum(_count(n, "nvec") for n in counts) * _CATEGORY_BYTES
        case "MultiBinary" | "Box" as kind:
            size = math.prod(_count(n, "shape") for n in description["shape"][:_MAX_AXES])
            size *= _dtype(description).itemsize if kind == "Box" else 2 * _CATEGORY_BYTES
        case other:
            raise ValueError(f"there is no kind of space {other!r:.40}")
    return max(size, _LEAF_BYTES)


def _dtype(description: Any) -> np.dtype:
    name = description["dtype"]
    if not (isinstance(name, str) and name.isalnum() and np.dtype(name).kind in "fiub"):
        raise ValueError(f"the dtype {name!r:.40} is not numeric")
    return np.dtype(name)


@contextlib.contextmanager
def format_errors() -> Iterator[None]:
    """Whatever goes wrong with a stored description means that it is damaged."""
    try:
        yield
    except FormatError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        ArithmeticError,
        AssertionError,
        RecursionError,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise FormatError(f"The stored spaces are damaged: {cause.rstrip('.')}.") from error


def rebuild(description: Any, max_bytes: int = _MAX_BYTES) -> spaces.Space:
    """The space that `describe` was given. Raises `FormatError` if it cannot be."""
    with format_errors():
        if _bytes_needed(description) > max_bytes:
            raise ValueError(f"one value would take over {max_bytes // 2**20} MB")
        return _build(description)


def _build(description: dict[str, Any]) -> spaces.Space:
    match description["type"]:
        case "Box":
            shape, dtype = tuple(description["shape"]), _dtype(description)
            low, high = (
                np.array(description[end], object).astype(dtype) for end in ("low", "high")
            )
            low, high = (x.reshape(shape) if x.ndim else np.full(shape, x) for x in (low, high))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(
                description["nvec"], _dtype(description).type, start=description["start"]
            )
        case "MultiBinary":
            shape = tuple(description["shape"])
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Dict":
            return spaces.Dict([(key, _build(part)) for key, part in description["spaces"]])
    return spaces.Tuple([_build(part) for part in description["spaces"]])


def categories(space: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """The first value and the number of values of each element, or None for a Box."""
    if isinstance(space, spaces.Discrete):
        return np.array(space.start, np.int64), np.array(space.n, np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64), space.nvec.astype(np.int64)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.full(space.shape, 2, np.int64)
    return None
