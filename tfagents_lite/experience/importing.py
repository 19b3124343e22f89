"""A log's table as steps: what each column means, and which rows make an episode."""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from tqdm.auto import tqdm

from tfagents_lite.errors import DataError, SettingsError
from tfagents_lite.experience import sources, tables
from tfagents_lite.experience.cells import MAX_CATEGORIES, Cells
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.schema import ActionColumn, Categories, Numbers, Schema, category_key

MAX_NUMERIC_LABELS = 100
# In fewer rows than this, honest values may all differ by chance.
_ROWS_TO_TELL_AN_ID = 30
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index))$|[a-z]I[dD]$")
_WITH_UNIT = re.compile(r"[+-]?\d+([.,]\d+)? ?[^\d\s]{1,5}")
_SLOW_SECONDS = 2.0
_NOT_OBSERVED = {
    "episode": "A policy can learn nothing from an id",
    **dict.fromkeys(
        ("action", "reward", "probability", "terminated"),
        "It is not known until the policy has acted",
    ),
}


def _names(role: str, given: Any) -> list[str]:
    several = role in ("observation", "action", "categories")
    if given is None and role not in ("observation", "action", "reward"):
        return []
    names = (
        list(given) if several and np.iterable(given) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(x, str) for x in names) or not (names or role == "categories"):
        what = "a column's name, or a list of them" if several else "a column's name"
        raise SettingsError(f"{role} must be {what}, not {given!r:.60}.")
    return list(map(str, names))


def _check_roles(roles: Mapping[str, list[str]], categories: list[str]) -> None:
    taken: dict[str, str] = {}
    for role, name in ((role, name) for role, names in roles.items() for name in names):
        earlier = taken.get(key := category_key(name))
        if earlier == role:
            raise DataError(f"{role} names the column {name!r} twice.")
        if earlier == "observation" and role in _NOT_OBSERVED:
            raise DataError(
                f"Column {name!r} is the {role}. {_NOT_OBSERVED[role]}, so leave it out of "
                "observation."
            )
        if role == "observation" and key == MASK:
            raise DataError(f"An observed column cannot be called {name!r}. Rename it.")
        taken.setdefault(key, role)
    for name in categories:
        if taken.get(category_key(name)) not in ("observation", "action"):
            raise SettingsError(f"categories has {name!r}, which is not in observation or action.")


