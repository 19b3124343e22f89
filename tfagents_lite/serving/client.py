"""Finding and opening an exported policy."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

from tfagents_lite.envs.maker import EnvMaker, is_same_task
from tfagents_lite.envs.unsaved import fill_in, gaps
from tfagents_lite.errors import FormatError, NotFoundError, SettingsError, SpaceError
from tfagents_lite.serving.exported import ExportedPolicy
from tfagents_lite.serving.extras import env_kwargs_in, read_card, recipe_in
from tfagents_lite.serving.litert_runtime import LiteRtRuntime
from tfagents_lite.serving.onnx_runtime import OnnxRuntime
from tfagents_lite.serving.rest import Server
from tfagents_lite.serving.runtime import Runtime
from tfagents_lite.serving.served import ServedPolicy
from tfagents_lite.serving.versions import MODEL_FILES, versions_in
from tfagents_lite.serving.wire import Wire
from tfagents_lite.spaces.task import Arrays, Memory, Task
from tfagents_lite.values import whole_number

_CONVERTED = {MODEL_FILES["onnx"]: OnnxRuntime, MODEL_FILES["litert"]: LiteRtRuntime}


class _FolderPolicy(ExportedPolicy):
    card: dict[str, Any]

    def __init__(self, model: Path) -> None:
        version = model.parent
        self.card, self._wire = read_card(version)
        self._task = self._wire.task
        converted = _CONVERTED.get(model.name)
        self._run = converted(model) if converted else Runtime(version)
        if not self._run.fits(self._wire):
            self.close()
            raise FormatError(f"The spaces in the card of {version} do not fit its model.")

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        if mask is not None and not self._task.masked:
            raise SpaceError(
                "This policy was trained without action masks, so its export takes none."
            )
        return self._wire.send_observation(self._task.read(observation, mask, batched))

    def _own_task(self) -> Task:
        return self._task

    def _wire_for(self, task: Task) -> Wire:
        """The export's own, since the env's Dict action may list its keys in another order."""
        return self._wire

    def _policy_memory(self) -> Memory | None:
        return self._wire.memory

    def _member(self, outputs: Arrays) -> Any:
        return self._task.actions.member(self._wire.receive(outputs)["action"][0])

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
            kwargs = trained
        elif not isinstance(kwargs, Mapping):
            raise SettingsError(f"env_kwargs must be a dict, not {type(kwargs).__name__}.")
        elif gaps(trained):
            kwargs = fill_in(trained, kwargs)
        # The command line passes the user's kwargs as `extra`, beside any render_mode.
        kwargs = fill_in(kwargs, extra) if extra.keys() - {"render_mode"} else {**kwargs, **extra}
        return EnvMaker(env, kwargs, recipe), self._task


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
    path_or_url: str | os.PathLike[str],
    *,
    timeout: float = 10.0,
    retries: int = 3,
    action_space: gymnasium.Space | None = None,
) -> ExportedPolicy:
    """Open an exported or served policy.

    Args:
        path_or_url: What `export` returned, in any format; a version folder; a base or run
            folder, whose newest version is taken; or a TF Serving address
            such as `http://localhost:8501/v1/models/cartpole`.
        timeout: How many seconds to wait for a server to connect, and then to answer.
        retries: How often to ask a server again after a time-out or a passing failure.
        action_space: For a server, which tells only the names of a Dict or Tuple action's parts.
            Without it, `act` gives them in one flat dict or tuple.
    """
    if isinstance(path_or_url, str) and "://" in path_or_url:
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise SettingsError(f"timeout must be above 0 seconds, not {timeout!r}.")
        server = Server(path_or_url, timeout, whole_number("retries", retries, least=0))
        return ServedPolicy(server, action_space)
    if action_space is not None:
        raise SettingsError("action_space is for a server. An export on disk knows its own.")
    return _FolderPolicy(_find_model(Path(path_or_url)))
