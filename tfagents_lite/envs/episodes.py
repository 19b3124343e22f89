"""Playing whole episodes, for evaluation and for PGPE."""

from collections.abc import Callable, Sequence

import numpy as np

from tfagents_lite.envs.host import Host
from tfagents_lite.spaces.task import Arrays

# Takes every env's observation, the episode each is in, and which are playing.
Actor = Callable[[Arrays, np.ndarray, np.ndarray], np.ndarray]


def play(
    host: Host, act: Actor, seeds: Sequence[int], max_steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Play one episode per seed. Returns their returns, lengths, and which hit `max_steps`.

    Episodes are dealt to the envs in advance. Taking the first to finish would favour short ones.
    """
    count, size, lockstep = len(seeds), host.size, host.group.lockstep
    returns, lengths, capped = [0.0] * count, [0] * count, [False] * count
    everyone = list(range(size))
    for wave in range(0, count, size):
        episode = np.minimum(np.arange(wave, wave + size), count - 1)
        playing = np.arange(wave, wave + size) < count
        host.start([seeds[index] for index in episode])
        while playing.any():
            rows = everyone if lockstep else np.flatnonzero(playing).tolist()
            actions = act(host.observation, episode, playing)[rows]
            ended = []
            for row, (reward, *flags) in zip(rows, host.step(rows, actions), strict=True):
                if any(flags):
                    ended.append(row)
                if playing[row]:
                    returns[wave + row] += reward
                    lengths[wave + row] += 1
                    capped[wave + row] = lengths[wave + row] >= max_steps and not any(flags)
                    playing[row] = not (any(flags) or capped[wave + row])
            if lockstep and ended:
                host.reset(ended, [0] * len(ended))
    return np.array(returns), np.array(lengths), np.array(capped)
