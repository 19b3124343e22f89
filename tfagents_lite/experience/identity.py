"""Hashes by which a row is recognised elsewhere. Agents store them, so they must never change."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfagents_lite.experience import tables
from tfagents_lite.spaces.schema import Categories, Schema, category_key

WINDOW = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)


def _mixed(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def _text_bits(texts: Any) -> np.ndarray:
    digests = (hashlib.sha256(category_key(x).encode(errors="replace")).digest() for x in texts)
    return np.array([int.from_bytes(x[:8], "little") for x in digests], np.uint64)


def _number_bits(values: Any) -> np.ndarray:
    # Adding zero makes -0.0 equal to 0.0. A blank is infinity, since NaN has many forms.
    rounded = np.asarray(values, np.float32) + np.float32(0)
    return (
        np.where(np.isnan(rounded), np.float32(np.inf), rounded).view(np.uint32).astype(np.uint64)
    )


def _parts(
    observations: Any, actions: Any, schema: Schema | None
) -> Iterator[tuple[str, Any, Any]]:
    """For each array, a name, the array, and a function from some of its rows to their bits."""
    if schema is None:
        for side, column in (("observation", observations), ("action", actions)):
            for path, values in tables.leaves(column):
                yield "/".join([side, *map(str, path)]), values, _number_bits
        return
    for x in schema.observation:
        if isinstance(x, Categories):
            bits: Any = _text_bits(["", *x.values]).take
        else:
            bits = lambda rows, x=x: _number_bits(x.decode(rows))  # noqa: E731
        yield f"observation/{category_key(x.name)}", observations[x.name], bits
    for column in schema.action:
        values = actions[column.name] if len(schema.action) > 1 else actions
        bits = _number_bits
        if labels := column.labels:
            bits = (_text_bits if isinstance(labels[0], str) else _number_bits)(labels).take
        yield f"action/{category_key(column.name)}", values, bits


def contents(
    observations: Any, actions: Any, rewards: np.ndarray, schema: Schema | None
) -> np.ndarray:
    """A hash of each row's values. It is a sum over columns, so their order does not matter."""
    parts = [*_parts(observations, actions, schema), ("reward", rewards, _number_bits)]
    total = np.zeros(len(rewards), np.uint64)
    for name, values, bits_of in parts:
        salts = _mixed(_text_bits([name]) + np.arange(values[0].size, dtype=np.uint64) * _ODD)
        for block in tables.blocks(len(total), 128 * values[0].size):
            bits = bits_of(values[block]).reshape(block.stop - block.start, -1)
            total[block] += _mixed(bits + salts[: bits.shape[1]]).sum(axis=1, dtype=np.uint64)
    return total.astype(np.uint32)


def contexts(content: np.ndarray) -> np.ndarray:
    """A hash of each row's `content` and that of the rows before it, `WINDOW` in all."""
    found = np.empty_like(content)
    for block in tables.blocks(len(content), 128):
        start = max(0, block.start - WINDOW)
        hashes, width = content[start : block.stop].astype(np.uint64), 1
        while width < WINDOW:
            hashes[width:] += hashes[:-width] * _ODD
            hashes, width = _mixed(hashes + _ODD), 2 * width
        found[block] = hashes[block.start - start :].astype(np.uint32)
    return found
