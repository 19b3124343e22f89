"""Writing a policy out, and checking it before anyone can see it."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compute.placement import HOST
from tfagents_lite.errors import ExportError, FormatError, SettingsError, SpaceError
from tfagents_lite.files import storage_errors
from tfagents_lite.networks import full_precision
from tfagents_lite.policies.policy import Policy
from tfagents_lite.serving import extras, versions
from tfagents_lite.serving.agreement import require_agreement
from tfagents_lite.serving.litert_runtime import LiteRtRuntime, import_litert
from tfagents_lite.serving.onnx_conversion import write_onnx
from tfagents_lite.serving.paths import os_errors, plain_path
from tfagents_lite.serving.portability import require_portable
from tfagents_lite.serving.runtime import Runtime, UnknownOpsError
from tfagents_lite.serving.signatures import endpoints, input_specs, wire_of
from tfagents_lite.serving.versions import MODEL_FILES
from tfagents_lite.spaces.task import Arrays, examples
from tfagents_lite.startup import require_own_threads
from tfagents_lite.values import whole_number

_ROWS = 8


def export(
    policy: Policy, base: Path, card: Mapping[str, Any], kind: str, keep: int | None
) -> Path:
    require_own_threads()
    kind = str(kind).strip().lower()
    if kind not in MODEL_FILES:
        raise SettingsError(f"format is 'savedmodel', 'onnx' or 'litert', not {kind!r}.")
    keep = None if keep is None else whole_number("keep", keep)
    with storage_errors(base):
        _require_suitable(base, kind)
    if not all(np.isfinite(np.asarray(weight)).all() for weight in policy.weights):
        raise ExportError("The policy has weights that are not finite.")
    # Exports are checked on the CPU, so the live policy runs there too: a GPU rounds otherwise.
    with versions.draft_in(base) as draft, os_errors(), full_precision(policy), tf.device(HOST):
        with plain_path(draft) as folder:
            write = _write_savedmodel if kind == "savedmodel" else _write_converted
            fields = examples(policy.task, _ROWS, policy.memory)
            write(policy, folder / MODEL_FILES[kind], fields, card)
        version = versions.publish(draft)
        versions.tidy(version, keep)
    return version if kind == "savedmodel" else version / MODEL_FILES[kind]


def _require_suitable(base: Path, kind: str) -> None:
    if any((base / name).exists() for name in MODEL_FILES.values()):
        raise ExportError(f"{base} is itself a version. Export to its parent, {base.parent}.")
    for other, name in MODEL_FILES.items():
        if other != kind and any(base.glob(f"[0-9]*/{name}")):
            raise ExportError(
                f"{base} holds {other} versions. Give each format a folder of its own."
            )


def _save(policy: Policy, folder: Path, checked: bool) -> list[str]:
    archive = keras.export.ExportArchive()
    archive.track(policy)
    served = endpoints(policy, checked)
    for name, function in served.items():
        traced = archive.add_endpoint(name, function, input_specs(wire_of(policy)))
        if name == "serving_default":
            require_portable(policy, traced)
    archive.write_out(str(folder), verbose=False)
    return list(served)


def _write_savedmodel(policy: Policy, file: Path, fields: Arrays, card: Mapping[str, Any]) -> None:
    draft, wire = file.parent, wire_of(policy)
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
            runtime("sample", wire.send(fields))
    except (SpaceError, tf.errors.OpError) as error:
        raise ExportError(
            f"The exported graph fails when run as a server runs it: {error}"
        ) from error
    finally:
        runtime.close()
    extras.write_card(draft, wire, signatures, {name: name for name in wire.inputs}, card)
    extras.write_requests(draft, signatures, wire.send(fields))


def _write_converted(policy: Policy, file: Path, fields: Arrays, card: Mapping[str, Any]) -> None:
    write = write_onnx if file.name == MODEL_FILES["onnx"] else _write_litert
    runtime = write(policy, file)
    try:
        require_agreement(policy, runtime.run, fields)
    except SpaceError as error:
        raise ExportError(f"The converted model fails when it is run. {error}") from error
    wire = wire_of(policy)
    names = runtime.input_names(list(wire.inputs))
    extras.write_card(file.parent, wire, runtime.stored_signatures, names, card)


def _write_litert(policy: Policy, file: Path) -> LiteRtRuntime:
    if names := policy.preprocessor.needing_float64():
        raise ExportError(
            f"LiteRT computes in float32, which would blur {', '.join(names)}: the values are too "
            "far from 0. Export as 'savedmodel' or 'onnx', or subtract the offset in the env."
        )
    import_litert("interpreter")
    with tempfile.TemporaryDirectory(dir=file.parent) as source:
        signatures = _save(policy, Path(source), checked=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(source, signatures)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            model = converter.convert()
        except Exception as error:
            ops = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
            cause = f"LiteRT has no built-in op for {', '.join(ops)}" if ops else str(error)[-300:]
            raise ExportError(f"Cannot convert the policy: {cause}.") from error
    file.write_bytes(model)
    try:
        return LiteRtRuntime(file)
    except FormatError as error:
        raise ExportError(f"LiteRT cannot open the converted policy: {error}") from error
