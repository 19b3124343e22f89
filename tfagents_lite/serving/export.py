"""Writing a policy out, checking it, and publishing it as a numbered version."""

import contextlib
import errno
import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import HOST
from tfagents_lite.errors import ExportError, FormatError, SettingsError, SpaceError
from tfagents_lite.files import (
    os_errors,
    partial_path,
    partials_in,
    plain_path,
    storage_errors,
    sync,
)
from tfagents_lite.models import full_precision
from tfagents_lite.policy import Policy
from tfagents_lite.serving.card import EXTRAS, LIKELIEST, TRAINED_ROWS, write_card, write_requests
from tfagents_lite.serving.onnx_conversion import write_onnx
from tfagents_lite.serving.runtimes import (
    LiteRtRuntime,
    SavedModelRuntime,
    UnknownOpsError,
    import_litert,
)
from tfagents_lite.serving.signatures import endpoints, export_spec, input_specs, require_portable
from tfagents_lite.spaces.task import Arrays, examples
from tfagents_lite.startup import require_own_threads
from tfagents_lite.values import whole_number

_ROWS = 8
Run = Callable[[str, Arrays], Arrays]
_NUDGES = 32
MODEL_FILES = {"savedmodel": "saved_model.pb", "onnx": "model.onnx", "litert": "model.tflite"}
_EXPORTED = {*MODEL_FILES.values(), "fingerprint.pb", "variables", "assets", "assets.extra"}
_EXTRAS = {"card.json", "request.json", "tf_serving_warmup_requests", TRAINED_ROWS}
_ABANDONED_AFTER_SECONDS = 24 * 3600


def export(
    policy: Policy,
    base: Path,
    card: Mapping[str, Any],
    kind: str,
    keep: int | None,
    trained_rows: np.ndarray,
) -> Path:
    require_own_threads()
    kind = str(kind).strip().lower()
    if kind not in MODEL_FILES:
        raise SettingsError(f"format is 'savedmodel', 'onnx' or 'litert', not {kind!r}.")
    if policy.task.schema and kind != "savedmodel":
        raise ExportError(
            f"The format {kind!r} cannot hold a table's columns and labels. Use 'savedmodel'."
        )
    if kind != "savedmodel" and (policy.task.agent or policy.mixes):
        need = "take agent_id as text" if policy.task.agent else "sample, as this game needs"
        raise ExportError(f"The format {kind!r} cannot {need}. Use 'savedmodel'.")
    keep = None if keep is None else whole_number("keep", keep)
    with storage_errors(base):
        _require_suitable(base, kind)
    if not all(np.isfinite(np.asarray(weight)).all() for weight in policy.weights):
        raise ExportError("The policy has weights that are not finite.")
    # Exports are checked on the CPU, so the live policy runs there too: a GPU rounds otherwise.
    with _draft_in(base) as draft, os_errors(), full_precision(policy), tf.device(HOST):
        with plain_path(draft) as folder:
            write = _write_savedmodel if kind == "savedmodel" else _write_converted
            fields = examples(policy.task, _ROWS, policy.memory)
            write(policy, folder / MODEL_FILES[kind], fields, card)
            if len(trained_rows):
                np.save(folder / EXTRAS / TRAINED_ROWS, trained_rows, allow_pickle=False)
        version = _publish(draft)
        _remove_old(version, keep)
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
        traced = archive.add_endpoint(name, function, input_specs(export_spec(policy)))
        if name == "serving_default":
            require_portable(policy, traced)
    archive.write_out(str(folder), verbose=False)
    return list(served)


def _write_savedmodel(policy: Policy, file: Path, fields: Arrays, card: Mapping[str, Any]) -> None:
    draft, spec = file.parent, export_spec(policy)
    signatures, raw = _save(policy, draft, checked=True), None
    if spec.rows:
        raw = spec.rows.examples(_ROWS)
        encoded = spec.rows.encode(raw)
        fields = fields | {name: x.astype(fields[name].dtype) for name, x in encoded.items()}
    sent = spec.send(fields, raw)
    try:
        runtime = SavedModelRuntime(draft)
    except UnknownOpsError as error:
        raise ExportError(
            f"The policy uses {', '.join(error.ops)}. An export may only hold ops that are known "
            "to be free of effects, so take that out of its layers."
        ) from None
    try:
        require_consistent(policy, runtime, fields, raw)
        if "sample" in signatures:
            runtime("sample", sent)
    except (SpaceError, tf.errors.OpError) as error:
        raise ExportError(
            f"The exported graph fails when run as a server runs it: {error}"
        ) from error
    finally:
        runtime.close()
    write_card(draft, spec, signatures, {name: name for name in spec.inputs}, card)
    write_requests(draft, signatures, sent)


def _write_converted(policy: Policy, file: Path, fields: Arrays, card: Mapping[str, Any]) -> None:
    write = write_onnx if file.name == MODEL_FILES["onnx"] else _write_litert
    runtime = write(policy, file)
    try:
        require_consistent(policy, runtime.run, fields)
    except SpaceError as error:
        raise ExportError(f"The converted model fails when it is run. {error}") from error
    spec = export_spec(policy)
    names = runtime.input_names(list(spec.inputs))
    write_card(file.parent, spec, runtime.stored_signatures, names, card)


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


