"""All that reads an older file, as functions from old data to current data.

A setting that a file lacks gets the value with which its release behaved. The command line imports
this before it has set TensorFlow up, so it must not import that.
"""

import hashlib
import json
import math
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfagents_lite.checkpoints.plain import for_people, to_json
from tfagents_lite.envs.secrets import ALL, Unsaved, redacted
from tfagents_lite.state import StateDict

if TYPE_CHECKING:
    import keras

    from tfagents_lite.checkpoints.archive import Manifest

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
    "shrinkage": 0.0,
    "overlap": False,
    "competitive": None,
    "central_critic": False,
    "averaging": None,
    "anchor_weight": None,
    "barrier_weight": None,
    "cost_limit": None,
    "curiosity": False,
}
_ALL = ("DQN", "A2C", "PPO", "DDPG", "TD3", "SAC", "XQC", "PGPE")
# Keyed by the last format of settings files that lacked them: the added settings whose default
# today differs from `ADDED_SETTINGS`, and for which agents.
_ADDED_AFTER = {
    1: {
        "env_thread": _ALL,
        "input_gain": ("A2C", "PGPE"),
        "center_binary": ("A2C", "PPO"),
        "noise_theta": ("SAC",),
        "input_scale": ("SAC", "TD3"),
        "conservatism": ("DQN", "DDPG", "TD3", "SAC", "XQC"),
    },
    2: {
        "unit_free": _ALL,
        "shrinkage": ("DQN",),
        "overlap": ("DQN", "DDPG", "TD3", "SAC", "XQC"),
        "drift_share": ("SAC", "XQC"),
        "fine_control": ("DDPG", "TD3", "SAC", "XQC"),
    },
}
# Keyed by the last format that had them: the defaults that have changed since.
_FORMER_DEFAULTS: dict[int, dict[str, dict[str, Any]]] = {
    1: {"DQN": {"activation": "relu"}, "PGPE": {"sigma": 0.3, "learning_rate": 0.15}},
    2: {
        **{
            agent: {"normalize_rewards": False, "conservatism": 0.4}
            for agent in ("DQN", "TD3", "SAC")
        },
        "DDPG": {"normalize_rewards": False, "normalize_observations": False, "conservatism": 0.4},
        "XQC": {"normalize_observations": False, "conservatism": 0.4},
    },
}

# A policy's class used to name its head.
_POLICY_HEADS = {
    "QPolicy": "QValues",
    "GreedyPolicy": "Greedy",
    "CategoricalPolicy": "Categorical",
    "ClippedPolicy": "Clipped",
    "SquashedPolicy": "Squashed",
    "GaussianPolicy": "Gaussian",
    "SquashedGaussianPolicy": "SquashedGaussian",
}
# How the lineage of a checkpoint that had none begins.
INFERRED = "inferred-"


# Checkpoints.


def manifest(old: "Manifest") -> "Manifest":
    """The parts of a manifest that can be upgraded without the agent's class."""
    policy = re.compile(f"^({'|'.join(_POLICY_HEADS)}) of ")
    old.trainable = {policy.sub("Policy of ", name): x for name, x in old.trainable.items()}
    if old.lineage:
        return old
    # Without a lineage, it is taken to be of the run with its agent, first seed and first env.
    first = {"agent": old.agent, "seed": old.seed, "env": old.env_name}
    for change in reversed(old.setting_changes):
        if change.get("setting") in ("seed", "env"):
            first[change["setting"]] = change.get("before")
    old.lineage = {
        INFERRED + hashlib.sha256(json.dumps(first).encode()).hexdigest()[:12]: old.steps
    }
    if old.settings.get("exact_resume") is True:
        old.settings["exact_resume"] = None  # It was the default, so it says nothing of the env.
    for change in old.setting_changes:
        for side in change.keys() & {"before", "after"}:
            change[side] = for_people(
                redacted(str(change.get("setting")), change[side], old.env_id)
            )
    return old


def allowed_normalizers(upgraded: "Manifest") -> bool:
    """Whether its release trained under Gymnasium's normalising wrappers, so that it must open."""
    return next(iter(upgraded.lineage)).startswith(INFERRED)