def _observed_numbers(name: str, values: np.ndarray) -> Numbers:
    known = values[~np.isnan(values)]
    known.sort()
    if len(known) >= _ROWS_TO_TELL_AN_ID and (known == np.rint(known)).all():
        kinds, named = 1 + np.count_nonzero(known[1:] != known[:-1]), _ID_NAME.search(name)
        counter = known[-1] - known[0] < 1.5 * len(known)
        if (kinds == len(known) and (counter or named)) or (named and kinds > MAX_CATEGORIES):
            raise DataError(
                f"Column {name!r} has {kinds:,} different whole numbers in {len(known):,} rows, "
                "so it seems to be an id or a row counter. Leave it out of observation."
            )
    wide = bool(tables.is_narrow(known[0], known[-1]))
    median = np.median(known[(len(known) - 1) // 2 : len(known) // 2 + 1])
    return Numbers(name, float(median), len(known) < len(values), wide)


def _observed(cells: Cells, column: int, coded: bool) -> tuple[Numbers | Categories, np.ndarray]:
    """How a column is understood, and its encoded values."""
    name = cells.source.names[column]
    advice = f"If they are categories, give from_table categories={[name]}."
    if not (filled := cells.filled(column)).any():
        raise DataError(f"Column {name!r} is blank in every row. Leave it out of observation.")
    if not coded and cells.holds_dates(column):
        cells.source.refuse(
            column,
            filled,
            ", a date or a time. Give it as time, and observe a number made from it, such as the "
            f"weekday or the days since. {advice}",
        )
    if not coded and (values := cells.numbers_unless_text(column)) is not None:
        numbers = _observed_numbers(name, values)
        return numbers, numbers.encode(values)
    texts, codes = cells.categories(column)
    if not coded and len(texts) >= _ROWS_TO_TELL_AN_ID:
        if all(map(_WITH_UNIT.fullmatch, texts)):
            cells.source.refuse(
                column, filled, f", a number with a unit. Remove the units. {advice}"
            )
        if len(texts) > 0.9 * np.count_nonzero(codes):
            raise DataError(
                f"Column {name!r} has another text in nearly every row, such as {texts[0]!r:.60}, "
                f"so it seems to be an id. Leave it out of observation. {advice}"
            )
    return Categories(name, texts), codes


def _action_spaces(space: Any, names: list[str]) -> list[Any]:
    """The caller's space for each action column, or None."""
    parts: list[Any] = []
    if space is None:
        return [None] * len(names)
    if isinstance(space, spaces.Dict) and len(space) == len(names):
        parts = [
            space[list(space)[sources.position(x, list(space), "action_space")]] for x in names
        ]
    elif isinstance(space, spaces.MultiDiscrete):
        parts = [
            spaces.Discrete(n, start=x)
            for n, x in zip(space.nvec.flat, space.start.flat, strict=True)
        ]
    elif isinstance(space, spaces.Box) and len(names) > 1:
        bounds = zip(space.low.flat, space.high.flat, strict=True)
        parts = [spaces.Box(low, high, (), space.dtype) for low, high in bounds]
    else:
        parts = [space]
    simple = (isinstance(x, spaces.Discrete | spaces.Box) and x.shape in ((), (1,)) for x in parts)
    if len(parts) != len(names) or not all(simple):
        raise SettingsError(
            f"action_space must have a Discrete, or a Box of one number, for each of {names}, "
            f"but is {space!r:.80}."
        )
    return parts


def _action(
    cells: Cells, column: int, coded: bool, space: Any, acted: np.ndarray
) -> tuple[ActionColumn, spaces.Space, np.ndarray]:
    """How an action column is understood, its space, and its value in each row that `acted`."""
    source, name = cells.source, cells.source.names[column]
    if isinstance(space, spaces.Box):
        if coded:
            raise SettingsError(f"categories has {name!r}, but its action_space is {space}.")
        values: Any = cells.numbers(column)
    else:
        values = None if coded else cells.numbers_unless_text(column)
    texts = None
    if values is None:
        texts, values = cells.categories(column)
    blank = np.isnan(values) if texts is None else values == 0
    why = ", but every step needs an action. Fill it in, or drop the row."
    if texts is None and (blank & acted & cells.filled(column)).any():
        why += f" If it is a label, give from_table categories={[name]}."
    source.refuse(column, blank & acted, why)
    seen = np.unique(values[acted])
    whole = bool((seen == np.rint(seen)).all())
    if texts is None and space is not None:
        if isinstance(space, spaces.Box):
            held = values.astype(space.dtype) if space.dtype.kind == "f" else values
            inside = (held >= space.low) & (held <= space.high)
            inside &= space.dtype.kind == "f" or values == np.rint(values)
        else:
            inside = np.isin(values, np.arange(space.n) + space.start)
        if isinstance(space, spaces.Box) or inside[acted].all() or len(seen) != space.n:
            source.refuse(column, acted & ~inside, f", which is not in the action space {space}.")
            counted = isinstance(space, spaces.Discrete) and space.start == 0
            values = np.where(acted, values, 0).astype(space.dtype).reshape(-1, *space.shape)
            return ActionColumn(name, tuple(range(space.n)) if counted else None), space, values
    repeated = len(seen) <= (max(10, acted.sum() / 2) if whole else max(1, acted.sum() / 3))
    if texts is None and space is None and not (repeated and len(seen) <= MAX_NUMERIC_LABELS):
        low, high = seen[[0, -1]].astype(np.float32)
        return ActionColumn(name), spaces.Box(low, high, (), np.float32), values.astype(np.float32)
    labels: list[Any] = [int(x) if whole else x for x in seen.tolist()]
    if texts is not None:
        labels = [texts[code - 1] for code in labels]
        labels = [x == "true" for x in labels] if {*labels} <= {"false", "true"} else labels
    if space is not None and space != spaces.Discrete(len(labels)):
        raise DataError(
            f"Column {name!r} has the {len(labels):,} labels {labels!r:.200}, which do not fill "
            f"the action space {space}. Leave out action_space."
        )
    codes = np.searchsorted(seen, values).astype(np.int32)
    return ActionColumn(name, tuple(labels)), spaces.Discrete(len(labels)), codes


def _episodes(
    cells: Cells, episode: int | None, time: int | None, times: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows by episode and time, and which of them, in that order, is its episode's last."""
    source = cells.source
    last = np.ones(source.count, bool)
    if episode is None:
        return np.arange(source.count) if times is None else np.argsort(times, kind="stable"), last
    ids = cells.ids(episode)
    if times is None:
        _, firsts, ids = np.unique(ids, return_index=True, return_inverse=True)
        ids = firsts[ids]
    order = np.lexsort((ids,) if times is None else (times, ids))
    ids = ids[order]
    last[:-1] = ids[1:] != ids[:-1]
    if times is not None and time is not None:
        times = times[order]
        for at in np.flatnonzero((times[1:] == times[:-1]) & ~last[:-1])[:1]:
            source.refuse(
                time,
                np.arange(source.count) == order[at + 1],
                f", as it is in row {source.row(order[at])}, and both have "
                f"{source.names[episode]!r} {source.text(episode, order[at])!r:.60}. Two steps of "
                "an episode cannot share a time. Drop one, or give a finer time.",
            )
    return order, last


def _terminated(cells: Cells, column: int, order: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The flags in `order`. A blank is false."""
    values = np.nan_to_num(cells.numbers(column, flags=True))
    cells.source.refuse(column, (values != 0) & (values != 1), ", which is not true or false.")
    early = values == 1
    early[order[last]] = False
    why = ", but its episode has later rows. Mark only the last, or give them another episode."
    cells.source.refuse(column, early, why)
    return np.asarray(values[order] == 1)


def _outcome(cells: Cells, column: int, role: str, acted: np.ndarray) -> np.ndarray:
    """The rewards or the probabilities."""
    values = cells.numbers(column, flags=role == "reward")
    why = f", but every step needs a {role}. Fill it in, or drop the row."
    cells.source.refuse(column, acted & np.isnan(values), why)
    if role == "probability":
        outside = (values <= 0) | (values > 1)
        cells.source.refuse(column, acted & outside, f", {tables.NO_PROBABILITY}")
    return values


@contextlib.contextmanager
def _progress(total: int, shown: bool) -> Iterator[Any]:
    """A bar that appears only once the load is slow, even in the middle of a long query."""
    done = threading.Event()
    layout = "reading the table: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(
        total=total,
        bar_format=layout,
        delay=_SLOW_SECONDS,
        miniters=0,
        leave=False,
        disable=not shown,
    ) as bar:

        def tick() -> None:
            while not done.wait(0.5):
                bar.update(0)

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield bar
        finally:
            done.set()
            ticker.join()


def read(
    table: Any,
    given: Mapping[str, Any],
    action_space: spaces.Space | None,
    categories: Any,
    decimal: str | None,
    time_format: str | None,
    verbose: bool,
) -> dict[str, Any]:
    """The fields of a `Dataset`. `given` has the caller's column names by role."""
    roles = {role: _names(role, x) for role, x in given.items()}
    _check_roles(roles, categories := _names("categories", categories))
    if decimal not in (None, ".", ","):
        raise SettingsError(f"decimal must be '.' or ',', not {decimal!r:.60}.")
    if time_format is not None and not (roles["time"] and isinstance(time_format, str)):
        raise SettingsError("time_format must be a text such as '%d/%m/%Y', and needs time.")
    overrides = _action_spaces(action_space, roles["action"])
    names = list(dict.fromkeys(name for names in roles.values() for name in names))
    coded = [category_key(x) in map(category_key, categories) for x in names]
    at = {role: names.index(x[0]) for role, x in roles.items() if x}

    with _progress(2 * len(names), verbose) as bar, sources.opened(table, names) as source:
        bar.update(len(names))
        cells = Cells(source, decimal)
        times = cells.times(at["time"], time_format) if "time" in at else None
        order, last = _episodes(cells, at.get("episode"), at.get("time"), times)
        ended = _terminated(cells, at["terminated"], order, last) if "terminated" in at else last
        # A last row that is not marked is no step. It only shows where the one before led.
        steps = ended | ~last
        if not steps.any():
            raise DataError(
                f"No row is a step: column {roles['terminated'][0]!r} marks none, and none has a "
                "later row in its episode. Give episode, or leave out terminated."
            )
        order = order.astype(np.min_scalar_type(source.count))
        rows = order[steps]
        # The end of an episode leads to no other row, so it observes its own again.
        next_rows = None if last.all() else np.where(last, order, np.roll(order, -1))[steps]
        found: dict[str, Any] = {
            "terminated": ended[steps],
            "truncated": (~last & ~np.roll(steps, -1))[steps],
            "times": None if times is None else times[rows],
        }
        del order, times
        source.shrink()
        acted = np.zeros(source.count, bool)
        acted[rows] = True
        bar.update(sum(role in at for role in ("time", "episode", "terminated")))

        actions, parts, labelled = {}, {}, []
        for name, override in zip(roles["action"], overrides, strict=True):
            index = names.index(name)
            column, parts[name], values = _action(cells, index, coded[index], override, acted)
            actions[name] = values[rows]
            del values
            labelled.append(column)
            bar.update()

        before, observed = {}, []
        for index, name in enumerate(roles["observation"]):
            kind, before[name] = _observed(cells, index, coded[index])
            observed.append(kind)
            bar.update()

        for role, field in (("reward", "rewards"), ("probability", "probabilities")):
            if role in at:
                found[field] = _outcome(cells, at[role], role, acted)[rows]
                bar.update()

    # DuckDB's memory is free by now.
    after = {}
    for name, values in before.items():
        before[name] = values[rows]
        after[name] = before[name] if next_rows is None else values[next_rows]
    schema, several = Schema(tuple(observed), tuple(labelled)), len(actions) > 1
    return found | {
        "observations": before,
        "next_observations": after,
        "actions": actions if several else actions[roles["action"][0]],
        "observation_space": schema.observation_space,
        "action_space": spaces.Dict(parts) if several else parts[roles["action"][0]],
        "schema": schema,
        "roles": {
            role: names[x] for role, x in at.items() if role not in ("observation", "action")
        },
    }
