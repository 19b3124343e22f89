"""Reinforcement learning for TensorFlow and Keras, with compiled training loops."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from tfagents_lite.backend import require_tensorflow_backend as _require_tensorflow_backend
from tfagents_lite.errors import Error
from tfagents_lite.lazy import lazy_attributes as _lazy_attributes

if _TYPE_CHECKING:
    from tfagents_lite import callbacks, envs, networks, ops, schedules, settings
    from tfagents_lite.agents.a2c import A2C
    from tfagents_lite.agents.agent import Agent
    from tfagents_lite.agents.ddpg import DDPG
    from tfagents_lite.agents.dqn import DQN
    from tfagents_lite.agents.loading import load
    from tfagents_lite.agents.pgpe import PGPE
    from tfagents_lite.agents.ppo import PPO
    from tfagents_lite.agents.sac import SAC
    from tfagents_lite.agents.td3 import TD3
    from tfagents_lite.envs.checking import check_env
    from tfagents_lite.serving.client import load_policy

__version__ = "0.1.0"
__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PGPE",
    "PPO",
    "SAC",
    "TD3",
    "Agent",
    "Error",
    "callbacks",
    "check_env",
    "envs",
    "load",
    "load_policy",
    "networks",
    "ops",
    "schedules",
    "settings",
]

_find = _lazy_attributes(
    __name__,
    {
        **{name: f"agents.{name.lower()}" for name in __all__ if name.isupper()},
        **{
            name: name for name in ("callbacks", "envs", "networks", "ops", "schedules", "settings")
        },
        "Agent": "agents.agent",
        "check_env": "envs.checking",
        "load": "agents.loading",
        "load_policy": "serving.client",
    },
)


def __getattr__(name: str) -> _Any:
    if name in __all__:
        _require_tensorflow_backend()
    return _find(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if "keras" in _sys.modules:
    # Keras is already paid for: register the classes that a policy's `.keras` file names.
    _require_tensorflow_backend()
    __import__("tfagents_lite.policies.kinds")
