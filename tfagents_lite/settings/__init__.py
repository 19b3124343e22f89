"""Declaring an agent's settings: the classes to derive from, the kinds, and checked types.

A setting is declared as in `caution: Free[Positive] = 0.1`. `Scheduled` also takes a schedule,
`Model` a Keras model or a function that makes one, and `Word` lets a `Literal` ignore case.
"""

from tfagents_lite.settings.base import AgentSettings
from tfagents_lite.settings.families import (
    ActorCriticSettings,
    GradientSettings,
    PopulationSettings,
    ReplaySettings,
)
from tfagents_lite.settings.types import (
    Activation,
    Converted,
    Fixed,
    Free,
    Kind,
    Model,
    Normalization,
    OptimizerChoice,
    Rate,
    Scheduled,
    ScheduledFraction,
)
from tfagents_lite.values import (
    Count,
    Flag,
    Fraction,
    NonNegative,
    Positive,
    Real,
    Sizes,
    Whole,
    Word,
)

__all__ = [
    "Activation",
    "ActorCriticSettings",
    "AgentSettings",
    "Converted",
    "Count",
    "Fixed",
    "Flag",
    "Fraction",
    "Free",
    "GradientSettings",
    "Kind",
    "Model",
    "NonNegative",
    "Normalization",
    "OptimizerChoice",
    "PopulationSettings",
    "Positive",
    "Rate",
    "Real",
    "ReplaySettings",
    "Scheduled",
    "ScheduledFraction",
    "Sizes",
    "Whole",
    "Word",
]
