"""The file by which a folder of many runs knows the command that may add to it."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfagents_lite.cli.assignments import TABLES
from tfagents_lite.cli.config import FORMAT_VERSION
from tfagents_lite.cli.hiding import storable
from tfagents_lite.cli.plan import RUN_KEYS, Plan, as_released
from tfagents_lite.errors import FormatError, StorageError
from tfagents_lite.files import PARTIAL, atomic_write


def _text(record: Mapping[str, Any]) -> str:
    return json.dumps(record, indent=1, sort_keys=True, default=str)


def _shared(plan: Plan) -> dict[str, Any]:
    run = {name: getattr(plan, name) for name in (*RUN_KEYS, "format_version")}
    return run | {"settings": storable(plan.settings)}


def _as_begun(plan: Plan, stored: Mapping[str, Any]) -> Plan:
    """`plan` with the defaults and the preset of the earlier release that made the folder."""
    plan = dataclasses.replace(
        plan, format_version=stored["format_version"], settings=plan.settings | plan.unstretched
    )
    if not plan.preset:
        return plan
    own = {*plan.given, *TABLES, "wrappers"}
    settings = {name: x for name, x in stored["settings"].items() if name not in own}
    settings |= {name: x for name, x in plan.settings.items() if name in own}
    run = {name: stored[name] for name in ("steps", "eval_episodes") if name not in own}
    return dataclasses.replace(plan, settings=settings, **run)


def _read(path: Path) -> dict[str, Any]:
    """A key that an earlier release did not record counts as having its default."""
    try:
        stored = _shared(Plan("", format_version=1)) | json.loads(path.read_text("utf-8"))
        later, settings = stored["format_version"] > FORMAT_VERSION, {**stored["settings"]}
    except (ValueError, TypeError) as error:
        raise FormatError(f"{path} is damaged: {error}. Choose another --out.") from None
    if later:
        raise FormatError(f"{path} is from a later release. Upgrade tfagents_lite.")
    return {**stored, "settings": storable(settings)}


def claim(path: Path, plan: Plan, kind: str, **more: Any) -> Plan:
    """Record what all runs beside `path` share, or check it. Returns the plan to go on with."""
    out = path.parent
    if not path.exists():
        if any(not entry.name.startswith((".lock", PARTIAL)) for entry in out.iterdir()):
            raise StorageError(f"{out} is not empty, and holds no {kind}. Choose another --out.")
        with atomic_write(path) as file:
            file.write(_text(_shared(plan) | more).encode())
    stored = _read(path)
    if stored["format_version"] < FORMAT_VERSION:
        plan = _as_begun(plan, stored)
    wanted = _shared(plan) | more
    for record in (stored, wanted):
        record["settings"] = as_released(plan.format_version, plan.agent, record["settings"])
    if differing := [x for x in wanted if _text({x: wanted[x]}) != _text({x: stored.get(x)})]:
        raise StorageError(
            f"{out} holds a {kind} with other settings: {path.name} differs in "
            f"{', '.join(differing)}. Choose another --out."
        )
    return plan
