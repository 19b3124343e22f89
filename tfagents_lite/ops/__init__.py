"""Pure batched maths. Each function runs eagerly, in a graph and under XLA."""

from tfagents_lite.ops.averages import moving_average
from tfagents_lite.ops.distributions import project
from tfagents_lite.ops.evolution import centered_ranks, pgpe_gradients
from tfagents_lite.ops.keys import fold_key, normal_like
from tfagents_lite.ops.returns import gae, n_step_return
from tfagents_lite.ops.targets import double_q_target, huber, mask_values, q_target, select

__all__ = [
    "centered_ranks",
    "double_q_target",
    "fold_key",
    "gae",
    "huber",
    "mask_values",
    "moving_average",
    "n_step_return",
    "normal_like",
    "pgpe_gradients",
    "project",
    "q_target",
    "select",
]
