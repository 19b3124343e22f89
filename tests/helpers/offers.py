"""A small dataset with a schema, and raw rows whose encoding is known."""

import dataclasses

import numpy as np
from gymnasium import spaces

import tfagents_lite as tfl
from tfagents_lite.spaces.schema import ActionColumn, Categories, Numbers, Schema

OFFERS = ("call", "none", "voucher")
OBSERVED = (
    Numbers("age", 40.0),
    Categories("Région", ("north", "ÎLE", "7")),
    Numbers("Total spent", 12.5, flagged=True),
    Categories("action", ("false", "true")),
)
ROWS = [
    {"age": 41, "Région": "north", "Total spent": None, "action": True},
    {"age": None, "Région": "\N{NO-BREAK SPACE}île ", "Total spent": 0.1, "action": False},
    {"age": 19.5, "Région": "mars", "Total spent": 30, "action": None},
]
ENCODED = {
    "age": np.array([[41], [40], [19.5]], np.float32),
    "Région": np.array([1, 2, 0]),
    "Total spent": np.array([[12.5, 1], [0.1, 0], [30, 0]], np.float32),
    "action": np.array([2, 1, 0]),
}


def offers(action=None, space=None, masks=None, observed=OBSERVED, seen=ENCODED):
    """One step for each of `ROWS`."""
    schema = Schema(observed, action or (ActionColumn("offer", OFFERS),))
    space = space or spaces.Discrete(3)
    if isinstance(space, spaces.Dict):
        actions = {name: np.zeros((3, *x.shape), x.dtype) for name, x in space.items()}
    else:
        actions = np.zeros((3, *space.shape), space.dtype)
    dataset = tfl.Dataset.from_arrays(
        *(seen, actions, [1.0, 0.0, 2.0], seen, np.ones(3, bool), np.zeros(3, bool), masks),
        observation_space=schema.observation_space,
        action_space=space,
    )
    return dataclasses.replace(dataset, schema=schema)
