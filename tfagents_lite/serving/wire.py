"""What an export takes and gives, by the names that its callers use."""

import numpy as np

from tfagents_lite.spaces.task import Arrays, Task

# The dtype of each tensor, and its shape without the batch axis.
Specs = dict[str, tuple[np.dtype, tuple[int, ...]]]


class Wire:
    def __init__(self, task: Task) -> None:
        self.task, actions = task, task.actions
        self.inputs: Specs = {f.name: (f.wire_dtype, f.shape) for f in task.fields}
        self.outputs: Specs = {"action": (actions.wire_dtype, actions.shape)}
        """Those that every signature has."""
        if actions.nesting:
            self.outputs = {x.name: (x.wire_dtype, x.space.shape) for x in actions.nesting.parts}

    def send(self, fields: Arrays) -> Arrays:
        """The export's inputs, from the policy's fields."""
        return {name: fields[name].astype(dtype) for name, (dtype, _) in self.inputs.items()}

    def receive(self, outputs: Arrays) -> Arrays:
        """The export's outputs, with the parts of an action joined under `action`."""
        nesting = self.task.actions.nesting
        return outputs | {"action": nesting.join(outputs)} if nesting else outputs
