"""`Dataset`: logged steps in time order."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tfagents_lite.datasets import columns, minari, stored
from tfagents_lite.datasets.transitions import Transitions
from tfagents_lite.errors import DataError
from tfagents_lite.spaces.task import Task

_NESTED = ("observations", "actions", "next_observations", "action_masks", "next_action_masks")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Logged steps in time order, with raw observations and the env's own actions.

    Make one with `from_arrays`, `from_minari`, `load` or `record`. `len` counts its steps, and
    `+` joins two. A column of a Dict or Tuple space is a dict or a tuple of arrays.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    next_observations: Any
    terminated: np.ndarray
    truncated: np.ndarray
    action_masks: Any = None
    next_action_masks: Any = None
    observation_space: gymnasium.Space | None = None
    action_space: gymnasium.Space | None = None

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any,
        action_masks: Any = None,
        next_action_masks: Any = None,
        *,
        observation_space: gymnasium.Space | None = None,
        action_space: gymnasium.Space | None = None,
    ) -> "Dataset":
        """From arrays, lists or pandas columns, each with a row per step. Arrays are not copied.

        With the two spaces, the rows are checked against them now. Otherwise that happens
        when an agent takes the dataset. Without `next_action_masks`, each is the next row's.
        """
        paid = columns.single(rewards, "rewards")
        if not len(paid):
            raise DataError("A dataset needs at least one step, but rewards is empty.")
        if (observation_space is None) != (action_space is None):
            raise DataError("Give both observation_space and action_space, or neither.")
        if action_masks is None and next_action_masks is not None:
            raise DataError("next_action_masks needs action_masks beside it.")
        given = (observations, actions, next_observations, action_masks, next_action_masks)
        nested = {
            name: None if x is None and "mask" in name else columns.read(x, name, len(paid))
            for name, x in zip(_NESTED, given, strict=True)
        }
        nested["next_observations"] = columns.in_order_of(
            nested["observations"], nested["next_observations"]
        )
        dataset = cls(
            rewards=paid,
            terminated=columns.flags(terminated, "terminated", len(paid)),
            truncated=columns.flags(truncated, "truncated", len(paid)),
            observation_space=observation_space,
            action_space=action_space,
            **nested,
        )
        dataset.starts  # noqa: B018 - fails now if the two observations differ in form
        if observation_space is not None:
            Transitions(dataset)
        return dataset

    @classmethod
    def from_minari(cls, id_or_dataset: Any) -> "Dataset":
        """From a Minari dataset, or the id of one on this machine. Needs the `minari` extra."""
        return cls.from_arrays(**minari.read(id_or_dataset))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Dataset":
        """Read what `save` wrote."""
        return cls.from_arrays(**stored.read(Path(path)))

    def to_minari(self, id: str, **metadata: Any) -> Any:
        """Store it under a new Minari id, such as `"shop/rule-v0"`, with lossless images.

        `metadata` goes to `minari.create_dataset_from_buffers`. Returns the Minari dataset.
        """
        return minari.write(Transitions(self), id, metadata)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it to one `.npz` file, atomically."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return stored.write(values, Path(path))

    def task(self) -> Task:
        """Its spaces as the library holds them."""
        if self.observation_space is None or self.action_space is None:
            raise DataError(
                "This dataset does not know its spaces. Give observation_space and action_space "
                "to Dataset.from_arrays."
            )
        return Task(self.observation_space, self.action_space, self.action_masks is not None)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The rows that do not follow from the one before: after an episode's end, or a gap."""
        broken = self.terminated | self.truncated
        seen = dict(columns.leaves(self.observations))
        following = self.next_observations
        tables = all(isinstance(x, columns.Table) for x in (self.observations, following))
        if tables and len(following) == len(self.observations):  # Its names may differ.
            following = dict(zip(self.observations, following.values(), strict=True))
        for path in seen:
            after = columns.part_of(following, path, slice(None), "next_observations")
            before = seen[path]
            if before.size != after.size:
                raise DataError(
                    f"observations has shape {before.shape}, but next_observations {after.shape}."
                )
            for block in columns.blocks(len(self) - 1, 4 * before[0].size):
                pair = (before[block.start + 1 : block.stop + 1], after[block])
                one, other = (x.reshape(len(x), -1).astype(np.float32, copy=False) for x in pair)
                broken[block] |= (one != other).any(axis=1)
        return np.concatenate([[0], np.flatnonzero(broken[:-1]) + 1])

    @property
    def episodes(self) -> list[slice]:
        """The rows of each whole episode: from a start to an end, with no gap between."""
        ended, stops = self.terminated | self.truncated, [*self.starts[1:], len(self)]
        return [
            slice(int(start), int(stop))
            for start, stop in zip(self.starts, stops, strict=True)
            if ended[stop - 1] and (start == 0 or ended[start - 1])
        ]

    def returns(self, gamma: float = 1.0, max_steps: int | None = None) -> np.ndarray:
        """The discounted return of each of `episodes`, or of its first `max_steps`."""
        paid = (self.rewards[rows][:max_steps].astype(np.float64) for rows in self.episodes)
        return np.array([x @ gamma ** np.arange(len(x)) for x in paid])

    def __len__(self) -> int:
        return len(self.rewards)

    def __add__(self, other: "Dataset") -> "Dataset":
        if not isinstance(other, Dataset):
            return NotImplemented
        joined: dict[str, Any] = {}
        for name in ("observation_space", "action_space"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine is not None and theirs is not None and mine != theirs:
                raise DataError(f"Cannot join datasets whose {name} is {mine} and {theirs}.")
            joined[name] = theirs if mine is None else mine
        for name in (*_NESTED, "rewards", "terminated", "truncated"):
            pair = [getattr(self, name), getattr(other, name)]
            forms = [x is not None and {k: v.shape[1:] for k, v in columns.leaves(x)} for x in pair]
            if forms[0] != forms[1]:
                raise DataError(f"Cannot join datasets whose {name} differ in form.")
            joined[name] = columns.mapped(lambda *x: np.concatenate(x), *pair) if forms[0] else None
        joined["truncated"][len(self) - 1] |= not self.terminated[-1]
        return self.from_arrays(**joined)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} steps, with {len(self.episodes):,} whole episodes>"
