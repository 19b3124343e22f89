"""What a file means by a setting that it lacks: the value with which its release behaved."""

from collections.abc import Mapping
from typing import Any

# Settings that some release did not have.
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
    "unit_free": False,
    "drift_share": 1.0,
    "fine_control": False,
}
_ALL = ("DQN", "A2C", "PPO", "DDPG", "TD3", "SAC", "XQC", "PGPE")
# By the last format of settings files to lack it: each added setting whose default behaves
# otherwise today, and the agents that this holds for.
_ADDED_AFTER = {
    1: {
        "env_thread": _ALL,
        "input_gain": ("A2C", "PGPE"),
        "center_binary": ("A2C", "PPO"),
        "noise_theta": ("SAC",),
        "input_scale": ("SAC", "TD3"),
    },
    2: {
        "unit_free": _ALL,
        "drift_share": ("SAC", "XQC"),
        "fine_control": ("DDPG", "TD3", "SAC", "XQC"),
    },
}
# By the last format to have them: the defaults that have changed since.
_FORMER_DEFAULTS: dict[int, dict[str, dict[str, Any]]] = {
    1: {"DQN": {"activation": "relu"}, "PGPE": {"sigma": 0.3, "learning_rate": 0.15}},
    2: {
        **{agent: {"normalize_rewards": False} for agent in ("DQN", "TD3", "SAC")},
        "DDPG": {"normalize_rewards": False, "normalize_observations": False},
        "XQC": {"normalize_observations": False},
    },
}


def former_defaults(
    version: int, agent: str, given: Mapping[str, Any], only_added: bool
) -> dict[str, Any]:
    """What a settings file of format `version` implies beside `given`, where today's differ."""
    implied: dict[str, Any] = {}
    for last in sorted((x for x in _ADDED_AFTER if x >= version), reverse=True):
        implied |= {k: ADDED_SETTINGS[k] for k, of in _ADDED_AFTER[last].items() if agent in of}
        implied |= {} if only_added else _FORMER_DEFAULTS[last].get(agent, {})
    if agent == "PGPE" and str(given.get("optimizer", "clipup")).strip().lower() != "clipup":
        implied.pop("learning_rate", None)  # Other optimizers have a default of their own.
    return implied
