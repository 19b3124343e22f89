"""Putting generated tables into the docs, between `<!-- name -->` and `<!-- end -->`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def each_seed(values: Sequence[float], form: str) -> str:
    """The median in bold, and then each value."""
    return f"**{median(values):{form}}** ({' / '.join(format(x, form) for x in values)})"


def filled(page: str, **blocks: str) -> str:
    """The text of `page` with these blocks in place of the ones it has."""
    text = (DOCS / page).read_text("utf-8")
    for name, content in blocks.items():
        start = f"<!-- {name} -->"
        before, rest = text.split(start)
        after = rest.partition("<!-- end -->")[2]
        text = f"{before}{start}\n\n{content}\n\n<!-- end -->{after}"
    return text


def fill(page: str, **blocks: str) -> None:
    (DOCS / page).write_text(filled(page, **blocks), "utf-8")
