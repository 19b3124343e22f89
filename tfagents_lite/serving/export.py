"""Writing a policy out, and checking it before anyone can see it."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.errors import ExportError, SettingsError, SpaceError, import_extra
from tfagents_lite.files import storage_errors
from tfagents_lite.networks.models import full_precision
from tfagents_lite.policies.policy import Policy
from tfagents_lite.serving import extras, versions
from tfagents_lite.serving.agreement import require_agreement
from tfagents_lite.serving.paths import os_errors, plain_path
from tfagents_lite.serving.portability import require_portable
from tfagents_lite.serving.runtime import Runtime, UnknownOpsError
from tfagents_lite.serving.signatures import endpoints, input_specs, to_wire
from tfagents_lite.spaces.examples import examples
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.values import whole_number

_MODEL_FILES = {"savedmodel": "saved_model.pb", "litert": "model.tflite"}
_ROWS = 8


def export(
    policy: Policy, base: Path, card: Mapping[str, Any], kind: str, keep: int | None
) -> Path:
    kind = str(kind).strip().lower()
    if kind not in _MODEL_FILES:
        raise SettingsError(f"format is 'savedmodel' or 'litert', not {kind!r}.")
    keep = None if keep is None else whole_number("keep", keep)
    with storage_errors(base):
        _require_suitable(base, kind)
    if not all(np.isfinite(np.asarray(weight)).all() for weight in policy.weights):
        raise ExportError("The policy has weights that are not finite.")
    with versions.draft_in(base) as draft, os_errors(), full_precision(policy):
        fields = examples(policy.task, _ROWS)
        write = _write_savedmodel if kind == "savedmodel" else _write_litert
        with plain_path(draft) as folder:
            signatures = write(policy, folder, fields)
            extras.write_card(folder, policy.task, signatures, card)
            if kind == "savedmodel":
                extras.write_requests(folder, signatures, to_wire(policy.task, fields))
        version = versions.publish(draft)
        versions.tidy(base, keep)
    return version if kind == "savedmodel" else version / _MODEL_FILES[kind]


def _require_suitable(base: Path, kind: str) -> None:
    if any((base / name).exists() for name in _MODEL_FILES.values()):
        raise ExportError(f"{base} is itself a version. Export to its parent, {base.parent}.")
    for other, name in _MODEL_FILES.items():
        if other != kind and any(base.glob(f"[0-9]*/{name}")):
            raise ExportError(
                f"{base} holds {other} versions. Give each format a folder of its own."
            )


def _save(policy: Policy, folder: Path, checked: bool) -> list[str]:
    archive = keras.export.ExportArchive()
    archive.track(policy)
    served = endpoints(policy, checked)
    for name, function in served.items():
        traced = archive.add_endpoint(name, function, input_specs(policy.task))
        if name == "serving_default":
            require_portable(policy, traced)
    archive.write_out(str(folder), verbose=False)
    return list(served)


def _write_savedmodel(policy: Policy, draft: Path, fields: Arrays) -> list[str]:
    signatures = _save(policy, draft, checked=True)
    try:
        runtime = Runtime(draft)
    except UnknownOpsError as error:
        raise ExportError(
            f"The policy uses {', '.join(error.ops)}. An export may only hold ops that are known "
            "to be free of effects, so take that out of its layers."
        ) from None
    try:
        require_agreement(policy, runtime, fields)
        if "sample" in signatures:
            runtime("sample", to_wire(policy.task, fields))
    except (SpaceError, tf.errors.OpError) as error:
        raise ExportError(
            f"The exported graph fails when run as a server runs it: {error}"
        ) from error
    finally:
        runtime.close()
    return signatures


def _write_litert(policy: Policy, draft: Path, fields: Arrays) -> list[str]:
    litert = import_extra("ai_edge_litert.interpreter", "format='litert'", "litert")
    with tempfile.TemporaryDirectory(dir=draft) as source:
        signatures = _save(policy, Path(source), checked=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(source, signatures)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            model = converter.convert()
        except Exception as error:
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
            cause = f"LiteRT has no built-in op for {', '.join(ops)}" if ops else str(error)[-300:]
            raise ExportError(f"Cannot convert the policy: {cause}.") from error
    interpreter = litert.Interpreter(model_content=model)
    require_agreement(policy, lambda name, x: interpreter.get_signature_runner(name)(**x), fields)
    (draft / _MODEL_FILES["litert"]).write_bytes(model)
    return signatures