def _tolerance(values: np.ndarray) -> float:
    return 1e-3 * float(np.abs(values[np.abs(values) < 1e38]).max(initial=0.0)) + 1e-5


def _clear_choices(policy: Policy, fields: Arrays, output: np.ndarray, name: str) -> np.ndarray:
    """Which integers of the action `name` are clear of a tie, so that rounding cannot flip them."""
    noise = np.random.default_rng(0).uniform(-1, 1, (_NUDGES, *output.shape))
    noise[0] = 0
    nudged = np.concatenate(output + _tolerance(output) * noise).astype(np.float32)
    repeated = {key: tf.concat([x] * _NUDGES, axis=0) for key, x in fields.items()}
    details = policy.details(repeated, tf.constant(nudged), policy.output_of(repeated)[1])
    actions = np.stack(np.split(details[name], _NUDGES))
    return np.asarray((actions == actions[0]).all(axis=0))


def require_consistent(policy: Policy, run: Run, fields: Arrays, raw: Arrays | None = None) -> None:
    """The export must match the live policy, on a batch and on one of its rows alone.

    A table's export gets the `raw` columns that the fields were encoded from.
    """
    tensors = tf.nest.map_structure(tf.constant, fields)
    output, core = policy.output_of(tensors)
    live = {name: np.asarray(x) for name, x in policy.details(tensors, output, core).items()}
    spec = export_spec(policy)
    sent = spec.send(fields, raw)
    whole, alone = run("details", sent), run("details", {k: x[-1:] for k, x in sent.items()})
    again = run(LIKELIEST if policy.mixes else "serving_default", sent)
    whole, alone, again = map(spec.unlabelled, (whole, alone, again))
    common = (
        spec.outputs.keys() | {x.coded for x in spec.rows.outputs} if spec.rows else spec.outputs
    )
    if not all(np.allclose(again[x], whole[x], rtol=1e-4, atol=1e-4) for x in again if x in common):
        raise ExportError("The policy gives another action each time it is called.")

    def differs(name: str, found: np.ndarray, rows: slice) -> bool:
        expected = live[name]
        if found.shape != expected[rows].shape:
            return True
        if name in common and expected.dtype.kind != "f":
            firm = _clear_choices(policy, fields, np.asarray(output), name)
            return bool(((found != expected[rows]) & firm[rows]).any())
        return not np.allclose(found, expected[rows], rtol=0, atol=_tolerance(expected))

    for name in live:
        if differs(name, whole[name], slice(None)):
            raise ExportError(
                f"The export's {name} differs from the live policy's. Is a layer random?"
            )
        if differs(name, alone[name], slice(-1, None)):
            raise ExportError(
                f"A row's {name} depends on the rest of its batch, which a server mixes from many "
                "clients. Is a layer stuck in training mode?"
            )


def versions_in(base: Path) -> list[tuple[int, Path]]:
    """Whatever a server would take for a version, files and `007` included, lowest first."""
    numbered = (p for p in base.iterdir() if re.fullmatch(r"[+-]?[0-9]{1,19}", p.name))
    return sorted((int(path.name), path) for path in numbered if int(path.name) < 2**63)


@contextlib.contextmanager
def _draft_in(base: Path) -> Iterator[Path]:
    """A folder that a server ignores, on the same file system as the versions."""
    draft = partial_path(base)
    try:
        with storage_errors(base):
            draft.mkdir(parents=True)
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path) -> Path:
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    while True:
        taken = [number for number, _ in versions_in(draft.parent)]
        target = draft.parent / str(max([0, *taken]) + 1)
        try:
            # Fails if another exporter got there first, since its folder is not empty.
            draft.rename(target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
        else:
            sync(draft.parent)
            return target


def _exported_for(version: Path) -> tuple[str, Any] | None:
    """The env and the inputs of one of our exports. None for a folder with anything else in it."""
    extras = version / "assets.extra"
    try:
        card = json.loads((extras / "card.json").read_text("utf-8-sig"))
        names, extra_names = ({x.name for x in f.glob("[!.]*")} for f in (version, extras))
        untouched = names <= _EXPORTED and extra_names <= _EXTRAS and not version.is_symlink()
        if untouched and "tfagents_lite" in card["versions"]:
            shapes = {name: spec["shape"] for name, spec in card["inputs"].items()}
            return str(card["env"]).removeprefix("tf/"), shapes
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return None


def _remove_old(newest: Path, keep: int | None) -> None:
    """Remove all but `keep` exports for `newest`'s env, and drafts of exporters killed long ago."""
    base, task = newest.parent, _exported_for(newest)
    found = versions_in(base) if keep and task else []
    for folder in [path for _, path in found if _exported_for(path) == task][: -(keep or 1)]:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(partial_path(base)), ignore_errors=True)
    for draft in partials_in(base):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(draft, ignore_errors=True)
