"""Made-up but valid observations, for checking that two policies agree."""

import numpy as np
from gymnasium import spaces

from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.memory import STATE, Memory
from tfagents_lite.spaces.task import Arrays, Task

_PLAUSIBLE_WIDTH = 1e6


def _values(field: Field, unit: np.ndarray) -> np.ndarray:
    if field.categories is not None:
        return np.asarray(field.categories[0] + np.floor(unit * field.categories[1]))
    assert isinstance(field.space, spaces.Box)
    low, high = (bound.astype(np.float64) for bound in (field.space.low, field.space.high))
    wide = ~(high / 2 - low / 2 < _PLAUSIBLE_WIDTH)
    near = np.clip(0.0, low, high)
    low, high = (
        np.where(wide, np.maximum(low, near - 2), low),
        np.where(wide, np.minimum(high, near + 2), high),
    )
    values = low + unit * (high - low)
    return np.asarray(values if field.space.dtype.kind == "f" else np.round(values))


def examples(task: Task, count: int, memory: Memory | None = None) -> Arrays:
    """The same batch in every release of NumPy, since checkpoints hold outputs for it."""
    generator = np.random.RandomState(0)
    batch = {
        f.name: _values(f, generator.random_sample((count, *f.shape))).astype(f.dtype)
        for f in task.fields
    }
    if task.mask is not None and task.masked:
        chosen = task.mask.offsets + generator.randint(
            task.mask.counts, size=(count, len(task.mask.counts))
        )
        np.put_along_axis(batch[task.mask.name], chosen, 1, axis=1)
    if memory:
        batch[STATE] = generator.uniform(-0.5, 0.5, (count, memory.size)).astype(np.float32)
        batch[STATE][0] = 0
    return batch
