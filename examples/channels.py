"""Switching radio channels on and off: MultiBinary actions, which DQN takes as one joint action."""

import itertools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import tfagents_lite as tfl

CHANNELS, STEPS = 4, 20


def throughput(quality: np.ndarray, on: np.ndarray) -> float:
    """A channel earns its quality and costs power. Neighbours that are both on interfere."""
    return float(on @ (quality - 0.2) - 0.5 * (on[1:] @ on[:-1]))


class Channels(gymnasium.Env):
    observation_space = spaces.Box(0, 1, (CHANNELS,))
    action_space = spaces.MultiBinary(CHANNELS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.quality, self.time = self.np_random.random(CHANNELS), 0
        return self.quality, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        reward = throughput(self.quality, action)
        self.quality, self.time = self.np_random.random(CHANNELS), self.time + 1
        return self.quality, reward, False, self.time == STEPS, {}


if __name__ == "__main__":
    agent = tfl.DQN(Channels, seed=0, gamma=0, n_step=1)
    agent.fit(12_000)

    trials = np.random.default_rng(0).random((1000, CHANNELS))
    choices = np.array(list(itertools.product([0, 1], repeat=CHANNELS)))
    ours = sum(map(throughput, trials, agent.predict(trials)["action"]))
    best = sum(max(throughput(quality, on) for on in choices) for quality in trials)
    score = ours / best
    print(f"It reaches {score:.0%} of the best possible throughput.")
    print("For the qualities 0.9, 0.6, 0.1, 0.8 it switches", agent.act([0.9, 0.6, 0.1, 0.8]))
