"""Reinforcement learning for TensorFlow and Keras, with compiled training loops."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from tfagents_lite.errors import Error
from tfagents_lite.lazy import lazy_attributes as _lazy_attributes
from tfagents_lite.startup import require_tensorflow_backend as _require_tensorflow_backend
from tfagents_lite.startup import watch_for_forks as _watch_for_forks
from tfagents_lite.version import VERSION as _VERSION

if _TYPE_CHECKING:
    from tfagents_lite import (
        callbacks,
        envs,
        errors,
        experience,
        exploration,
        heads,
        losses,
        networks,
        ops,
        schedules,
        settings,
    )
    from tfagents_lite.agent.agent import Agent
    from tfagents_lite.algorithms.a2c import A2C
    from tfagents_lite.algorithms.ddpg import DDPG
    from tfagents_lite.algorithms.dqn import DQN
    from tfagents_lite.algorithms.estimation import Estimate, estimate_return
    from tfagents_lite.algorithms.pgpe import PGPE
    from tfagents_lite.algorithms.ppo import PPO
    from tfagents_lite.algorithms.sac import SAC
    from tfagents_lite.algorithms.td3 import TD3
    from tfagents_lite.algorithms.xqc import XQC
    from tfagents_lite.envs.checking import check_env
    from tfagents_lite.experience.dataset import Dataset
    from tfagents_lite.loading import load
    from tfagents_lite.policies.policy import Policy
    from tfagents_lite.running.playable import Player
    from tfagents_lite.running.recording import record
    from tfagents_lite.serving.client import load_policy

__version__ = _VERSION
__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PGPE",
    "PPO",
    "SAC",
    "TD3",
    "XQC",
    "Agent",
    "Dataset",
    "Error",
    "Estimate",
    "Player",
    "Policy",
    "callbacks",
    "check_env",
    "envs",
    "errors",
    "estimate_return",
    "experience",
    "exploration",
    "heads",
    "load",
    "load_policy",
    "losses",
    "networks",
    "ops",
    "record",
    "schedules",
    "settings",
]

_find = _lazy_attributes(
    __name__,
    {
        **{name: f"algorithms.{name.lower()}" for name in __all__ if name.isupper()},
        **{name: name for name in __all__ if name.islower()},
        "Dataset": "experience.dataset",
        "Estimate": "algorithms.estimation",
        "estimate_return": "algorithms.estimation",
        "record": "running.recording",
        "Player": "running.playable",
        "Policy": "policies.policy",
        "Agent": "agent.agent",
        "check_env": "envs.checking",
        "load": "loading",
        "load_policy": "serving.client",
    },
)


if not _TYPE_CHECKING:  # Or a misspelt name would pass a checker.

    def __getattr__(name: str) -> _Any:
        if name in __all__:
            _require_tensorflow_backend()
        return _find(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_watch_for_forks()
if "keras" in _sys.modules:
    # Keras is already paid for: register the classes that a policy's `.keras` file names.
    _require_tensorflow_backend()
    __import__("tfagents_lite.policies.named")
