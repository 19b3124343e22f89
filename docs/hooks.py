"""Fills `<!-- defaults AGENT ... -->` from the code, so that the manual cannot fall behind it."""

import re
from typing import Any

import tfagents_lite as tfl


def _table(match: re.Match[str]) -> str:
    agents = match[1].split()
    defaults = [dict(getattr(tfl, agent).Settings()) for agent in agents]
    lines = [["Setting", *agents], ["---"] * (1 + len(agents))]
    for name in sorted({name for each in defaults for name in each}):
        lines.append([f"`{name}`", *(f"`{x[name]}`" if name in x else "" for x in defaults)])
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- defaults ([A-Z0-9 ]+) -->", _table, markdown)
