"""Which envs are known to be simulators: the twins, and Gymnasium's and ALE's own."""

from typing import Any

import gymnasium

from tfagents_lite.envs.wrappers import layers

_SIMULATORS = ("gymnasium.envs.", "ale_py.")
_WRAPPERS = ("gymnasium.wrappers.", "gymnasium.vector.", "tfagents_lite.envs.")
# Gymnasium's wrappers that call a user's function or write files.
_WITH_EFFECTS = {"TransformAction", "TransformObservation", "TransformReward", "RecordVideo"}


def is_simulator_id(env_id: str | None) -> bool:
    """Whether the id is registered to a known simulator's code. It imports nothing."""
    if env_id is None or env_id.startswith("tf/"):
        return env_id is not None
    spec = gymnasium.registry.get(env_id)
    if spec is None:
        return env_id.startswith("ALE/")  # Registered only once ale_py is imported.
    return str(spec.entry_point).startswith(_SIMULATORS) and not spec.additional_wrappers


def is_simulator(env: Any) -> bool:
    """Whether stepping `env` runs none of the user's code, and so cannot act on the world."""
    return all(
        type(layer).__module__.startswith(_SIMULATORS + _WRAPPERS)
        and type(layer).__name__ not in _WITH_EFFECTS
        and not {"step", "reset"} & vars(layer).keys()
        for layer in layers(env)
    )
