"""An inventory env with a Dict observation and action masks, where DQN beats a base-stock rule.

Demand peaks at the weekend and each order has a fixed fee, so that topping up to one level
every day is not the best policy.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import tfagents_lite as tfl

SHELF, CRATE, DAYS = 40, 4, 56
MEAN_DEMAND = (2, 2, 3, 3, 5, 10, 8)
MARGIN, ORDER_FEE, HOLDING_COST = 0.2, 0.5, 0.02


class Inventory(gymnasium.Env):
    """Each day, order 0 to 6 crates. They arrive the next morning, and must fit on the shelf."""

    action_space = spaces.Discrete(7)
    observation_space = spaces.Dict(
        stock=spaces.Box(0, SHELF, (1,)),
        weekday=spaces.Discrete(7),
        action_mask=spaces.MultiBinary(7),
    )

    def _observe(self) -> dict[str, Any]:
        fits = self.stock + CRATE * np.arange(7) <= SHELF
        return {"stock": [self.stock], "weekday": self.day % 7, "action_mask": fits}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.stock, self.day = 8, 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        if self.stock + CRATE * action > SHELF:
            raise ValueError("That order would not fit on the shelf.")
        sold = min(self.stock, self.np_random.poisson(MEAN_DEMAND[self.day % 7]))
        profit = MARGIN * sold - ORDER_FEE * (action > 0) - HOLDING_COST * (self.stock - sold)
        self.stock += CRATE * action - sold
        self.day += 1
        return self._observe(), profit, False, self.day == DAYS, {"sold": sold}


def base_stock(level: int) -> Callable[[Any], int]:
    """Order as many crates as bring the stock up to `level`."""
    return lambda seen: int(np.clip((level - seen["stock"][0]) // CRATE, 0, 6))


def profit_of(decide: Callable[[Any], int], episodes: int = 100) -> float:
    env, total = Inventory(), 0.0
    for seed in range(episodes):
        seen, _ = env.reset(seed=seed)
        for _ in range(DAYS):
            seen, profit, *_ = env.step(decide(seen))
            total += profit
    return total / episodes


if __name__ == "__main__":
    rule_score = max(profit_of(base_stock(level)) for level in range(SHELF + 1))
    agent = tfl.DQN(Inventory, seed=0, gamma=0.9, num_envs=4, rollout_length=1)
    agent.fit(30_000, [tfl.callbacks.TensorBoard("runs/inventory", info_keys=["sold"])])
    score = profit_of(agent.act)
    print(f"Profit: {score:.1f} for DQN, {rule_score:.1f} for the best base-stock level")
    print("Exported to", version := agent.export("runs/inventory/savedmodel"))
