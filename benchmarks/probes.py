"""Small tasks that each test one thing, after bsuite's, and three in the units of a real job."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class _Probe(gymnasium.Env):
    """A subclass writes `begin`, `look`, and `play`, which returns the reward and if it is over."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.time = 0
        self.begin()
        return np.float32(self.look()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.time += 1
        reward, over = self.play(action)
        return np.float32(self.look()), float(reward), over, False, {}

    def begin(self) -> None:
        """Draw the start of an episode."""


class Catch(_Probe):
    """Move a paddle under a ball that falls ten rows. A catch pays 1, and a miss -1."""

    observation_space, action_space = spaces.Box(0, 1, (50,)), spaces.Discrete(3)

    def begin(self) -> None:
        self.ball, self.paddle = self.np_random.integers(5), 2

    def look(self) -> Any:
        return np.isin(np.arange(50), [5 * self.time + self.ball, 45 + self.paddle])

    def play(self, action: int) -> tuple[float, bool]:
        self.paddle = min(max(self.paddle + action - 1, 0), 4)
        over = self.time == 9
        return over * (1 if self.paddle == self.ball else -1), over


class NoisyBandit(_Probe):
    """Eleven arms that pay from 0 to 1, under noise as large as that."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(11)

    def look(self) -> Any:
        return [1]

    def play(self, action: int) -> tuple[float, bool]:
        return (4 * action % 11) / 10 + self.np_random.normal(), True


class Umbrella(_Probe):
    """Only the first of ten actions counts, for 1 or -1 at the end. The other rewards are noise."""

    observation_space, action_space = spaces.Box(0, 1, (13,)), spaces.Discrete(2)

    def begin(self) -> None:
        self.rain, self.umbrella = self.np_random.integers(2, size=2)

    def look(self) -> Any:
        return [self.rain, self.umbrella, self.time / 10, *self.np_random.integers(2, size=10)]

    def play(self, action: int) -> tuple[float, bool]:
        self.umbrella = action if self.time == 1 else self.umbrella
        if self.time < 10:
            return self.np_random.choice([-1, 1]), False
        return 1 if self.umbrella == self.rain else -1, True


class DeepSea(_Probe):
    """Only eight costly steps to the right find the 1. Which action goes right varies by cell."""

    observation_space, action_space = spaces.Box(0, 1, (64,)), spaces.Discrete(2)
    _right = np.random.default_rng(0).integers(2, size=(8, 8))

    def begin(self) -> None:
        self.column = 0

    def look(self) -> Any:
        return np.arange(64) == 8 * self.time + self.column

    def play(self, action: int) -> tuple[float, bool]:
        right = action == self._right[self.time - 1, self.column]
        self.column = self.column + 1 if right else max(self.column - 1, 0)
        return (self.column == 8) - right * 0.01 / 8, self.time == 8


class Pricing(_Probe):
    """Sell 30 seats in 20 days at one of five prices a day. The reward is the revenue."""

    observation_space, action_space = spaces.Box(0, 30, (2,)), spaces.Discrete(5)

    def begin(self) -> None:
        self.seats = 30

    def look(self) -> Any:
        return [self.seats, self.time]

    def play(self, action: int) -> tuple[float, bool]:
        price = 100 + 100 * action
        demand = self.np_random.poisson(6 * np.exp(-price / (100 + 15 * self.time)))
        sold = min(self.seats, demand)
        self.seats -= sold
        return price * sold, self.time == 20 or self.seats == 0


class Inventory(_Probe):
    """Order up to 7 items a day. Each costs 1 a night to keep, and running out costs 300."""

    observation_space, action_space = spaces.Box(0, 30, (1,)), spaces.Discrete(8)

    def begin(self) -> None:
        self.stock = 10

    def look(self) -> Any:
        return [self.stock]

    def play(self, action: int) -> tuple[float, bool]:
        left = self.stock - self.np_random.poisson(3)
        self.stock = min(max(left, 0) + action, 30)
        return -300 if left < 0 else -left, False


class Boiler(_Probe):
    """Hold a tank at its set point, in kelvin, with a heater in watts. Errors cost little."""

    observation_space, action_space = spaces.Box(0, 500, (3,)), spaces.Box(0, 5000, (1,))

    def begin(self) -> None:
        self.tank, self.wanted, self.outside = self.np_random.uniform(
            [300, 320, 270], [340, 340, 300]
        )

    def look(self) -> Any:
        return [self.tank, self.wanted, self.outside]

    def play(self, action: np.ndarray) -> tuple[float, bool]:
        self.tank += action[0] / 1000 - (self.tank - self.outside) / 20
        return -1e-4 * abs(self.tank - self.wanted), False


class WideBounds(_Probe):
    """Match a number from -1 to 1, with actions that may run from -100 to 100."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-100, 100, (1,))

    def begin(self) -> None:
        self.wanted = self.np_random.uniform(-1, 1)

    def look(self) -> Any:
        return [self.wanted]

    def play(self, action: np.ndarray) -> tuple[float, bool]:
        return -abs(action[0] - self.wanted), True


for probe in (Catch, NoisyBandit, Umbrella, DeepSea, Pricing, Inventory, Boiler, WideBounds):
    gymnasium.register(f"{probe.__name__}-v0", probe, max_episode_steps=100)
