"""Between a table's raw rows and labels, and the arrays that a policy works with."""

import decimal
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import SpaceError
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.fields import Field
from tfagents_lite.spaces.schema import (
    ActionColumn,
    Categories,
    Numbers,
    Schema,
    category_key,
    codes_of,
)

Arrays = dict[str, np.ndarray]
TEXT = np.dtype(object)
# No commas: "1,500" is another number in another country.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan", re.A)


def _number(value: Any) -> float:
    if isinstance(value, float | numbers.Real | decimal.Decimal | np.bool_):
        return float(value)
    if (text := _text(value)) and not _NUMBER.fullmatch(text):
        raise ValueError("is not a plain number, such as 1234.5")
    return float(text or "nan")


def _text(value: Any) -> str:
    if not isinstance(value, str | bytes) and getattr(value, "ndim", hasattr(value, "__len__")):
        raise ValueError("is not one raw value")
    return category_key(value)


def _each(convert: Callable[[Any], Any], name: str, values: Any) -> list[Any]:
    converted: list[Any] = []
    for value in values.to_pylist() if hasattr(values, "to_pylist") else values:
        try:
            converted.append(convert(value))
        except (ValueError, OverflowError) as error:
            where = f" in row {len(converted):,}" if len(values) > 1 else ""
            raise SpaceError(f"{name!r}{where} is {value!r:.60}, which {error}") from None
    return converted


def _read_column(column: Numbers | Categories, values: Any) -> np.ndarray:
    name = column.name
    flat = hasattr(values, "__len__") and getattr(values, "ndim", 1) == 1
    if not flat or isinstance(values, str | bytes | Mapping):
        raise SpaceError(f"{name!r} needs one raw value for each row, not {values!r:.60}")
    if isinstance(column, Categories):
        coded = isinstance(values, np.ndarray) and values.dtype.kind in "iu"
        if coded and not any(key.lstrip("-").isdigit() for key in column.codes):
            raise SpaceError(f"{name!r} holds codes, not categories such as {column.values[:1]}")
        return np.array(_each(_text, name, values), TEXT)
    numeric = not isinstance(values, Sequence | np.ma.MaskedArray)
    if not (numeric and np.asarray(values).dtype.kind in "fiub"):
        values = _each(_number, name, values)
    found = np.asarray(values, np.float64)
    for row in np.flatnonzero(np.abs(found) > np.finfo(np.float32).max)[:1]:
        where = f" in row {row:,}" if len(found) > 1 else ""
        raise SpaceError(f"{name!r}{where} is {found[row]:g}, which is not a finite float32")
    return found


def find_columns(table: Any, names: Sequence[str]) -> list[Any]:
    """The named columns of a table, or values of a row, whatever their letter case."""
    if hasattr(table, "keys"):
        keys: Any = list(table.keys())
    else:  # Arrow, or Polars.
        keys = getattr(table, "column_names", None) or getattr(table, "columns", None)
    if keys is None:
        raise SpaceError(f"it needs values by column name, {list(names)}, not {table!r:.60}")
    exact, found = {*keys} & {*names}, []
    for name in names:
        matches = [name]
        if name not in exact:
            matches = [x for x in keys if category_key(x) == category_key(name) and x not in exact]
        if len(matches) != 1:
            problem = f"could be any of {matches}" if matches else "is missing"
            raise SpaceError(f"the column {name!r} {problem}")
        found.append(table[matches[0]])
    return found


class Output(NamedTuple):
    """An action's column. The policy calls its codes `coded`, and an export its labels `name`."""

    name: str
    coded: str
    column: ActionColumn
    space: Any
    labels: np.ndarray | None

    @classmethod
    def of(cls, coded: str, column: ActionColumn, space: Any) -> "Output":
        labels = column.labels
        if math.prod(space.shape) != 1 or (labels and space != spaces.Discrete(len(labels))):
            raise SpaceError(f"The action's column {column.name!r} does not fit {space}.")
        if not labels:
            return cls(coded, coded, column, space, None)
        text = isinstance(labels[0], str)
        # TF Serving would send the text of an output with this ending as Base64.
        name = f"{coded}_label" if text and coded.endswith("_bytes") else coded
        return cls(name, coded, column, space, np.array(labels, TEXT if text else None))

    def encode(self, values: Any) -> np.ndarray:
        """A batch of labels or numbers, as the policy gives them."""
        codes = codes_of(self.column.labels or ())

        def code(value: Any) -> int:
            if (key := _text(value)) not in codes:
                raise ValueError(f"is none of its labels, {self.column.labels!r:.200}")
            return codes[key]

        try:
            found = _each(code if codes else _number, self.column.name, values)
        except SpaceError as error:
            raise SpaceError(f"The action {error}.") from None
        return np.reshape(found, (-1, *self.space.shape))


