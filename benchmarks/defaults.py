"""Write the settings' defaults and kinds into the manual."""

import re

import tfagents_lite as tfl
from benchmarks.pages import DOCS, fill, table

AGENTS_OF_PAGE = {
    "agents/dqn.md": ["DQN"],
    "agents/a2c-ppo.md": ["A2C", "PPO"],
    "agents/ddpg-td3-sac.md": ["DDPG", "TD3", "SAC"],
    "agents/xqc.md": ["XQC"],
    "agents/iql-bandit.md": ["IQL", "Bandit"],
    "agents/pgpe.md": ["PGPE"],
}
SHARED = {
    "all": tfl.settings.AgentSettings(),
    "gradient": tfl.settings.GradientSettings(),
    "replay": tfl.settings.ReplaySettings(),
}


def as_code(value: object) -> str:
    return f'`"{value}"`' if isinstance(value, str) else f"`{value!r}`"


def default_and_kind(settings: tfl.settings.AgentSettings, name: str) -> tuple[str, str]:
    return as_code(getattr(settings, name)), settings.declared_kind(name) or "free"


def shared_default(name: str) -> tuple[str, str] | None:
    return next((default_and_kind(x, name) for x in SHARED.values() if name in dict(x)), None)


def shared_tables() -> dict[str, str]:
    """The tables of `settings.md`. Their order and their meanings are kept as the page has them."""
    page = (DOCS / "settings.md").read_text("utf-8")
    meanings = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", page, re.MULTILINE))
    tables = {}
    for block, settings in SHARED.items():
        names = [name for name in meanings if name in dict(settings)]
        rows = [[f"`{x}`", meanings.pop(x), *default_and_kind(settings, x)] for x in names]
        tables[block] = table(["Setting", "Meaning", "Default", "Kind"], rows)
    return tables


def defaults_table(agents: list[str]) -> str:
    """A row per setting that is not as `settings.md` has it. An agent without it has no cell."""
    columns = [getattr(tfl, agent).Settings() for agent in agents]
    rows = []
    for name in sorted({name for settings in columns for name, _ in settings}):
        found = [default_and_kind(x, name) if name in dict(x) else None for x in columns]
        if any(x not in (None, shared_default(name)) for x in found):
            kinds = dict.fromkeys(x[1] for x in found if x)
            rows.append([f"`{name}`", *(x[0] if x else "" for x in found), " or ".join(kinds)])
    return table(["Setting", *agents, "Kind"], rows)


def memory_table() -> str:
    """The other defaults that memory changes."""
    rows = []
    for agent in (name for names in AGENTS_OF_PAGE.values() for name in names):
        changed = getattr(tfl, agent).Settings.with_memory.items()
        own = [f"`{k}={x!r}`" for k, x in changed if k not in ("memory_units", "burn_in")]
        rows += [[agent, ", ".join(own)]] * bool(own)
    return table(["Agent", "With memory"], rows)


if __name__ == "__main__":
    for page, agents in AGENTS_OF_PAGE.items():
        fill(page, defaults=defaults_table(agents))
    fill("settings.md", **shared_tables())
    fill("memory.md", defaults=memory_table())
