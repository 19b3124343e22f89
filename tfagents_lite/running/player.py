"""What agents and exports have in common: being scored and watched in an env."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.running.evaluation import Evaluator
from tfagents_lite.running.recording import Recorder, renderable
from tfagents_lite.spaces.task import Arrays, Task


class Player:
    def _env_for(self, env: Any, extra: Mapping[str, Any], **shaping: Any) -> tuple[EnvMaker, Task]:
        """The env, made with `extra` kwargs, and the task as this policy sees it."""
        raise NotImplementedError

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> np.ndarray:
        raise NotImplementedError

    def _evaluator(self, maker: EnvMaker, task: Task) -> Evaluator:
        return Evaluator(maker, task, functools.partial(self._actions, task))

    def evaluator(
        self, env: Any = None, env_kwargs: Mapping[str, Any] | None = None, **shaping: Any
    ) -> Evaluator:
        """Envs of its own, in which `run` scores this policy as often as you like.

        `env_kwargs` are added to training's, which hold if `env` is the env trained on.
        `options` for `reset`, and `wrappers`, take the place of training's.
        """
        return self._evaluator(*self._env_for(env, env_kwargs or {}, **shaping))

    def recorder(
        self,
        env: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        mode: str = "rgb_array",
        **shaping: Any,
    ) -> Recorder:
        """One env with the `render_mode` of `mode`, whose `frames` show this policy playing."""

        def make(env: Any, more: dict[str, Any]) -> tuple[EnvMaker, Task]:
            return self._env_for(env, {**(env_kwargs or {}), **more}, **shaping)

        maker, task = renderable(make, env, mode)
        return Recorder(maker, task, mode, functools.partial(self._actions, task))
