"""A task's observations and actions as named arrays, and the state of a policy with memory."""

import contextlib
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from tfagents_lite.errors import SpaceError, UsageError
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.description import (
    KeyPath,
    describe,
    format_errors,
    identifiers,
    rebuild,
    space_leaves,
)
from tfagents_lite.spaces.fields import (
    AGENT,
    MASK,
    AgentField,
    Field,
    MaskField,
    RoundingWatch,
    names_as_text,
    table_in_order,
)
from tfagents_lite.spaces.rows import Rows
from tfagents_lite.spaces.schema import Schema

Arrays = dict[str, np.ndarray]

# The shape of one step's value in each named column.
ColumnShapes = Mapping[str, tuple[int, ...]]
# Limits on a stored task. `Actions` keeps several wide arrays per element of its space.
_MAX_ACTION_BYTES = 2**23
_MAX_FRAMES = 2**16
_MAX_STACKED_VALUES = 2**27
# The key of the memory's state among the fields. Their own names have no capitals.
STATE = "STATE"
NEXT_STATE = "next_state"
_PLAUSIBLE_WIDTH = 1e6


def _advice_on_keys(space: spaces.Space) -> str:
    usable = []
    for key, part in space.items() if isinstance(space, spaces.Dict) else ():
        with contextlib.suppress(SpaceError):
            usable += [key] if list(space_leaves(part, "observation")) and key != MASK else []
    if not usable:
        return ""
    return (
        f" To leave it out, give observation_keys={usable}, or on the command line "
        f"--set {shlex.quote('observation_keys=' + ','.join(map(str, usable)))}"
    )


def tensor_names(paths: list[KeyPath], *reserved: str) -> list[str]:
    """What an export calls the leaves of an observation."""
    return identifiers(paths, ("self", MASK, "member_", "weight_", *reserved))


def _unmasked(space: spaces.Space) -> spaces.Space:
    if not isinstance(space, spaces.Dict):
        return space
    return spaces.Dict([(key, part) for key, part in space.items() if key != MASK])


def _stacked(space: spaces.Space, stack: int, top: bool = True) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            {
                key: part if top and key == MASK else _stacked(part, stack, False)
                for key, part in space.items()
            }
        )
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_stacked(part, stack, False) for part in space])
    return batch_space(space, stack)


class Group(NamedTuple):
    """The agents of a PettingZoo env that one policy plays."""

    agents: tuple[str, ...]
    competitive: bool = False
    state_size: int = 0
    """The size of the env's `state()`, if a critic reads it."""

    @classmethod
    def rebuild(cls, description: Mapping[str, Any]) -> "Group":
        agents, competitive, size = (description[name] for name in cls._fields)
        if not (type(agents) is list and agents and all(type(x) is str for x in agents)):
            raise ValueError(f"agents is {agents!r:.40}")
        if type(size) is not int or not 0 <= size <= _MAX_STACKED_VALUES:
            raise ValueError(f"state_size is {size!r:.40}")
        return cls(tuple(agents), competitive is True, size)


