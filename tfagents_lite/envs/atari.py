"""Seeding an Atari episode without reading the ROM again. Subprocesses import this.

ALE takes a seed only when it loads a ROM, which takes ten times as long as a reset. A newly
loaded game differs between seeds only in the Mersenne Twister behind its sticky actions. So a
copy of one, with that generator replaced, is the same state.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np


def _with_length(text: bytes) -> bytes:
    return struct.pack("<i", len(text)) + text


def _generator(seed: int) -> bytes:
    """A new generator, as ALE writes it."""
    _, words, position, *_ = np.random.RandomState(seed % 2**32).get_state()
    return _with_length(" ".join(map(str, [*words.tolist(), position])).encode())  # type: ignore[attr-defined]


def _reseeder(state: bytes, seed: int) -> Callable[[int], bytes] | None:
    """From a newly loaded game's state, the one of any other seed. None if ALE's format differs."""
    before, old, after = state.partition(_generator(seed))
    end = len(before) + len(old)
    # The generator ends a longer string, whose length comes first.
    starts = (at for at in range(end - 4) if before[at : at + 4] == struct.pack("<i", end - at - 4))
    at = next(starts, None) if old else None
    if at is None:
        return None
    return lambda new: before[:at] + _with_length(before[at + 4 :] + _generator(new)) + after


class QuickLoad:
    """Stands in for an `AtariEnv`'s `load_game`, once it has matched a real load's state."""

    def __init__(self, env: Any) -> None:
        self._ale, self._load = env.ale, env.load_game
        self._reseed: Callable[[int], bytes] | None = None
        self._checked: bool | None = None

    def __call__(self) -> None:
        import ale_py

        seed = self._ale.getInt("random_seed")
        if self._checked and self._reseed:
            self._ale.restoreState(ale_py.ALEState(self._reseed(seed)))
            return
        self._load()
        state = self._ale.cloneState(include_rng=True).serialize()
        if self._checked is None and self._reseed is None:
            self._reseed, self._first = _reseeder(state, seed), seed
        elif self._checked is None and self._reseed and seed != self._first:
            self._checked = self._reseed(seed) == state
