"""Several envs behind one interface. Subprocesses import this, so it stays free of TensorFlow."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from tfagents_lite.envs.making import mask_method, old_gym_error
from tfagents_lite.envs.wrappers import (
    LIFE_LOST,
    is_game,
    layers,
    life_counter,
    life_counters,
    normalizers,
)
from tfagents_lite.errors import EnvError, UsageError
from tfagents_lite.spaces.description import KeyPath, label, value_at_path
from tfagents_lite.spaces.fields import MASK

Reply = tuple[Any, ...]
# A discrete field may equal the next episode's first by chance, so it gets this many tries.
_COINCIDENCES = 8


# The arguments of `EnvPool.access`: "set" or "call", a name, and the values.
EnvChange = tuple[str, str, Sequence[Any]]


def as_batch(space: gymnasium.Space, members: Sequence[Any]) -> Any:
    if space.dtype is not None:
        return np.asarray(members, space.dtype)
    empty: Any = create_empty_array(space, len(members))
    return concatenate(space, members, empty)


class EnvPool:
    """Envs that never reset by themselves. Each reply is as Gymnasium's single envs give it.

    Replies come one at a time, and each must be copied before the next is asked for.
    """

    size: int
    lockstep = False
    """Whether it can only step all its envs at once, and seed only their first episodes."""
    info_keys: Sequence[str] = ()
    """The keys of `info` that are needed. A subprocess sends no others, unless `whole_info`."""
    whole_info = False
    only_scores = False
    """Whether it is used for evaluation, which never reads an episode's last observation."""
    bare_envs: Sequence[Any] = ()
    """The envs, if `step` would do nothing but call theirs."""

    def start(self, seeds: Sequence[int]) -> Iterable[Reply]:
        """Reset every env, whatever it was doing."""
        return self.reset(range(self.size), seeds)

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Iterable[Reply]:
        """Reset the envs whose episodes have just ended."""
        raise NotImplementedError

    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> Iterable[Reply]:
        raise NotImplementedError

    def access(self, kind: str, name: str, values: Sequence[Any]) -> list[Any]:
        """`access_attribute` on each env, with `values` repeated as far as needed."""
        raise UsageError(
            "A TensorFlow env is part of the compiled program. Use agent.configure(env_kwargs=...)."
        )

    def close(self) -> None:
        """Close the envs, unless they are the user's."""


def access_attribute(env: Any, kind: str, name: str, value: Any) -> Any:
    """Get, set or call an attribute of one env, on whichever wrapper has it."""
    # PettingZoo's wrappers pass a read on to their env, but would keep what is assigned.
    has = (lambda layer, name: name in dir(layer)) if is_game(env) else hasattr
    owner = next((layer for layer in layers(env) if has(layer, name)), None)
    if owner is None:
        raise EnvError(
            f"{type(getattr(env, 'unwrapped', env)).__name__} has no attribute {name!r}."
        )
    if kind == "set":
        return setattr(owner, name, value)
    found = getattr(owner, name)
    return found(*value[0], **value[1]) if kind == "call" and callable(found) else found


def _step_game(env: Any, atari: Any, action: Any) -> Reply:
    """Note a lost Atari life in `info`, and terminate only when the game is over."""
    lives = atari.ale.lives()
    # Off only for this step, since the env may be the user's.
    atari.terminal_on_life_loss = False
    try:
        *values, info = env.step(action)
    finally:
        atari.terminal_on_life_loss = True
    return *values, ({**info, LIFE_LOST: True} if atari.ale.lives() < lives else info)


def five_values(reply: Any) -> Reply:
    if not isinstance(reply, (tuple, list)) or len(reply) != 5:
        raise old_gym_error("step did not return five values")
    return tuple(reply)


class SerialPool(EnvPool):
    """Single envs in this process. With `ask_for_mask`, `action_masks()` is added to `info`."""

    def __init__(self, envs: Sequence[Any], ask_for_mask: bool, owned: bool) -> None:
        self.envs, self.size, self._owned = list(envs), len(envs), owned
        self._masks = [mask_method(env) if ask_for_mask else None for env in envs]
        self._atari = list(map(life_counter, envs))
        if all(x is None for x in (*self._masks, *self._atari)):
            self.bare_envs = self.envs

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> Iterator[Reply]:
        for row, seed in zip(rows, seeds, strict=True):
            reply, mask = self.envs[row].reset(seed=seed), self._masks[row]
            if not (isinstance(reply, tuple) and len(reply) == 2 and isinstance(reply[1], dict)):
                raise old_gym_error("reset did not return (observation, info)")
            yield reply if mask is None else (reply[0], {**reply[1], MASK: mask()})

    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> Iterator[Reply]:
        for row, action in zip(rows, actions, strict=True):
            env, atari, mask = self.envs[row], self._atari[row], self._masks[row]
            reply = env.step(action) if atari is None else _step_game(env, atari, action)
            reply = five_values(reply)
            yield reply if mask is None or reply[2] else (*reply[:4], {**reply[4], MASK: mask()})

    def access(self, kind: str, name: str, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self.envs, itertools.cycle(values))
        return [access_attribute(env, kind, name, value) for env, value in pairs]

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                getattr(env, "close", lambda: None)()


