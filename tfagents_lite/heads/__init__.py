"""The ways in which a network's output becomes an action."""

from tfagents_lite.heads.continuous import Clipped, Gaussian, Squashed, SquashedGaussian
from tfagents_lite.heads.discrete import Categorical, Greedy
from tfagents_lite.heads.head import Head
from tfagents_lite.heads.mixed import CategoricalGaussian, GreedyClipped, for_space
from tfagents_lite.heads.values import QValues

__all__ = [
    "Categorical",
    "CategoricalGaussian",
    "Clipped",
    "Gaussian",
    "Greedy",
    "GreedyClipped",
    "Head",
    "QValues",
    "Squashed",
    "SquashedGaussian",
    "for_space",
]
