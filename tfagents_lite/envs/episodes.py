"""Playing whole episodes, for evaluation and for PGPE."""

from collections.abc import Callable, Sequence

import numpy as np

from tfagents_lite.envs.batch import EnvBatch
from tfagents_lite.spaces.task import Arrays

# Takes every env's observation, the episode each is in, and which are playing.
Actor = Callable[[Arrays, np.ndarray, np.ndarray], np.ndarray]


class StoppedError(Exception):
    """Episodes were given up because training was told to stop. `fit` catches this."""


def play(
    envs: EnvBatch,
    act: Actor,
    seeds: Sequence[int],
    max_steps: int,
    stop: Callable[[], bool] = lambda: False,
    progress: Callable[[int, int], None] = lambda episodes, steps: None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Play one episode per seed. Returns their returns, lengths, and which hit `max_steps`.

    Episodes are dealt to the envs in advance. Taking the first to finish would favour short ones.
    `StoppedError` is raised within a step of `stop()` turning true. After each step, `progress`
    gets the numbers of episodes finished and of steps taken.
    """
    count, size, lockstep = len(seeds), envs.size, envs.pool.lockstep
    returns, lengths, capped = [0.0] * count, [0] * count, [False] * count
    everyone, finished, steps = list(range(size)), 0, 0
    for wave in range(0, count, size):
        episode = np.minimum(np.arange(wave, wave + size), count - 1)
        playing = np.arange(wave, wave + size) < count
        envs.start([seeds[index] for index in episode])
        while playing.any():
            if stop():
                raise StoppedError
            rows = everyone if lockstep else np.flatnonzero(playing).tolist()
            actions = act(envs.observation, episode, playing)[rows]
            ended = []
            for row, (reward, *flags) in zip(rows, envs.step(rows, actions), strict=True):
                if any(flags):
                    ended.append(row)
                if playing[row]:
                    returns[wave + row] += reward
                    lengths[wave + row] += 1
                    capped[wave + row] = lengths[wave + row] >= max_steps and not any(flags)
                    playing[row] = not (any(flags) or capped[wave + row])
                    finished, steps = finished + (not playing[row]), steps + 1
            if lockstep and ended:
                envs.reset(ended, [0] * len(ended))
            progress(finished, steps)
    return np.array(returns), np.array(lengths), np.array(capped)