def _refusal(env: VectorEnv, mode: AutoresetMode | None, cause: str) -> EnvError:
    return EnvError(
        f"Cannot use {type(env).__name__} in autoreset mode {mode.value if mode else 'unknown'}: "
        f"{cause}. Pass the env's id or a function that makes one env, with num_envs. Or use "
        "gymnasium.make_vec(id, n, vectorization_mode='sync'), with any wrappers on each env."
    )


def _is_ale(env: VectorEnv) -> bool:
    return type(env).__name__ == "AtariVectorEnv"


class VectorPool(EnvPool):
    """A user's `VectorEnv`. Ended envs are reset by mask, so no autoreset step ever happens."""

    lockstep = True

    def __init__(self, env: VectorEnv, ask_for_mask: bool, options: Any = None) -> None:
        self._options = dict(options or {})
        self._env, self.size, self._ask_for_mask = env, env.num_envs, ask_for_mask
        base = env.unwrapped
        # Some vector envs share one metadata dict, so the attribute is the one to trust.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = None if mode is None else AutoresetMode(mode)
        self._same_step = self._mode == AutoresetMode.SAME_STEP
        self._standard = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self._restarted: list[Reply] = []
        self._overwrites = None
        if self._same_step and not isinstance(base, SyncVectorEnv) and not _is_ale(base):
            self._overwrites = OverwriteCheck(env.single_observation_space, type(base).__name__)
        self._counts_lives = life_counters(base) if self._standard else []  # type: ignore[arg-type]
        self._lives = np.zeros(self.size, int)
        if self._mode is None:
            raise _refusal(env, None, "its metadata does not name its autoreset_mode")
        if getattr(base, "batch_size", self.size) != self.size:
            raise _refusal(env, self._mode, "its batch_size steps only some envs at a time")
        if self._same_step and options:
            raise _refusal(env, self._mode, "its own resets would not get reset_options")
        if self._same_step and ask_for_mask:
            raise _refusal(env, self._mode, "action_masks() cannot be read before the reset")
        if self._mode == AutoresetMode.NEXT_STEP:
            if not (self._standard or _is_ale(base)) or not getattr(base, "shared_memory", True):
                raise _refusal(env, self._mode, "it cannot reset only the envs that have ended")
            self._require_stateless_wrappers()

    def _require_stateless_wrappers(self) -> None:
        layer: Any = self._env
        while layer is not self._env.unwrapped:
            for setting in normalizers(layer).values():
                cause = "its statistics count autoreset steps, and would be missing from an export"
                raise _refusal(layer, self._mode, f"{cause} (give the agent {setting}=True)")
            layer = layer.env

    def _row_info(self, info: dict[str, Any], row: int) -> dict[str, Any]:
        return {
            key: self._row_info(x, row) if isinstance(x, dict) else x[row]
            for key, x in info.items()
            if isinstance(x, dict | tuple | list) or np.ndim(x)
            if key[:1] != "_" and (f"_{key}" not in info or info[f"_{key}"][row])
        }

    def access(self, kind: str, name: str, values: Sequence[Any]) -> list[Any]:
        base: Any = self._env.unwrapped
        if not self._standard:
            raise UsageError(f"{type(base).__name__} gives no access to its single envs.")
        if kind == "set":
            base.get_attr(name)  # Raises for a misspelt name, which set_attr would accept.
            return [base.set_attr(name, list(values) if values[1:] else [values[0]] * self.size)]
        arguments, options = values[0] if kind == "call" else ((), {})
        return list(base.call(name, *arguments, **options))

    def _split(self, observation: Any, info: dict[str, Any]) -> list[Reply]:
        if any(self._counts_lives) and "lives" in info:
            self._lives = np.where(info["_lives"], info["lives"], self._lives)
        if self._ask_for_mask:
            info = {**info, MASK: self._env.unwrapped.call("action_masks")}  # type: ignore[attr-defined]
        rows = iterate(self._env.observation_space, observation)
        return [(one, self._row_info(info, row)) for row, one in enumerate(rows)]

    def start(self, seeds: Sequence[int]) -> list[Reply]:
        seed: Any = list(seeds) if self._standard else seeds[0]
        replies = self._split(*self._env.reset(seed=seed, options=dict(self._options) or None))
        if self._overwrites:
            self._overwrites.remember([seen for seen, _ in replies])
        return replies

    def reset(self, rows: Sequence[int], seeds: Sequence[int]) -> list[Reply]:
        if not self._same_step:
            ended = np.isin(np.arange(self.size), rows)
            self._restarted = self._split(
                *self._env.reset(options={**self._options, "reset_mask": ended})
            )
        return [self._restarted[row] for row in rows]

    def _step_games(self, batch: np.ndarray) -> tuple[Any, ...]:
        """Step without ending a game at a lost life, as `_step_game` does for one env."""
        base: Any = self._env.unwrapped
        base.set_attr("terminal_on_life_loss", False)
        try:
            return self._env.step(batch)
        finally:
            # An interrupted AsyncVectorEnv takes no calls, and its error would hide the cause.
            with contextlib.suppress(gymnasium.error.Error):
                base.set_attr("terminal_on_life_loss", self._counts_lives)

    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> Iterator[Reply]:
        batch = as_batch(self._env.single_action_space, actions)
        lives, games = self._lives, any(self._counts_lives)
        step = self._step_games if games else self._env.step
        with copying_steps(self._env.unwrapped) if self._same_step else contextlib.nullcontext():
            observation, reward, terminated, truncated, info = step(batch)
        self._restarted = self._split(observation, info)
        ended = np.flatnonzero(np.logical_or(terminated, truncated)) if self._same_step else ()
        finals = {int(row): info["final_obs"][row] for row in ended}
        if self._overwrites and not self.only_scores:
            self._overwrites.check([seen for seen, _ in self._restarted], finals, terminated)
        for row, (seen, row_info) in enumerate(self._restarted):
            if row in finals:
                seen, row_info = finals[row], self._row_info(info.get("final_info", {}), row)
            if games and self._counts_lives[row] and self._lives[row] < lives[row]:
                row_info = {**row_info, LIFE_LOST: True}
            yield seen, reward[row], terminated[row], truncated[row], row_info


