"""Callbacks for `fit`. Most of Keras's own work too, and the rest are refused by name.

Whatever their order in the list, `Evaluate` runs first and `Checkpoint` last.
"""

from tfagents_lite.callbacks.scoring import Evaluate, StopAtReturn
from tfagents_lite.callbacks.storing import Checkpoint, Export
from tfagents_lite.callbacks.watching import TensorBoard, Video

__all__ = ["Checkpoint", "Evaluate", "Export", "StopAtReturn", "TensorBoard", "Video"]
