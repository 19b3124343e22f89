"""Rewriting a checkpoint's manifest."""

import json
import zipfile


def as_released(path, settings=(), **fields):
    """Make a checkpoint look as if release 064c393 had written it."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(entries["manifest.json"]) | fields
    manifest["settings"].update(settings, exact_resume=True)
    for added in ("lineage", "env_identity", "env_attributes"):
        del manifest[added]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
