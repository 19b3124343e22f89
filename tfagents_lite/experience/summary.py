"""How each column of a table was understood, as `print(dataset)` shows it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from tfagents_lite.experience.recoding import by_column
from tfagents_lite.spaces.schema import Categories

if TYPE_CHECKING:
    from tfagents_lite.experience.dataset import Dataset

_LISTED = 8
_LONGEST = 40


def _shown(value: Any) -> str:
    """A user's text may hold characters that would steer a terminal."""
    text = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in str(value))
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."


def _counted(values: Sequence[Any], counts: np.ndarray) -> str:
    """The commonest first."""
    order = np.argsort(-counts, kind="stable")[:_LISTED]
    more = f", and {len(values) - _LISTED:,} more" * (len(values) > _LISTED)
    return ", ".join(f"{_shown(values[at])} ({counts[at]:,})" for at in order) + more


def _span(values: np.ndarray) -> str:
    if not len(values):
        return "none"
    ends = np.unique([values.min(), values.max()])
    if values.dtype.kind == "M":
        return " to ".join(np.datetime_as_string(ends.astype("datetime64[s]"), "auto"))
    return " to ".join(f"{x:,.{7 if ends.itemsize < 8 else 13}g}" for x in ends)


def summary(data: "Dataset") -> str:
    """A line for each column."""
    schema, lines = data.schema, [("column", "role", "read as")]
    assert schema is not None
    for x in schema.observation:
        values = data.observations[x.name]
        if isinstance(x, Categories):
            counts = np.bincount(values, minlength=len(x.values) + 1)
            text = f"{len(x.values):,} categories: {_counted(x.values, counts[1:])}"
            text += f"; {counts[0]:,} blank" * bool(counts[0])
        else:
            blank = np.isnan(values := x.decode(values))
            text = f"numbers, {_span(values[~blank])}"
            text += f"; {blank.sum():,} blank, flagged and filled with {x.fill:,.7g}" * x.flagged
        lines.append((x.name, "observation", text))
    actions, parts = by_column(schema, data.actions), by_column(schema, data.action_space)
    for column in schema.action:
        values, space = actions[column.name], parts[column.name]
        if labels := column.labels:
            counts = np.bincount(values.astype(int).ravel(), minlength=len(labels))
            text = f"{len(labels):,} labels: {_counted(labels, counts)}"
        elif isinstance(space, spaces.Box):
            text = f"numbers, {_span(np.append(space.low, space.high))}"
        else:
            text = f"whole numbers, {_span(space.start + np.array([0, space.n - 1]))}"
        lines.append((column.name, "action", text))
    lengths = np.diff(data.starts, append=len(data))
    texts = {
        "reward": f"numbers, {_span(data.rewards)}; mean {data.rewards.mean():,.4g}",
        "episode": f"{len(lengths):,} episodes of {_span(lengths)} steps",
        "terminated": f"{data.terminated.sum():,} terminated, {data.truncated.sum():,} truncated",
    }
    if data.times is not None:
        texts["time"] = (
            f"{'dates' if data.times.dtype.kind == 'M' else 'numbers'}, {_span(data.times)}"
        )
    if data.probabilities is not None:
        texts["probability"] = f"numbers, {_span(data.probabilities)}"
    lines += [
        (name, role, texts[role]) for role, name in (data.roles or {}).items() if role in texts
    ]
    width = max(len(_shown(name)) for name, _, _ in lines)
    return "\n".join(f"{_shown(name):{width}}  {role:11}  {text}" for name, role, text in lines)
