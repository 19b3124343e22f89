"""Making envs from whatever a user passes as `env`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from tfagents_lite.envs import making
from tfagents_lite.envs.classic import TWINS
from tfagents_lite.envs.copying import copier
from tfagents_lite.envs.environment import Environment, TensorPool
from tfagents_lite.envs.games.survey import Survey
from tfagents_lite.envs.identity import Identity, identify, spec_id_of
from tfagents_lite.envs.jax_envs import JaxEnvironment, find_jax_id, is_jax_id, make_jax_env
from tfagents_lite.envs.pools import EnvChange, EnvPool, SerialPool, VectorPool, copied
from tfagents_lite.envs.processes import ProcessPool
from tfagents_lite.envs.secrets import is_simulator_id, require_saved
from tfagents_lite.envs.wrappers import (
    EnvRecipe,
    is_game,
    is_pgx_game,
    is_simulator,
    layers,
    normalizers,
    select_keys,
)
from tfagents_lite.errors import EnvError, UsageError
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.task import Group, Task

# Methods with these prefixes are taken to only read.
_QUERIES = ("get_", "is_", "has_", "render", "action_masks")


def _find_twin(name: str) -> str:
    for known in TWINS:
        if known.lower() == name.lower():
            return known
    raise EnvError(f"There is no TensorFlow env {name!r}. There are: {', '.join(TWINS)}.")


def canonical_id(name: str) -> str:
    name = name.strip()
    if is_jax_id(name):
        return find_jax_id(name)
    return _find_twin(name) if name.lower().startswith("tf/") else making.find_spec(name).id


def refuse_normalizers(names: list[str], env_name: str | None) -> None:
    if names:
        raise EnvError(
            f"{env_name} is wrapped in {' and '.join(names)}, whose statistics would be missing "
            "from evaluation, checkpoints and exports. Leave out the wrapper: the agent does this "
            "itself, under normalize_observations and normalize_rewards."
        )


def is_same_task(env: Any, trained_on: str | None) -> bool:
    """Whether `env` names the task trained on, or its twin."""
    if hasattr(env, "step") and not isinstance(env, type):
        return False
    name = canonical_id(env) if isinstance(env, str) else getattr(env, "__name__", "")
    return trained_on is not None and name.removeprefix("tf/") == trained_on.removeprefix("tf/")


class EnvMaker:
    """Holds exactly one of a TensorFlow env, a factory, single env objects, or a `VectorEnv`."""

    def __init__(
        self, env: Any, kwargs: Mapping[str, Any] | None = None, recipe: EnvRecipe | None = None
    ) -> None:
        self.given, self.kwargs, self.recipe = env, dict(kwargs or {}), recipe or EnvRecipe()
        self.recipe.require_code()
        self.changes: list[EnvChange] = []
        """What `agent.envs` has done, which an env that is made again must be told too."""
        self._changes_applied = False
        self.copy = copier(env)
        self.id: str | None = None
        self.tensor_env: Environment | None = None
        self.factory: making.Factory | None = None
        self.atari = self.ask_for_mask = self.thread_free = False
        self.survey: Survey | None = None
        """Only for a PettingZoo env."""
        self.tensor_game: Environment | None = None
        """That env as tensor code, if it is a Pgx game with no wrapper."""
        self._vector: VectorEnv | None = None
        self._objects: list[Any] = []
        self._owned = isinstance(env, str | type) or (callable(env) and not hasattr(env, "step"))
        if self._owned:
            require_saved(self.kwargs)
        if isinstance(env, str):
            env = self._by_id(canonical_id(env))
        if self._owned:
            self.factory = functools.partial(env, **self.kwargs)
            env = self.factory()
        elif self.kwargs:
            raise EnvError("env_kwargs needs an id or a function; this env is already made.")
        maker = getattr(self.given, "__name__", "") if self._owned else ""
        kind = type(getattr(env, "unwrapped", env)).__name__
        self.name: str = self.id or (maker if maker.isidentifier() else kind)
        kind = env.name if isinstance(env, JaxEnvironment) else kind
        self.title: str = self.id or spec_id_of(env) or kind
        """What people call it. `name` tells two functions that make one kind of env apart."""
        self._bare = env
        self._identity = identify(env, self.given if self._owned else None, self.kwargs)
        if self.id is not None and self.id in TWINS:
            self._identity = Identity(None, self.id.removeprefix("tf/"), None, {})
        self._inspect(self._shaped(env))
        own = any(wrapper.is_own for wrapper in self.recipe.wrappers)
        self.thread_free &= self.render_mode is None and not own

    def _shaped(self, env: Any) -> Any:
        recipe = self.recipe
        if isinstance(env, VectorEnv | Environment):
            if recipe.wrappers or (recipe.reset_options and isinstance(env, Environment)):
                raise EnvError(
                    f"{'wrappers' if recipe.wrappers else 'reset_options'} cannot apply to "
                    f"{self.name}. Give a Gymnasium id, one env, or a function that makes one."
                )
            return env
        if recipe.reset_options and is_pgx_game(env):
            raise EnvError(f"reset_options cannot apply to {self.title}, a Pgx game.")
        if not is_game(env):
            making.require_env(env)
        if self.factory is not None:
            self.factory = functools.partial(recipe.make, self.factory)
        return recipe.wrap(env)

    def _by_id(self, name: str) -> Any:
        self.id = name
        if name in TWINS:
            return TWINS[name]
        if is_jax_id(name):
            return functools.partial(make_jax_env, name)
        spec = gymnasium.registry[name]
        self.atari = making.is_atari(spec) and "obs_type" not in self.kwargs
        # Simulators of unknown origin may be tied to the thread that made them.
        self.thread_free = is_simulator_id(name)
        return functools.partial(making.make_registered, making.portable(spec))

    def _inspect(self, env: Any) -> None:
        self.time_limit: int | None = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        self.render_mode: str | None = getattr(env, "render_mode", None)
        self.layers, self.is_simulator = list(layers(env)), is_simulator(env)
        self.normalizers = sorted({name for layer in self.layers for name in normalizers(layer)})
        if is_game(env):
            self._objects, self.survey = [env], Survey(env, self.title, self.recipe.reset_options)
            self.tensor_game = env.compiled if is_pgx_game(env) else None
            return
        if isinstance(env, VectorEnv):
            self.factory = None
            self.spaces = (env.single_observation_space, env.single_action_space)
            if type(env) is SyncVectorEnv:
                # Stepped directly, they can resume exactly.
                self._objects = list(map(self.recipe.wrap, env.envs))
            else:
                self._vector = env
        else:
            if isinstance(env, Environment):
                self.tensor_env, self.factory, self.time_limit = env, None, env.max_episode_steps
            else:
                making.require_env(env)
                self._objects = [env]
            for name in ("observation_space", "action_space"):
                if not isinstance(getattr(env, name, None), gymnasium.Space):
                    raise EnvError(f"{self.name}.{name} must be set to a Gymnasium space.")
            self.spaces = (env.observation_space, env.action_space)
        observations, actions = self.spaces
        keyed = isinstance(observations, gymnasium.spaces.Dict) and MASK in observations.spaces
        # Whether masks could come from outside the observation.
        self._may_mask = not (
            self.tensor_env is not None
            or keyed
            or self.atari
            or Actions(actions).discrete_part is None
        )
        self.ask_for_mask = self._may_mask and self._has_mask_method()

    def _has_mask_method(self) -> bool:
        if self._vector is None:
            return making.mask_method(self._objects[0]) is not None
        base = self._vector.unwrapped
        standard = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        return standard and all(base.call("has_wrapper_attr", "action_masks"))  # type: ignore[attr-defined]

    @functools.cached_property
    def _info_has_mask(self) -> bool:
        if self._vector is not None:
            return MASK in self._vector.reset(seed=0)[1]
        ((_, info),) = SerialPool([self.local_env()], False, owned=False).start([0])
        return MASK in info

    def refuse_normalizers(self) -> None:
        refuse_normalizers(self.normalizers, self.name)

    @property
    def identity(self) -> Identity:
        assigned = {name: values for kind, name, values in self.changes if kind == "set"}
        return self._identity.updated(self._bare, assigned)

    def only_reads(self, name: str) -> bool:
        """Whether `agent.envs.call(name)` is known to leave the envs as they are."""
        single = (layer for layer in self.layers if not isinstance(layer, VectorEnv))
        members = (inspect.getattr_static(layer, name, self) for layer in single)
        member = next((x for x in members if x is not self), None)
        data = isinstance(member, property) or not (member is None or hasattr(member, "__get__"))
        return name.startswith(_QUERIES) or (data and not callable(member))

    @property
    def fixed_size(self) -> int | None:
        """The number of envs, if the user made them and no more can be made."""
        if self.factory is not None or self.tensor_env is not None:
            return None
        return len(self._objects) if self._vector is None else self._vector.num_envs

    @property
    def copyable(self) -> bool:
        """Whether another `EnvMaker` of the same argument would get envs of its own."""
        return self._owned or self.tensor_env is not None

    def task(
        self, frame_stack: int, masked: bool | None = None, group: Group | None = None
    ) -> Task:
        """Finding a mask in `info` costs a reset. With `masked`, the first episode checks it.

        In a PettingZoo env it is the task of `group`, by default all the agents.
        """
        if self.survey is None:
            group, (observations, actions) = None, self.spaces
            masked = self._may_mask and (
                self.ask_for_mask or (self._info_has_mask if masked is None else masked)
            )
        else:
            group = group or Group(self.survey.agents)
            observations, actions = self.survey.spaces_of(group.agents)
            masked = self.survey.masks_in_info(group.agents) if masked is None else masked
        observations = select_keys(observations, self.recipe.observation_keys, MASK)
        return Task(observations, actions, masked, frame_stack, group=group)

    def refuse_games(self, doing: str) -> None:
        if self.survey is not None:
            self.close()
            raise UsageError(f"{doing} does not work with several agents, which {self.title} has.")

    def local_env(self) -> Any:
        """An env in this process: one of the user's, or one that no pool has been given yet."""
        if (env := self.tensor_env or self._vector) is not None:
            return env
        if not self._objects and self.factory is not None:
            self._objects = [self.factory()]
        return self._objects[0]

    def pool(self, size: int, subprocess: bool = False) -> EnvPool:
        """`size` envs, or the user's own if their number is fixed, with `changes` applied."""
        if subprocess and self.factory is not None:
            self.close()
            return ProcessPool(self.factory, size, self.ask_for_mask, self.changes)
        pool = self._local_pool(size)
        for kind, name, values in self.changes:
            # Envs that outlive their pools have had the calls, and need the values only once.
            if self.factory is not None or (kind == "set" and not self._changes_applied):
                try:
                    pool.access(kind, name, copied(values))
                except (EnvError, UsageError) as error:
                    pool.close()
                    raise EnvError(
                        f"These envs cannot take the {name} that agent.envs gave the earlier "
                        f"ones: {error} To go on without it, use agent.envs.forget({name!r})."
                    ) from error
        self._changes_applied = True
        return pool

    def _local_pool(self, size: int) -> EnvPool:
        if self.tensor_env is not None:
            return TensorPool(self.tensor_env.batched(size))
        if self._vector is not None:
            return VectorPool(self._vector, self.ask_for_mask, self.recipe.reset_options)
        if self.factory is None:
            return SerialPool(self._objects, self.ask_for_mask, owned=False)
        envs, self._objects = self._objects, []
        envs += [self.factory() for _ in range(size - len(envs))]
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < size:
            raise EnvError("The function given as env must return a new env each time.")
        return SerialPool(envs, self.ask_for_mask, owned=True)

    def close(self) -> None:
        """Close what was made here and has not been handed to a pool."""
        if self._owned:
            for env in [*self._objects, self._vector]:
                getattr(env, "close", lambda: None)()
            self._objects, self._vector = [], None
