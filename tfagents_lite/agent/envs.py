"""An agent's envs: what it was given, what that implies for its settings, and their lifetime."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping, Set
from typing import Any, NamedTuple, Self

from gymnasium import Space

from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.envs.checking import warn_of_hazards
from tfagents_lite.envs.goals import Goals
from tfagents_lite.envs.maker import EnvMaker, is_same_task
from tfagents_lite.envs.recipe import Recipe, select_keys
from tfagents_lite.envs.stream import EpisodeStream
from tfagents_lite.envs.unsaved import fill_in
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.running.evaluation import require_same_task
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.task import Task

# A change to one of these makes another task.
OF_TASK = {"env_kwargs", "wrappers", "reset_options"}
_OF_ENVS = {*OF_TASK, "num_envs", "subprocess", "workers", "exact_resume", "seed"}


class StoredEnv(NamedTuple):
    """What a checkpoint knows of an agent's env."""

    task: Task
    env_id: str | None
    env_name: str | None
    env_title: str | None


class AgentEnvs:
    """Makes envs when they are first needed, so that a loaded agent needs none to act."""

    def __init__(
        self,
        env: Any,
        spaces: tuple[Space | None, Space | None],
        masked: bool,
        settings: Any,
        stored: StoredEnv | None,
    ) -> None:
        made = env is None or isinstance(env, EnvMaker)
        self._maker: EnvMaker | None = (
            env if made else EnvMaker(env, settings.env_kwargs, Recipe.of(settings))
        )
        self._batch: EnvBatch | None = None
        self._stream: EpisodeStream | None = None
        self.id, self.name = (stored.env_id, stored.env_name) if stored else (None, None)
        self.title = stored and (stored.env_title or stored.env_name)
        self.lost_changes: list[str] = []
        """What `agent.envs` had changed in envs that these take the place of."""
        self.settings = settings
        if self._maker is not None:
            if masked or any(space is not None for space in spaces):
                raise SettingsError("Give an env, or observation_space and action_space; not both.")
            self.id, self.name, self.title = self._maker.id, self._maker.name, self._maker.title
        if stored is not None:
            self.task = stored.task
            if self._maker is not None:
                self.task = require_same_task(stored.task, self._maker)
                self._require_size(self._maker.fixed_size)
        elif self._maker is not None:
            single = self._maker.fixed_size == 1 and not hasattr(env, "num_envs")
            if single and settings.num_envs > 1 and "num_envs" not in settings.model_fields_set:
                warnings.warn(
                    "This is one env object, so the agent trains on one env, not "
                    f"{settings.num_envs}. For more, give an id or a function that makes one. "
                    "num_envs=1 silences this.",
                    stacklevel=3,
                )
            self._adapt(self._maker.fixed_size, self._maker.atari)
            self.task = self._maker.task(self.settings.frame_stack)
        elif spaces[0] is not None and spaces[1] is not None:
            self._adapt(1, False)
            if settings.wrappers or settings.reset_options:
                raise SettingsError("wrappers and reset_options need an env.")
            observations = select_keys(spaces[0], settings.observation_keys, MASK)
            self.task = Task(observations, spaces[1], masked, self.settings.frame_stack)
        else:
            raise SettingsError(
                "An agent needs an env, or both observation_space and action_space."
            )
        self._check_processes()
        if not isinstance(env, EnvMaker):
            warn_of_hazards(self.task, self._maker)

    def _adapt(self, size: int | None, atari: bool) -> None:
        """Fill in the defaults that depend on the env."""
        settings = self.settings
        defaults: dict[str, Any] = {"frame_stack": 4, "clip_rewards": True} if atari else {}
        if size is None and settings.workers:
            defaults["num_envs"] = -(-settings.num_envs // settings.workers) * settings.workers
        elif size is not None:
            defaults |= settings.defaults_for(size)
        unset = type(settings).model_fields.keys() - settings.model_fields_set
        self.settings = settings.model_copy(
            update={k: v for k, v in defaults.items() if k in unset}
        )
        self._require_size(size)

    def _require_size(self, size: int | None) -> None:
        if size is not None and self.settings.num_envs != size:
            raise SettingsError(
                f"num_envs is {self.settings.num_envs}, but there can only be {size} here. "
                "To run more, give the env as an id or as a function that makes one."
            )

    def _check_processes(self) -> None:
        settings = self.settings
        if settings.subprocess and settings.workers:
            raise SettingsError("Choose subprocess=True or workers, not both.")
        can_copy = self.id is not None if self._maker is None else self._maker.factory is not None
        if (
            (settings.subprocess or settings.workers)
            and not can_copy
            and (self._maker or not self.name)
        ):
            raise SettingsError(
                "subprocess and workers need a Gymnasium id, or a function that makes one "
                "Gymnasium env. A TensorFlow env is faster inside the loop."
            )

    def require_shares(self, take_turns: bool, resumed: bool) -> None:
        """Check that the workers can share the envs."""
        size, workers = self.settings.num_envs, self.settings.workers
        if take_turns:
            # Replay keeps its width, and any number of workers can take turns at filling it.
            if workers and size % workers and not resumed:
                raise SettingsError(
                    f"num_envs is {size}, which {workers} workers cannot share equally."
                )
        elif workers > size:
            raise SettingsError(f"num_envs is {size}, which is too few for {workers} workers.")

    @property
    def maker(self) -> EnvMaker:
        if self._maker is None:
            if self.id is None:
                how = "tfl.load(path, env=...)" if self.name else "an env in its constructor"
                raise UsageError(f"This agent has no env to step. It needs {how}.")
            maker = EnvMaker(self.id, self.settings.env_kwargs, Recipe.of(self.settings))
            require_same_task(self.task, maker)
            self._maker = maker
        return self._maker

    @property
    def at_hand(self) -> bool:
        """Whether an env was given, rather than only named by a checkpoint."""
        return self._maker is not None

    def goals(self) -> Goals:
        if self._maker is None and self.id is None:
            raise UsageError("hindsight needs the agent to have an env, for its compute_reward.")
        methods = map(self.maker.method, ("compute_reward", "compute_terminated"))
        return Goals(self.task, self.maker.title, *methods)

    @property
    def any_thread(self) -> bool:
        choice = self.settings.env_thread
        return bool(choice == "any" or (choice == "auto" and self.maker.thread_free))

    @property
    def batch(self) -> EnvBatch:
        """The Gymnasium envs that training steps."""
        if self._batch is None:
            pool = self.maker.pool(self.settings.num_envs, self.settings.subprocess)
            if self.maker.factory is not None and not self.settings.subprocess:
                for change in self.maker.changes:
                    pool.access(*change)
            self._batch = EnvBatch(pool, self.task)
        return self._batch

    def stream(self, seed: int) -> EpisodeStream:
        """Training's episodes in `batch`. They outlive the programs that step them."""
        if self._stream is None:
            self._stream = EpisodeStream(self.batch, seed, self.settings.exact_resume)
        return self._stream

    def successor(self, env: Any, settings: Any, changed: Set[str]) -> "AgentEnvs":
        """The envs under other settings. These are left as they are, and shared where they fit."""
        if env is None and not changed & _OF_ENVS:
            same = copy.copy(self)
            same.settings = settings
            return same
        if env is None and self._maker is not None:
            env = self._maker.given if changed & OF_TASK else self._maker
        stored = StoredEnv(self.task, self.id, self.name, self.title)
        successor = AgentEnvs(env, (None, None), False, settings, stored)
        successor.lost_changes = self.lost_changes if env is self._maker else self.changed_names
        return successor

    @property
    def changed_names(self) -> list[str]:
        changes = [] if self._maker is None else self._maker.changes
        return sorted({*self.lost_changes, *(name for _, name, _ in changes)})

    def warn_of_lost_changes(self) -> None:
        done = {name for _, name, _ in self.maker.changes}
        if lost := [name for name in self.lost_changes if name not in done]:
            warnings.warn(
                f"agent.envs had set or called {', '.join(lost)} in the earlier envs, and these "
                "new ones lack that, so training will not match an unbroken run. Do it again.",
                stacklevel=5,
            )
        self.lost_changes = []

    def hand_over(self, successor: Self) -> None:
        """Close what `successor` does not share."""
        if self._batch is not None and self._batch is not successor._batch:
            self._batch.pool.close()
        if self._maker is not None and self._maker is not successor._maker:
            self._maker.close()

    def separate(self, env: Any, extra: Mapping[str, Any], **shaping: Any) -> EnvMaker:
        """`env`, or else a new copy of the agent's own; never one that training steps."""
        mine = None if self._maker is None else self._maker.given
        kwargs, recipe = self.settings.env_kwargs, Recipe.of(self.settings)
        if env is None:
            drawn = self.id and "render_mode" in extra  # A twin is drawn by its original.
            env = self.id.removeprefix("tf/") if self.id and drawn else self.id or mine
            if env is None:
                raise UsageError("This agent has no env of its own, so pass env.")
        elif env is not mine and not is_same_task(env, self.name):
            kwargs, recipe = {}, dataclasses.replace(recipe, reset_options=None)
        same = getattr(env, "unwrapped", env) is getattr(mine, "unwrapped", mine)
        if same and self._maker is not None and not self._maker.copyable:
            # Playing in the user's own object would change the training.
            env = self._maker.copy
        given = extra.keys() - {"render_mode"}
        return EnvMaker(
            env, fill_in(kwargs, extra) if given else {**kwargs, **extra}, recipe.but(**shaping)
        )

    def close(self) -> None:
        if self._batch is not None:
            self._batch.pool.close()
            self._batch = self._stream = None
        if self._maker is not None:
            self._maker.close()
