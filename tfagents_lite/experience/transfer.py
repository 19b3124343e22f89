"""Moving steps into a buffer and out of it: for checkpoints, other layouts and datasets."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfagents_lite.experience.base import Rollout
from tfagents_lite.experience.buffer import Buffer, Layout
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.experience.placing import written_on_host
from tfagents_lite.experience.transitions import Transitions, arguments_of, without_private
from tfagents_lite.policy import Actor, Policy
from tfagents_lite.spaces.task import ColumnShapes
from tfagents_lite.state import LazyArray, StateDict, StateMismatchError, Stored

# When `num_envs` changes, steps move in runs of this length. Each cut shortens n-step returns.
_STEPS_IN_A_ROW = 256


def _leading(variable: tf.Variable, count: int) -> LazyArray:
    count = min(count, variable.shape[0])

    def read(size: int) -> Iterator[np.ndarray]:
        for start in range(0, count, size):
            # A slice would copy the whole variable first.
            with tf.device(variable.device):
                block = tf.gather(variable, np.arange(start, min(start + size, count)))
            yield block.numpy()

    return LazyArray((count, *variable.shape[1:]), np.dtype(variable.dtype.as_numpy_dtype), read)


def buffer_state(replay: Buffer) -> StateDict:
    """The replay's variables, without the rows that have never been written."""
    state: StateDict = dict(replay.variables)
    for name, variable in replay.variables.items():
        if name.startswith("table/"):
            state[name] = _leading(variable, int(state["span"].numpy()[1]) * replay.layout.num_envs)
        elif name.startswith("frames/"):
            frames = int(state["newest"].numpy().max()) + 1
            state[name] = _leading(variable, frames * replay.layout.num_envs)
        elif name.startswith(("position", "priority/")):
            state[name] = _leading(variable, variable.shape[0])
    return state


def _copy(rows: LazyArray, variable: tf.Variable, source: np.ndarray | None = None) -> None:
    """Fill row `i` of `variable` from row `source[i]`, or without a `source` from row `i`."""
    too_long = source is None and rows.shape[0] > variable.shape[0]
    if too_long or rows.shape[1:] != tuple(variable.shape[1:]):
        raise StateMismatchError(
            f"its replay has an array of shape {rows.shape}, not {variable.shape}"
        )
    source = np.arange(rows.shape[0]) if source is None else source
    for start, block in rows.blocks():
        places = np.flatnonzero((source >= start) & (source < start + len(block)))
        variable.scatter_nd_update(places[:, None], block[source[places] - start])


def empty_buffer(replay: Buffer) -> None:
    """Make it as new, a block at a time, since a second one might not fit in memory."""
    with written_on_host(replay) as staged:
        for name, written in buffer_state(staged).items():
            if isinstance(written, LazyArray):
                for start, block in written.blocks():
                    places = np.arange(start, start + len(block))[:, None]
                    staged.variables[name].scatter_nd_update(places, np.zeros_like(block))
        staged.reset_counters()


