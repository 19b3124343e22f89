"""Envs of gymnax and Pgx, converted to run inside TensorFlow's compiled loop."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfagents_lite.envs.environment import Environment, TimeStep
from tfagents_lite.errors import EnvError, import_extra
from tfagents_lite.spaces.fields import MASK

_CHECKED_ENVS = 3
# In the observation of a game of several players: whose turn it is.
PLAYER = "player"


def _library(name: str) -> ModuleType:
    return import_extra(name, "A JAX env", "jax")


class JaxEnvironment(Environment):
    """A batch of envs, from two pure JAX functions of one.

    `reset(key)` gives a state and an observation. `step(state, action, key)` gives the next state
    and a `TimeStep`, and starts a new episode where one has ended.
    """

    def __init__(
        self, name: str, reset: Callable[..., Any], step: Callable[..., Any], variant: str = ""
    ) -> None:
        """`variant` tells two tasks of one name apart."""
        jax, self.name, self.variant = _library("jax"), name, variant
        example = jax.eval_shape(reset, np.zeros(2, np.uint32))[0]
        leaves, structure = jax.tree.flatten(example)

        def flat(state: Any, outcome: Any) -> Any:
            pairs = zip(jax.tree.leaves(state), leaves, strict=True)
            return [x.astype(like.dtype) for x, like in pairs], outcome

        def reset_all(key: Any, rows: Any) -> Any:
            return flat(*jax.vmap(reset)(jax.random.split(key, len(rows))))

        def step_all(state: Any, action: Any, key: Any) -> Any:
            keys = jax.random.split(key, len(state[0]))
            return flat(*jax.vmap(step)(structure.unflatten(state), action, keys))

        self._in_jax, self._checked = (reset_all, step_all), False
        self._reset, self._step = _converted(reset_all), _converted(step_all)

    def batched(self, num_envs: int) -> Self:
        self.check()
        return super().batched(num_envs)

    def reset(self, key: tf.Tensor) -> tuple[Any, Any]:
        return tuple(self._reset(tf.bitcast(key, tf.uint32), tf.zeros(self.num_envs)))

    def step(self, state: Any, action: Any, key: tf.Tensor) -> tuple[Any, TimeStep]:
        narrow = tf.nest.map_structure(_in_32_bits, action)
        return tuple(self._step(state, narrow, tf.bitcast(key, tf.uint32)))

    def check(self) -> None:
        """Refuse an env whose reset or step fails in TensorFlow, or differs from JAX's own."""
        if self._checked:
            return
        jax, env, key = _library("jax"), super().batched(_CHECKED_ENVS), np.array([1, 2], np.uint32)
        wanted = [jax.jit(self._in_jax[0])(key, np.zeros(_CHECKED_ENVS))]
        action = _some_actions(self.action_space, wanted[0][1])
        wanted.append(jax.jit(self._in_jax[1])(wanted[0][0], action, key))
        try:
            state, _ = start = env.reset(tf.constant(key, tf.int32))
            found = [start, env.step(state, action, tf.constant(key, tf.int32))]
        except tf.errors.OpError as error:
            raise _cannot_run(self.name, error) from None
        for ours, theirs in zip(tf.nest.flatten(found), jax.tree.leaves(wanted), strict=True):
            # Two builds of XLA may round differently.
            slack = 1e-4 if ours.dtype.is_floating else 0
            if not np.allclose(ours, theirs, slack, slack, equal_nan=True):
                raise EnvError(
                    f"{self.name} gives {ours.numpy().ravel()[:4]} in TensorFlow, where JAX gives "
                    f"{np.ravel(theirs)[:4]} for the same key and action. Its functions must be "
                    "pure, with all their randomness from the key."
                )
        self._checked = True


def _in_32_bits(x: Any) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    return tf.cast(x, {tf.int64: tf.int32, tf.float64: tf.float32}.get(x.dtype, x.dtype))


def _converted(function: Callable[..., Any]) -> Any:
    platforms = ("cpu", "cuda") if tf.config.get_visible_devices("GPU") else ("cpu",)
    converted = _library("jax.experimental.jax2tf").convert(
        function, with_gradient=False, native_serialization_platforms=platforms
    )
    compiled = tf.function(converted, jit_compile=True, autograph=False)
    # Called directly, it would warn of tracing once for each number of envs.
    return lambda *arguments: compiled.get_concrete_function(*arguments)(*arguments)


def _some_actions(space: spaces.Space, observation: Any) -> Any:
    if isinstance(observation, dict) and MASK in observation:
        return np.argmax(observation[MASK], axis=1).astype(np.int32)
    space.seed(0)
    rows = [space.sample() for _ in range(_CHECKED_ENVS)]
    return tf.nest.map_structure(lambda *x: _in_32_bits(np.stack(x)).numpy(), *rows)


def _cannot_run(name: str, error: tf.errors.OpError) -> EnvError:
    if call := re.search(r"\b(lapack|cusolver|xla_ffi_python|xla_python)_\w+", error.message):
        return EnvError(
            f"{name} calls {call[0]}, which JAX has and TensorFlow lacks. Such calls come from "
            "callbacks into Python and from linear algebra, as in MJX. Train on the env's "
            "Gymnasium version instead."
        )
    return EnvError(
        f"TensorFlow {tf.__version__} cannot run what JAX {_library('jax').__version__} made of "
        f"{name}. If that JAX is the newer of the two, install an older one. TensorFlow says: "
        f"{error.message.strip().splitlines()[-1]:.300}"
    )


