"""Playing whole episodes in a pool of envs, for evaluations, generations and recordings."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfagents_lite.envs.batch import Envs
from tfagents_lite.envs.wrappers import LIFE_LOST
from tfagents_lite.spaces.task import Arrays


class Observed(NamedTuple):
    """Each env's observation, its episode, whether that is still going, and its last step."""

    observation: Arrays
    episode: np.ndarray
    playing: np.ndarray
    reward: np.ndarray
    first: np.ndarray


# Each episode's return and length, whether it was cut, and its last `info`.
Scores = tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]


class StoppedError(Exception):
    """Episodes were given up because training was told to stop. `fit` catches this."""


def play_episodes(envs: Envs, act: Callable[[Observed], np.ndarray], *arguments: Any) -> Scores:
    """Play all of `episode_steps`, with `act` choosing the actions."""
    steps, actions = episode_steps(envs, *arguments), None
    while True:
        try:
            seen = steps.send(actions)
        except StopIteration as end:
            return end.value
        actions = act(seen)


def episode_steps(
    envs: Envs,
    seeds: Sequence[int],
    max_steps: int,
    stop: Callable[[], bool] = lambda: False,
    progress: Callable[[int, int], None] = lambda episodes, steps: None,
    watch: Callable[[Mapping[int, Any]], None] = lambda outcomes: None,
) -> Generator[Observed, Any, Scores]:
    """Play one episode per seed, with the actions that are sent in at each step.

    Episodes are dealt to the envs in advance. Taking the first to finish would favour short ones.
    `StoppedError` is raised within a step of `stop()` turning true. After each step, `progress`
    gets the numbers of episodes finished and of steps taken. Before any reset, `watch` gets
    each stepped row's reward and flags.
    """
    count, size, lockstep = len(seeds), envs.size, envs.pool.lockstep
    returns, lengths, capped = [0.0] * count, [0] * count, [False] * count
    infos: list[dict[str, Any]] = [{}] * count
    everyone, finished, steps = list(range(size)), 0, 0
    for wave in range(0, count, size):
        episode = np.minimum(np.arange(wave, wave + size), count - 1)
        playing = np.arange(wave, wave + size) < count
        envs.start([seeds[index] for index in episode])
        rewards, first = np.zeros(size, np.float32), np.ones(size, np.float32)
        while playing.any():
            if stop():
                raise StoppedError
            rows = everyone if lockstep else np.flatnonzero(playing).tolist()
            actions = (yield Observed(envs.observation, episode, playing, rewards, first))[rows]
            first[:], ended = 0, []
            outcomes = dict(zip(rows, envs.step(rows, actions), strict=True))
            watch(outcomes)
            for row, (reward, *flags) in outcomes.items():
                rewards[row] = reward
                if any(flags):
                    ended.append(row)
                if playing[row]:
                    returns[wave + row] += reward
                    lengths[wave + row] += 1
                    capped[wave + row] = lengths[wave + row] >= max_steps and not any(flags)
                    playing[row] = not (any(flags) or capped[wave + row])
                    finished, steps = finished + (not playing[row]), steps + 1
                    if not playing[row]:
                        infos[wave + row] = dict(envs.infos[row] or {})
                        infos[wave + row].pop(LIFE_LOST, None)
            if lockstep and ended:
                envs.reset(ended, [0] * len(ended))
            progress(finished, steps)
    envs.note_successes(infos)
    return np.array(returns), np.array(lengths), np.array(capped), infos
