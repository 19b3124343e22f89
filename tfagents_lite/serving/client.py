"""Acting with an exported policy, from a folder or through a server."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np

from tfagents_lite.envs.maker import EnvMaker, is_same_task
from tfagents_lite.envs.recipe import Recipe
from tfagents_lite.envs.unsaved import Unsaved, fill_in
from tfagents_lite.errors import FormatError, NotFoundError, SettingsError, SpaceError, UsageError
from tfagents_lite.running.evaluation import Evaluation
from tfagents_lite.running.player import Player
from tfagents_lite.serving.converted import Converted
from tfagents_lite.serving.extras import env_kwargs_in, read_card, recipe_in
from tfagents_lite.serving.litert_runtime import LiteRtRuntime
from tfagents_lite.serving.onnx_runtime import OnnxRuntime
from tfagents_lite.serving.rest import Server
from tfagents_lite.serving.runtime import Runtime
from tfagents_lite.serving.signatures import to_wire
from tfagents_lite.serving.versions import MODEL_FILES, versions_in
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.task import Arrays, Task, tensor_names
from tfagents_lite.values import whole_number

_CONVERTED = {MODEL_FILES["onnx"]: OnnxRuntime, MODEL_FILES["litert"]: LiteRtRuntime}


class ExportedPolicy(Player):
    """What `tfl.load_policy` returns. It is a context manager."""

    card: dict[str, Any] | None = None
    """The export's `card.json`, or None for a server, which does not hand it out."""
    _run: Runtime | Converted | Server

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        raise NotImplementedError

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        """Any `kwargs` take the place of training's."""
        raise NotImplementedError

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool = True) -> Any:
        """One action for one raw observation. `deterministic=False` uses the `sample` signature."""
        inputs = self._inputs(observation, action_mask, batched=False)
        return self._member(self._choose(inputs, deterministic)[0])

    def _choose(self, inputs: Arrays, deterministic: bool) -> np.ndarray:
        if not deterministic and "sample" not in self._run.signatures:
            if isinstance(self._run, Converted):
                raise UsageError(
                    "ONNX and LiteRT exports cannot sample. Draw from what predict gives, or "
                    "export a stochastic policy with format='savedmodel'."
                )
            raise UsageError("This policy is deterministic, so it cannot sample.")
        return self._run("serving_default" if deterministic else "sample", inputs)["action"]

    def _member(self, action: np.ndarray) -> Any:
        return int(action) if action.ndim == 0 and action.dtype.kind == "i" else np.asarray(action)

    def predict(self, observations: Any, action_mask: Any = None) -> dict[str, np.ndarray]:
        """The outputs of the `details` signature, for a batch of raw observations."""
        return self._run("details", self._inputs(observations, action_mask, batched=True))

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> np.ndarray:
        return self._choose(to_wire(task, fields), draw is None)

    def evaluate(
        self,
        env: Any,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        deterministic: bool = True,
        options: Mapping[str, Any] | None = None,
        wrappers: Any = None,
    ) -> Evaluation:
        """Score the policy as `Agent.evaluate` does; one seed gives both the same episodes.

        For the env that a folder's policy was trained on, `env_kwargs` defaults to training's.
        If some of those could not be stored, pass just them; the others are kept. Training's
        `wrappers` apply too, and must be given again if any is your own. Samples ignore `seed`.
        """
        where = self._env_for(env, {}, env_kwargs, options=options, wrappers=wrappers)
        with self._evaluator(*where) as evaluator:
            return evaluator.run(episodes, seed, max_steps, deterministic)

    def close(self) -> None:
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _FolderPolicy(ExportedPolicy):
    card: dict[str, Any]

    def __init__(self, model: Path) -> None:
        version = model.parent
        self.card, self._task = read_card(version)
        converted = _CONVERTED.get(model.name)
        self._run = converted(model) if converted else Runtime(version)
        if not self._run.fits(self._task):
            self.close()
            raise FormatError(f"The spaces in the card of {version} do not fit its model.")

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        if mask is not None and not self._task.masked:
            raise SpaceError(
                "This policy was trained without action masks, so its export takes none."
            )
        return to_wire(self._task, self._task.read(observation, mask, batched))

    def _member(self, action: np.ndarray) -> Any:
        return self._task.actions.member(action)

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        same = is_same_task(env, self.card.get("env_maker", self.card["env"]))
        trained, recipe = env_kwargs_in(self.card) if same else {}, recipe_in(self.card)
        recipe = recipe.but(None if same else {}).but(**shaping)
        if kwargs is None:
            # The command line passes the user's kwargs as `extra`, beside any render_mode.
            kwargs = fill_in(trained, extra) if extra.keys() - {"render_mode"} else trained
        elif not isinstance(kwargs, Mapping):
            raise SettingsError(f"env_kwargs must be a dict, not {kwargs!r:.60}.")
        elif any(isinstance(value, Unsaved) for value in trained.values()):
            kwargs = fill_in(trained, kwargs)
        return EnvMaker(env, {**kwargs, **extra}, recipe), self._task


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping | tuple):
        for key in sorted(value, key=str) if isinstance(value, Mapping) else range(len(value)):
            yield from _leaves(value[key], (*path, key))
    else:
        yield path, value


