"""Numbered version folders, which appear and disappear only whole."""

import contextlib
import errno
import json
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfagents_lite.files import partial_path, partials_in, storage_errors, sync

MODEL_FILES = {"savedmodel": "saved_model.pb", "onnx": "model.onnx", "litert": "model.tflite"}
_EXPORTED = {*MODEL_FILES.values(), "fingerprint.pb", "variables", "assets", "assets.extra"}
_EXTRAS = {"card.json", "request.json", "tf_serving_warmup_requests"}
_ABANDONED_AFTER_SECONDS = 24 * 3600


def versions_in(base: Path) -> list[tuple[int, Path]]:
    """Whatever a server would take for a version, files and `007` included, lowest first."""
    numbered = (p for p in base.iterdir() if re.fullmatch(r"[+-]?[0-9]{1,19}", p.name))
    return sorted((int(path.name), path) for path in numbered if int(path.name) < 2**63)


@contextlib.contextmanager
def draft_in(base: Path) -> Iterator[Path]:
    """A folder that a server ignores, on the same file system as the versions."""
    draft = partial_path(base)
    try:
        with storage_errors(base):
            draft.mkdir(parents=True)
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path) -> Path:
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


def remove_old(newest: Path, keep: int | None) -> None:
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
