"""From a task's flat arrays back to the nests and dtypes of its spaces."""

from typing import Any

import numpy as np

from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.description import KeyPath, nest_like, space_leaves
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.task import Arrays, Task


def observations_of(task: Task, frames: Arrays) -> Any:
    by_path = {field.path: frames[field.name] for field in task.fields}
    spaces = dict(space_leaves(task.env_space, "observation"))

    def column(path: KeyPath) -> np.ndarray:
        space = spaces[path]
        if path[:1] == (MASK,):
            # The mask's own leaves lie side by side in one field.
            sizes = {p: int(np.prod(x.shape or ())) for p, x in spaces.items() if p[:1] == (MASK,)}
            start = sum(list(sizes.values())[: list(sizes).index(path)])
            by_path[path] = frames[MASK][:, start : start + sizes[path]]
        return by_path[path].reshape(-1, *(space.shape or ())).astype(space.dtype, copy=False)

    return nest_like(task.env_space, column)


def actions_of(actions: Actions, rows: np.ndarray) -> Any:
    if actions.nesting is None:
        return actions.cast(rows.reshape(-1, *actions.shape))
    named = {}
    for part in actions.nesting.parts:
        values = rows[:, part.columns].reshape(-1, *part.space.shape)
        whole = part.space.dtype.kind != "f"
        named[part.name] = (np.rint(values) if whole else values).astype(part.space.dtype)
    return actions.nesting.nest(named)


def arguments_of(task: Task, before: Arrays, sent: np.ndarray, after: Arrays) -> dict[str, Any]:
    """The arguments of `Dataset.from_arrays` that these give. Only a stack's last frame is kept."""
    found: dict[str, Any] = {
        "observation_space": task.env_space,
        "action_space": task.actions.space,
    }
    stacked = [field.name for field in task.inputs if task.frame_stack > 1]
    for side, fields in (("", before), ("next_", after)):
        frames = fields | {name: fields[name][:, -1].copy() for name in stacked}
        found[f"{side}observations"] = observations_of(task, frames)
        if task.masked and task.mask and not task.mask.in_observation:
            found[f"{side}action_masks"] = task.actions.given_mask(fields[MASK])
    return found | {"actions": actions_of(task.actions, sent)}
