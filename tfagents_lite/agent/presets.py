"""Settings tuned for known tasks, from `presets.toml` beside this file."""

import dataclasses
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfagents_lite.errors import SettingsError

AGENTS = ("DQN", "A2C", "DDPG", "PGPE", "TD3", "SAC", "PPO", "XQC", "IQL", "Bandit")


@dataclasses.dataclass(frozen=True)
class Preset:
    agent: str
    env_id: str
    steps: int
    # How many episodes the command line plays at each evaluation, where 20 would be wasteful.
    eval_episodes: int | None
    settings: Mapping[str, Any]
    # Settings that are left out if the user gives a certain other one.
    only_without: Mapping[str, str]

    @property
    def run(self) -> dict[str, int]:
        """What the preset says about a run of the command line, beside the settings."""
        episodes = {} if self.eval_episodes is None else {"eval_episodes": self.eval_episodes}
        return {"steps": self.steps, **episodes}

    def with_overrides(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = dict(self.settings)
        # These only make sense beside the setting that they were tuned with.
        if not isinstance(overrides.get("optimizer", ""), str):
            settings.pop("learning_rate", None)
        for name, other in self.only_without.items():
            if overrides.get(other) is not None:
                settings.pop(name, None)
        return settings | dict(overrides)


def presets_of(agent: str) -> list[Preset]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).get(agent, {})
    only_without = tables.pop("only_without", {})
    shared = tables.pop("tuned_with", {})
    return [
        Preset(
            agent,
            env_id,
            table.pop("steps"),
            table.pop("eval_episodes", None),
            shared | table,
            only_without,
        )
        for env_id, table in tables.items()
    ]


def lookup(agent: str, env_id: str) -> Preset | None:
    """A twin shares its original's preset."""
    wanted = env_id.strip().lower().removeprefix("tf/")
    return next((p for p in presets_of(agent) if p.env_id.lower() == wanted), None)


def find(classes: Sequence[str], env_id: str) -> Preset:
    """The preset of the nearest built-in agent among the names of `classes`."""
    agent = next((name for name in classes if name in AGENTS), None)
    if agent is None or not isinstance(env_id, str):
        raise SettingsError("from_preset needs one of the built-in agents, and an env's id.")
    preset = lookup(agent, env_id)
    if preset is None:
        known = ", ".join(preset.env_id for preset in presets_of(agent))
        raise SettingsError(
            f"{agent} has no preset for {env_id!r}{known and ', only for '}{known}. "
            f"tfl.{agent}({env_id!r}) uses the defaults."
        )
    return preset
