"""The entries of each step's `info` that hindsight needs, kept beside a replay."""

from collections.abc import Sequence

import numpy as np

from tfagents_lite.experience.buffer import Buffer
from tfagents_lite.state import MisfitError


class InfoStore:
    """A line of JSON for each step that has one. For the others it is empty, and takes no room."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self._envs = buffer, buffer.layout.num_envs
        self._size = buffer.layout.rows * self._envs
        # By slot: the number of the step, which tells if another has taken the slot, and its JSON.
        self._held: dict[int, tuple[int, str]] = {}

    def add(self, row: int, texts: Sequence[str]) -> None:
        """Those of a rollout that starts at `row`, in the order of `[time, envs]`."""
        for step, text in enumerate(texts, row * self._envs):
            if text:
                self._held[step % self._size] = step, text

    def _text(self, step: int) -> str:
        number, text = self._held.get(step % self._size, (-1, ""))
        return text if number == step else ""

    def read(self, rows: np.ndarray, envs: np.ndarray) -> list[str]:
        if not self._held:
            return [""] * len(rows)
        return list(map(self._text, (rows * self._envs + envs).tolist()))

    def _steps(self) -> range:
        oldest, end = self.buffer.variables["span"].numpy().tolist()
        return range(oldest * self._envs, end * self._envs)

    def state(self) -> np.ndarray | None:
        """The bytes of a line of JSON for each slot."""
        if not self._held:
            return None
        steps = self._steps()
        lines = [""] * min(self._size, steps.stop)
        for step in steps:
            lines[step % self._size] = self._text(step)
        return np.frombuffer("\n".join(lines).encode(), np.uint8)

    def restore(self, state: np.ndarray, sources: Sequence[int] | np.ndarray | None) -> None:
        """`sources` has the slot that each step came from, if the replay has been converted."""
        try:
            lines = state.tobytes().decode().split("\n")
            for step in self._steps():
                slot = step % self._size
                if text := lines[slot if sources is None else sources[slot]]:
                    self._held[slot] = step, text
        except (UnicodeDecodeError, IndexError):
            raise MisfitError("its infos do not fit its replay") from None
