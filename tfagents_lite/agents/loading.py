"""Bringing an agent back from a checkpoint."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

import tfagents_lite
from tfagents_lite.agents import saving
from tfagents_lite.agents.agent import Agent
from tfagents_lite.agents.world import Stored
from tfagents_lite.checkpoints.archive import Archive, DamagedError, checkpoints_in
from tfagents_lite.checkpoints.settings import decode_settings
from tfagents_lite.envs.origin import canonical_id
from tfagents_lite.errors import Error, FormatError, NotFoundError
from tfagents_lite.networks.models import seeded
from tfagents_lite.spaces.task import Task
from tfagents_lite.training.evaluation import Best

_GIVE_MODELS = (
    "If a model subclass has constructor arguments, give it get_config, or pass the model to "
    "tfl.load again, as in tfl.load(path, q_network=...)."
)


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    custom_objects: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> Any:
    """Load an agent, ready to act or to train on exactly where it stopped.

    Args:
        path: A checkpoint, a folder of them, or a run's folder. From a folder the newest
            one that is whole is taken.
        env: Needed to train or evaluate on an env that is not registered under an id.
        custom_objects: Classes and functions by name, as for Keras, agent subclasses included.
        **overrides: Settings to change, such as `device` or `workers`, or models to give again.
    """
    path = Path(path)
    if not path.is_dir():
        return _load(path, env, custom_objects or {}, overrides)
    found = checkpoints_in(path) or checkpoints_in(path / "checkpoints")
    if not found:
        hint = (
            " It is an export: use tfl.load_policy." if any(path.glob("**/saved_model.pb")) else ""
        )
        raise NotFoundError(f"There is no checkpoint in {path}.{hint}")
    for (_, newest), (_, older) in zip(found, found[1:], strict=False):  # noqa: RUF007
        try:
            return _load(newest, env, custom_objects or {}, overrides)
        except DamagedError as error:
            warnings.warn(f"{error} Falling back to {older.name}.", stacklevel=2)
    return _load(found[-1][1], env, custom_objects or {}, overrides)


def _agent_class(name: str, custom_objects: Mapping[str, Any]) -> type[Agent]:
    package, _, short = name.rpartition(">")
    if package == "tfagents_lite" and short in tfagents_lite.__all__:
        kind = getattr(tfagents_lite, short)
    else:
        kind = custom_objects.get(short) or keras.saving.get_registered_object(name, custom_objects)
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise FormatError(
            f"This checkpoint is of the agent class {short}. Register it with "
            "keras.saving.register_keras_serializable, or pass "
            f"custom_objects={{{short!r}: {short}}}."
        )
    return kind


def _registered(env_id: str | None) -> str | None:
    """The id, if it can be made without importing a module that the file names."""
    if env_id is not None and ":" not in env_id:
        with contextlib.suppress(Error):
            return canonical_id(env_id)
    return None


def _load(
    path: Path, env: Any, custom_objects: Mapping[str, Any], overrides: dict[str, Any]
) -> Agent:
    with contextlib.closing(Archive(path)) as archive:
        archive.verify()
        manifest = archive.manifest
        kind = _agent_class(manifest["agent"], custom_objects)
        encoded = {k: v for k, v in manifest["settings"].items() if k not in overrides}
        env_id = _registered(manifest["env_id"])
        # An env that is already made takes no arguments, and ones that were lost make another env.
        if "$unsaved" in encoded.get("env_kwargs", {}):
            encoded["env_kwargs"], env_id = {}, None
        if hasattr(env, "step") and not isinstance(env, type):
            encoded["env_kwargs"] = {}
        with seeded(0):
            settings = decode_settings(encoded, custom_objects) | overrides
        stored = Stored(Task.rebuild(manifest["task"]), env_id, manifest["env_name"])
        agent = kind(env, seed=manifest["seed"], _stored=stored, **settings)
        try:
            _fill(agent, archive)
        except BaseException:
            agent.close()
            raise
    return agent


def _fill(agent: Agent, archive: Archive) -> None:
    manifest = archive.manifest
    variables = saving.variables_of(agent)
    extra = {name: pair[0] for name, pair in agent._extra_variables(manifest["replay"]).items()}
    stored = {n for n in archive.names if not n.startswith(("running/", "best/", "behaviour"))}
    if odd := sorted(stored ^ {*variables, *extra}):
        raise FormatError(
            f"{archive.path} does not fit the rebuilt agent at {odd[0]}. {_GIVE_MODELS}"
        )
    for name, variable in (variables | extra).items():
        array, shape = archive[name], tuple(variable.shape)
        if name.startswith("replay/") and array.shape[1:] == shape[1:] and array.shape < shape:
            array = np.concatenate(
                [array, np.zeros((shape[0] - len(array), *shape[1:]), array.dtype)]
            )
        if array.shape != shape:
            raise FormatError(
                f"{archive.path} holds {name} with shape {array.shape}, but the rebuilt agent "
                f"needs {shape}. {_GIVE_MODELS}"
            )
        variable.assign(array)
    agent._requested, agent._draws = manifest["requested"], manifest["draws"]
    agent._preset_steps = manifest["preset_steps"]
    agent._restore(
        {n.removeprefix("running/"): archive[n] for n in archive.names if n.startswith("running/")}
    )
    agent._diverged = manifest["diverged"]
    if manifest["best"] is not None:
        weights = [archive[f"best/{index}"] for index in range(len(saving.weights_of(agent)))]
        agent.best = Best(weights=weights, **manifest["best"])
    if "behaviour" in archive.names:
        expected = archive["behaviour"]
        slack = 1e-2 * np.abs(expected).max() + 1e-4
        if not np.allclose(saving.behaviour(agent), expected, atol=slack, equal_nan=True):
            raise FormatError(
                f"The models rebuilt from {archive.path} do not compute what the saved ones did. "
                f"{_GIVE_MODELS}"
            )
