"""The ways in which a network's output becomes an action."""

from tfagents_lite.heads.continuous import Clipped, Gaussian, Squashed, SquashedGaussian
from tfagents_lite.heads.discrete import Categorical, Greedy
from tfagents_lite.heads.head import Head
from tfagents_lite.heads.values import QValues

__all__ = [
    "Categorical",
    "Clipped",
    "Gaussian",
    "Greedy",
    "Head",
    "QValues",
    "Squashed",
    "SquashedGaussian",
]
