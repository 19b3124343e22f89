"""Finding the better of two machines by trying them: which one it is has to be remembered."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import tfagents_lite as tfl

TRIES = 20


class Machines(gymnasium.Env):
    """One machine works 9 times in 10, the other once. Only the last try's outcome is shown."""

    observation_space = spaces.MultiBinary(1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.chances, self.time = self.np_random.permutation([0.9, 0.1]), 0
        return np.zeros(1, np.int8), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        worked = self.np_random.random() < self.chances[action]
        self.time += 1
        return np.array([worked], np.int8), float(worked), self.time == TRIES, False, {}


if __name__ == "__main__":
    agent = tfl.PPO(Machines, memory="gru", memory_inputs=["action"], gamma=0.8, seed=0)
    agent.fit(30_000)
    score = agent.evaluate(episodes=200, seed=0).mean_return
    print(f"{score:.1f} of {TRIES} tries work. Guessing gets 10, and knowing the machine 18.")

    player = tfl.load_policy(agent.export("savedmodels/machines")).player()
    print("Told failure, failure, success, it tries", [player.act([x]) for x in (0, 0, 0, 1)])
