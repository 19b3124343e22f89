"""Taking Dict and Tuple spaces apart, and naming their leaves."""

import keyword
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from gymnasium import spaces

from tfagents_lite.spaces.description import categories, unsupported

Path = tuple[str | int, ...]


def label(role: str, path: Path) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def leaves(space: spaces.Space, role: str, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """A Dict's parts come in the order of their keys."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from leaves(space[key], role, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves(part, role, (*path, index))
    elif isinstance(space, spaces.Box) or categories(space) is not None:
        yield path, space
    else:
        raise unsupported(space, label(role, path))


def nest(space: spaces.Space, value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """One value per leaf, in dicts and tuples as `space` has them."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, value_at, (*path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, value_at, (*path, i)) for i, part in enumerate(space.spaces))
    return value_at(path)


def follow(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def identifiers(paths: list[Path], reserved: Collection[str] = ()) -> list[str]:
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
