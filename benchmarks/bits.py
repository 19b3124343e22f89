"""The bit-flipping task of Andrychowicz et al. (2017), with a random goal in each episode."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

BITS = 15


class Bits(gymnasium.Env):
    observation_space = spaces.Dict(
        achieved_goal=spaces.MultiBinary(BITS), desired_goal=spaces.MultiBinary(BITS)
    )
    action_space = spaces.Discrete(BITS)

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        (self.bits, self.goal), self.time = self.np_random.integers(2, size=(2, BITS)), 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.bits[action] ^= 1
        self.time += 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self._observe(), reward, reward == 0, self.time == BITS, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0
