"""Environments written in TensorFlow, which train as a single compiled program."""

from typing import TYPE_CHECKING

from tfagents_lite.lazy import lazy_attributes

if TYPE_CHECKING:
    from tfagents_lite.envs.classic import (
        Acrobot,
        CartPole,
        MountainCar,
        MountainCarContinuous,
        Pendulum,
    )
    from tfagents_lite.envs.environment import Environment, State, TimeStep

__all__ = [
    "Acrobot",
    "CartPole",
    "Environment",
    "MountainCar",
    "MountainCarContinuous",
    "Pendulum",
    "State",
    "TimeStep",
]

__getattr__ = lazy_attributes(
    __name__,
    {
        **dict.fromkeys(__all__, "classic"),
        **dict.fromkeys(("Environment", "State", "TimeStep"), "environment"),
    },
)