class Rows:
    """A schema, matched with a task's inputs and actions.

    A raw column is an array of text, or of floats with NaN for a blank, under its field's name.
    """

    def __init__(self, schema: Schema, inputs: Sequence[Field], actions: Actions) -> None:
        self.schema, self._actions = schema, actions
        fields = {x.path: x for x in inputs}
        parts = (
            {x.path: (x.name, x.space) for x in actions.nesting.parts} if actions.nesting else {}
        )
        if not actions.nesting:
            parts = {(x.name,): ("action", actions.space) for x in schema.action[:1]}
        for found, columns in ((fields, schema.observation), (parts, schema.action)):
            names = [x.name for x in columns]
            if not names or len(names) != len(found) or {(x,) for x in names} != found.keys():
                raise SpaceError(f"The columns {names} do not fit the spaces.")
        self.columns = {fields[(x.name,)].name: x for x in schema.observation}
        for column in schema.observation:
            field, space = fields[(column.name,)], column.space
            if field.shape != space.shape or (not space.shape and field.space != space):
                raise SpaceError(f"The column {column.name!r} does not fit {field.space}.")
        self.outputs = [
            Output.of(parts[(x.name,)][0], x, parts[(x.name,)][1]) for x in schema.action
        ]

    def read(self, table: Any, batched: bool) -> Arrays:
        """The raw columns of a caller's table, or of one row."""
        names = [x.name for x in self.columns.values()]
        if batched and not isinstance(table, list | tuple):
            given = find_columns(table, names)
        else:
            rows = [find_columns(row, names) for row in (table if batched else [table])]
            given = [[row[index] for row in rows] for index in range(len(names))]
        pairs = zip(self.columns.items(), given, strict=True)
        return {name: _read_column(column, values) for (name, column), values in pairs}

    def encode(self, raw: Arrays) -> Arrays:
        return {name: column.encode(raw[name]) for name, column in self.columns.items()}

    def decode(self, fields: Arrays) -> Arrays:
        """The raw columns that give these fields."""
        return {
            name: np.array(["", *x.values], TEXT)[fields[name].astype(int)]
            if isinstance(x, Categories)
            else x.decode(fields[name])
            for name, x in self.columns.items()
        }

    def as_dicts(self, fields: Arrays) -> list[dict[str, Any]]:
        """A dict for each row, of floats, text and booleans, with None for a blank."""
        found = {}
        for name, column in self.columns.items():
            if isinstance(column, Numbers):
                # By way of text, so that a float32's 0.1 does not become 0.10000000149.
                distinct, codes = np.unique(column.decode(fields[name]), return_inverse=True)
                values: list[Any] = [None if x != x else float(str(x)) for x in distinct]
            else:
                keys, codes = list(map(category_key, column.values)), fields[name].astype(int)
                boolean = {*keys} <= {"true", "false"}
                values = [None, *([key == "true" for key in keys] if boolean else column.values)]
            found[column.name] = np.array(values, object)[codes]
        return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]

    def examples(self, count: int) -> Arrays:
        """Raw columns that try the lookup: row 0 is plain, 1 is blank, and 2 has unseen text."""
        raw = {}
        for name, x in self.columns.items():
            if isinstance(x, Numbers):
                raw[name] = np.array([x.fill, np.nan, *x.fill + np.arange(2, count)], x.space.dtype)
            else:
                known = np.resize(np.array(x.values or [""], TEXT), count)
                loud = [f" {value.upper()}\N{NO-BREAK SPACE}" for value in known[3:]]
                raw[name] = np.array([known[0], "", "unseen", *loud], TEXT)
        return raw

    def labelled(self, outputs: Arrays) -> Arrays:
        """A policy's outputs, with a label or a number per row for each column of the action."""
        outputs = dict(outputs)
        for x in self.outputs:
            values = outputs.pop(x.coded).reshape(-1)
            outputs[x.name] = values if x.labels is None else x.labels[values]
        return outputs

    def unlabelled(self, outputs: Arrays) -> Arrays:
        """Undo `labelled`."""
        outputs = dict(outputs)
        for x in self.outputs:
            values = outputs.pop(x.name)
            shape = (-1, *x.space.shape)
            outputs[x.coded] = values.reshape(shape) if x.labels is None else x.encode(values)
        return outputs

    def first_label(self, labelled: Arrays) -> Any:
        """The action of the first row, in plain Python values."""
        found = {x.column.name: labelled[x.name][:1].tolist()[0] for x in self.outputs}
        return found if len(found) > 1 else found.popitem()[1]

    def label_of(self, row: np.ndarray) -> Any:
        """One row of a policy's `action`, as a label or a dict of them."""
        member, nested = self._actions.member(row), self._actions.nesting
        parts = {
            x.coded: np.array(member[x.column.name] if nested else member) for x in self.outputs
        }
        return self.first_label(self.labelled(parts))

    def actions_of(self, labels: Sequence[Any]) -> np.ndarray:
        """Undo `label_of`, for several actions. Each is checked."""
        actions, names = self._actions, [x.column.name for x in self.outputs]
        try:
            rows = [
                find_columns(x, names) if len(names) > 1 or isinstance(x, Mapping) else [x]
                for x in labels
            ]
        except SpaceError as error:
            raise SpaceError(f"Cannot use this action: {error}.") from None
        parts = {x.coded: x.encode([row[i] for row in rows]) for i, x in enumerate(self.outputs)}
        order = [x.name for x in actions.nesting.parts] if actions.nesting else ["action"]
        values = np.stack([parts[name].reshape(-1) for name in order], axis=1)
        for row in np.flatnonzero(~actions.encode_rows(values)[1])[:1]:
            raise SpaceError(f"The action {labels[row]!r} is not in {actions.space}.")
        return values.astype(actions.export_dtype).reshape(-1, *actions.shape)