class Task:
    """The spaces that an agent works in.

    An observation travels as a flat dict with one array per field, the mask included. A policy
    that plays a `group` of several agents also gets the field `agent_id`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        masked: bool = False,
        frame_stack: int = 1,
        wide: Collection[str] = (),
        group: Group | None = None,
    ) -> None:
        self.env_space, self.frame_stack, self.group = observation_space, frame_stack, group
        self.agent = AgentField(group.agents) if group and group.agents[1:] else None
        self.actions = Actions(action_space)
        keyed = isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces
        try:
            found = list(space_leaves(_unmasked(observation_space), "observation"))
        except SpaceError as error:
            raise SpaceError(f"{error}{_advice_on_keys(observation_space)}") from None
        if not found:
            raise SpaceError(f"The observation space {observation_space} has nothing to observe.")
        names = tensor_names([path for path, _ in found], *[AGENT] * bool(self.agent))
        self.inputs = [
            Field(name, *leaf, frame_stack, name in wide)
            for name, leaf in zip(names, found, strict=True)
        ]
        self.wide = [field.name for field in self.inputs if field.dtype == np.float64]
        self.masked = masked or keyed
        if self.masked and not self.actions.discrete_part:
            raise SpaceError(f"Action masks need discrete actions, not {action_space}.")
        # Also kept for an unmasked task, since `act` accepts a mask regardless.
        self.mask = MaskField(self.actions, keyed) if self.actions.discrete_part else None
        self.fields: list[Field] = [
            *self.inputs,
            *([self.mask] if self.mask and self.masked else []),
            *([self.agent] if self.agent else []),
        ]
        self.column_names: dict[str, list[str]] = {}
        """The columns of each table that was learnt from, by the label of its space."""
        self.schema: Schema | None = None
        """With one, callers give raw rows of a table and get its labels."""
        self._rows: Rows | None = None

    @property
    def rows(self) -> Rows | None:
        """What converts raw rows and labels, if there is a schema."""
        if self.schema is not (self._rows and self._rows.schema):
            self._rows = Rows(self.schema, self.inputs, self.actions) if self.schema else None
        return self._rows

    @property
    def competitive(self) -> bool:
        return self.group is not None and self.group.competitive

    def identify(self, agent_id: Any, rows: int) -> Arrays:
        """The field `agent_id`, if there is one, from a caller's name or one for each row."""
        agents = self.group.agents if self.group else ()
        if agent_id is None and self.agent is None:
            return {}
        if not agents:
            raise UsageError("This policy is not of a PettingZoo env, so it takes no agent_id.")
        each = isinstance(agent_id, list | np.ndarray) or hasattr(agent_id, "to_numpy")
        names = list(map(str, agent_id)) if each else [str(agent_id)] * rows
        if agent_id is None or not set(names) <= set(agents):
            wrong = "None" if agent_id is None else repr(min(set(names) - set(agents)))
            raise UsageError(
                f"agent_id must say whose observation this is: one of {', '.join(agents):.200}; "
                f"not {wrong:.60}."
            )
        if len(names) != rows:
            raise SpaceError(f"There are {len(names)} agent_ids for {rows} observations.")
        return {AGENT: np.array(list(map(agents.index, names)), np.float32)} if self.agent else {}

    def member(self, row: np.ndarray) -> Any:
        """One row of a policy's `action` for a caller: a label, or a member of the space."""
        return self.rows.label_of(row) if self.rows else self.actions.member(row)

    @property
    def observation_space(self) -> spaces.Space:
        """What the policy takes: the env's space, with frames stacked on a new first axis."""
        return (
            self.env_space if self.frame_stack == 1 else _stacked(self.env_space, self.frame_stack)
        )

    def widened(self, names: Collection[str]) -> "Task":
        """The same task, with just the fields `names` held in float64."""
        task = Task(
            self.env_space, self.actions.space, self.masked, self.frame_stack, names, self.group
        )
        task.column_names, task.schema = self.column_names, self.schema
        if task.actions.nesting and self.actions.nesting:
            task.actions.nesting.sorted_masks = self.actions.nesting.sorted_masks
        return task

    def unrounded(self) -> "Task":
        """The task with wide Boxes kept in float64, and float32 Boxes checked for lost digits."""
        dtypes = {field.name: np.dtype(field.space.dtype) for field in self.inputs if field.plain}
        task = self.widened([name for name, x in dtypes.items() if not np.can_cast(x, np.float32)])
        for field in task.inputs:
            if field.plain and field.dtype == np.float32:
                field.watch = RoundingWatch(field.frame_shape, field.label)
        return task

    def describe(self) -> dict[str, Any]:
        nesting, group = self.actions.nesting, self.group
        return {
            "observation_space": describe(self.env_space),
            "action_space": describe(self.actions.space, ordered=True),
            "masked": self.masked,
            "frame_stack": self.frame_stack,
            **({"sorted_masks": nesting.sorted_masks} if nesting else {}),
            **({"float64": self.wide} if self.wide else {}),
            **({"columns": dict(self.column_names)} if self.column_names else {}),
            **({"schema": self.schema.describe()} if self.schema else {}),
            **({"group": group._asdict() | {"agents": list(group.agents)}} if group else {}),
        }

    @classmethod
    def rebuild(cls, description: Mapping[str, Any]) -> "Task":
        """The task that `describe` was called on. Raises `FormatError` if it cannot be."""
        with format_errors():
            masked, stack = description["masked"], description["frame_stack"]
            if masked not in (False, True):
                raise ValueError(f"masked is {masked!r:.40}, not true or false")
            if type(stack) is not int or not 1 <= stack <= _MAX_FRAMES:
                raise ValueError(f"frame_stack is {stack!r:.40}")
            actions = rebuild(description["action_space"], _MAX_ACTION_BYTES)
            observations = rebuild(description["observation_space"])
            wide = list(description.get("float64", ()))
            group = Group.rebuild(description["group"]) if "group" in description else None
            task = cls(observations, actions, masked, stack, wide, group)
            if task.actions.nesting:
                task.actions.nesting.sorted_masks = description["sorted_masks"] is not False
            widths = (
                f.categories[1].sum() * stack if f.categories else f.size for f in task.inputs
            )
            if sum(widths) > _MAX_STACKED_VALUES:
                raise ValueError(f"a frame_stack of {stack} is too large for these observations")
            for name, columns in dict(description.get("columns", {})).items():
                task.column_names[name] = names_as_text(columns)
            if "schema" in description:
                task.schema = Schema.rebuild(description["schema"])
                task.rows  # noqa: B018 - fails now if it does not fit the spaces
        return task

    def difference(self, other: "Task") -> str | None:
        """Say why a policy for this task cannot act in `other`, if it cannot."""

        def layout(task: Task) -> list[Any]:
            # A Box's bounds are left out, since the policy never reads them.
            return [
                (f.path, f.shape, f.pixels, f.categories and describe(f.space)) for f in task.inputs
            ]

        if layout(self) != layout(other):
            return f"its observation space is {other.env_space}, not {self.env_space}"
        if describe(self.actions.space) != describe(other.actions.space):
            return f"its action space is {other.actions.space}, not {self.actions.space}"
        if self.masked != other.masked:
            return "it gives no action mask" if self.masked else "it gives an action mask"
        if self.agent and not other.agent:
            return f"it does not have the agents {', '.join(self.agent.names):.200}"
        return None

    def nest(self, value_of: Callable[[Field], Any]) -> Any:
        """One value per input, nested as the observation space is, less the mask."""
        by_path = {field.path: field for field in self.inputs}

        def build(space: spaces.Space, path: KeyPath) -> Any:
            if isinstance(space, spaces.Dict):
                keys = [key for key in space.spaces if (*path, key) != (MASK,)]
                return {str(key): build(space[key], (*path, key)) for key in keys}
            if isinstance(space, spaces.Tuple):
                return tuple(build(part, (*path, i)) for i, part in enumerate(space.spaces))
            return value_of(by_path[path])

        return build(self.env_space, ())

    def zeros(self, count: int) -> Arrays:
        """A valid batch: the first category of each field, and every action legal."""
        batch = {}
        for field in self.fields:
            fill = 1 if field is self.mask else field.categories[0] if field.categories else 0
            batch[field.name] = np.full((count, *field.shape), fill, field.dtype)
        return batch

    def fault(self, batch: Arrays, terminal: np.ndarray | None = None) -> tuple[int, str] | None:
        """The first bad row and what is wrong with it. A terminal state needs no legal action."""
        for field in [*self.inputs, self.mask] if MASK in batch else self.inputs:
            assert field is not None
            values = batch[field.name]
            valid = field.valid(values)
            # This runs at every step, and counting is several times quicker than `all`.
            if valid is not None and np.count_nonzero(valid) < valid.size:
                row, *place = np.argwhere(~valid)[0].tolist()
                problem = f"not in {field.space}" if field.categories else "not a finite float32"
                value = values[(row, *place)]
                return row, f"{field.label}{place or ''} is {value:g}, which is {problem}"
        if self.mask is not None and MASK in batch:
            empty = self.mask.empty_rows(batch[MASK])
            if terminal is not None:
                empty &= terminal == 0
            if empty.any():
                row = int(empty.argmax())
                return row, f"{MASK} allows no action in a state that is not terminal"
        return None

    def read(self, observation: Any, mask: Any, batched: bool, terminal: bool = False) -> Arrays:
        """Check a caller's raw observation, or a batch of them, and return it as a batch."""
        lead = (-1,) if batched else ()
        rows = batched and isinstance(observation, list) and bool(self.inputs[0].path)

        def find(field: Field) -> Any:
            return [field.find(row) for row in observation] if rows else field.find(observation)

        def convert(field: Field, value: Any) -> np.ndarray:
            parts = value if batched and isinstance(value, list) else [value]
            if any(isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x) for x in parts):
                raise SpaceError(f"{field.label} has masked values")
            if names := self.column_names.get(field.label):
                value = table_in_order(value, names, batched)
            return field.convert(value, lead + field.shape)

        try:
            if self.rows:
                encoded = self.rows.encode(self.rows.read(observation, batched))
                found = {name: x if batched else x[0] for name, x in encoded.items()}
                batch = {f.name: convert(f, found[f.name]) for f in self.inputs}
            else:
                batch = {f.name: convert(f, find(f)) for f in self.inputs}
            if mask is None and self.mask is not None and self.masked:
                if not (self.mask.in_observation or terminal):
                    raise SpaceError("this task has action masks, so pass action_mask")
                legal = self.actions.given_mask(np.ones(self.mask.shape))
                mask = find(self.mask) if self.mask.in_observation else legal
            if mask is not None:
                if self.mask is None:
                    raise SpaceError("continuous actions cannot be masked")
                batch[MASK] = convert(self.mask, mask)
        except SpaceError as error:
            hint = f" (frame_stack is {self.frame_stack})" if self.frame_stack > 1 else ""
            raise SpaceError(f"Cannot use this observation: {error}{hint}.") from None
        if not batched:
            batch = {name: values[None] for name, values in batch.items()}
        sizes = {name: len(values) for name, values in batch.items()}
        if len(set(sizes.values())) > 1:
            raise SpaceError(f"The parts of this batch differ in length: {sizes}.")
        fault = self.fault(batch, np.array(terminal))
        if fault:
            which = f"row {fault[0]} of this batch" if batched else "this observation"
            raise SpaceError(f"Cannot use {which}: {fault[1]}.")
        return batch


