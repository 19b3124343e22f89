"""Matching the columns of a table by name, where they are the entries of one space."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def as_text(names: Iterable[Any]) -> list[str]:
    return ["/".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in names]


def column_names(table: Any) -> list[Any] | None:
    """Those of a DataFrame or a structured array, and None for anything else."""
    names = table.dtype.names if isinstance(table, np.ndarray) else getattr(table, "columns", None)
    return None if names is None else list(names)


def positions(wanted: Sequence[str], given: Sequence[str]) -> list[int] | None:
    """Where each name of `wanted` is in `given`, or None if the names do not match.

    Some or all of `given` may share a prefix or a suffix, as `next_stock` is matched to `stock`.
    """
    place = {name: index for index, name in enumerate(given)}
    if not len(wanted) == len(given) == len(place):
        return None
    affixes = [("", "")]
    if added := min(place.keys() - set(wanted), default=None):
        affixes = [added.partition(name)[::2] for name in wanted if name and name in added]
    for prefix, suffix in affixes:
        found = [place.get(prefix + name + suffix, place.get(name, -1)) for name in wanted]
        # Digits are no affix: x1 and x11 are two columns.
        if sorted(found) == list(range(len(given))) and not (prefix + suffix).isdigit():
            return found
    return None


def in_order(value: Any, wanted: Sequence[str], batched: bool) -> Any:
    """A table, a Series that is one row, or a list of such rows, with its columns as `wanted`."""
    if batched and isinstance(value, list | tuple):
        return [in_order(row, wanted, False) for row in value]
    names = column_names(value)
    if names is None and not batched and hasattr(value, "iloc"):
        names = list(value.index)
    order = None if names is None else positions(wanted, as_text(names))
    if names is None or order is None:
        return value
    return np.stack([np.asarray(value[names[index]]) for index in order], axis=-1)
