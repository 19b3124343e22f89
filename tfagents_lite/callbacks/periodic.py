"""Callbacks that act every so many steps."""

from typing import Any

from tfagents_lite.agent.agent import Agent
from tfagents_lite.checkpoints.archive import Lineage
from tfagents_lite.running.hooks import Callback
from tfagents_lite.values import whole_number

Logs = dict[str, Any]


class Periodic(Callback):
    """Due when an epoch ends past a new multiple of `every` steps, and at the last step."""

    model: Agent

    def __init__(self, every: int | None) -> None:
        super().__init__()
        self.every = None if every is None else whole_number("every", every)
        self._seen = self._changes = self._env_revision = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._seen, self._changes = self.model.timeline_step, len(self._setting_changes)
        self._env_revision = self.model._envs.changes.revision

    @property
    def _lineage(self) -> Lineage:
        return self.model._record.lineage

    @property
    def _stochastic(self) -> bool:
        return self.model._is_stochastic()

    @property
    def _trainer(self) -> Any:
        return self.model._trainer

    def _envs_changed(self) -> bool:
        """Whether `agent.envs` has changed the envs since the last call."""
        before, self._env_revision = self._env_revision, self.model._envs.changes.revision
        return before != self._env_revision

    @property
    def _setting_changes(self) -> list[dict[str, Any]]:
        return list(self.model.setting_changes)

    def _new_changes(self) -> list[dict[str, Any]]:
        """What `configure` has changed since the last call, or since training began."""
        before, self._changes = self._changes, len(self._setting_changes)
        return self._setting_changes[before:]

    def _due(self, default: int) -> bool:
        period, before, self._seen = self.every or default, self._seen, self.model.timeline_step
        return bool(
            self._seen // period > before // period or self._seen >= self.params["last_step"]
        )