def settings(encoded: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A checkpoint's settings, with those of `names` that its release did not have."""
    return {name: to_json(x) for name, x in ADDED_SETTINGS.items() if name in names} | dict(encoded)


def env_kwargs(decoded: Any) -> Any:
    """All of `env_kwargs` used to be dropped if one could not be stored."""
    return {ALL: decoded} if isinstance(decoded, Unsaved) else decoded


def state(stored: StateDict, wanted: StateDict, old: "Manifest") -> StateDict:
    """A checkpoint's arrays under today's keys. `wanted` is the state of the agent's attributes."""
    # A subclass's variable named `clock` was saved in the place of the replay's.
    clashes = {
        key.replace("own.", "", 1): key for key in wanted if "/own." in key and key not in stored
    }
    found = {clashes.get(key, key): value for key, value in stored.items()}
    if "state/clock" in clashes:
        found["state/clock"] = np.array([old.steps, 0])
    if old.trainable:
        return found
    # The first release, which stored no such flags, left out modules, metrics and generators.
    saved = {key.split("/")[1] for key in found if key.startswith(("weights/", "state/"))}
    missing = {x for key in wanted if re.search(r"\.\D", x := key.split("/")[1])} - saved
    if missing:
        warnings.warn(
            f"The checkpoint does not hold {', '.join(sorted(missing))}, which keeps its "
            "initial value.",
            stacklevel=2,
        )
    added = {key: x for key, x in wanted.items() if key.split("/")[1] in missing}
    weights = [key for key in found | added if key.startswith("weights/")]
    best = {f"best/{i}": added[key] for i, key in enumerate(weights) if key in added}
    return found | added | best


# Tasks, exports and `.keras` files.


def task(description: Mapping[str, Any]) -> dict[str, Any]:
    """Flat masks of a Dict action used to follow its sorted keys."""
    return {"sorted_masks": True, **description}


def card(old: Mapping[str, Any]) -> dict[str, Any]:
    """An export's card. The first had `env_kwargs` only in the form that is meant for people."""
    added = {"env_maker": old["env"], "env_recipe": {}}
    if "env_kwargs" not in old:
        shown = old["settings"]["env_kwargs"]
        added["env_kwargs"] = to_json(
            shown if isinstance(shown, dict) else Unsaved("they were not plain data")
        )
    return added | dict(old)


def preprocessor_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"unit_free": False, "takes_reward": False, **config, "task": task(config["task"])}


def register_policy_names(policy: "type[keras.Model]") -> None:
    """Let Keras open the files that name one of the former subclasses of `policy`."""
    import keras

    def loader(head: str) -> Any:
        implied = {"head": f"tfagents_lite>{head}", "head_config": {}}
        return staticmethod(lambda config: policy.from_config(implied | config))

    for name, head in _POLICY_HEADS.items():
        former = type(name, (policy,), {"from_config": loader(head)})
        keras.saving.register_keras_serializable("tfagents_lite")(former)


# Settings files and run folders.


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


def file_settings(
    version: int, agent: str, given: Mapping[str, Any], only_added: bool = False
) -> dict[str, Any]:
    """The settings of a file of format `version`, with what they meant in that release."""
    implied = former_defaults(version, agent, given, only_added) | dict(given)
    if version in _ADDED_AFTER and implied.get("exact_resume") is True:
        del implied["exact_resume"]  # It was the default, so it says nothing of the env.
    return implied


def record(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a run's settings file. `stop_at = inf` used to stand for "never"."""
    return {name: x for name, x in values.items() if (name, x) != ("stop_at", math.inf)}


def recorded_env_kwargs(recorded: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """A settings file's `env_kwargs`, given the checkpoint's. An infinity used to become text."""

    def became_text(key: str) -> bool:
        spelled = key in stored and recorded[key] == for_people(stored[key])
        return spelled and '"$float"' in json.dumps(to_json(stored[key]))

    return {key: stored[key] if became_text(key) else value for key, value in recorded.items()}


def sweep_folder(current: Path, with_text: Path) -> Path:
    """The folder of one cell of a grid. Its name used to hold the user's text."""
    return with_text if with_text.is_dir() else current


def lacks_env_kwargs(recorded: Mapping[str, Any]) -> bool:
    """A record used to hold a placeholder for all of `env_kwargs`, if one was not plain data."""
    return bool(recorded.get("env_kwargs") == "<custom>")


def sweep_command(stored: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A `sweep.json` or `tune.json`, with the `defaults` of the keys that it did not record."""
    return {**defaults, "format_version": 1, **stored}


def sweep_preset(
    stored: Mapping[str, Any], today: Mapping[str, Any], given: Collection[str]
) -> dict[str, Any]:
    """Fields of a plan that an older sweep goes on with: its own preset, under what is `given`."""
    kept = {name: x for name, x in stored["settings"].items() if name not in given}
    run = {name: stored[name] for name in ("steps", "eval_episodes") if name not in given}
    return run | {"settings": kept | {name: x for name, x in today.items() if name in given}}
