"""Your own Keras encoder on a small pixel task: move a paddle to catch a falling ball."""

from typing import Any

import gymnasium
import keras
import numpy as np
from gymnasium import spaces

import tfagents_lite as tfl

SIZE = 8


class Catch(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (SIZE, SIZE, 1), np.uint8)
    action_space = spaces.Discrete(3, start=-1)

    def _draw(self) -> np.ndarray:
        screen = np.zeros((SIZE, SIZE, 1), np.uint8)
        screen[self.row, self.ball] = screen[-1, self.paddle] = 255
        return screen

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(SIZE, size=2)
        return self._draw(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action, 0, SIZE - 1)
        landed = self.row == SIZE - 1
        return self._draw(), float(landed and self.paddle == self.ball), landed, False, {}


def encoder() -> keras.Model:
    return keras.Sequential([keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.Flatten()])


if __name__ == "__main__":
    agent = tfl.DQN(
        Catch,
        seed=0,
        encoder=encoder,
        hidden_units=64,
        epsilon="linear(1, 0.05, 4k)",
    )
    before = agent.evaluate(episodes=200, seed=0).mean_return
    history = agent.fit(10_000, [tfl.callbacks.Evaluate(episodes=100)])
    history.plot("runs/pixels.png")
    score = agent.evaluate(episodes=200, seed=0).mean_return
    print(f"It caught {before:.0%} of the balls, and now {score:.0%}. See runs/pixels.png")
