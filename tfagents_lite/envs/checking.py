"""Trying an env out before training on it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.environment import FlatEnvironment
from tfagents_lite.envs.games.play import Game, Seat, Side, draws_from
from tfagents_lite.envs.games.survey import Survey
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.envs.wrappers import EnvRecipe, checked_wrappers
from tfagents_lite.errors import EnvError, SpaceError
from tfagents_lite.spaces.task import Arrays, Group, Task, random_actions
from tfagents_lite.values import whole_number

_TENSOR_ENVS = 7  # Unlikely to equal another axis, so that mixed-up axes show.
_REPLAYED_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Report:
    """What `check_env` found in an env that can be trained on."""

    name: str
    inputs: dict[str, str]
    """Each input of an export, with the space that it comes from."""
    agents: list[str]
    """The agents that accept its actions."""
    episodes: int
    warnings: list[str]
    groups: list[tuple[str, ...]] = dataclasses.field(default_factory=list)
    """In a PettingZoo env, the agents that have the same spaces, and so can share a policy."""
    competitive: bool | None = None
    """In a PettingZoo env, whether random play shows one agent's gain to be another's loss."""

    def __str__(self) -> str:
        lines = [f"{self.name} can be trained on, by {', '.join(self.agents)}."]
        if self.groups:
            kind = "It is competitive" if self.competitive else "It is not competitive"
            need = "They need a tfl.Team" if self.groups[1:] else "One policy can play them"
            lines.append(
                f"{kind}. Its agents are {'; '.join(map(', '.join, self.groups))}. {need}."
            )
        lines += [f"  {name}: {space}" for name, space in self.inputs.items()]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])


def _fields_out_of_bounds(task: Task, seen: Arrays) -> dict[str, str]:
    found = {}
    for field in task.inputs:
        if isinstance(field.space, spaces.Box):
            values, low, high = seen[field.name], field.space.low, field.space.high
            slack = 1e-5 * np.abs(values.astype(np.float32))
            outside = (values + slack < low) | (values - slack > high)
            if outside.any():
                found[field.name] = (
                    f"{field.label} reached {values[outside][0]:g}, outside {field.space}."
                )
    return found


def _agents_for(task: Task) -> list[str]:
    agents = []
    with contextlib.suppress(SpaceError):
        task.actions.require_joint()
        agents += ["DQN", "Bandit"]
    with contextlib.suppress(SpaceError):
        task.actions.require_bounded()
        agents += ["DDPG", "TD3", "SAC", "XQC"]
    return [*agents, "A2C", "PPO", "PGPE", "IQL"]


def _tensor_warnings(maker: EnvMaker, task: Task) -> list[str]:
    assert maker.tensor_env is not None
    env = FlatEnvironment(maker.tensor_env.batched(_TENSOR_ENVS), task)
    key = tf.constant([1, 2])
    state, seen = env.reset(key)
    for part in tf.nest.flatten(state):
        if not tf.is_tensor(part) or part.shape[:1] != [_TENSOR_ENVS]:
            raise EnvError(
                f"Each part of {maker.name}'s state must be a tensor with num_envs rows."
            )
    arrays = {name: x.numpy() for name, x in seen.items()}
    action = tf.constant(random_actions(task, arrays, np.random.default_rng(0)))
    arguments = (state, seen, action, key)
    first, second = ((env.reset(key), env.step(*arguments)) for _ in range(2))
    if not all(map(np.array_equal, tf.nest.flatten(first), tf.nest.flatten(second))):
        raise EnvError(
            f"{maker.name} gives other results for the same key. Use tf.random.stateless_*."
        )
    try:
        step = tf.function(lambda: env.step(*arguments), jit_compile=True, autograph=False)
        step.get_concrete_function()()
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise EnvError(
            f"{maker.name} uses a tensor in a Python `if` or loop. Use tf.where."
        ) from error
    except tf.errors.OpError:
        return ["XLA cannot compile it, so training will be slower."]
    return []


def _play(envs: Envs, steps: int) -> tuple[int, dict[str, str], str | None]:
    """The number of episodes, the fields out of bounds, and why a replay went astray, if it did.

    Part of one episode after the first is replayed, and that counts towards `steps`.
    """
    task, pool, rng = envs.task, envs.pool, np.random.default_rng(0)
    out_of_bounds: dict[str, str] = {}
    seen, cause, replay_at = envs.start_training(), None, None
    while steps > 0:
        out_of_bounds = _fields_out_of_bounds(task, seen) | out_of_bounds
        action = random_actions(task, seen, rng)
        seen, _, signals = envs.training_arrays(action)
        steps -= 1
        if replay_at is None and signals[:, 2].any():
            replay_at = steps - min(_REPLAYED_STEPS, steps // 2)
        if steps == replay_at and not pool.lockstep:
            snapshot = envs.snapshot()
            if (length := int(snapshot["lengths"].max())) <= steps:
                cause = envs.restore(snapshot, seen, action.dtype)
                steps -= length
                seen = envs.start_training() if cause else seen
    if pool.lockstep:
        cause = envs.restore(envs.snapshot(), seen, action.dtype)
    return int(envs.drain().get("train/return", (0, 0))[1]), out_of_bounds, cause


class _CheckingSide(Side):
    """Checks each turn as training would, and acts at random."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.out_of_bounds: dict[str, str] = {}
        self.trace: list[tuple[bytes, float]] = []

    def choose(self, seats: Sequence[Seat], draw: int) -> np.ndarray:
        fields = self.fields(seats)
        self.trace += [(seat.seen, seat.turn.reward) for seat in seats]
        self.out_of_bounds = _fields_out_of_bounds(self.task, fields) | self.out_of_bounds
        return random_actions(self.task, fields, np.random.default_rng(draw))


