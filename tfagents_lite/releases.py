"""What a file means by a setting that it lacks: the value with which its release behaved."""

from collections.abc import Mapping
from typing import Any

# Settings that the first release did not have.
ADDED_SETTINGS: dict[str, Any] = {
    "env_thread": "caller",
    "wrappers": [],
    "reset_options": None,
    "observation_keys": None,
    "memory": None,
    "memory_units": None,
    "memory_inputs": (),
    "sequence_length": None,
    "burn_in": None,
    "hindsight": 0,
    "conservatism": 0.4,
    "cloning_steps": 50_000,
    "longest_repeat": 1,
    "noise_theta": 1.0,
    "unit_norm": False,
    "input_gain": None,
    "center_binary": False,
    "input_scale": 1.0,
}
# The added settings whose defaults now behave otherwise, and the defaults that have changed.
_ADDED_TO = {
    "A2C": ["input_gain", "center_binary"],
    "PPO": ["center_binary"],
    "PGPE": ["input_gain"],
    "SAC": ["noise_theta", "input_scale"],
    "TD3": ["input_scale"],
}
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "DQN": {"activation": "relu"},
    "PGPE": {"sigma": 0.3, "learning_rate": 0.15},
}


def format_1_defaults(agent: str, given: Mapping[str, Any], only_added: bool) -> dict[str, Any]:
    """What a settings file of format 1 implies beside `given`, where today's defaults differ."""
    added = {name: ADDED_SETTINGS[name] for name in ("env_thread", *_ADDED_TO.get(agent, ()))}
    former = {} if only_added else dict(_FORMER_DEFAULTS.get(agent, {}))
    if agent == "PGPE" and str(given.get("optimizer", "clipup")).strip().lower() != "clipup":
        former.pop("learning_rate", None)  # Other optimizers have a default of their own.
    return added | former
