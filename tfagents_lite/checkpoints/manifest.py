"""What a checkpoint says beside its arrays."""

from typing import Any

import pydantic

from tfagents_lite.envs.identity import Identity


class BestScore(pydantic.BaseModel):
    mean_return: float
    steps: int


class Manifest(pydantic.BaseModel):
    """A field with a default is one that older checkpoints lack."""

    agent: str
    versions: dict[str, str]
    seed: pydantic.NonNegativeInt
    steps: pydantic.NonNegativeInt
    env_id: str | None
    env_name: str | None
    task: dict[str, Any]
    settings: dict[str, Any]
    requested: int
    preset_steps: int | None
    draws: int
    diverged: bool
    replay: bool
    best: BestScore | None
    env_title: str | None = None
    env_identity: Identity | None = None
    env_attributes: dict[str, list[Any]] = {}
    """What `set_attr` has set, as `to_json` gives it."""
    env_changes: list[str] = []
    """The names of what else `agent.envs` has done, which could not be stored."""
    lineage: dict[str, int] = {}
    unscored_step: int | None = None
    setting_changes: list[dict[str, Any]] = []
    trainable: dict[str, bool] = {}
    without_weight_decay: list[str] = []
    assigned_rates: list[str] = []
    """The optimizers whose rate was set by hand beside a schedule."""
