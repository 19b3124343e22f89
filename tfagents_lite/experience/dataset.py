"""`Dataset`: logged steps, one episode after another."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tfagents_lite.errors import DataError, SettingsError
from tfagents_lite.experience import identity, importing, minari, npz, recoding, tables
from tfagents_lite.experience.npz import OPTIONAL, SPACES
from tfagents_lite.experience.summary import summary
from tfagents_lite.experience.tables import RowOrder
from tfagents_lite.experience.transitions import MaskError, OutsideSpaceError, Transitions
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.schema import Schema
from tfagents_lite.spaces.task import Task

_NESTED = ("observations", "actions", "next_observations", "action_masks", "next_action_masks")
_COLUMNS = (*_NESTED, "rewards", "terminated", "truncated", "extras")


def _read_extras(given: Any, count: int) -> dict[str, np.ndarray]:
    found = {} if given is None else tables.read(given, "extras", count)
    if not (isinstance(found, dict) and all(isinstance(name, str) for name in found)):
        raise DataError("extras must be a dict or a DataFrame of columns, each named by text.")
    return {name: tables.part_of(found, (name,), slice(None), "extras") for name in found}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Logged steps, with raw observations and the env's own actions.

    Each episode's rows come together, oldest first. Make one with `from_table`, `from_arrays`,
    `from_minari`, `load` or `record`. `len` counts its steps, and `+` joins two. A column of a
    Dict or Tuple space is a dict or a tuple of arrays.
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
    extras: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Further columns by name, for an algorithm that adds them in its `build`."""
    probabilities: np.ndarray | None = None
    """The logging policy's probability of each logged action, if it is known."""
    schema: Schema | None = None
    """The columns, categories and labels of the table that it was read from."""
    times: np.ndarray | None = None
    """Each step's time in that table: a number, or a `datetime64` in UTC."""
    roles: Mapping[str, str] | None = None
    """The names of that table's other columns, by role, such as `"reward"`."""
    contexts: np.ndarray | None = None
    """The second of `row_ids`, if its rows were taken from other datasets."""

    @classmethod
    def from_table(
        cls,
        source: Any,
        *,
        observation: str | Sequence[str],
        action: str | Sequence[str],
        reward: str,
        episode: str | None = None,
        time: str | None = None,
        terminated: str | None = None,
        probability: str | None = None,
        action_space: gymnasium.Space | None = None,
        categories: str | Sequence[str] = (),
        decimal: str | None = None,
        time_format: str | None = None,
        verbose: bool = True,
    ) -> "Dataset":
        """From a table with a row per step. Print the result to see how it was understood.

        Args:
            source: The path of a CSV, TSV or Parquet file, or a pandas, Polars or Arrow table.
            observation: The columns that the policy sees. Text and booleans are categories, and
                a blank is a value of its own.
            action: The column, or columns, of what was done. Text, booleans and up to 100
                numbers that repeat are labels. Other numbers are a range.
            reward: The column of what that earned.
            episode: The column whose value an episode's rows share. Without it, each row is an
                episode of one step.
            time: The column of numbers or dates that orders the rows. Without it, they keep the
                table's order.
            terminated: The column that marks an episode's end. A last row that it does not mark
                is only the next observation of the row before. Without it, each episode ends at
                its last row.
            probability: The column of the logging policy's probability of its action.
            action_space: Overrides the space that the actions suggest.
            categories: Columns to read as categories or labels, though they look like numbers.
            decimal: `"."` or `","`, for a file that leaves its decimal mark in doubt.
            time_format: Such as `"%d/%m/%Y"`, for dates that are in doubt or unusual.
            verbose: Whether a slow load shows a progress bar.
        """
        roles: dict[str, Any] = {"observation": observation, "action": action, "reward": reward}
        roles |= {"episode": episode, "time": time, "terminated": terminated}
        roles |= {"probability": probability}
        return cls(
            **importing.read(source, roles, action_space, categories, decimal, time_format, verbose)
        )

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
        extras: Any = None,
        probabilities: Any = None,
        schema: Schema | None = None,
    ) -> "Dataset":
        """From arrays, lists or pandas columns, each with a row per step. Arrays are not copied.

        With the two spaces, the rows are checked against them now. Otherwise that happens
        when an agent takes the dataset. Without `next_action_masks`, each is the next row's.
        `extras` is a dict or a DataFrame of further columns. `probabilities` are the logging
        policy's, of each logged action. `schema` is that of a table whose codes the arrays hold.
        """
        paid = tables.single(rewards, "rewards")
        if not len(paid):
            raise DataError("A dataset needs at least one step, but rewards is empty.")
        if (observation_space is None) != (action_space is None):
            raise DataError("Give both observation_space and action_space, or neither.")
        if action_masks is None and next_action_masks is not None:
            raise DataError("next_action_masks needs action_masks beside it.")
        given = (observations, actions, next_observations, action_masks, next_action_masks)
        nested: dict[str, Any] = {
            name: None if x is None and "mask" in name else tables.read(x, name, len(paid))
            for name, x in zip(_NESTED, given, strict=True)
        }
        for name in ("observations", "action_masks"):
            nested[f"next_{name}"] = tables.in_order_of(nested[name], nested[f"next_{name}"])
        if schema is not None and getattr(schema, "observation_space", ()) != observation_space:
            raise DataError("schema must be a table's, with that dataset's two spaces beside it.")
        if probabilities is not None:
            probabilities = tables.probabilities(probabilities, len(paid))
        dataset = cls(
            rewards=paid,
            terminated=tables.flags(terminated, "terminated", len(paid)),
            truncated=tables.flags(truncated, "truncated", len(paid)),
            observation_space=observation_space,
            action_space=action_space,
            extras=_read_extras(extras, len(paid)),
            probabilities=probabilities,
            schema=schema,
            **nested,
        )
        dataset.starts  # noqa: B018 - fails now if the two observations differ in form
        if observation_space is not None:
            Transitions(dataset)
        return dataset

    @classmethod
    def from_minari(
        cls,
        id_or_dataset: Any,
        *,
        observation_keys: Sequence[Any] | None = None,
        masked: bool = True,
        clip_actions: bool = False,
        info_keys: Sequence[str] = (),
    ) -> "Dataset":
        """From a Minari dataset, or the id of one on this machine. Needs the `minari` extra.

        Args:
            id_or_dataset: What to read.
            observation_keys: The parts of a Dict or Tuple observation to keep. A tuple of keys
                names a part further down.
            masked: False leaves out any `action_mask`, for a log whose actions did not obey it.
            clip_actions: Moves actions into the bounds of their Box, for an env that did so too.
            info_keys: The keys of each step's `info` to keep, as `extras`.
        """
        arguments = minari.read(id_or_dataset, observation_keys, masked, clip_actions, info_keys)
        try:
            return cls.from_arrays(**arguments)
        except MaskError as error:
            raise DataError(
                f"{error} To read the log without its masks, give from_minari masked=False."
            ) from None
        except OutsideSpaceError as error:
            if clip_actions or Actions(arguments["action_space"]).discrete:
                raise
            raise DataError(
                f"{error} If the env clipped its actions, give from_minari clip_actions=True."
            ) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Dataset":
        """Read what `save` wrote."""
        return cls._checked(**npz.read(Path(path)))

    @classmethod
    def _checked(
        cls, times: Any = None, roles: Any = None, contexts: Any = None, **arguments: Any
    ) -> "Dataset":
        """`from_arrays`, with the fields that only the library fills in."""
        dataset = cls.from_arrays(**arguments)
        if times is None and contexts is None and not roles:
            return dataset
        return dataclasses.replace(dataset, times=times, roles=roles, contexts=contexts)

    def to_minari(self, id: str, **metadata: Any) -> Any:
        """Store it under a new Minari id, such as `"shop/rule-v0"`, with lossless images.

        `metadata` goes to `minari.create_dataset_from_buffers`. Returns the Minari dataset.
        `extras` become keys of `info`, and `probabilities` its `action_probability`. A table's
        categories and labels are stored as their codes. If it fails, nothing is left behind.
        """
        return minari.write(Transitions(self), id, metadata)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it to one `.npz` file, atomically. It replaces only another dataset's file."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return npz.write(values, Path(path))

    def task(self) -> Task:
        """Its spaces as the library holds them."""
        if self.observation_space is None or self.action_space is None:
            raise DataError(
                "This dataset does not know its spaces. Give observation_space and action_space "
                "to Dataset.from_arrays."
            )
        task = Task(self.observation_space, self.action_space, self.action_masks is not None)
        task.schema = self.schema
        return task

    @functools.cached_property
    def order(self) -> RowOrder:
        """How its rows follow one another, as the library reads them."""
        return RowOrder(self.observations, self.next_observations, self.terminated, self.truncated)

    @property
    def starts(self) -> np.ndarray:
        """The rows that do not follow from the one before: after an episode's end, or a gap."""
        return self.order.starts

    @property
    def episodes(self) -> list[slice]:
        """The rows of each whole episode: from a start to an end, with no gap between."""
        self.order.require("Finding episodes")
        return list(map(slice, *(x.tolist() for x in self._whole())))

    def _whole(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the whole episodes start and stop."""
        ended, stops = self.terminated | self.truncated, np.append(self.starts[1:], len(self))
        whole = ended[stops - 1] & ((self.starts == 0) | ended[self.starts - 1])
        return self.starts[whole], stops[whole]

    def returns(self, gamma: float = 1.0, max_steps: int | None = None) -> np.ndarray:
        """The discounted return of each of `episodes`, or of its first `max_steps`."""
        paid = (self.rewards[rows][:max_steps].astype(np.float64) for rows in self.episodes)
        return np.array([x @ gamma ** np.arange(len(x)) for x in paid])

    def split(
        self, share: float, *, seed: int = 0, by: str | None = None
    ) -> tuple["Dataset", "Dataset"]:
        """The rest, and `share` of the episodes. Each part has at least one, and none is cut.

        They are drawn at random, or with `by="time"` are those that began latest. Then `seed`
        only decides between episodes that began at once.
        """
        if not (isinstance(share, numbers.Real) and 0 < float(share) < 1):
            raise SettingsError(f"share must be a number between 0 and 1, not {share!r:.60}.")
        if not (isinstance(seed, numbers.Integral) and seed >= 0):
            raise SettingsError(f"seed must be a whole number from 0 up, not {seed!r:.60}.")
        if by not in (None, "time"):
            raise SettingsError(f"by must be None or 'time', not {by!r:.60}.")
        self.order.require("Splitting")
        starts = np.flatnonzero(np.append(True, (self.terminated | self.truncated)[:-1]))
        if len(starts) < 2:
            raise DataError("Cannot split a dataset of one episode, since episodes stay whole.")
        ranked = np.random.default_rng(seed).permutation(len(starts))
        if by:
            if self.times is None:
                raise DataError("by='time' needs a dataset from from_table, with a time column.")
            began = self.times[starts[ranked]]
            if began.min() == began.max():
                raise DataError(f"by='time' cannot choose, as every episode began at {began[0]}.")
            ranked = ranked[np.argsort(began, kind="stable")]
        held = np.zeros(len(starts), bool)
        held[ranked[-min(max(round(share * len(starts)), 1), len(starts) - 1) :]] = True
        held = np.repeat(held, np.diff(starts, append=len(self)))
        return self.take(~held), self.take(held)

    def take(self, rows: Any) -> "Dataset":
        """Some of its rows, by a slice, indices or a mask. A cut episode is left with a gap."""
        rows = rows if isinstance(rows, slice) else np.asarray(rows)
        try:
            contexts = self._contexts[rows]
        except IndexError as error:
            raise SettingsError(f"Cannot take these rows: {error}.") from None
        if contexts.ndim != 1 or not len(contexts):
            raise SettingsError(
                "take needs a slice, a list of indices or a mask, of one row or more."
            )
        part = tables.once(lambda values: values[rows])
        columns = {name: getattr(self, name) for name in (*_COLUMNS, *OPTIONAL)}
        columns = {name: tables.mapped(part, x) for name, x in columns.items() if x is not None}
        return dataclasses.replace(self, **columns, contexts=contexts)

    def row_ids(self) -> tuple[np.ndarray, np.ndarray]:
        """Two uint32 hashes for each row, by which it is recognised in another dataset.

        The first is of its observation, action and reward, whatever their codes and dtypes. The
        second tells equal rows apart: it also covers the 63 rows before, where it was first read.
        """
        return self._contents, self._contexts

    @functools.cached_property
    def _contents(self) -> np.ndarray:
        return identity.contents(self.observations, self.actions, self.rewards, self.schema)

    @functools.cached_property
    def _contexts(self) -> np.ndarray:
        return identity.contexts(self._contents) if self.contexts is None else self.contexts

    def __len__(self) -> int:
        return len(self.rewards)

    def __add__(self, other: "Dataset") -> "Dataset":
        if not isinstance(other, Dataset):
            return NotImplemented
        both = recoding.in_common(self, other)
        joined: dict[str, Any] = {"schema": both[0].schema or both[1].schema}
        for name in SPACES:
            mine, theirs = (getattr(x, name) for x in both)
            if mine is not None and theirs is not None and mine != theirs:
                raise DataError(f"Cannot join datasets whose {name} is {mine} and {theirs}.")
            joined[name] = theirs if mine is None else mine
        concatenated = tables.once(lambda *x: np.concatenate(x))
        for name in _COLUMNS:
            pair = [getattr(x, name) for x in both]
            forms = [x is not None and {k: v.shape[1:] for k, v in tables.leaves(x)} for x in pair]
            if forms[0] != forms[1]:
                raise DataError(f"Cannot join datasets whose {name} differ in form.")
            joined[name] = tables.mapped(concatenated, *pair) if forms[0] else None
        for name in OPTIONAL:
            pair = [getattr(x, name) for x in both]
            # Dates and numbers have no order in common.
            if all(x is not None for x in pair) and len({x.dtype.kind == "M" for x in pair}) == 1:
                joined[name] = np.concatenate(pair)
        joined["truncated"] = joined["truncated"].copy()
        joined["truncated"][len(self) - 1] |= not self.terminated[-1]
        contexts = np.concatenate([self._contexts, other._contexts])
        roles = {**(other.roles or {}), **(self.roles or {})} or None
        return self._checked(**joined, roles=roles, contexts=contexts)

    def __repr__(self) -> str:
        if self.order.problem:
            return f"<Dataset of {len(self):,} steps, which are not in the order of episodes>"
        return f"<Dataset of {len(self):,} steps, with {len(self._whole()[0]):,} whole episodes>"

    def __str__(self) -> str:
        return repr(self) if self.schema is None else f"{self!r}\n{summary(self)}"
