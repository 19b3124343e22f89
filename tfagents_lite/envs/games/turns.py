"""One episode of a PettingZoo env, AEC or Parallel, as a sequence of turns."""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from tfagents_lite.envs.batch import read_outcome
from tfagents_lite.errors import SpaceError


class Turn(NamedTuple):
    """What an agent gets when it must act, and once more when it is terminated or truncated.

    `reward` is all that it was paid since its last action, and belongs to that action.
    """

    agent: Any
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]
    state: Any
    """The env's `state()`, if that was asked for and the agent has a future."""


Turns = Generator[Turn, Any, None]
Ledger = defaultdict[Any, float]
"""What each agent's next turn adds to the reward that the env itself keeps for it, if any."""


def _is_aec(env: Any) -> bool:
    return hasattr(type(env), "agent_iter")


def moves_at_once(env: Any) -> bool:
    """Whether all agents act before the env changes, under either API."""
    return not _is_aec(env) or bool(env.metadata.get("is_parallelizable"))


def turns(
    env: Any,
    seed: int,
    options: Mapping[str, Any] | None,
    ledger: Ledger,
    with_state: bool,
    checked: bool = False,
) -> Turns:
    """Reset `env` and play an episode. Answer each turn with an action, or a last one with None.

    If it is `checked`, an AEC env's two accounts of the rewards are compared, which takes time.
    """
    more = {"options": copy.deepcopy(dict(options))} if options else {}
    started = env.reset(seed=seed, **more)
    if _is_aec(env):
        plain = _one_by_one(env, ledger, with_state)
        return _with_checked_rewards(env, plain) if checked else plain
    if not (isinstance(started, tuple) and len(started) == 2):
        raise SpaceError("reset did not return (observations, infos)")
    return _all_at_once(env, started[0], started[1], ledger, with_state)


def uncollected(env: Any, ledger: Ledger) -> dict[Any, float]:
    """What each agent has been paid since its last action, in an episode that is under way."""
    kept = _gathered(env) if _is_aec(env) else {}
    return {agent: float(kept.get(agent, 0)) + ledger.get(agent, 0) for agent in env.agents}


def _gathered(env: Any) -> Any:
    return env._cumulative_rewards  # noqa: SLF001 - the AEC API requires it


def _one_by_one(env: Any, ledger: Ledger, with_state: bool) -> Turns:
    acted: dict[Any, None] = {}
    left = None
    while env.agents:
        agent = env.agent_selection
        observation, reward, terminated, truncated, info = env.last()
        outcome = read_outcome(
            reward + ledger.pop(agent, 0) if ledger else reward, terminated, truncated
        )
        if not (outcome[1] or outcome[2]):
            acted[agent] = left = None
        elif agent == left:
            raise SpaceError(f"{agent} is done but stays selected. Call _was_dead_step in step")
        else:
            acted.pop(left := agent, None)
        state = env.state() if with_state and not outcome[1] else None
        action = yield Turn(agent, observation, *outcome, info, state)
        if action is not None:
            env.step(action)
            continue
        # Leaving earns nothing, but some envs then add the last rewards again, as Shimmy's do.
        before = dict(_gathered(env))
        env.step(None)
        for other, total in _gathered(env).items() if len(before) > 1 else ():
            if other != agent and total != before.get(other, total):
                ledger[other] -= total - before[other]
    # Some envs just empty `agents` at the end. The last rewards are still there.
    for agent in acted:
        try:
            paid = _gathered(env)[agent]
            outcome = read_outcome(paid, env.terminations[agent], env.truncations[agent])
        except KeyError:
            outcome = 0.0, False, False
        if not any(outcome[1:]):
            raise _vanished(agent)
        observation = None if outcome[1] else env.observe(agent)
        state = env.state() if with_state and not outcome[1] else None
        yield Turn(agent, observation, *outcome, env.infos.get(agent, {}), state)


def _with_checked_rewards(env: Any, plain: Turns) -> Turns:
    paid: defaultdict[Any, float] = defaultdict(float)
    action: Any = None
    stepped = False
    with contextlib.suppress(StopIteration):
        while True:
            turn = plain.send(action)
            for agent, reward in env.rewards.items() if action is not None else ():
                paid[agent] += read_outcome(reward, False, False)[0]
            agrees = math.isclose(turn.reward, paid[turn.agent], rel_tol=1e-4, abs_tol=1e-6)
            if stepped and env.agents and not agrees:
                raise SpaceError(
                    f"last() gives {turn.agent} a reward of {turn.reward:g}, but rewards has paid "
                    f"it {paid[turn.agent]:g} since its last action. In step, set the mover's "
                    "_cumulative_rewards to 0, then set all rewards, then call _accumulate_rewards"
                )
            paid[turn.agent], stepped = 0.0, True
            action = yield turn


def _all_at_once(env: Any, observations: Any, infos: Any, paid: Ledger, with_state: bool) -> Turns:
    ended: dict[Any, tuple[bool, bool]] = {}
    gone: set[Any] = set()

    def turn(agent: Any, terminated: bool = False, truncated: bool = False) -> Turn:
        if not terminated and agent not in observations:
            raise SpaceError(f"there is no observation for {agent}")
        seen, info = observations.get(agent), infos.get(agent, {})
        return Turn(agent, seen, paid.pop(agent, 0.0), terminated, truncated, info, state)

    acting = list(env.agents)
    while acting or ended:
        has_future = acting or not all(terminated for terminated, _ in ended.values())
        state = env.state() if with_state and has_future else None
        for agent, flags in ended.items():
            yield turn(agent, *flags)
        if not acting:
            return
        actions = {}
        for agent in acting:
            actions[agent] = yield turn(agent)
        observations, rewards, terminations, truncations, infos = env.step(actions)
        alive, ended = list(env.agents), {}
        for agent in dict.fromkeys([*acting, *alive, *rewards]):
            if agent in gone:
                continue
            if agent in actions and agent not in rewards:
                raise SpaceError(f"there is no reward for {agent}")
            reward, terminated, truncated = read_outcome(
                rewards.get(agent, 0.0),
                terminations.get(agent, False),
                truncations.get(agent, False),
            )
            paid[agent] += reward
            if terminated or truncated:
                ended[agent] = terminated, truncated
            elif agent in actions and agent not in alive:
                raise _vanished(agent)
        # Some envs go on listing an agent that is done. One that has left the list may come back.
        gone = (gone | ended.keys()).intersection(alive)
        acting = [agent for agent in alive if agent not in gone]


def _vanished(agent: Any) -> SpaceError:
    return SpaceError(f"{agent} left agents without being terminated or truncated")
