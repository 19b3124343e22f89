"""What an export takes and gives, and the files in `assets.extra` that describe it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.checkpoints import upgrade
from tfagents_lite.checkpoints.plain import from_json
from tfagents_lite.checkpoints.settings import decode_settings
from tfagents_lite.envs.wrappers import EnvRecipe, read_wrappers
from tfagents_lite.errors import FormatError
from tfagents_lite.spaces.actions import Actions, Part, export_dtype
from tfagents_lite.spaces.fields import AGENT, MASK, MaskField
from tfagents_lite.spaces.rows import TEXT
from tfagents_lite.spaces.schema import Categories
from tfagents_lite.spaces.task import NEXT_STATE, STATE, Arrays, Memory, Task

# The dtype of each tensor, and its shape without the batch axis.
Specs = dict[str, tuple[np.dtype, tuple[int, ...]]]
EXTRAS = "assets.extra"
# Format 2 adds a table's schema and a game's agents. A card with neither is written as format 1.
CARD_VERSION = 2
TRAINED_ROWS = "trained_rows.npy"
# The signature by which an export tells its columns or agents, since a server hands out no card.
SPACES = "spaces"
# The signature for the best action, where `serving_default` samples.
LIKELIEST = "likeliest"
_LARGEST_STATE = 2**24
_CARD_TYPES: dict[str, Any] = {
    "agent": str,
    "env": str | None,
    "env_maker": str | None,
    "seed": int,
    "steps": int,
    "settings": dict,
    "score": dict | None,
    "versions": dict,
    "signatures": list,
    "inputs": dict,
    "spaces": dict,
}


def input_name(name: str, has_memory: bool) -> str:
    """An observation's key `state` or `reward` is renamed if memory needs that input."""
    return f"observation__{name}" if has_memory and name in ("state", "reward") else name


def memory_inputs(memory: Memory | None, fields: Arrays) -> Arrays:
    """The inputs `state` and `reward`, from a policy's fields."""
    if memory is None:
        return {}
    return {"state": fields[STATE]} | (
        {"reward": fields[STATE][:, -1]} if memory.takes_reward else {}
    )


def mask_name(output: str) -> str:
    """The input that masks one part of an action, from the name of that part's output."""
    return f"{MASK}__{output.removeprefix('action_')}"


def _mask_of(part: Part) -> MaskField:
    field = MaskField(Actions(part.space), in_observation=False)
    field.name, field.path = mask_name(part.name), (MASK, *part.path)
    return field


class ExportSpec:
    def __init__(self, task: Task, memory: Memory | None) -> None:
        self.task, self.memory, actions = task, memory, task.actions
        self.mask_parts: list[MaskField] = []
        """The inputs that take the mask's place, where the order of a flat one would be unclear."""
        if task.masked and actions.nesting and not actions.nesting.takes_flat_masks:
            self.mask_parts = list(map(_mask_of, actions.nesting.discrete_leaves))
        fields = [*task.inputs, *self.mask_parts] if self.mask_parts else task.fields
        fields = [field for field in fields if field is not task.agent]
        self.fields = {input_name(f.name, memory is not None): f for f in fields}
        self.inputs: Specs = {name: (f.export_dtype, f.shape) for name, f in self.fields.items()}
        self.outputs: Specs = {"action": (actions.export_dtype, actions.shape)}
        """The outputs that every signature has."""
        if actions.nesting:
            self.outputs = {x.name: (x.export_dtype, x.space.shape) for x in actions.nesting.parts}
        self.rows = task.rows
        columns = self.rows.columns if self.rows else {}
        self.columns = {k: columns[f.name] for k, f in self.fields.items() if f.name in columns}
        """The inputs that take a table's raw values."""
        for name, column in self.columns.items():
            self.inputs[name] = (
                TEXT if isinstance(column, Categories) else self.inputs[name][0],
                (),
            )
        if self.rows:
            self.outputs = {
                x.name: (export_dtype(x.space.dtype) if x.labels is None else x.labels.dtype, ())
                for x in self.rows.outputs
            }
        if task.agent:
            self.inputs[AGENT] = (TEXT, ())
        if memory:
            for name, x in memory_inputs(memory, {STATE: memory.zeros(1)}).items():
                self.inputs[name] = (x.dtype, x.shape[1:])
            self.outputs[NEXT_STATE] = self.inputs["state"]

    @property
    def tells_spaces(self) -> bool:
        """Whether a client needs more than the inputs' names and shapes."""
        return bool(self.rows or self.task.group)

    def describe(self) -> dict[str, Any]:
        """What `spec_in` reads."""
        memory = {"memory": self.memory._asdict()} if self.memory else {}
        return memory | {"spaces": self.task.describe()}

    def send_observation(self, fields: Arrays, raw: Arrays | None = None) -> Arrays:
        """A table's `raw` columns are sent if they are given, and else made from the fields."""
        if self.rows:
            fields = fields | (raw or self.rows.decode(fields))
        if self.mask_parts and (nesting := self.task.actions.nesting):
            names = [field.name for field in self.mask_parts]
            fields = fields | dict(zip(names, nesting.split_mask(fields[MASK]), strict=True))
        return {
            name: fields[f.name].astype(self.inputs[name][0]) for name, f in self.fields.items()
        }

    def send(self, fields: Arrays, raw: Arrays | None = None) -> Arrays:
        """The export's inputs, from the policy's fields."""
        return self.send_observation(fields, raw) | self.send_context(fields)

    def send_context(self, fields: Arrays) -> Arrays:
        """The inputs that do not come from the observation: the memory's, and `agent_id`."""
        inputs = memory_inputs(self.memory, fields)
        if (agent := self.task.agent) is not None:
            inputs[AGENT] = np.array(agent.names, TEXT)[fields[AGENT].astype(int)]
        return inputs

    def unlabelled(self, outputs: Arrays) -> Arrays:
        return self.rows.unlabelled(outputs) if self.rows else outputs

    def receive(self, outputs: Arrays) -> Arrays:
        """The export's outputs, with the parts of an action joined under `action`."""
        nesting, outputs = self.task.actions.nesting, self.unlabelled(outputs)
        return outputs | {"action": nesting.join(outputs)} if nesting else outputs


