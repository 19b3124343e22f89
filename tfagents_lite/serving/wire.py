"""What an export takes and gives, by the names that its callers use."""

import numpy as np

from tfagents_lite.spaces.actions import Actions, Part
from tfagents_lite.spaces.fields import MASK, MaskField
from tfagents_lite.spaces.task import NEXT_STATE, STATE, Arrays, Memory, Task

# The dtype of each tensor, and its shape without the batch axis.
Specs = dict[str, tuple[np.dtype, tuple[int, ...]]]


def wire_name(name: str, has_memory: bool) -> str:
    """A leaf of the observation gives way to the inputs that memory needs."""
    return f"observation__{name}" if has_memory and name in ("state", "reward") else name


def memory_inputs(memory: Memory | None, fields: Arrays) -> Arrays:
    """The inputs `state` and `reward`, from a policy's fields."""
    if memory is None:
        return {}
    return {"state": fields[STATE]} | (
        {"reward": fields[STATE][:, -1]} if memory.takes_reward else {}
    )


def mask_name(output: str) -> str:
    """The input that masks one part of an action, from the name of that part's output."""
    return f"{MASK}__{output.removeprefix('action_')}"


def _mask_of(part: Part) -> MaskField:
    field = MaskField(Actions(part.space), in_observation=False)
    field.name, field.path = mask_name(part.name), (MASK, *part.path)
    return field


class Wire:
    def __init__(self, task: Task, memory: Memory | None) -> None:
        self.task, self.memory, actions = task, memory, task.actions
        self.mask_parts: list[MaskField] = []
        """The inputs that take the mask's place, where the order of a flat one would be unclear."""
        if task.masked and actions.nesting and not actions.nesting.takes_flat_masks:
            self.mask_parts = list(map(_mask_of, actions.nesting.discrete_parts))
        fields = [*task.inputs, *self.mask_parts] if self.mask_parts else task.fields
        self.fields = {wire_name(f.name, memory is not None): f for f in fields}
        self.inputs: Specs = {name: (f.wire_dtype, f.shape) for name, f in self.fields.items()}
        self.outputs: Specs = {"action": (actions.wire_dtype, actions.shape)}
        """Those that every signature has."""
        if actions.nesting:
            self.outputs = {x.name: (x.wire_dtype, x.space.shape) for x in actions.nesting.parts}
        if memory:
            for name, x in memory_inputs(memory, {STATE: memory.zeros(1)}).items():
                self.inputs[name] = (x.dtype, x.shape[1:])
            self.outputs[NEXT_STATE] = self.inputs["state"]

    def send_observation(self, fields: Arrays) -> Arrays:
        if self.mask_parts and (nesting := self.task.actions.nesting):
            names = [field.name for field in self.mask_parts]
            fields = fields | dict(zip(names, nesting.split_mask(fields[MASK]), strict=True))
        return {name: fields[f.name].astype(f.wire_dtype) for name, f in self.fields.items()}

    def send(self, fields: Arrays) -> Arrays:
        """The export's inputs, from the policy's fields."""
        return self.send_observation(fields) | memory_inputs(self.memory, fields)

    def receive(self, outputs: Arrays) -> Arrays:
        """The export's outputs, with the parts of an action joined under `action`."""
        nesting = self.task.actions.nesting
        return outputs | {"action": nesting.join(outputs)} if nesting else outputs
