"""How steps become batches for `train_step`, and when an update is due."""

from tfagents_lite.experience.base import Experience, Rollout, Signal
from tfagents_lite.experience.generations import Generation, Generations
from tfagents_lite.experience.replay import Replay, ReplayBatch
from tfagents_lite.experience.rollouts import Advantages, RolloutBatch, Rollouts, Steps
from tfagents_lite.preprocessing import RewardUnit, StateScaler
from tfagents_lite.recurrent import Sequences

__all__ = [
    "Advantages",
    "Experience",
    "Generation",
    "Generations",
    "Replay",
    "ReplayBatch",
    "RewardUnit",
    "Rollout",
    "RolloutBatch",
    "Rollouts",
    "Sequences",
    "Signal",
    "StateScaler",
    "Steps",
]
