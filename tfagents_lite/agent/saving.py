"""Finding an agent's state, and writing it down."""

import importlib.metadata
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.checkpoints import archive
from tfagents_lite.checkpoints.manifest import BestScore, Manifest
from tfagents_lite.checkpoints.settings import readable
from tfagents_lite.errors import StorageError
from tfagents_lite.networks.models import full_precision, seeded
from tfagents_lite.spaces.examples import examples
from tfagents_lite.state import State
from tfagents_lite.version import VERSION

if TYPE_CHECKING:
    from tfagents_lite.agent.agent import Agent


def versions() -> dict[str, str]:
    return {
        "tfagents_lite": VERSION,
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "gymnasium": importlib.metadata.version("gymnasium"),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def named_weights(agent: "Agent") -> dict[str, keras.Variable]:
    return agent._attributes().weights()


def behaviour(agent: "Agent") -> np.ndarray:
    """What the user's models compute on fixed inputs, to check a rebuilt agent against."""
    fields = examples(agent._task, 4)
    with full_precision(*agent._models()), seeded(0):
        results = [agent.policy.network_output(fields)]
        if "critic" in agent._built:
            results.append(agent._value(fields))
    return np.concatenate([np.ravel(result) for result in results])


def class_name(agent: "Agent") -> str:
    kind = type(agent)
    built_in = kind.__module__.startswith("tfagents_lite.")
    return (
        f"tfagents_lite>{kind.__name__}"
        if built_in
        else str(keras.saving.get_registered_name(kind))
    )


def snapshot(agent: "Agent", replay: bool) -> tuple[Manifest, State]:
    """All that a checkpoint holds. The state is the agent's own variables, not a copy."""
    agent._notice_freezing()
    best, attributes = agent.best, agent._attributes()
    manifest = Manifest(
        agent=class_name(agent),
        versions=versions(),
        seed=agent.seed,
        steps=agent.steps,
        env_id=agent._world.id,
        env_name=agent._world.name,
        task=agent._task.describe(),
        settings=agent.get_config(),
        requested=min(agent._requested, agent.steps),
        preset_steps=agent._preset_steps,
        draws=agent._draws,
        diverged=agent._diverged,
        replay=replay,
        best=None if best is None else BestScore(mean_return=best.mean_return, steps=best.steps),
        unscored_step=agent._unscored_step,
        setting_changes=agent.setting_changes,
        trainable={name: x.trainable for name, x in attributes.switches().items()},
        without_weight_decay=[
            name for name, w in attributes.weights().items() if not agent._optimizers.decays(w)
        ],
    )
    state = attributes.state() | agent._state(replay)
    return manifest, state | {f"best/{i}": x for i, x in enumerate(best.weights if best else ())}


def save(agent: "Agent", path: Path, replay: bool) -> Path:
    if path.is_dir():
        raise StorageError(
            f"{path} is a folder. A checkpoint is one file, such as {path / 'agent.tfl'}."
        )
    manifest, state = snapshot(agent, replay)
    archive.write(path, manifest, state | ({"behaviour": behaviour(agent)} if agent._built else {}))
    return path


def card(agent: "Agent") -> dict[str, Any]:
    """What an export says about where it came from."""
    score, steps, best = None, agent.steps, agent.best
    if best is not None and all(map(np.array_equal, best.weights, agent.get_weights())):
        score, steps = {"mean_return": best.mean_return}, best.steps
    if agent._score is not None and agent._score["updates"] == agent.updates:
        score = {name: value for name, value in agent._score.items() if name != "updates"}
    return {
        "agent": type(agent).__name__,
        "env": agent._world.name,
        "seed": agent.seed,
        "steps": steps,
        "settings": readable(agent.get_config()),
        "env_kwargs": agent.get_config()["env_kwargs"],
        "score": score,
        "versions": versions(),
    }
