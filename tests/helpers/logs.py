"""Small logs whose right answers are known."""

import numpy as np
import pandas as pd
from gymnasium import spaces

import tfagents_lite as tfl

SPACES = {"observation_space": spaces.Box(0, 99, (2,)), "action_space": spaces.Discrete(2)}


def walk():
    """Three episodes of four steps. A step sees its episode and its age, and pays its row."""
    rows = np.arange(12)
    seen = np.stack([rows // 4, rows % 4], axis=1).astype(np.float32)
    return {
        "observations": seen,
        "actions": rows % 2,
        "rewards": rows.astype(np.float32),
        "next_observations": seen + np.float32([0, 1]),
        "terminated": rows == 3,
        "truncated": (rows == 7) | (rows == 11),
    }


def bandit(action_space, choose, pay, count=600):
    """Episodes of one step, which show a number from -1 to 1."""
    seen = np.random.default_rng(0).uniform(-1, 1, (count, 1)).astype(np.float32)
    actions, ended = choose(seen[:, 0]), np.ones(count, bool)
    task = {"observation_space": spaces.Box(-1, 1, (1,)), "action_space": action_space}
    log = tfl.Dataset.from_arrays(
        seen, actions, pay(seen[:, 0], actions), seen, ended, ~ended, **task
    )
    return log, task


SHOP = {
    "observation_space": spaces.Box(-np.inf, np.inf, (1,), np.float64),
    "action_space": spaces.Discrete(2),
}
# Other orders for the rows of `shops()`.
ORDERS = {
    "by date": np.arange(400).reshape(20, 20).T.ravel(),
    "newest first": np.arange(400)[::-1],
    "by date, newest first": np.arange(400).reshape(20, 20).T.ravel()[::-1],
    "shuffled": np.random.default_rng(0).permutation(400),
}


def shops(levels=None, count=20, days=20):
    """Episodes that see random numbers, whole if given `levels`, and pay 1 plus the action."""
    random, shape = np.random.default_rng(0), (count, days + 1)
    seen = random.random(shape) if levels is None else random.integers(levels, size=shape)
    actions = random.integers(2, size=count * days)
    return {
        "observations": seen[:, :-1].reshape(-1, 1),
        "actions": actions,
        "rewards": 1.0 + actions,
        "next_observations": seen[:, 1:].reshape(-1, 1),
        "terminated": np.zeros(count * days, bool),
        "truncated": np.arange(count * days) % days == days - 1,
    }


def pick(columns, rows):
    return tfl.Dataset.from_arrays(**{name: x[rows] for name, x in columns.items()}, **SHOP)


def customers(months, first_month, count=4000):
    """A visit pays 1. A voucher lowers the chance of leaving from 0.3 to 0.2."""
    random, rows = np.random.default_rng(0), []
    for customer in range(count):
        for month in range(first_month(random), months):
            offer = random.choice(["none", "voucher"])
            left = random.random() < (0.2 if offer == "voucher" else 0.3)
            rows.append((customer, month, random.normal(), "north", offer, 1.0, left))
            if left:
                break
    table = pd.DataFrame(rows, columns=["id", "month", "age", "region", "offer", "profit", "left"])
    roles = {"observation": ["age", "region"], "action": "offer", "reward": "profit"}
    return tfl.Dataset.from_table(table, **roles, episode="id", time="month", terminated="left")
