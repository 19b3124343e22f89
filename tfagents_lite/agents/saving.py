"""Finding an agent's state, and writing it down."""

import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

import tfagents_lite
from tfagents_lite.checkpoints import archive
from tfagents_lite.checkpoints.settings import readable
from tfagents_lite.errors import StorageError
from tfagents_lite.networks.models import full_precision, seeded
from tfagents_lite.spaces.examples import examples

if TYPE_CHECKING:
    from tfagents_lite.agents.agent import Agent


def versions() -> dict[str, str]:
    return {
        "tfagents_lite": tfagents_lite.__version__,
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "gymnasium": importlib.metadata.version("gymnasium"),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def _holdings(agent: "Agent") -> Iterator[tuple[str, Any]]:
    """Each attribute's models, optimizers and variables. The names are part of the format."""
    plumbing = ("_built", "_scheduled", "_programs")
    for name, value in sorted(vars(agent).items()):
        if name in plumbing or isinstance(value, np.ndarray):
            continue
        parts = keras.tree.flatten(value) if isinstance(value, list | tuple | dict) else [value]
        for index, part in enumerate(parts):
            if isinstance(part, keras.Layer | keras.Optimizer | keras.Variable | tf.Variable):
                yield name.lstrip("_") + ("" if part is value else f".{index}"), part


def _unique(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    first: dict[int, tuple[str, Any]] = {}
    for name, variable in pairs:
        first.setdefault(id(variable), (name, variable))
    return dict(first.values())


def named_weights(agent: "Agent") -> dict[str, keras.Variable]:
    def pairs() -> Iterator[tuple[str, Any]]:
        # The policy last, so that its networks go by their own names.
        for name, part in sorted(_holdings(agent), key=lambda pair: pair[0] == "policy"):
            if isinstance(part, keras.Layer):
                yield from ((f"{name}/{index}", w) for index, w in enumerate(part.weights))
            elif isinstance(part, keras.Variable) and hasattr(agent, name):
                yield name, part

    return _unique(pairs())


def weights_of(agent: "Agent") -> list[keras.Variable]:
    return list(named_weights(agent).values())


def variables_of(agent: "Agent") -> dict[str, Any]:
    def pairs() -> Iterator[tuple[str, Any]]:
        yield from ((f"weights/{name}", w) for name, w in named_weights(agent).items())
        for name, part in _holdings(agent):
            if isinstance(part, keras.Variable | tf.Variable):
                yield f"state/{name}", part
            elif isinstance(part, keras.Optimizer):
                yield from ((f"state/{name}/{i}", v) for i, v in enumerate(part.variables))
            elif not name.startswith("target_"):
                # Dropout's generators. A target never draws from its own.
                seeds = (v for v in part.variables if "seed_generator" in v.path)
                yield from ((f"state/{name}/{i}", v) for i, v in enumerate(seeds))

    return _unique(pairs())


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


def save(agent: "Agent", path: Path, replay: bool) -> Path:
    if path.is_dir():
        raise StorageError(
            f"{path} is a folder. A checkpoint is one file, such as {path / 'agent.tfl'}."
        )
    best = agent.best
    manifest = {
        "agent": class_name(agent),
        "versions": versions(),
        "seed": agent.seed,
        "steps": agent.steps,
        "env_id": agent._world.id,
        "env_name": agent._world.name,
        "task": agent._task.describe(),
        "settings": agent.get_config(),
        "requested": min(agent._requested, agent.steps),
        "preset_steps": agent._preset_steps,
        "draws": agent._draws,
        "diverged": agent._diverged,
        "replay": replay,
        "best": None if best is None else {"mean_return": best.mean_return, "steps": best.steps},
    }

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for name, variable in variables_of(agent).items():
            yield name, np.asarray(variable.numpy())
        for name, (variable, used) in agent._extra_variables(replay).items():
            rows = used()
            whole = rows is None or rows >= variable.shape[0]
            yield name, np.asarray(variable.value() if whole else variable[:rows])
        yield from ((f"running/{name}", np.asarray(x)) for name, x in agent._snapshot().items())
        yield from ((f"best/{i}", x) for i, x in enumerate(best.weights if best else ()))
        if agent._built:
            yield "behaviour", behaviour(agent)

    archive.write(path, manifest, arrays())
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
        "score": score,
        "versions": versions(),
    }
