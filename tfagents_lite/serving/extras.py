"""The files in an export's `assets.extra`: the card, a sample request and the warm-up."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.checkpoints.plain import from_json
from tfagents_lite.checkpoints.settings import decode_settings
from tfagents_lite.envs.recipe import Recipe, read_wrappers
from tfagents_lite.envs.unsaved import ALL, Unsaved
from tfagents_lite.errors import FormatError
from tfagents_lite.serving.wire import Wire
from tfagents_lite.spaces.task import Memory, Task

FOLDER = "assets.extra"
CARD_VERSION = 1
_LARGEST_STATE = 2**24
_CARD_TYPES: dict[str, Any] = {
    "agent": str,
    "env": str | None,
    "seed": int,
    "steps": int,
    "settings": dict,
    "score": dict | None,
    "versions": dict,
    "signatures": list,
    "inputs": dict,
    "spaces": dict,
}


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
    row = {name: values[0].tolist() for name, values in one.items()}
    request = {"instances": [row if len(row) > 1 else next(iter(row.values()))]}
    (version / FOLDER / "request.json").write_text(json.dumps(request) + "\n", "utf-8")
    with tf.io.TFRecordWriter(str(version / FOLDER / "tf_serving_warmup_requests")) as writer:
        for signature in signatures:
            writer.write(_prediction_log(signature, one))


def write_card(
    version: Path,
    wire: Wire,
    signatures: Sequence[str],
    names: Mapping[str, str],
    origin: Mapping[str, Any],
) -> None:
    """`names` has what the model calls each of the inputs."""
    paths = {name: list(field.path) for name, field in wire.fields.items()}
    inputs = {
        names[name]: {"path": paths.get(name), "dtype": dtype.name, "shape": [None, *shape]}
        for name, (dtype, shape) in wire.inputs.items()
    }
    card = {
        "format_version": CARD_VERSION,
        **origin,
        "signatures": list(signatures),
        "inputs": inputs,
        **({"memory": wire.memory._asdict()} if wire.memory else {}),
    }
    (version / FOLDER).mkdir(exist_ok=True)
    text = json.dumps(card | {"spaces": wire.task.describe()}, indent=2, allow_nan=False)
    (version / FOLDER / "card.json").write_text(text + "\n", "utf-8")


def read_card(version: Path) -> tuple[dict[str, Any], Wire]:
    """The card, and the inputs and outputs that it describes."""
    path = version / FOLDER / "card.json"
    try:
        card = dict(json.loads(path.read_text("utf-8-sig")))
        if card["format_version"] <= CARD_VERSION:
            for key, kind in _CARD_TYPES.items():
                if not isinstance(card[key], kind):
                    raise TypeError(f"{key} is {card[key]!r:.40}")
            env_kwargs_in(card), recipe_in(card)
            return card, Wire(Task.rebuild(card["spaces"]), _memory_in(card))
    except FileNotFoundError:
        raise FormatError(
            f"{version} was not exported by tfagents_lite: it has no {FOLDER}/card.json."
        ) from None
    except KeyError as error:
        raise FormatError(f"{path} is corrupt: {error} is missing.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"{path} is corrupt: {str(error).rstrip('.')}.") from error
    raise FormatError(
        f"{path} has the newer format {card['format_version']}. Upgrade tfagents_lite."
    )


def _memory_in(card: Mapping[str, Any]) -> Memory | None:
    if "memory" not in card:
        return None
    memory = Memory(**card["memory"])
    if type(memory.size) is not int or not 0 < memory.size <= _LARGEST_STATE:
        raise ValueError(f"the size of its memory is {memory.size!r:.40}")
    return memory


def recipe_in(card: Mapping[str, Any]) -> Recipe:
    """How training shaped its env. Older cards have none."""
    stored = from_json(dict(card.get("env_recipe", {})))
    options, keys = stored.get("reset_options"), stored.get("observation_keys")
    return Recipe(read_wrappers(stored.get("wrappers")), None, keys).but(options)


def env_kwargs_in(card: Mapping[str, Any]) -> dict[str, Any]:
    """The `env_kwargs` of training. Some may be `Unsaved`."""
    if "env_kwargs" in card:
        # This setting is decoded as plain data, never as a Keras object.
        return dict(decode_settings({"env_kwargs": card["env_kwargs"]}, {})["env_kwargs"])
    # Older cards have only the form that is meant for people.
    readable = card["settings"]["env_kwargs"]
    return readable if isinstance(readable, dict) else {ALL: Unsaved("they were not plain data")}
