"""The sizes of a replay's arrays, known before any is allocated."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.compute.memory import free_bytes
from tfagents_lite.errors import CapacityError
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.task import Task

_SHARE_FROM_BYTES = 1024
# Room for the frames that start episodes. Shorter episodes make old steps leave early.
_SPARE_FRAMES = 0.1


class Layout:
    def __init__(
        self, task: Task, action: tf.TensorSpec, settings: Mapping[str, Any], state_size: int = 0
    ) -> None:
        capacity, num_envs = settings["replay_capacity"], settings["num_envs"]
        rollout_length = settings["rollout_length"]
        self.priority_exponent = settings["priority_exponent"] if settings["prioritized"] else None
        self.task, self.action, self.num_envs = task, action, num_envs
        self._capacity = capacity
        self.rows = max(-(-capacity // num_envs), rollout_length)
        self.stack = task.frame_stack
        self.shared = [f for f in task.inputs if self.is_shared(f)]
        self.frames = math.ceil(self.rows * (1 + _SPARE_FRAMES)) + (self.stack + 1) * rollout_length
        self.tables: dict[str, dict[str, tuple[int, ...]]] = {
            "float32": {"action": tuple(action.shape), "reward": (), "terminated": (), "first": ()}
        }
        for field in task.fields:
            if field not in self.shared:
                columns = self.tables.setdefault(field.dtype.name, {})
                columns[f"before/{field.name}"] = columns[f"after/{field.name}"] = field.shape
        self.state_size = state_size
        if state_size:
            self.tables["float32"]["state"] = (state_size,)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two layouts of one task if their replays can take each other's variables."""
        return self.num_envs, self.rows, self.frames * bool(self.shared), self.priority_exponent

    def column(self, name: str) -> int:
        """Where a value starts in a row of the float32 table."""
        shapes = self.tables["float32"]
        return sum(map(math.prod, list(shapes.values())[: list(shapes).index(name)]))

    @staticmethod
    def is_shared(field: Field) -> bool:
        return field.stack > 1 or field.size * field.dtype.itemsize >= _SHARE_FROM_BYTES

    @property
    def bytes(self) -> int:
        row = sum(
            np.dtype(dtype).itemsize * sum(math.prod(shape) for shape in columns.values())
            for dtype, columns in self.tables.items()
        )
        frame = sum(f.dtype.itemsize * math.prod(f.frame_shape) for f in self.shared)
        return self.num_envs * (self.rows * (row + 8 * bool(frame)) + self.frames * frame)

    def require_room(self) -> None:
        if self.bytes > free_bytes() or self.rows * self.num_envs >= 2**30:
            raise CapacityError(
                f"A replay_capacity of {self._capacity:,} needs {self.bytes / 1e9:,.1f} GB, and "
                f"{free_bytes() / 1e9:,.1f} GB are free. Lower it, or shrink the observations: "
                "bytes take a quarter of floats, and frame_stack shares frames."
            )
