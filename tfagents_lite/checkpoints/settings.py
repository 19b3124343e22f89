"""Settings to JSON and back, without importing or running anything that a file names."""

import json
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfagents_lite.errors import FormatError
from tfagents_lite.schedules import Schedule

_KERAS_KINDS = (keras.Layer, keras.Optimizer, keras.optimizers.schedules.LearningRateSchedule)


def _plain(value: Any) -> Any:
    """JSON values, with tuples and arrays marked so that they come back as they were."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": _plain(list(value))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return {"$array": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, dict) and all(isinstance(k, str) and k[:1] != "$" for k in value):
        return {key: _plain(item) for key, item in value.items()}
    raise TypeError(f"{type(value).__name__} is not plain data")


def _unplain(value: Any) -> Any:
    if isinstance(value, list):
        return [_unplain(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$tuple" in value:
        return tuple(_unplain(value["$tuple"]))
    if "$array" in value:
        return np.array(value["$array"], value["dtype"])
    return {key: _unplain(item) for key, item in value.items()}


def _encode(value: Any, built: keras.Layer | None) -> Any:
    if isinstance(value, Schedule):
        return str(value)
    if built is None and not isinstance(value, _KERAS_KINDS):
        return _plain(value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = keras.saving.serialize_keras_object(value if built is None else built)
    config.pop("compile_config", None)
    text = json.dumps(config)
    if '"__lambda__"' in text:
        raise TypeError("it holds a lambda, and checkpoints hold no code")
    return {"$keras": json.loads(text), "builder": not isinstance(value, _KERAS_KINDS)}


def encode_settings(
    settings: Mapping[str, Any], built: Mapping[str, keras.Layer]
) -> dict[str, Any]:
    """`built` holds the model that each builder made. What cannot be stored is marked as such."""
    encoded = {}
    for name, value in settings.items():
        try:
            encoded[name] = _encode(value, built.get(name))
        except (TypeError, ValueError, NotImplementedError) as error:
            encoded[name] = {"$unsaved": str(error).strip().splitlines()[0]}
    return encoded


def readable(encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Encoded settings for people to read: a Keras object shrinks to its class's name."""

    def short(value: Any) -> Any:
        if isinstance(value, dict) and ("$keras" in value or "$unsaved" in value):
            return f"<{value.get('$keras', {}).get('class_name', 'custom')}>"
        if isinstance(value, dict):
            parts = value.get("$tuple", value.get("$array"))
            return {k: short(v) for k, v in value.items()} if parts is None else short(parts)
        if isinstance(value, float) and not np.isfinite(value):
            return str(value)
        return [short(item) for item in value] if isinstance(value, list) else value

    return {name: short(value) for name, value in encoded.items()}


def _require_known(config: Any, custom_objects: Mapping[str, Any]) -> None:
    """Keras would import the module that a config names. Refuse unless it need not."""
    if isinstance(config, list):
        for item in config:
            _require_known(item, custom_objects)
    if not isinstance(config, dict):
        return
    module = config.get("module")
    if isinstance(module, str) and "class_name" in config:
        name = config["config"] if config["class_name"] == "function" else config["class_name"]
        names = (str(name), str(config.get("registered_name")))
        known = any(keras.saving.get_registered_object(x, custom_objects) for x in names)
        if not known and not (module.split(".")[0] == "keras" and module in sys.modules):
            raise LookupError(f"{name!r} is neither registered with Keras nor in custom_objects")
        if name in ("TFSMLayer", "TorchModuleWrapper"):
            raise LookupError(f"{name} would load code from elsewhere")
    for item in config.values():
        _require_known(item, custom_objects)


def _decode(value: Any, custom_objects: Mapping[str, Any]) -> Any:
    if isinstance(value, dict) and "$unsaved" in value:
        raise LookupError(f"it could not be saved ({value['$unsaved']})")
    if not (isinstance(value, dict) and "$keras" in value):
        return _unplain(value)
    _require_known(value["$keras"], custom_objects)

    def build() -> Any:
        config = json.loads(json.dumps(value["$keras"]))
        return keras.saving.deserialize_keras_object(config, dict(custom_objects), safe_mode=True)

    first = build()
    return build if value["builder"] else first


def decode_settings(
    encoded: Mapping[str, Any], custom_objects: Mapping[str, Any]
) -> dict[str, Any]:
    settings = {}
    for name, value in encoded.items():
        try:
            settings[name] = _decode(value, custom_objects)
        except (LookupError, TypeError, ValueError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise FormatError(
                f"Cannot rebuild the setting {name}: {cause}. Give tfl.load the classes in "
                f"custom_objects, or the setting itself as {name}=..."
            ) from error
    return settings