def _message(number: int, *parts: bytes) -> bytes:
    """A length-delimited protobuf field. Writing three by hand saves depending on the API wheel."""
    payload = b"".join(parts)
    size, header = len(payload), [number << 3 | 2]
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + payload


def _prediction_log(signature: str, inputs: Mapping[str, np.ndarray]) -> bytes:
    model_spec = _message(1, _message(3, signature.encode()))
    tensors = [
        _message(
            2, _message(1, name.encode()), _message(2, tf.make_tensor_proto(x).SerializeToString())
        )
        for name, x in inputs.items()
    ]
    return _message(6, _message(1, model_spec, *tensors))


def write_requests(
    version: Path, signatures: Sequence[str], inputs: Mapping[str, np.ndarray]
) -> None:
    one = {name: values[:1] for name, values in inputs.items()}
    row = {name: values.tolist()[0] for name, values in one.items()}
    request = {"instances": [row if len(row) > 1 else next(iter(row.values()))]}
    (version / EXTRAS / "request.json").write_text(json.dumps(request) + "\n", "utf-8")
    with tf.io.TFRecordWriter(str(version / EXTRAS / "tf_serving_warmup_requests")) as writer:
        for signature in signatures:
            writer.write(_prediction_log(signature, one))


def write_card(
    version: Path,
    spec: ExportSpec,
    signatures: Sequence[str],
    names: Mapping[str, str],
    origin: Mapping[str, Any],
) -> None:
    """`names` has what the model calls each of the inputs."""
    paths = {name: list(field.path) for name, field in spec.fields.items()}
    inputs = {
        names[name]: {
            "path": paths.get(name),
            "dtype": tf.as_dtype(dtype).name,
            "shape": [None, *shape],
        }
        for name, (dtype, shape) in spec.inputs.items()
    }
    card = {
        "format_version": CARD_VERSION if spec.tells_spaces else 1,
        **origin,
        "signatures": list(signatures),
        "inputs": inputs,
    }
    (version / EXTRAS).mkdir(exist_ok=True)
    text = json.dumps(card | spec.describe(), indent=2, allow_nan=False)
    (version / EXTRAS / "card.json").write_text(text + "\n", "utf-8")


def read_card(version: Path) -> tuple[dict[str, Any], ExportSpec]:
    """The card, and the inputs and outputs that it describes."""
    path = version / EXTRAS / "card.json"
    try:
        card = dict(json.loads(path.read_text("utf-8-sig")))
        if card["format_version"] <= CARD_VERSION:
            card = upgrade.card(card)
            for key, kind in _CARD_TYPES.items():
                if not isinstance(card[key], kind):
                    raise TypeError(f"{key} is {card[key]!r:.40}")
            env_kwargs_in(card), recipe_in(card)
            return card, spec_in(card)
    except FileNotFoundError:
        raise FormatError(
            f"{version} was not exported by tfagents_lite: it has no {EXTRAS}/card.json."
        ) from None
    except KeyError as error:
        raise FormatError(f"{path} is corrupt: {error} is missing.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"{path} is corrupt: {str(error).rstrip('.')}.") from error
    raise FormatError(
        f"{path} has the newer format {card['format_version']}. Upgrade tfagents_lite."
    )


def spec_in(card: Mapping[str, Any]) -> ExportSpec:
    return ExportSpec(Task.rebuild(upgrade.task(card["spaces"])), _memory_in(card))


def read_trained_rows(version: Path) -> np.ndarray:
    """The hashes of the rows that the policy learnt from."""
    path = version / EXTRAS / TRAINED_ROWS
    try:
        with path.open("rb") as file:
            rows: np.ndarray = np.lib.format.read_array(file, allow_pickle=False)
    except FileNotFoundError:
        return np.zeros(0, np.uint32)
    except Exception as error:  # A damaged header surfaces as nearly any kind of exception.
        raise FormatError(f"{path} is corrupt: {str(error).rstrip('.')}.") from error
    if rows.dtype != np.uint32 or rows.ndim != 1 or (rows[1:] <= rows[:-1]).any():
        raise FormatError(f"{path} is corrupt: it does not hold sorted hashes.")
    return rows


def _memory_in(card: Mapping[str, Any]) -> Memory | None:
    if "memory" not in card:
        return None
    memory = Memory(**card["memory"])
    if type(memory.size) is not int or not 0 < memory.size <= _LARGEST_STATE:
        raise ValueError(f"the size of its memory is {memory.size!r:.40}")
    return memory


def recipe_in(card: Mapping[str, Any]) -> EnvRecipe:
    """How training shaped its env."""
    stored = from_json(dict(card["env_recipe"]))
    options, keys = stored.get("reset_options"), stored.get("observation_keys")
    return EnvRecipe(read_wrappers(stored.get("wrappers")), None, keys).overridden(options)


def env_kwargs_in(card: Mapping[str, Any]) -> dict[str, Any]:
    """The `env_kwargs` of training. Some may be `Unsaved`."""
    # This setting is decoded as plain data, never as a Keras object.
    return dict(decode_settings({"env_kwargs": card["env_kwargs"]}, {})["env_kwargs"])
