"""Small tasks whose best policy is known on paper."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

HOURS, LIMIT = 50, 3.0
Step = tuple[np.ndarray, float, bool, bool, dict[str, float]]


class Generator(gymnasium.Env):
    """Each hour has a price from 0 to 1. Running the generator earns it, and emits 0.2.

    The limit allows 15 hours of the 50 on average, so it is best to run above a price of 0.7.
    """

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    best: ClassVar = HOURS * (1 - 0.7**2) / 2

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.prices, self.hour = self.np_random.random((HOURS + 2, 1), np.float32), 0
        return self.prices[0], {}

    def step(self, action: Any) -> Step:
        earned, self.hour = float(action * self.prices[self.hour, 0]), self.hour + 1
        return self.prices[self.hour], earned, False, self.hour == HOURS, {"cost": 0.2 * action}


class Furnace(Generator):
    """Burning x earns x times the price and emits x squared, but only an hour later.

    It is best to burn k times the price, with 50 k**2 / 3 at the limit, which earns 50 k / 3.
    """

    observation_space, action_space = Box(0, 1, (3,)), Box(0, 1, (1,))
    best: ClassVar = (HOURS * LIMIT / 3) ** 0.5

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.seen = np.array([self.prices[0, 0], 0, 0], np.float32)
        return self.seen, {}

    def step(self, action: Any) -> Step:
        price, sold_at, burnt = self.seen.tolist()
        self.hour += 1
        self.seen = np.array([self.prices[self.hour, 0], price, action[0]], np.float32)
        return self.seen, sold_at * burnt, False, self.hour > HOURS, {"cost": burnt**2}


class SpeedLimit(gymnasium.Wrapper):
    """A MuJoCo robot that pays a cost of 1 for each step above Safety-Gymnasium's speed limit."""

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > 0.7402)}


class DeepSea(gymnasium.Env):
    """Osband et al. (2020): a diver sinks a row a step, and pays a little to move right.

    Only moving right in every row earns 1. Which action does that differs from cell to cell.
    """

    action_space = Discrete(2)

    def __init__(self, size: int = 20, shuffle_seed: int = 0) -> None:
        self.size, self.observation_space = size, Box(0, 1, (size, size))
        self.right = np.random.default_rng(shuffle_seed).integers(2, size=(size, size))

    def _seen(self) -> np.ndarray:
        grid = np.zeros((self.size, self.size), np.float32)
        grid[self.row : self.row + 1, self.column] = 1
        return grid

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._seen(), {}

    def step(self, action: Any) -> Step:
        right = bool(action == self.right[self.row, self.column])
        found = right and self.column == self.size - 1
        self.row += 1
        self.column = min(max(self.column + (1 if right else -1), 0), self.size - 1)
        return self._seen(), found - right * 0.01 / self.size, self.row == self.size, False, {}
