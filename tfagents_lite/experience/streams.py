"""From the steps of many agents, which end in any order, to rollouts of consecutive steps."""

from collections.abc import Mapping, Sequence

import numpy as np


class Stream:
    """The finished steps of one agent in one episode that no rollout has taken yet."""

    __slots__ = ("column", "steps")

    def __init__(self) -> None:
        self.steps: list[bytes] = []
        self.column = -1
        """The column that ends in its last step taken, if any does."""


class Streams:
    """Fills each column of a rollout with runs of one stream's steps, as long as it can."""

    def __init__(self, columns: int, length: int) -> None:
        self._length, self.count = length, 0
        self._last = [Stream() for _ in range(columns)]
        self._waiting: dict[Stream, None] = {}  # Oldest first.

    def add(self, stream: Stream, step: bytes) -> None:
        stream.steps.append(step)
        self._waiting[stream] = None
        self.count += 1

    def take(self) -> tuple[bytes, np.ndarray]:
        """A rollout's steps, column after column, and `[columns, length]` flags for their breaks.

        There must be enough.
        """
        length = self._length
        columns: list[list[bytes]] = [[] for _ in self._last]
        first = np.zeros((len(columns), length), np.float32)

        def move(stream: Stream, index: int) -> None:
            column, room = columns[index], length - len(columns[index])
            if stream.steps and room:
                if stream.column != index:
                    first[index, len(column)] = 1
                    if self._last[index].column == index:
                        self._last[index].column = -1
                    self._last[index], stream.column = stream, index
                column += stream.steps[:room]
                del stream.steps[:room]
                if not stream.steps:
                    del self._waiting[stream]

        for index, stream in enumerate(self._last):
            if stream.column == index:
                move(stream, index)
        # Those that a column could go on with next time are broken up last.
        others = sorted(self._waiting, key=lambda stream: stream.column >= 0)[::-1]
        for index, column in enumerate(columns):
            while len(column) < length:
                move(others[-1], index)
                if not others[-1].steps:
                    others.pop()
        self.count -= first.size
        return b"".join(map(b"".join, columns)), first

    def snapshot(self, open_streams: Sequence[Stream]) -> dict[str, np.ndarray]:
        """`open_streams` are those that may get more steps."""
        streams = {x: i for i, x in enumerate(dict.fromkeys([*self._waiting, *open_streams]))}
        steps = b"".join([step for stream in streams for step in stream.steps])
        return {
            "steps": np.frombuffer(steps, np.uint8),
            "table": np.array([(len(x.steps), x.column) for x in streams], int).reshape(-1, 2),
            "open": np.array([streams[x] for x in open_streams], int),
        }

    def restore(self, saved: Mapping[str, np.ndarray], size: int) -> list[Stream]:
        """Take a `snapshot` of steps of `size` bytes, and return its open streams."""
        steps, streams = iter(saved["steps"].reshape(-1, size)), []
        for count, column in saved["table"].tolist():
            streams.append(stream := Stream())
            for _ in range(count):
                self.add(stream, next(steps).tobytes())
            if column >= 0:
                self._last[column], stream.column = stream, column
        return [streams[index] for index in saved["open"]]
