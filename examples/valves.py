"""Which valve, and how far: an action with a discrete and a continuous part."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import tfagents_lite as tfl

TANKS, STEPS = 3, 20


class Tanks(gymnasium.Env):
    """Tanks drain at random, and one can be filled at a time. Each should stay at half."""

    observation_space = spaces.Box(0, 1, (TANKS,))
    action_space = spaces.Dict(valve=spaces.Discrete(TANKS), opening=spaces.Box(0, 0.5, ()))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.levels, self.time = self.np_random.uniform(0.2, 0.6, TANKS), 0
        return self.levels, {}

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, bool, dict]:
        self.levels[action["valve"]] += action["opening"]
        reward = -np.abs(self.levels - 0.5).sum()
        self.levels = np.clip(self.levels - self.np_random.uniform(0, 0.1, TANKS), 0, 1)
        self.time += 1
        return self.levels, reward, False, self.time == STEPS, {}


if __name__ == "__main__":
    agent = tfl.PPO(Tanks, gamma=0.8, seed=0)
    before = agent.evaluate(episodes=100, seed=0).mean_return
    agent.fit(40_000)
    score = agent.evaluate(episodes=100, seed=0).mean_return
    print(f"The return rose from {before:.1f} to {score:.1f}.")
    print("At the levels 0.5, 0.3, 0.5 it chooses", agent.act([0.5, 0.3, 0.5]))