class _CopyLast(gymnasium.Wrapper):
    """SameStep autoreset would let an env that reuses its arrays overwrite its last observation."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        last = copy.deepcopy(observation) if terminated or truncated else observation
        return last, reward, terminated, truncated, info


@contextlib.contextmanager
def copying_steps(env: VectorEnv) -> Iterator[None]:
    """Makes a `SyncVectorEnv`'s envs return copies. Only for a step, since it is the user's."""
    if not isinstance(env, SyncVectorEnv):
        yield
        return
    own, env.envs = env.envs, list(map(_CopyLast, env.envs))
    try:
        yield
    finally:
        env.envs = own


def _leaves(space: gymnasium.Space, path: KeyPath = ()) -> list[KeyPath]:
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        parts = space.items() if isinstance(space, Mapping) else enumerate(space.spaces)
        return [leaf for key, part in parts for leaf in _leaves(part, (*path, key))]
    return [path] if space.shape is not None else []


class OverwriteCheck:
    """Refuses an async or native vector env whose resets overwrite last observations.

    The sign is a field that jumps to its reset value in a truncated episode's last step, and has
    never been seen to differ from that value at an episode's end.
    """

    def __init__(self, space: gymnasium.Space, name: str) -> None:
        self._name, self._fields = name, _leaves(space)
        self._doubtful = list(self._fields)
        self._jumps: collections.Counter[KeyPath] = collections.Counter()
        self._previous: list[dict[KeyPath, np.ndarray]] = []

    def remember(self, seen: Sequence[Any]) -> None:
        self._previous = [
            {path: np.array(value_at_path(row, path)) for path in self._doubtful} for row in seen
        ]

    def check(self, seen: Sequence[Any], finals: Mapping[int, Any], terminated: Any) -> None:
        """`seen` is what the step returned, and `finals` the last observations of ended rows."""
        same = {
            row: [path for path in self._fields if _same_at(final, seen[row], path)]
            for row, final in finals.items()
        }
        self._doubtful = [x for x in self._doubtful if all(x in found for found in same.values())]
        for row, final in finals.items():
            whole = same[row] == self._fields
            for path in () if terminated[row] else self._doubtful:
                value = value_at_path(final, path)
                reusable = isinstance(value, np.ndarray | list) or (whole and bool(path))
                stayed = np.array_equal(value_at_path(seen[row], path), self._previous[row][path])
                if reusable and not stayed:
                    self._jumps[path] += 1
                    exact = whole or np.asarray(value).dtype.kind == "f"
                    if exact or self._jumps[path] >= _COINCIDENCES:
                        raise self._refusal(path)
        self.remember(seen)

    def _refusal(self, path: KeyPath) -> EnvError:
        return EnvError(
            f"Cannot use {self._name} in autoreset mode SameStep: a truncated episode's last "
            f"{label('observation', path)} equals the next one's first, so the env seems to "
            "reuse an array that its reset overwrites. Return a copy from the env, use the "
            "NextStep mode, or pass a function that makes one env, with subprocess=True."
        )


def _same_at(final: Any, first: Any, path: KeyPath) -> bool:
    value = np.asarray(value_at_path(first, path))
    last = np.asarray(value_at_path(final, path), value.dtype)
    return np.array_equal(last.ravel(), value.ravel())


def copied(value: Any) -> Any:
    """A copy of containers and arrays, which an env may modify. Other objects are shared."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray | set) else value
