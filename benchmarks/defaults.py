"""Write each agent's settings, with their defaults and kinds, into its page under docs/agents."""

import tfagents_lite as tfl
from benchmarks.pages import fill, table

AGENTS_OF_PAGE = {
    "agents/dqn.md": ["DQN"],
    "agents/a2c-ppo.md": ["A2C", "PPO"],
    "agents/ddpg-td3-sac.md": ["DDPG", "TD3", "SAC"],
    "agents/xqc.md": ["XQC"],
    "agents/pgpe.md": ["PGPE"],
}


def as_code(value: object) -> str:
    return f'`"{value}"`' if isinstance(value, str) else f"`{value!r}`"


def defaults_table(agents: list[str]) -> str:
    """A row per setting. A cell is empty where that agent has no such setting."""
    columns = [getattr(tfl, agent).Settings() for agent in agents]
    rows = []
    for name in sorted({name for settings in columns for name, _ in settings}):
        kinds = [x.declared_kind(name) or "free" for x in columns if name in dict(x)]
        cells = [as_code(getattr(x, name)) if name in dict(x) else "" for x in columns]
        rows.append([f"`{name}`", *cells, " or ".join(dict.fromkeys(kinds))])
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
    fill("memory.md", defaults=memory_table())
