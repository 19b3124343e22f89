"""A table's dataset in the codes of another schema: an agent's, or that of two tables together."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from tfagents_lite.errors import DataError
from tfagents_lite.experience import sources, tables
from tfagents_lite.spaces.schema import (
    ActionColumn,
    Categories,
    Numbers,
    Schema,
    category_key,
    codes_of,
)

if TYPE_CHECKING:
    from tfagents_lite.experience.dataset import Dataset


def by_column(schema: Schema, actions: Any) -> dict[str, Any]:
    """Actions, or their space, by column name, even where there is only one."""
    several = len(schema.action) > 1
    return {x.name: actions[x.name] if several else actions for x in schema.action}


def require_uncoded(schema: Schema, has: str, lacks: str, advice: str) -> None:
    """Without a schema on the other side, only plain numbers are sure to mean the same there."""
    coded = [x.name for x in schema.observation if isinstance(x, Categories) or x.flagged]
    coded += [x.name for x in schema.action if x.labels and x.labels != (*range(len(x.labels)),)]
    if coded:
        raise DataError(
            f"{has} holds the table's column {coded[0]!r} as codes, but {lacks} is not from a "
            f"table, so they may mean something else there. {advice}"
        )


def _matching(columns: Sequence[Any], wanted: Any, what: str, codes: bool = False) -> Any:
    """With `codes`, numbers may stand for categories, as 0 and 1 do for no and yes."""
    names = [x.name for x in columns]
    found = columns[sources.position(wanted.name, names, f"The dataset's {what}")]
    if type(found) is not type(wanted) and not (codes and isinstance(found, Numbers)):
        raise DataError(
            f"Column {wanted.name!r} was read as numbers from one table and as categories from the "
            f"other. Give from_table categories={[wanted.name]} for both, or correct the text."
        )
    return found


def _label_key(label: Any) -> str:
    whole = isinstance(label, float) and label.is_integer()
    return category_key(int(label) if whole else label)


def _observations(old: Any, new: Any, values: np.ndarray) -> np.ndarray:
    if dataclasses.replace(old, name=new.name) == new:
        return values
    if isinstance(old, Categories):
        return np.asarray(new.encode([None, *old.values])[values])
    if isinstance(new, Categories):
        seen, places = np.unique(old.decode(values), return_inverse=True)
        codes = new.encode(seen)
        if not codes.any() or (np.abs(seen) >= 2**24).any():
            _matching([old], new, "observation")
        return codes[places]
    return np.asarray(new.encode(old.decode(values).astype(np.float64)))


def _actions(old: ActionColumn, new: ActionColumn, space: Any, values: np.ndarray) -> np.ndarray:
    values = values.reshape(len(values))
    if old.labels is None and new.labels is None:
        return values.reshape(-1, *space.shape)
    labels: Any = old.labels
    if labels is None:
        seen, values = np.unique(values, return_inverse=True)
        labels = [float(str(x)) for x in seen]  # Through text, a float32's 0.1 stays 0.1.
    if new.labels is None:
        recoded = np.array([np.nan if isinstance(x, str) else x for x in labels], np.float64)
    else:
        codes = codes_of(new.labels)
        recoded = np.array([codes.get(category_key(x), np.nan) for x in labels])
    for row in np.flatnonzero(np.isnan(recoded)[values])[:1]:
        known = "a number" if new.labels is None else f"one of {list(new.labels)!r:.200}"
        raise DataError(
            f"Row {row:,} of the dataset: action {old.name!r} is {labels[values[row]]!r:.60}, but "
            f"the policy's is {known}. Drop such rows, or train on a table that has this action."
        )
    recoded = np.nan_to_num(recoded).astype(np.int32) if new.labels else recoded
    return np.asarray(recoded[values].reshape(-1, *space.shape))


def recoded(dataset: "Dataset", schema: Schema, action_space: Any) -> "Dataset":
    """Columns that `schema` lacks are left out, and a category that it lacks becomes a blank."""
    own = dataset.schema
    assert own is not None
    if own == schema and dataset.action_space == action_space:
        return dataset
    before, after, actions = {}, {}, {}
    for new in schema.observation:
        old = _matching(own.observation, new, "observation", codes=True)
        now, then = dataset.observations[old.name], dataset.next_observations[old.name]
        before[new.name] = _observations(old, new, now)
        after[new.name] = before[new.name] if then is now else _observations(old, new, then)
    logged, parts = by_column(own, dataset.actions), by_column(schema, action_space)
    for column in schema.action:
        old = _matching(own.action, column, "action")
        actions[column.name] = _actions(old, column, parts[column.name], logged.pop(old.name))
    for name in logged:
        raise DataError(f"The dataset's action has the column {name!r}, which the other lacks.")
    return dataclasses.replace(
        dataset,
        observations=before,
        next_observations=after,
        actions=actions if len(actions) > 1 else actions[schema.action[0].name],
        observation_space=schema.observation_space,
        action_space=action_space,
        schema=schema,
        contexts=dataset.row_ids()[1],
    )


def _joint_column(first: "Dataset", second: "Dataset", mine: Any, theirs: Any) -> Any:
    if dataclasses.replace(theirs, name=mine.name) == mine:
        return mine
    if isinstance(mine, Categories):
        spelt = {category_key(x): x for x in (*theirs.values, *mine.values)}
        return Categories(mine.name, tuple(spelt[key] for key in sorted(spelt)))
    pairs = ((mine, first), (theirs, second))
    values = np.concatenate([x.decode(data.observations[x.name]) for x, data in pairs], dtype=float)
    known = np.append(values[~np.isnan(values)], [mine.fill] * bool(np.isnan(values).all()))
    wide = bool(tables.is_narrow(known.min(), known.max()))
    return Numbers(mine.name, float(np.median(known)), mine.flagged or theirs.flagged, wide)


def _joint_action(columns: list[ActionColumn], parts: list[Any]) -> tuple[ActionColumn, Any]:
    mine, theirs = columns
    if mine.labels == theirs.labels and parts[0] == parts[1]:
        return mine, parts[0]
    labels: list[Any] = [*(theirs.labels or ()), *(mine.labels or ())]
    text = any(isinstance(x, str) for x in labels)
    if mine.labels and theirs.labels:
        kinds = set(map(type, labels))
        kind: Any = str if text else kinds.pop() if len(kinds) == 1 else float
        labels = list({_label_key(x): kind(x) for x in labels}.values())
        labels.sort(key=category_key if text else float)
        return ActionColumn(mine.name, tuple(labels)), spaces.Discrete(len(labels))
    boxes = [x for x in parts if isinstance(x, spaces.Box)]
    if text or len(boxes) < (mine.labels is None) + (theirs.labels is None):
        raise DataError(f"Cannot join datasets whose {mine.name!r} is {parts[0]} and {parts[1]}.")
    ends = np.array(
        [*labels, *(x.item() for box in boxes for x in (box.low, box.high))], np.float32
    )
    return ActionColumn(mine.name), spaces.Box(ends.min(), ends.max(), boxes[0].shape, np.float32)


def in_common(first: "Dataset", second: "Dataset") -> tuple["Dataset", "Dataset"]:
    """Both in one schema, with the categories, labels and ranges of either."""
    mine, theirs = first.schema, second.schema
    if mine is None or theirs is None:
        if schema := mine or theirs:
            require_uncoded(schema, "One dataset", "the other", "Read both with from_table.")
        return first, second
    for column in theirs.observation:
        _matching(mine.observation, column, "observation")
    observed = [
        _joint_column(first, second, x, _matching(theirs.observation, x, "observation"))
        for x in mine.observation
    ]
    own, other = by_column(mine, first.action_space), by_column(theirs, second.action_space)
    labelled, parts = [], {}
    for x in mine.action:
        match = _matching(theirs.action, x, "action")
        joint, parts[x.name] = _joint_action([x, match], [own[x.name], other[match.name]])
        labelled.append(joint)
    schema = Schema(tuple(observed), tuple(labelled))
    space = spaces.Dict(parts) if len(parts) > 1 else parts[mine.action[0].name]
    return recoded(first, schema, space), recoded(second, schema, space)