def _check_game(maker: EnvMaker, survey: Survey, steps: int) -> Report:
    groups = [
        tuple(x for x in survey.agents if survey.spaces[x] == survey.spaces[agent])
        for agent in survey.agents
    ]
    own = {
        agents: _CheckingSide(maker.task(1, group=Group(agents)))
        for agents in dict.fromkeys(groups)
    }
    sides = {agent: side for agents, side in own.items() for agent in agents}

    def play(seed: int, most: int) -> tuple[Game, list[Any]]:
        game = Game(maker.local_env(), 0, seed, sides, maker.recipe.reset_options, checked=True)
        for draw in itertools.islice(draws_from(seed), most):
            if (seat := game.seat) is None:
                break
            seat.side.move([seat], draw)
        traces: list[Any] = []
        for side in own.values():
            side.check()
            traces, side.trace = [*traces, side.trace], []
        return game, traces

    episodes, left, notes, paid = 0, steps, [], False
    while left > 0:
        game = play(episodes, left)[0]
        paid |= any(game.returns.values())
        episodes, left = episodes + (game.seat is None), left - max(game.steps, 1)
    if not episodes:
        notes.append(f"No episode ended in {steps:,} steps.")
    elif not paid:
        notes.append(f"All {episodes:,} episodes ended with a return of 0 for every agent.")
    if any(play(seed, _REPLAYED_STEPS)[1] != play(seed, _REPLAYED_STEPS)[1] for seed in range(3)):
        notes.append(
            "Checkpoints will not resume mid-episode: the same seed and actions led the env "
            "somewhere else. Draw from a generator that reset seeds."
        )
    notes += [note for side in own.values() for note in side.out_of_bounds.values()]
    inputs = {
        f"{agents[0]}: " * (len(own) > 1) + field.name: "string"
        if field is side.task.agent
        else str(field.space)
        for agents, side in own.items()
        for field in side.task.fields
    }
    able = [_agents_for(side.task) for side in own.values()]
    agents = [name for name in able[0] if name != "PGPE" and all(name in x for x in able)]
    return Report(maker.title, inputs, agents, episodes, notes, list(own), survey.competitive)


def check_env(
    env: Any,
    steps: int = 1000,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    wrappers: Any = (),
    reset_options: Mapping[str, Any] | None = None,
    observation_keys: Sequence[str] | None = None,
) -> Report:
    """Play `steps` random legal steps, and raise an error that names any field at fault.

    `env` and the keywords are as for an agent. Faults that training survives become warnings.
    """
    steps = whole_number("steps", steps)
    recipe = EnvRecipe(checked_wrappers(wrappers), reset_options, observation_keys)
    with contextlib.closing(EnvMaker(env, env_kwargs, recipe)) as maker:
        maker.refuse_normalizers()
        if maker.survey is not None:
            return _check_game(maker, maker.survey, steps)
        task = maker.task(1)
        notes = _tensor_warnings(maker, task) if maker.tensor_env else []
        with contextlib.closing(maker.pool(_TENSOR_ENVS if maker.tensor_env else 1)) as pool:
            episodes, out_of_bounds, cause = _play(Envs(pool, task, record=True), steps)
    notes += out_of_bounds.values()
    if not episodes and maker.time_limit is None:
        notes.append(f"No episode ended in {steps:,} steps, and there is no time limit.")
    if cause and not maker.tensor_env:
        notes.append(f"Checkpoints will not resume mid-episode: {cause}. Draw from self.np_random.")
    inputs = {field.name: str(field.space) for field in task.fields}
    return Report(maker.title, inputs, _agents_for(task), episodes, notes)
