"""Write the tables on units and on varied tasks into docs/results.md."""

from collections.abc import Iterable
from statistics import median

import breadth
import trials
import units
from pages import fill, table


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def scores(done: trials.Results, name: str, seeds: Iterable[int]) -> list[float]:
    return [done[name, seed]["score"] for seed in seeds if (name, seed) in done]


def summary(found: list[float]) -> str:
    """The median, and the worst and the best seed."""
    if not found:
        return "not run"
    text = f"**{number(median(found))}** ({number(min(found))} to {number(max(found))})"
    return text if len(found) == 3 else f"{text}, seeds: {len(found)}"


def units_table() -> str:
    done = trials.newest(units.RESULTS, "row")

    def cell(name: str) -> str:
        return summary(scores(done, name, range(3))) if name in units.ROWS else ""

    rows = [
        [
            f"{task.agent}, {task.env}{', sparse' * task.sparse}",
            f"{task.steps // 1000}k",
            *(cell(f"{task.name}-{column}") for column in units.COLUMNS),
        ]
        for task in units.TASKS
    ]
    return table(["Task", "Steps", *(column.title for column in units.COLUMNS.values())], rows)


def breadth_table(tasks: list[breadth.Task]) -> str:
    done, rows = trials.newest(breadth.RESULTS, "row"), []
    for task in tasks:
        for agent, steps in task.steps.items():
            name = breadth.row_name(agent, task)
            found = scores(done, name, breadth.seeds_of(name))
            rows.append([task.env, agent, f"{steps // 1000}k", summary(found)])
    return table(["Task", "Agent", "Steps", "Defaults"], rows)


if __name__ == "__main__":
    halves = {"tuned": breadth.TUNED_ON, "held_out": breadth.HELD_OUT}
    fill("results.md", units=units_table(), **{k: breadth_table(x) for k, x in halves.items()})
