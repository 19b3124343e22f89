"""Which runs an agent descends from, so that it can tell its own files from another run's."""

import hashlib
import json
import uuid
from collections.abc import Mapping

from tfagents_lite.checkpoints.manifest import Manifest

_INFERRED = "inferred-"


def lineage_in(manifest: Manifest) -> dict[str, int]:
    """A checkpoint that has none is taken to be of the run with its agent, first seed and env."""
    if manifest.lineage:
        return manifest.lineage
    first = {"agent": manifest.agent, "seed": manifest.seed, "env": manifest.env_name}
    for change in reversed(manifest.setting_changes):
        if change.get("setting") in ("seed", "env"):
            first[change["setting"]] = change.get("before")
    digest = hashlib.sha256(json.dumps(first).encode()).hexdigest()
    return {_INFERRED + digest[:12]: manifest.steps}


class Lineage:
    """Building or loading an agent starts a branch. `ancestors` has the step where each ended."""

    def __init__(self, ancestors: Mapping[str, int] | None = None) -> None:
        self._ancestors, self._branch = dict(ancestors or {}), uuid.uuid4().hex[:12]

    def at(self, step: int) -> dict[str, int]:
        """What a checkpoint at `step` holds. A branch counts once it has trained."""
        trained = step > max(self._ancestors.values(), default=-1)
        return self._ancestors | ({self._branch: step} if trained else {})

    def includes(self, manifest: Manifest, step: int) -> bool:
        """Whether a checkpoint holds an earlier state of the agent, which is now at `step`."""
        mine = self.at(step)
        return all(end <= mine.get(branch, -1) for branch, end in lineage_in(manifest).items())

    @property
    def run_id(self) -> str:
        """The same for all that descend from one built agent. Empty if that has no record."""
        first = next(iter(self._ancestors), self._branch)
        return "" if first.startswith(_INFERRED) else first