class Memory(NamedTuple):
    """One float32 vector per env, all zeros at an episode's start.

    With `takes_reward` its last entry holds the last reward. A policy leaves that entry at zero.
    """

    size: int
    takes_reward: bool

    def zeros(self, count: int) -> np.ndarray:
        return np.zeros((count, self.size), np.float32)

    def carried(self, next_state: Any, reward: Any, ended: Any) -> Any:
        """The state for the next step, once this one's outcome is known. It takes tensors too."""
        if self.takes_reward:
            last = np.eye(1, self.size, self.size - 1, np.float32)
            next_state = next_state + reward[:, None] * last
        return next_state * (1.0 - ended[:, None])


def _checked(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            values = np.array(given, np.float32)
    except (TypeError, ValueError):
        raise SpaceError(f"{name} is {given!r:.60}, not an array of numbers.") from None
    if values.shape != shape:
        raise SpaceError(f"{name} has shape {values.shape}, not {shape}.")
    if not np.isfinite(values).all():
        raise SpaceError(f"{name} is not finite.")
    return values


def read_state(memory: Memory | None, state: Any, reward: Any, rows: int) -> Arrays:
    """Check a caller's batch of states and last rewards, and return the field that holds them."""
    if reward is not None and not (memory and memory.takes_reward):
        raise UsageError("This policy takes no reward, as its memory_inputs had none.")
    if memory is None:
        if state is not None:
            raise UsageError("This policy has no memory, so it takes no state.")
        return {}
    if state is None:
        raise UsageError(
            f"This policy has memory, so pass state, of shape (batch, {memory.size}): zeros at an "
            "episode's start, and then the last next_state. Or use player(), which holds it."
        )
    values = _checked("state", state, (rows, memory.size))
    if memory.takes_reward:
        if reward is None:
            raise UsageError("This policy takes the last reward. Pass reward; 0 at a first step.")
        values[:, -1] = _checked("reward", reward, (rows,))
    return {STATE: values}


class MemoryStates:
    """Holds the state of several envs for code that acts from Python. Without memory, none."""

    def __init__(self, memory: Memory | None, count: int) -> None:
        self._memory = memory
        self._next = memory.zeros(count) if memory else None

    def field(self, reward: np.ndarray, first: np.ndarray) -> Arrays:
        """The state to act from, given each env's last reward and whether its episode is new."""
        return {STATE: self._memory.carried(self._next, reward, first)} if self._memory else {}

    def keep(self, results: Arrays) -> Arrays:
        """Take the next state from a policy's results, and return them."""
        self._next = results.get(NEXT_STATE)
        return results


def _example_values(field: Field, unit: np.ndarray) -> np.ndarray:
    if field.categories is not None:
        return np.asarray(field.categories[0] + np.floor(unit * field.categories[1]))
    assert isinstance(field.space, spaces.Box)
    low, high = (bound.astype(np.float64) for bound in (field.space.low, field.space.high))
    wide = ~(high / 2 - low / 2 < _PLAUSIBLE_WIDTH)
    near = np.clip(0.0, low, high)
    low = np.where(wide, np.maximum(low, near - 2), low)
    high = np.where(wide, np.minimum(high, near + 2), high)
    values = low + unit * (high - low)
    return np.asarray(values if field.space.dtype.kind == "f" else np.round(values))


def examples(task: Task, count: int, memory: Memory | None = None) -> Arrays:
    """A batch of valid observations. It must never change: checkpoints hold outputs for it."""
    generator = np.random.RandomState(0)
    batch = {
        f.name: _example_values(f, generator.random_sample((count, *f.shape))).astype(f.dtype)
        for f in task.fields
    }
    if task.mask is not None and task.masked:
        chosen = task.mask.offsets + generator.randint(
            task.mask.counts, size=(count, len(task.mask.counts))
        )
        np.put_along_axis(batch[task.mask.name], chosen, 1, axis=1)
    if memory:
        batch[STATE] = generator.uniform(-0.5, 0.5, (count, memory.size)).astype(np.float32)
        batch[STATE][0] = 0
    return batch


def random_actions(task: Task, fields: Arrays, random: np.random.Generator) -> np.ndarray:
    """A legal action for each row, as a policy would send it."""
    count, actions, parts = len(next(iter(fields.values()))), task.actions, []
    if actions.integer_box and isinstance(box := actions.space, spaces.Box):
        # Floats skip whole numbers beyond 2**53.
        dtype = np.uint64 if box.dtype == np.uint64 else np.int64
        return random.integers(box.low, box.high, (count, *box.shape), dtype, endpoint=True)
    if choices := actions.discrete_part:
        scores = (1 + random.random((count, choices.mask_size))) * fields.get(MASK, 1)
        each = np.split(scores, np.cumsum(choices.counts)[:-1], axis=1)
        parts.append(np.stack([x.argmax(axis=1) for x in each], axis=1) + choices.starts)
    if levels := actions.continuous_part:
        size = (count, levels.size)
        spread = np.where(levels.bounded, random.uniform(-1, 1, size), random.normal(size=size))
        parts.append(np.clip(levels.center + levels.radius * spread, levels.low, levels.high))
    return np.concatenate(parts, axis=1).reshape(count, *actions.shape).astype(actions.export_dtype)