def _from_gymnax(env: Any, params: Any) -> JaxEnvironment:
    def step(state: Any, action: Any, key: Any) -> Any:
        # Its public step, since a wrapper passes step_env on to the env that it wraps.
        seen, state, reward, terminated, truncated, info = env.step(key, state, action, params)
        return state, TimeStep(seen, reward, terminated, truncated, info["final_observation"])

    converted = JaxEnvironment(
        env.name, lambda key: env.reset(key, params)[::-1], step, repr(params)
    )
    as_gymnasium = _library("gymnax.environments.spaces").gymnax_space_to_gym_space
    converted.observation_space = as_gymnasium(env.observation_space(params))
    converted.action_space = as_gymnasium(env.action_space(params))
    converted.max_episode_steps = int(params.max_steps_in_episode)
    return converted


def _from_pgx(env: Any) -> JaxEnvironment:
    """With several players, the reward has a column for each."""
    jax, several = _library("jax"), env.num_players > 1

    def observe(state: Any) -> dict[str, Any]:
        seen = {"observation": state.observation, MASK: state.legal_action_mask}
        return seen | ({PLAYER: state.current_player} if several else {})

    def reset(key: Any) -> Any:
        state = env.init(key)
        return state, observe(state)

    def step(state: Any, action: Any, key: Any) -> Any:
        key, other = jax.random.split(key)
        reached = env.step(state, action, key)
        flags = reached.terminated, reached.truncated
        pick = functools.partial(jax.numpy.where, flags[0] | flags[1])
        state = jax.tree.map(pick, env.init(other), reached)
        reward = reached.rewards if several else reached.rewards[0]
        return state, TimeStep(observe(state), reward, *flags, observe(reached))

    converted = JaxEnvironment(env.id, reset, step)
    example = jax.eval_shape(env.init, np.zeros(2, np.uint32))
    board, count = example.observation, example.legal_action_mask.shape[0]
    seen: Any = spaces.Box(0, 1, board.shape, np.int8)
    seen = seen if board.dtype == bool else spaces.Box(-np.inf, np.inf, board.shape)
    masks = spaces.Box(0, 1, (count,), np.int8)
    converted.observation_space = spaces.Dict({"observation": seen, MASK: masks})
    converted.action_space = spaces.Discrete(count)
    return converted


def from_jax(env: Any, params: Any = None) -> Any:
    """What an agent takes as `env`, for an env of gymnax or Pgx. It then trains wholly compiled.

    It is a `tfl.envs.Environment`, or for a game of several players a function that makes a
    PettingZoo env. A reset and a step are checked against JAX's own.

    Args:
        env: The env, which may be wrapped, or the pair that `gymnax.make` returns.
        params: A gymnax env's parameters. By default its `default_params`.
    """
    env, params = env if isinstance(env, tuple) and params is None else (env, params)
    converted, given = _convert(env, params)
    converted.check()
    return given


def _convert(env: Any, params: Any = None) -> tuple[JaxEnvironment, Any]:
    """The tensor code, and what an agent takes. This does not start TensorFlow, as `check` does."""
    if hasattr(env, "default_params"):
        converted = _from_gymnax(env, env.default_params if params is None else params)
    elif not isinstance(env, _library("pgx").Env):
        raise EnvError(f"from_jax takes an env of gymnax or of Pgx, not {env!r:.80}.")
    elif params is not None:
        raise EnvError("A Pgx env takes no params. Give them to its constructor.")
    else:
        converted = _from_pgx(env)
    if getattr(env, "num_players", 1) == 1:
        return converted, converted
    from tfagents_lite.envs.games.pgx_game import maker_of

    return converted, maker_of(env, converted)


def is_jax_id(name: str) -> bool:
    return name.lower().startswith(("gymnax/", "pgx/"))


def find_jax_id(name: str) -> str:
    """The id as its library spells it."""
    library = name.lower().partition("/")[0]
    module = import_extra(library, name, "jax")
    names = module.registered_envs if library == "gymnax" else module.available_envs()
    known = {f"{library}/{x}".lower(): f"{library}/{x}" for x in names}
    if name.lower() in known:
        return known[name.lower()]
    close = [known[x] for x in difflib.get_close_matches(name.lower(), known, 2, 0.8)]
    hint = f"Did you mean {' or '.join(close)}?" if close else f"It has: {', '.join(names)}."
    raise EnvError(f"{library} has no env {name.partition('/')[2]!r}. {hint}")


def make_jax_env(env_id: str, /, **kwargs: Any) -> Any:
    """`kwargs` are fields of a gymnax env's parameters, or else arguments of its constructor."""
    made = _with_arguments(env_id, kwargs) if kwargs else _with_defaults(env_id)
    return made if isinstance(made, Environment) else made()


@functools.cache
def _with_defaults(env_id: str) -> Any:
    """Each evaluation makes the env again, and need not check and compile it again."""
    library, _, name = env_id.partition("/")
    made = _library(library).make(name)
    return _convert(*made if library == "gymnax" else [made])[1]


def _with_arguments(env_id: str, kwargs: dict[str, Any]) -> Any:
    library, _, name = env_id.partition("/")
    if "render_mode" in kwargs:
        raise EnvError(f"{env_id} cannot render. Pass a Gymnasium env with the same spaces.")
    if library == "pgx":
        raise EnvError(f"{env_id} takes no env_kwargs. Make it with Pgx, and use from_jax.")
    make = _library(library).make
    fields = [field.name for field in dataclasses.fields(make(name)[1])]
    try:
        env, params = make(name, **{k: x for k, x in kwargs.items() if k not in fields})
    except TypeError as error:
        raise EnvError(f"{env_id}: {error}. Its parameters are: {', '.join(fields)}.") from None
    return _convert(env, params.replace(**{k: x for k, x in kwargs.items() if k in fields}))[1]
