"""Finding an agent's state, and writing it down."""

import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.agent.parts import Parts
from tfagents_lite.checkpoints import archive
from tfagents_lite.checkpoints.archive import BestScore, Lineage, Manifest
from tfagents_lite.checkpoints.plain import to_json
from tfagents_lite.checkpoints.settings import encode_settings, readable, redact_settings, storable
from tfagents_lite.envs.secrets import gaps
from tfagents_lite.errors import StorageError
from tfagents_lite.networks import full_precision, seeded
from tfagents_lite.spaces.task import examples
from tfagents_lite.state import State
from tfagents_lite.version import VERSION

_RECIPE = ("wrappers", "reset_options", "observation_keys")


def versions() -> dict[str, str]:
    return {
        "tfagents_lite": VERSION,
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "gymnasium": importlib.metadata.version("gymnasium"),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def config(parts: Parts) -> dict[str, Any]:
    return encode_settings(dict(parts.settings), parts.models.given)


def redacted_config(parts: Parts) -> dict[str, Any]:
    return redact_settings(config(parts), parts.envs.id)


def lineage(parts: Parts) -> Lineage:
    found: Lineage = parts.agent._lineage  # noqa: SLF001 - it outlives `configure`
    return found


def _env_changes(parts: Parts) -> tuple[dict[str, Any], list[str]]:
    """The values of `set_attr` that can be stored, and the names of all else."""
    changes = parts.envs.changes.for_new_envs()
    values = {name: storable(list(x), name) for name, x in changes.values.items()}
    unsaved = {path[0] for path in gaps(values)}
    plain = {name: to_json(x) for name, x in values.items() if name not in unsaved}
    return plain, sorted(changes.lost | unsaved)


def behaviour(parts: Parts) -> np.ndarray:
    """What the user's models compute on fixed inputs, to check a rebuilt agent against."""
    fields = examples(parts.envs.task, 4, parts.agent.policy.memory)
    with full_precision(*parts.learner.attributes().models()), seeded(0):
        results = [parts.agent.policy.output_of(fields)[0]]
        if "critic" in parts.models.given:
            results.append(parts.value(fields))
    return np.concatenate([np.ravel(result) for result in results])


def class_name(parts: Parts) -> str:
    kind = type(parts.agent)
    built_in = kind.__module__.startswith("tfagents_lite.")
    return (
        f"tfagents_lite>{kind.__name__}"
        if built_in
        else str(keras.saving.get_registered_name(kind))
    )


def snapshot(parts: Parts, replay: bool) -> tuple[Manifest, State]:
    """All that a checkpoint holds. The state is the agent's own variables, not a copy."""
    parts.learner.notice_freezing()
    agent, attributes = parts.agent, parts.learner.attributes()
    best, (env_attributes, env_changes) = agent.best, _env_changes(parts)
    manifest = Manifest(
        agent=class_name(parts),
        versions=versions(),
        seed=agent.seed,
        steps=agent.steps,
        env_id=parts.envs.id,
        env_name=parts.envs.name,
        task=parts.envs.task.describe(),
        settings=config(parts),
        requested=min(parts.learner.requested, agent.steps),
        preset_steps=parts.preset_steps,
        draws=parts.learner.draws,
        diverged=parts.learner.diverged,
        replay=replay,
        best=None if best is None else BestScore(mean_return=best.mean_return, steps=best.steps),
        env_title=parts.envs.title,
        env_identity=parts.envs.identity,
        env_attributes=env_attributes,
        env_changes=env_changes,
        lineage=lineage(parts).at(agent.timeline_step),
        unscored_step=agent.unscored_step,
        setting_changes=agent.setting_changes,
        trainable={name: x.trainable for name, x in attributes.switches().items()},
        without_weight_decay=[
            name
            for name, w in attributes.weights().items()
            if not parts.learner.optimizers.decays(w)
        ],
        assigned_rates=[
            name
            for name, optimizer in attributes.of_type(keras.Optimizer).items()
            if parts.learner.optimizers.has_assigned_rate(optimizer)
        ],
    )
    state = attributes.state() | parts.state(replay)
    return manifest, state | {f"best/{i}": x for i, x in enumerate(best.weights if best else ())}


def save(parts: Parts, path: Path, replay: bool) -> Path:
    if path.is_dir():
        raise StorageError(
            f"{path} is a folder. A checkpoint is one file, such as {path / 'agent.tfl'}."
        )
    manifest, state = snapshot(parts, replay)
    archive.write_checkpoint(
        path, manifest, state | ({"behaviour": behaviour(parts)} if parts.models.given else {})
    )
    return path


def card(parts: Parts) -> dict[str, Any]:
    """What an export says about where it came from."""
    agent, settings = parts.agent, redacted_config(parts)
    score, steps, best = None, agent.timeline_step, agent.best
    if best is not None and all(map(np.array_equal, best.weights, agent.get_weights())):
        score, steps = {"mean_return": best.mean_return}, best.steps
    if parts.score is not None and parts.score["updates"] == (agent.updates, agent.offline_updates):
        score = {name: value for name, value in parts.score.items() if name != "updates"}
    return {
        "agent": type(agent).__name__,
        "env": parts.envs.title,
        "env_maker": parts.envs.name,
        "seed": agent.seed,
        "steps": steps,
        "settings": readable(settings),
        "env_kwargs": settings["env_kwargs"],
        "env_recipe": {name: settings[name] for name in _RECIPE},
        "score": score,
        "versions": versions(),
    }
