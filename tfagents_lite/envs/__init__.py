"""Environments written in TensorFlow or JAX, which train as a single compiled program."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from tfagents_lite.envs.classic import (
        Acrobot,
        CartPole,
        MountainCar,
        MountainCarContinuous,
        Pendulum,
    )
    from tfagents_lite.envs.environment import Environment, State, TimeStep
    from tfagents_lite.envs.jax_envs import from_jax

__all__ = [
    "Acrobot",
    "CartPole",
    "Environment",
    "MountainCar",
    "MountainCarContinuous",
    "Pendulum",
    "State",
    "TimeStep",
    "from_jax",
]

# Env subprocesses import this package, and must not import TensorFlow.
_BASES = ["Environment", "State", "TimeStep"]
_TWINS = [name for name in __all__ if name not in (*_BASES, "from_jax")]
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__, [], {"environment": _BASES, "classic": _TWINS, "jax_envs": ["from_jax"]}
)
