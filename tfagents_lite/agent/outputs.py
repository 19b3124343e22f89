"""Which limits on a network's output would keep the agent from learning."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfagents_lite.heads import Greedy, GreedyClipped, Head
from tfagents_lite.networks import bounds

# As near to 1 as a saturated tanh has to come.
_WHOLE_RANGE = 0.999


def _harmless(outputs: Head | Sequence[int], logits: bool) -> list[Sequence[str]]:
    """For each output that has to be checked, the last activations that do no harm."""
    if isinstance(outputs, GreedyClipped):
        return _harmless(outputs.choices, logits) + _harmless(outputs.levels, logits)
    if not isinstance(outputs, Head):
        # The longer choice adds log deviations, which may well be clipped.
        return [("log_softmax",) * logits] * min(outputs)
    logits = isinstance(outputs, Greedy) and not outputs.actions.binary
    return [(*outputs.harmless_activations, *("log_softmax",) * logits)] * outputs.size


def objection(
    name: str, model: keras.Layer, inputs: Any, outputs: Head | Sequence[int]
) -> str | None:
    """What to tell the user, if `model` cannot give all the values that the agent needs."""
    # A critic with several outputs gives the logits of a distribution.
    logits = name == "critic" and not isinstance(outputs, Head) and min(outputs) > 1
    harmless = _harmless(outputs, logits)
    low, high = bounds.output_limits(model, inputs, len(harmless))
    bounded = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
    last = bounds.last_activation(model, inputs) if len(bounded) else None
    for column in bounded:
        # Any function that spans what tanh does is as harmless, and a narrowed tanh is not.
        spans = low[column] <= -_WHOLE_RANGE and high[column] >= _WHOLE_RANGE
        allowed = harmless[column]
        if not ((spans and "tanh" in allowed) or (last != "tanh" and last in allowed)):
            return (
                f"The {name} ends in {last or 'a bounded function'}, which keeps its output "
                f"between {low[column]:.2g} and {high[column]:.2g}, so it cannot learn what it "
                "has to. End it in a linear layer: the agent adds any softmax, squashing and "
                "scaling itself."
            )
    return None
