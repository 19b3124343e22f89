"""Named arrays as rows of bytes, which are quick to keep in Python and cross into a graph whole."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.ops import Tensors


class Record:
    """The layout of one row. Each part is padded to whole float32 words."""

    def __init__(self, parts: Mapping[str, tuple[Any, Iterable[int]]]) -> None:
        """`parts` has each one's dtype and shape."""
        self.parts = {k: (np.dtype(dtype), tuple(shape)) for k, (dtype, shape) in parts.items()}
        self._words = [-(-x.itemsize * math.prod(shape) // 4) for x, shape in self.parts.values()]
        self.words = sum(self._words)
        self.dtype = np.dtype(
            {
                "names": list(self.parts),
                "formats": list(self.parts.values()),
                "offsets": (4 * np.cumsum([0, *self._words[:-1]])).tolist(),
                "itemsize": 4 * self.words,
            }
        )

    def under(self, prefix: str) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Its parts, for a longer record that holds this one."""
        return {f"{prefix}/{name}": part for name, part in self.parts.items()}

    def arrays(self, rows: bytes) -> dict[str, np.ndarray]:
        table = np.frombuffer(rows, self.dtype)
        return {name: table[name] for name in self.parts}

    def unpack(self, rows: tf.Tensor) -> Tensors:
        """The parts of float32 `[..., words]`."""
        found, lead = {}, list(rows.shape[:-1])
        pieces = tf.split(rows, self._words, axis=-1)
        for (name, (dtype, shape)), piece in zip(self.parts.items(), pieces, strict=True):
            if dtype != np.float32:
                piece = tf.reshape(piece, [*lead, -1, 2]) if dtype.itemsize == 8 else piece
                piece = tf.reshape(tf.bitcast(piece, dtype), [*lead, -1])[..., : math.prod(shape)]
            found[name] = tf.reshape(piece, [*lead, *shape])
        return found

    def pack(self, tensors: Tensors) -> tf.Tensor:
        """Parts of four or eight bytes a value, as float32 `[rows, words]`."""
        pairs = zip(self.parts.items(), self._words, strict=True)
        pieces = [
            tf.reshape(tf.bitcast(tf.cast(tensors[name], dtype), tf.float32), [-1, words])
            for (name, (dtype, _)), words in pairs
        ]
        return tf.concat(pieces, axis=1)
