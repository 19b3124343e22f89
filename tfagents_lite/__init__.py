"""Reinforcement learning for TensorFlow and Keras, with compiled training loops."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

import lazy_loader as _lazy_loader

from tfagents_lite import startup as _startup
from tfagents_lite.errors import Error

if _TYPE_CHECKING:
    from tfagents_lite import (
        callbacks,
        costs,
        curiosity,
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
    from tfagents_lite.agent.team import Team
    from tfagents_lite.comparing.compare import compare
    from tfagents_lite.comparing.comparison import Comparison
    from tfagents_lite.envs.checking import Report, check_env
    from tfagents_lite.estimation.estimate import estimate_return
    from tfagents_lite.estimation.report import Estimate
    from tfagents_lite.experience.dataset import Dataset
    from tfagents_lite.loading import load
    from tfagents_lite.policy import Policy
    from tfagents_lite.running.evaluation import Best, Evaluation, Evaluator
    from tfagents_lite.running.playable import Choice, Player
    from tfagents_lite.running.recording import Recorder, record
    from tfagents_lite.running.reports import History
    from tfagents_lite.running.training_envs import LiveEnvs
    from tfagents_lite.serving.client import ExportedPolicy, load_policy
    from tfagents_lite.typed import A2C, DDPG, DQN, IQL, PGPE, PPO, SAC, TD3, XQC, Bandit

__version__ = "0.1.0"
__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "IQL",
    "PGPE",
    "PPO",
    "SAC",
    "TD3",
    "XQC",
    "Agent",
    "Bandit",
    "Best",
    "Choice",
    "Comparison",
    "Dataset",
    "Error",
    "Estimate",
    "Evaluation",
    "Evaluator",
    "ExportedPolicy",
    "History",
    "LiveEnvs",
    "Player",
    "Policy",
    "Recorder",
    "Report",
    "Team",
    "callbacks",
    "check_env",
    "compare",
    "costs",
    "curiosity",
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

# Imported on first use, since `--help` and env subprocesses must not wait for TensorFlow.
_import_name, __dir__, _ = _lazy_loader.attach(
    __name__,
    submodules=[
        "callbacks",
        "costs",
        "curiosity",
        "envs",
        "errors",
        "experience",
        "exploration",
        "heads",
        "losses",
        "networks",
        "ops",
        "schedules",
        "settings",
    ],
    submod_attrs={
        **{f"algorithms.{name.lower()}": [name] for name in __all__ if name.isupper()},
        "agent.agent": ["Agent"],
        "agent.team": ["Team"],
        "algorithms.bandit": ["Bandit"],
        "comparing.compare": ["compare"],
        "comparing.comparison": ["Comparison"],
        "envs.checking": ["Report", "check_env"],
        "estimation.estimate": ["estimate_return"],
        "estimation.report": ["Estimate"],
        "experience.dataset": ["Dataset"],
        "loading": ["load"],
        "policy": ["Policy"],
        "running.evaluation": ["Best", "Evaluation", "Evaluator"],
        "running.playable": ["Choice", "Player"],
        "running.recording": ["Recorder", "record"],
        "running.reports": ["History"],
        "running.training_envs": ["LiveEnvs"],
        "serving.client": ["ExportedPolicy", "load_policy"],
    },
)

if not _TYPE_CHECKING:  # Or a misspelt name would pass a checker.

    def __getattr__(name: str) -> object:
        if name in __all__:
            _startup.require_tensorflow_backend()
        return _import_name(name)


_startup.watch_for_forks()
if "keras" in _sys.modules:
    # Keras is imported already, so register the classes that a policy's `.keras` file names.
    _startup.require_tensorflow_backend()
    __import__("tfagents_lite.policy")
