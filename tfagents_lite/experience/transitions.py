"""A dataset's rows in the form that a task holds them, and back."""

import functools
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfagents_lite.errors import DataError, SpaceError
from tfagents_lite.experience import recoding, tables
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.description import KeyPath, label, nest_like, space_leaves
from tfagents_lite.spaces.fields import MASK, Field, names_as_text
from tfagents_lite.spaces.task import Arrays, ColumnShapes, Task

if TYPE_CHECKING:
    from tfagents_lite.experience.dataset import Dataset


class OutsideSpaceError(DataError):
    """A logged action is not in the action space."""


class MaskError(DataError):
    """A logged mask forbids the action that was taken, or every action."""


def _in_codes_of(task: Task, dataset: "Dataset") -> "Dataset":
    if task.schema and dataset.schema:
        return recoding.recoded(dataset, task.schema, task.actions.space)
    if task.schema:
        advice = "Use Dataset.from_table, or give from_arrays the table's schema."
        recoding.require_uncoded(task.schema, "The policy", "the dataset", advice)
    if dataset.schema:
        advice = "Build the agent from the dataset, as in tfl.DQN(data)."
        recoding.require_uncoded(dataset.schema, "The dataset", "the policy", advice)
    return dataset


def without_private(columns: ColumnShapes) -> ColumnShapes:
    """Less an exploration's columns, which a dataset does not hold."""
    return {name: shape for name, shape in columns.items() if not name.startswith("_")}


