"""Keras builders for the default networks, and helpers for any model."""

from tfagents_lite.networks.builders import (
    Dueling,
    action_critic,
    cnn,
    hidden_layers,
    mlp,
    squashed_actor,
)
from tfagents_lite.networks.models import flatten, layers_in, unflatten
from tfagents_lite.networks.reach import Reach

__all__ = [
    "Dueling",
    "Reach",
    "action_critic",
    "cnn",
    "flatten",
    "hidden_layers",
    "layers_in",
    "mlp",
    "squashed_actor",
    "unflatten",
]
