"""What an export takes and gives, by the names that its callers use."""

import numpy as np

from tfagents_lite.spaces.memory import NEXT_STATE, STATE, Memory
from tfagents_lite.spaces.task import Arrays, Task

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


class Wire:
    def __init__(self, task: Task, memory: Memory | None) -> None:
        self.task, self.memory, actions = task, memory, task.actions
        self.fields = {wire_name(f.name, memory is not None): f for f in task.fields}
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
        return {name: fields[f.name].astype(f.wire_dtype) for name, f in self.fields.items()}

    def send(self, fields: Arrays) -> Arrays:
        """The export's inputs, from the policy's fields."""
        return self.send_observation(fields) | memory_inputs(self.memory, fields)

    def receive(self, outputs: Arrays) -> Arrays:
        """The export's outputs, with the parts of an action joined under `action`."""
        nesting = self.task.actions.nesting
        return outputs | {"action": nesting.join(outputs)} if nesting else outputs
