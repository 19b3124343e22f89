"""Settings to JSON and back, without importing or running anything that a file names."""

import json
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from tfagents_lite.checkpoints import upgrade
from tfagents_lite.checkpoints.plain import for_people, from_json, to_json
from tfagents_lite.envs.secrets import SECRET, Unsaved, redacted, without_secrets
from tfagents_lite.envs.wrappers import ENV_SETTINGS
from tfagents_lite.errors import FormatError, SettingsError
from tfagents_lite.schedules import Schedule

_UNSTORABLE = (TypeError, ValueError, NotImplementedError, RecursionError)
_KERAS_KINDS = (keras.Layer, keras.Optimizer, keras.optimizers.schedules.LearningRateSchedule)


def _encode(name: str, value: Any, built: keras.Layer | None) -> Any:
    if isinstance(value, Schedule):
        return str(value)
    if built is None and not isinstance(value, _KERAS_KINDS):
        return to_json(without_secrets(value, name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = keras.saving.serialize_keras_object(value if built is None else built)
    config.pop("compile_config", None)
    text = json.dumps(config)
    if '"__lambda__"' in text:
        raise TypeError("it holds a lambda, and checkpoints hold no code")
    return {"$keras": to_json(json.loads(text)), "builder": not isinstance(value, _KERAS_KINDS)}


def _unsaved(error: Exception) -> Unsaved:
    return Unsaved((str(error).strip() or type(error).__name__).splitlines()[0])


def storable(value: Any, name: str = "") -> Any:
    """`value` with an `Unsaved` for each secret, or in its place if it is not plain data."""
    try:
        value = without_secrets(value, name)
        to_json(value)
    except _UNSTORABLE as error:
        return _unsaved(error)
    return value


def encode_settings(
    settings: Mapping[str, Any], built: Mapping[str, keras.Layer]
) -> dict[str, Any]:
    """`built` holds the model that each builder made. Secrets and non-data are marked unsaved."""
    encoded = {}
    for name, value in settings.items():
        try:
            if name in ("env_kwargs", "reset_options") and value is not None:
                encoded[name] = to_json({key: storable(item, key) for key, item in value.items()})
            elif name == "wrappers":
                encoded[name] = to_json([{k: storable(x, k) for k, x in w.items()} for w in value])
            else:
                encoded[name] = _encode(name, value, built.get(name))
        except _UNSTORABLE as error:
            encoded[name] = to_json(_unsaved(error))
    return encoded


def redact_settings(encoded: Mapping[str, Any], env_id: str | None) -> dict[str, Any]:
    """Encoded settings without the text that a user's env or wrapper is given."""
    return {
        name: to_json(redacted(name, from_json(value), env_id)) if name in ENV_SETTINGS else value
        for name, value in encoded.items()
    }


def readable(encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Encoded settings for people to read: a Keras object shrinks to its class's name."""
    return {
        name: f"<{value['$keras'].get('class_name', 'custom')}>"
        if isinstance(value, dict) and "$keras" in value
        else for_people(from_json(value))
        for name, value in encoded.items()
    }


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
        return from_json(value)
    # As plain JSON again, so that no marker can hide a module from the check.
    text = json.dumps(from_json(value["$keras"]))
    _require_known(json.loads(text), custom_objects)

    def build() -> Any:
        config = json.loads(text)
        return keras.saving.deserialize_keras_object(config, dict(custom_objects), safe_mode=True)

    first = build()
    return build if value["builder"] else first


def decode_settings(
    encoded: Mapping[str, Any], custom_objects: Mapping[str, Any]
) -> dict[str, Any]:
    settings = {}
    for name, value in encoded.items():
        if value == to_json(SECRET):
            raise SettingsError(f"The secret {name} is not stored. Give tfl.load {name}=... again.")
        try:
            settings[name] = (
                upgrade.env_kwargs(from_json(value))
                if name == "env_kwargs"
                else _decode(value, custom_objects)
            )
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise FormatError(
                f"Cannot rebuild the setting {name}: {cause}. Give tfl.load the classes in "
                f"custom_objects, or the setting itself as {name}=..."
            ) from error
    return settings
