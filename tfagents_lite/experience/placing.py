"""Where a buffer lives: on the accelerator, or in host memory.

Outside XLA, a GPU writes rows by copying the whole variable to the host and back: always for
integers, and for floats once determinism is on. So only XLA writes to a buffer on a device.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tfagents_lite.compiling import HOST, Placement
from tfagents_lite.experience.buffer import Buffer, Layout

# Beyond this a buffer stays in host memory, and leaves the accelerator's to the networks.
_LARGEST_ON_DEVICE = 2**30


def is_too_large(layout: Layout, placement: Placement) -> bool:
    """Whether a buffer is too large for the accelerator. XLA then compiles only the update."""
    return placement.device != HOST and layout.bytes > _LARGEST_ON_DEVICE


def new_buffer(layout: Layout, placement: Placement, on_host: bool) -> Buffer:
    return placement.unreplicated(lambda: Buffer(layout), HOST if on_host else None)


def _assign(buffer: Buffer, source: Buffer) -> None:
    for name, variable in buffer.variables.items():
        with tf.device(variable.device):
            variable.assign(source.variables[name])


def host_version(buffer: Buffer) -> Buffer:
    """`buffer` if it is in host memory, and else a copy of it there."""
    if buffer.variables["span"].device.endswith(HOST):
        return buffer
    with tf.device(HOST):
        copy = Buffer(buffer.layout)
    _assign(copy, buffer)
    return copy


@contextlib.contextmanager
def written_on_host(buffer: Buffer) -> Iterator[Buffer]:
    """For writes outside XLA. A buffer on a device crosses once each way, however many they are."""
    staged = host_version(buffer)
    # Outside a device's scope, each op would copy its inputs to the first GPU.
    with tf.device(HOST):
        yield staged
    if staged is not buffer:
        _assign(buffer, staged)