class Transitions:
    """Checks every row when it is made, and from then on converts the rows that are asked for.

    `fingerprint` tells it from other data. `first` marks the dataset's `starts`. A table's
    `dataset` is recoded to the task's schema.
    """

    def __init__(self, dataset: "Dataset", task: Task | None = None) -> None:
        if not hasattr(dataset, "starts"):
            raise DataError(f"This needs a tfl.Dataset, not {dataset!r:.60}.")
        self.task: Task = task or dataset.task()
        self.dataset = dataset = _in_codes_of(self.task, dataset)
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
                # Runs store it, so it must not depend on the dtype in which a policy is fed.
                values = values.astype(np.float32) if values.dtype.itemsize == 8 else values
                digest.update(np.ascontiguousarray(values).data)
            for values in dataset.order.lost_in_float32(rows):
                digest.update(values.tobytes())
        for name, values in sorted(dataset.extras.items()):
            digest.update(name.encode() + values.astype(np.float32).tobytes())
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

    def require_columns(self, wanted: ColumnShapes) -> None:
        """Refuse a dataset that lacks one of the columns which `train_step` is going to get."""
        for name, shape in without_private(wanted).items():
            if name not in self.dataset.extras:
                raise DataError(
                    f"The agent needs the column {name!r}, which this dataset lacks. Record it "
                    f"with this agent, or give Dataset.from_arrays extras={{{name!r}: ...}}."
                )
            found = self.dataset.extras[name][0]
            if found.squeeze().shape != np.empty(shape).squeeze().shape:
                raise DataError(
                    f"Each row of extras[{name!r}] has shape {found.shape}, not {shape}."
                )

    def blocks(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        size = 8 * sum(field.size for field in self.task.fields)
        return (rows[block] for block in tables.blocks(len(rows), size))

    def _action_parts(self) -> list[tuple[KeyPath, int]]:
        """The path and the size of each leaf of the action space."""
        actions = self.task.actions
        parts = actions.nesting.parts if actions.nesting else ()
        return [(x.path, x.columns.stop - x.columns.start) for x in parts] or [((), actions.size)]

    def column_names(self) -> dict[str, list[str]]:
        """The names in each table that fills a leaf of a space, as `Task.column_names` has them."""
        dataset = self.dataset
        found = {
            field.label: tables.find(dataset.observations, field.path, "observations")
            for field in self.task.fields
            if field is not self.task.mask or dataset.action_masks is None
        }
        for path, _ in self._action_parts():
            found[label("action", path)] = tables.find(dataset.actions, path, "actions")
        found.setdefault(MASK, dataset.action_masks)
        return {key: names_as_text(x) for key, x in found.items() if isinstance(x, tables.Table)}

    def _raw(self, field: Field, name: str, rows: np.ndarray) -> np.ndarray:
        """Some rows of a field in the dataset's column `name`, in the dtype they were logged in."""
        path = () if name.endswith("masks") else field.path
        column = tables.find(getattr(self.dataset, name), path, name)
        if field is self.task.mask and (nesting := self.task.actions.nesting):
            try:
                if type(column) in (dict, tuple):
                    nested = tables.mapped(lambda x: x[rows], column)
                    return field.convert(nested, (-1, field.size))
                # The log's own space says how its flat masks are laid out.
                logged = self.dataset.action_space
                ((logged is not None and Actions(logged).nesting) or nesting).require_flat_masks()
            except SpaceError as error:
                raise DataError(f"Cannot use {name}: {error}.") from None
        values = tables.part_of(column, (), rows, label(name, path))
        # The next observations are laid out as the observations are, whatever their own names.
        leading = tables.find(getattr(self.dataset, name.removeprefix("next_")), path, name)
        table = leading if isinstance(leading, tables.Table) else column
        return tables.in_order(values, table, self.task.column_names.get(field.label))

    def _converted(self, field: Field, name: str, rows: np.ndarray) -> np.ndarray:
        values, convert = self._raw(field, name, rows), field.convert
        if field is self.task.mask and self.task.actions.nesting:  # It is flat by now.
            values, convert = values.reshape(len(rows), -1), functools.partial(Field.convert, field)
        try:
            return convert(values, (-1, *field.frame_shape))
        except SpaceError:
            for row, value in zip(rows, values, strict=True):
                try:
                    convert(value, field.frame_shape)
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

    def unrounded(self, field: Field, rows: np.ndarray, outcome: bool = False) -> np.ndarray:
        """One input of `frames`, in the dtype that it was logged in."""
        name = "next_observations" if outcome else "observations"
        return self._raw(field, name, rows).reshape(-1, *field.frame_shape)

    def earlier(self, rows: np.ndarray, age: int) -> np.ndarray:
        """The rows `age` steps before, or the start of their run if that is later."""
        starts = self.dataset.starts
        return np.maximum(rows - age, starts[np.searchsorted(starts, rows, "right") - 1])

    def _checked(self, rows: np.ndarray, outcome: bool) -> Arrays:
        found = self.frames(rows, outcome)
        if fault := self.task.fault(found):
            name = "next_observations" if outcome else "observations"
            kind = MaskError if fault[1].startswith(MASK) else DataError
            raise kind(f"Row {rows[fault[0]]:,} of {name}: {fault[1]}.")
        return found

    def fields(self, rows: np.ndarray, outcome: bool = False) -> Arrays:
        """What a policy takes. A stack repeats its oldest frame rather than cross a start."""
        found, stack = self.frames(rows, outcome), self.task.frame_stack
        if stack == 1:
            return found
        older = [self.frames(self.earlier(rows, k - outcome)) for k in range(stack - 1, 0, -1)]
        names = [field.name for field in self.task.inputs]
        return found | {
            name: np.stack([x[name] for x in (*older, found)], axis=1) for name in names
        }

    def raw_actions(self, rows: np.ndarray) -> np.ndarray:
        """The env's own values, a flat row each."""
        actions, parts = self.task.actions, []
        for path, size in self._action_parts():
            column = tables.find(self.dataset.actions, path, "actions")
            values = tables.part_of(column, (), rows, label("actions", path))
            names = self.task.column_names.get(label("action", path))
            values = tables.in_order(values, column, names)
            if values.size != len(rows) * size:
                raise DataError(
                    f"Row {rows[0]:,}: {label('actions', path)} has shape "
                    f"{values.shape[1:]}, which does not fit the action space {actions.space}."
                )
            parts.append(values.reshape(len(rows), size))
        return np.concatenate(parts, axis=1)

    def actions(self, rows: np.ndarray) -> np.ndarray:
        """As `Actions.encode` gives them."""
        values = self.raw_actions(rows)
        held, inside = self.task.actions.encode_rows(values)
        for at in np.flatnonzero(~inside)[:1]:
            raise OutsideSpaceError(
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
                raise MaskError(f"Row {rows[at]:,}: actions is {value}, which its {MASK} forbids.")


def observations_of(task: Task, frames: Arrays) -> Any:
    by_path = {field.path: frames[field.name] for field in task.fields}
    spaces = dict(space_leaves(task.env_space, "observation"))

    def column(path: KeyPath) -> np.ndarray:
        space = spaces[path]
        if path[:1] == (MASK,):
            # The mask's own leaves lie side by side in one field.
            sizes = {p: int(np.prod(x.shape or ())) for p, x in spaces.items() if p[:1] == (MASK,)}
            start = sum(list(sizes.values())[: list(sizes).index(path)])
            by_path[path] = frames[MASK][:, start : start + sizes[path]]
        return by_path[path].reshape(-1, *(space.shape or ())).astype(space.dtype, copy=False)

    return nest_like(task.env_space, column)


def actions_of(actions: Actions, rows: np.ndarray) -> Any:
    if actions.nesting is None:
        return actions.cast(rows.reshape(-1, *actions.shape))
    named = {}
    for part in actions.nesting.parts:
        values = rows[:, part.columns].reshape(-1, *part.space.shape)
        whole = part.space.dtype.kind != "f"
        named[part.name] = (np.rint(values) if whole else values).astype(part.space.dtype)
    return actions.nesting.nest(named)


def arguments_of(task: Task, before: Arrays, sent: np.ndarray, after: Arrays) -> dict[str, Any]:
    """The arguments of `Dataset.from_arrays` that these give. Only a stack's last frame is kept."""
    found: dict[str, Any] = {
        "observation_space": task.env_space,
        "action_space": task.actions.space,
        "schema": task.schema,
    }
    stacked = [field.name for field in task.inputs if task.frame_stack > 1]
    for side, fields in (("", before), ("next_", after)):
        frames = fields | {name: fields[name][:, -1].copy() for name in stacked}
        found[f"{side}observations"] = observations_of(task, frames)
        if task.masked and task.mask and not task.mask.in_observation:
            found[f"{side}action_masks"] = task.actions.given_mask(fields[MASK])
    return found | {"actions": actions_of(task.actions, sent)}