class _ServedPolicy(ExportedPolicy):
    """A server tells only its inputs' names and shapes, so the nesting is read off the caller's."""

    _run: Server

    def __init__(self, server: Server) -> None:
        self._run = server

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        wanted = self._run.inputs
        lone = wanted.keys() - {MASK} == {"observation"} and not isinstance(observation, Mapping)
        leaves = {(): observation} if lone else dict(_leaves(observation))
        paths = [path for path in leaves if path[:1] != (MASK,)]
        given = {name: leaves[path] for name, path in zip(tensor_names(paths), paths, strict=True)}
        if mask is None and isinstance(observation, Mapping):
            mask = observation.get(MASK)
        if mask is not None:
            given[MASK] = (
                np.concatenate(mask, axis=-1)
                if isinstance(mask, tuple) and np.ndim(mask[0])
                else mask
            )
        if given.keys() != wanted.keys():
            raise SpaceError(f"The served policy takes {sorted(wanted)}, not {sorted(given)}.")
        inputs = {}
        for name, (dtype, shape) in wanted.items():
            values = np.asarray(given[name]) if batched else np.asarray(given[name])[None]
            if values.shape[1:] != shape or not values.ndim:
                raise SpaceError(f"Each {name} must have shape {shape}, not {values.shape[1:]}.")
            with np.errstate(invalid="ignore"):
                inputs[name] = values.astype(dtype)
            if dtype.kind != "f" and (inputs[name] != values).any():
                raise SpaceError(f"{name} holds values that are not {dtype}.")
        return inputs

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> np.ndarray:
        actions = super()._actions(task, fields, draw)
        for action in actions:
            task.actions.encode(action)  # Raises if the model was made for another action space.
        return actions

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        maker = EnvMaker(env, {**(kwargs or {}), **extra}, Recipe().but(**shaping))
        wanted = {name: shape for name, (_, shape) in self._run.inputs.items()}
        if isinstance(space := maker.spaces[0], gymnasium.spaces.Dict):
            # Training may have left some keys out.
            names = {key: tensor_names([(key,)])[0] for key in space}
            keys = [
                k
                for k, name in names.items()
                if any(f"{x}_".startswith(f"{name}_") for x in wanted)
            ]
            maker.recipe = dataclasses.replace(maker.recipe, observation_keys=keys or None)
        stacks = {shape[0] for shape in wanted.values() if shape}
        for task in map(maker.task, sorted({1, *stacks})):
            if {field.name: field.shape for field in task.fields} == wanted:
                return maker, task
        maker.close()
        raise SpaceError(f"The served policy takes {wanted}, which {maker.name} does not give.")


def _model_in(folder: Path) -> Path | None:
    return next((folder / x for x in MODEL_FILES.values() if (folder / x).is_file()), None)


def _find_model(path: Path) -> Path:
    if path.name in MODEL_FILES.values() and path.is_file():
        return path
    for folder in (path, path / "savedmodel"):
        if model := _model_in(folder):
            return model
        # The highest number, as a server would choose.
        if folder.is_dir() and (found := versions_in(folder)):
            if model := _model_in(found[-1][1]):
                return model
            raise NotFoundError(
                f"The newest version, {found[-1][1]}, is not a SavedModel, and has no "
                "model.onnx or model.tflite."
            )
    if path.suffix in (".onnx", ".tflite") and path.is_file():
        raise NotFoundError(
            f"{path} is not as it was exported. Name it model{path.suffix}, with assets.extra "
            "beside it."
        )
    hint = (
        " For a checkpoint, use tfl.load." if path.is_file() or any(path.glob("**/*.tfl")) else ""
    )
    raise NotFoundError(f"There is no exported policy at {path}.{hint}")


def load_policy(
    path_or_url: str | os.PathLike[str], *, timeout: float = 10.0, retries: int = 3
) -> ExportedPolicy:
    """Open an exported or served policy.

    Args:
        path_or_url: What `export` returned, in any format; a version folder; a base or run
            folder, whose newest version is taken; or a TF Serving address
            such as `http://localhost:8501/v1/models/cartpole`.
        timeout: How many seconds to wait for a server to connect, and then to answer.
        retries: How often to ask a server again after a time-out or a passing failure.
    """
    if isinstance(path_or_url, str) and "://" in path_or_url:
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise SettingsError(f"timeout must be above 0 seconds, not {timeout!r}.")
        return _ServedPolicy(
            Server(path_or_url, timeout, whole_number("retries", retries, least=0))
        )
    return _FolderPolicy(_find_model(Path(path_or_url)))
