"""A dataset's rows in the form that a task holds them."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfagents_lite.datasets import columns
from tfagents_lite.errors import DataError, SpaceError
from tfagents_lite.spaces.fields import MASK, Field
from tfagents_lite.spaces.task import Arrays, Task


class Transitions:
    """Checks every row when it is made, and from then on converts the rows that are asked for.

    `fingerprint` tells it from other data. `first` marks the dataset's `starts`.
    """

    def __init__(self, dataset: Any, task: Task | None = None) -> None:
        if not hasattr(dataset, "starts"):
            raise DataError(f"This needs a tfl.Dataset, not {dataset!r:.60}.")
        self.dataset = dataset
        self.task: Task = task or dataset.task()
        self.first = np.zeros(len(dataset), bool)
        self.first[dataset.starts] = True
        self._require_same_kind()
        digest = hashlib.sha256(self.first.tobytes() + dataset.terminated.tobytes())
        for rows in self.blocks(np.arange(len(dataset))):
            before, after = (self._checked(rows, outcome) for outcome in (False, True))
            actions = self.actions(rows)
            self._require_legal(rows, actions, before)
            paid = dataset.rewards[rows].astype(np.float32)
            for values in (*before.values(), *after.values(), actions, paid):
                digest.update(np.ascontiguousarray(values).data)
        self.fingerprint = digest.hexdigest()

    def _require_same_kind(self) -> None:
        dataset, task = self.dataset, self.task
        theirs = dataset.action_space
        if theirs is not None and task.actions.discrete != type(task.actions)(theirs).discrete:
            raise DataError(f"The dataset's actions are of {theirs}, not {task.actions.space}.")
        keyed = isinstance(dataset.observations, dict) and MASK in dataset.observations
        if task.masked and dataset.action_masks is None and not keyed:
            raise DataError("This task has action masks, so the dataset needs action_masks.")
        if not task.masked and dataset.action_masks is not None:
            raise DataError("The dataset has action_masks, so build the agent with masked=True.")

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        size = 8 * sum(field.size for field in self.task.fields)
        return (rows[block] for block in columns.blocks(len(rows), size))

    def _converted(self, field: Field, name: str, rows: np.ndarray) -> np.ndarray:
        path = () if name.endswith("masks") else field.path
        values = columns.part_of(getattr(self.dataset, name), path, rows, name)
        try:
            return field.convert(values, (-1, *field.frame_shape))
        except SpaceError:
            for row, value in zip(rows, values, strict=True):
                try:
                    field.convert(value, field.frame_shape)
                except SpaceError as error:
                    raise DataError(f"Row {row:,} of {name}: {error}.") from None
            raise

    def _masks(self, rows: np.ndarray, outcome: bool) -> np.ndarray:
        dataset, field, side = self.dataset, self.task.mask, "next_" * outcome
        assert field is not None
        if dataset.action_masks is None:
            masks = self._converted(field, f"{side}observations", rows)
        elif getattr(dataset, f"{side}action_masks") is not None:
            masks = self._converted(field, f"{side}action_masks", rows)
        else:
            following = np.minimum(rows + 1, len(dataset) - 1)
            unknown = self.first[following] | (following == rows)
            masks = self._converted(field, "action_masks", following) | unknown[:, None]
        return np.where(dataset.terminated[rows, None], np.uint8(1), masks) if outcome else masks

    def frames(self, rows: np.ndarray, outcome: bool = False) -> Arrays:
        """The observations before `rows`, or after them, without any stacking of frames."""
        name = "next_observations" if outcome else "observations"
        found = {field.name: self._converted(field, name, rows) for field in self.task.inputs}
        return found | ({MASK: self._masks(rows, outcome)} if self.task.masked else {})

    def _checked(self, rows: np.ndarray, outcome: bool) -> Arrays:
        found = self.frames(rows, outcome)
        if fault := self.task.fault(found):
            name = "next_observations" if outcome else "observations"
            raise DataError(f"Row {rows[fault[0]]:,} of {name}: {fault[1]}.")
        return found

    def fields(self, rows: np.ndarray, outcome: bool = False) -> Arrays:
        """What a policy takes. A stack repeats its oldest frame rather than cross a start."""
        found, stack, starts = (
            self.frames(rows, outcome),
            self.task.frame_stack,
            self.dataset.starts,
        )
        if stack == 1:
            return found
        start = starts[np.searchsorted(starts, rows, "right") - 1]
        older = [
            self.frames(np.maximum(rows + outcome - k, start)) for k in range(stack - 1, 0, -1)
        ]
        names = [field.name for field in self.task.inputs]
        return found | {
            name: np.stack([x[name] for x in (*older, found)], axis=1) for name in names
        }

    def raw_actions(self, rows: np.ndarray) -> np.ndarray:
        """The env's own values, a flat row each."""
        actions, tables = self.task.actions, []
        parts = actions.nesting.parts if actions.nesting else ()
        wanted = [(x.path, x.columns.stop - x.columns.start) for x in parts] or [((), actions.size)]
        for path, size in wanted:
            values = columns.part_of(self.dataset.actions, path, rows, "actions")
            if values.size != len(rows) * size:
                raise DataError(
                    f"Row {rows[0]:,}: {columns.label('actions', path)} has shape "
                    f"{values.shape[1:]}, which does not fit the action space {actions.space}."
                )
            tables.append(values.reshape(len(rows), size))
        return np.concatenate(tables, axis=1)

    def actions(self, rows: np.ndarray) -> np.ndarray:
        """As `Actions.encode` gives them."""
        values = self.raw_actions(rows)
        held, inside = self.task.actions.encode_rows(values)
        for at in np.flatnonzero(~inside)[:1]:
            raise DataError(
                f"Row {rows[at]:,}: actions is {values[at].squeeze().tolist()}, which is not in "
                f"the action space {self.task.actions.space}."
            )
        return held

    def _require_legal(self, rows: np.ndarray, actions: np.ndarray, seen: Arrays) -> None:
        if self.task.masked and self.task.mask is not None:
            offsets = self.task.mask.offsets
            chosen = actions[:, : len(offsets)].astype(int) + offsets
            for at in np.flatnonzero(~np.take_along_axis(seen[MASK], chosen, 1).all(axis=1))[:1]:
                value = self.raw_actions(rows[at : at + 1]).squeeze().tolist()
                raise DataError(f"Row {rows[at]:,}: actions is {value}, which its {MASK} forbids.")