def _redistribute(count: int, old: int, layout: Layout) -> np.ndarray:
    """For each new `[row, env]`, which of `count` steps in rows of `old` envs it holds.

    Old steps stay in early rows, so that they leave first. The oldest are dropped if there
    is no room, or repeated to fill a row.
    """
    new = layout.num_envs
    kept = np.arange(max(0, count - layout.rows * new), count)
    kept = np.concatenate([np.resize(kept, -len(kept) % new), kept])
    size = -(-_STEPS_IN_A_ROW * max(old, new) // new) * new
    blocks = np.split(kept, np.arange(len(kept) - size, 0, -size)[::-1])
    return np.concatenate(
        [x[np.argsort(x % old, kind="stable")].reshape(new, -1).T for x in blocks]
    )


def _convert(replay: Buffer, stored: Stored, old: Layout) -> np.ndarray:
    """Move the steps into another layout. Returns the slot that each one had."""
    layout, variables = replay.layout, replay.variables
    oldest, end = stored["span"]
    steps = _redistribute(int(end - oldest) * old.num_envs, old.num_envs, layout)
    slots = (steps + oldest * old.num_envs) % (old.rows * old.num_envs)
    column = layout.column("first")
    table = stored.entry("table/float32")
    first = np.concatenate([block[:, column] > 0 for _, block in table.blocks()])[slots]
    first[1:] |= steps[1:] != steps[:-1] + old.num_envs
    if layout.shared:
        # Each break takes a whole stack of frames, so the oldest rows may find no room.
        needed = np.cumsum((1 + layout.stack * first)[::-1], axis=0).max(axis=1)
        rows = np.searchsorted(needed + layout.stack, layout.frames, "right")
        slots, first = slots[-rows:], first[-rows:]
    first[0] = True
    for name in layout.tables:
        _copy(stored.entry(f"table/{name}"), variables[f"table/{name}"], slots.ravel())
    starts = np.flatnonzero(first)
    places = np.stack([starts, np.full_like(starts, column)], axis=1)
    variables["table/float32"].scatter_nd_update(places, np.ones(len(starts), np.float32))
    variables["span"].assign([0, len(slots)])
    if layout.shared:
        _convert_frames(replay, stored, old, slots, first)
    return slots.ravel()


def _convert_frames(
    replay: Buffer, stored: Stored, old: Layout, slots: np.ndarray, first: np.ndarray
) -> None:
    layout, variables = replay.layout, replay.variables
    was, now = stored["position"][slots], np.cumsum(1 + layout.stack * first, axis=0) - 1
    source = np.full((layout.frames, layout.num_envs), -1)
    for back in range(layout.stack + 1):
        frame = (was - back) % old.frames * old.num_envs + slots % old.num_envs
        source[now - back, np.arange(layout.num_envs)] = frame
    for name in (f"frames/{field.name}" for field in layout.shared):
        _copy(stored.entry(name), variables[name], source.ravel())
    variables["position"].scatter_nd_update(np.arange(now.size)[:, None], now.ravel())
    variables["newest"].assign(now[-1])


def restore_buffer(replay: Buffer, stored: Stored, old: Layout) -> np.ndarray | None:
    """Fill a new replay from the state of one whose layout was `old`, unless it is that one.

    If the steps had to be moved, returns the slot that each one had.
    """
    if not stored or stored.entry("span") is replay.variables["span"] or not stored["span"][1]:
        return None
    with written_on_host(replay) as staged:
        return _fill(staged, stored, old)


def _fill(replay: Buffer, stored: Stored, old: Layout) -> np.ndarray | None:
    if old.key == replay.layout.key:
        for name, variable in replay.variables.items():
            if name.startswith(("table/", "frames/")):
                _copy(stored.entry(name), variable)
            else:
                stored.assign({name: variable})
        return None
    slots, exponent = _convert(replay, stored, old), replay.layout.priority_exponent
    if replay.tree is not None and exponent is not None:
        # Without stored errors to go by, all steps start equal.
        priority, top = np.ones(len(slots), np.float32), np.float32(1)
        if old.priority_exponent:
            power = exponent / old.priority_exponent
            priority = stored["priority/0"].ravel()[slots] ** power
            top = stored["top_priority"] ** power
        replay.tree.set(tf.range(len(slots)), priority)
        replay.variables["top_priority"].assign(top)
    return slots


def log_layout(actor: Actor, capacity: int, columns: ColumnShapes | None = None) -> Layout:
    """One env wide, and without priorities."""
    sizes = {"replay_capacity": capacity, "num_envs": 1, "rollout_length": 1, "prioritized": False}
    memory = actor.policy.memory
    return Layout(
        actor.policy.task, actor.action_spec, sizes, memory.size if memory else 0, columns
    )


def log_capacity(steps: Transitions, rows: np.ndarray) -> int:
    """A capacity that also holds the stack of frames which each run of steps starts from."""
    shares_frames = any(map(Layout.is_shared, steps.task.inputs))
    runs = int(np.count_nonzero(_first(steps, rows[:, None])))
    return len(rows) + shares_frames * (runs + 2) * steps.task.frame_stack


def _first(steps: Transitions, rows: np.ndarray) -> np.ndarray:
    return np.asarray(steps.first[rows] | (np.diff(rows, axis=0, prepend=-2) != 1))


def _rollout(
    steps: Transitions, policy: Policy, rows: np.ndarray, first: np.ndarray, columns: ColumnShapes
) -> Rollout:
    flat, dataset = rows.ravel(), steps.dataset

    def held(rows: np.ndarray) -> np.ndarray:
        return policy.head.from_encoded(steps.actions(rows))

    extras = {name: np.zeros((len(flat), *shape), np.float32) for name, shape in columns.items()}
    extras |= {
        name: dataset.extras[name][flat].reshape(-1, *shape).astype(np.float32)
        for name, shape in without_private(columns).items()
    }
    if policy.memory:
        # A log has no states of the core, so each sequence's burn-in starts from zero.
        last = np.maximum(flat - 1, 0)
        state = policy.state_after(
            tf.constant(held(last)), tf.cast(dataset.rewards[last], "float32")
        )
        extras["state"] = state.numpy() * ~steps.first[flat, None]
    reward, terminated, first = (
        x.astype(np.float32)
        for x in (dataset.rewards[flat], dataset.terminated[flat], first.ravel())
    )
    before, after = steps.fields(flat), steps.fields(flat, outcome=True)
    rollout: Rollout = tf.nest.map_structure(
        lambda x: tf.constant(x.reshape(*rows.shape, *x.shape[1:])),
        Rollout(before, held(flat), reward, terminated, after, first, extras),
    )
    return rollout


def logged_rollouts(
    steps: Transitions,
    policy: Policy,
    rows: np.ndarray,
    envs: int = 1,
    longest: int = 2**30,
    columns: ColumnShapes | None = None,
) -> Iterator[Rollout]:
    """`rows` dealt to `envs` columns. The first few are repeated, if the last column needs it."""
    dealt = np.resize(rows, (envs, -(-len(rows) // envs))).T
    first = _first(steps, dealt)
    length = max(1, min(longest, len(next(steps.blocks(rows))) // envs))
    for at in range(0, len(dealt), length):
        yield _rollout(
            steps, policy, dealt[at : at + length], first[at : at + length], columns or {}
        )


def add_logged(buffer: Buffer, steps: Transitions, policy: Policy, rows: np.ndarray) -> None:
    layout = buffer.layout
    # One write must not go round the ring of frames, even if each step starts an episode.
    longest = layout.frames // (2 * layout.stack + 2) if layout.shared else layout.rows
    with written_on_host(buffer) as staged:
        for rollout in logged_rollouts(
            steps, policy, rows, layout.num_envs, longest, layout.columns
        ):
            staged.add(rollout)


def buffer_as_dataset(buffer: Buffer, policy: Policy) -> Dataset:
    """One env's steps after another's. A break that was no termination counts as a truncation."""
    oldest, end = (int(x) for x in buffer.span())
    envs = buffer.layout.num_envs
    with tf.device(buffer.variables["span"].device):
        rows = tf.tile(tf.range(oldest, end, dtype=tf.int64), [envs])
        found = buffer.steps(rows, tf.repeat(tf.range(envs), end - oldest))
    sent = policy.head.to_env(found.action).numpy()
    found = tf.nest.map_structure(lambda x: x.numpy(), found)
    cut = np.roll((found.first > 0) | (rows.numpy() == oldest), -1)
    return Dataset.from_arrays(
        rewards=found.reward,
        terminated=found.terminated,
        truncated=cut & (found.terminated == 0),
        extras={name: found.extras[name] for name in without_private(buffer.layout.columns)},
        **arguments_of(policy.task, found.observation, sent, found.next_observation),
    )
