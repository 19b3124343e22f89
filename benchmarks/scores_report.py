"""Write the tables and the curves of docs/results.md from benchmarks/results/scores.jsonl."""

import json
from statistics import median
from typing import Any

from matplotlib.figure import Figure
from pages import DOCS, fill, table
from rows import LOCOMOTION, ROWS, SAC_AT_EQUAL_TIME, Row
from scores import RESULTS, recorded

from tfagents_lite.running.reports import History, draw, save_figure, style_axes

DONE = recorded()
AGENTS = list(dict.fromkeys(row.agent for row in ROWS.values()))


def runs_of(row: Row) -> list[dict[str, Any]]:
    return [DONE[row.name, seed] for seed in row.seeds if (row.name, seed) in DONE]


def middle(row: Row, key: str) -> float:
    return median(run[key] for run in runs_of(row))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{1 + (0 < abs(value) <= 1)}f}"


def summary(row: Row, resumed: bool = False) -> str:
    """The median score, and each seed's."""
    scores = {x["seed"]: (x["resumed"] if resumed else x)["score"] for x in runs_of(row)}
    each = " / ".join(number(scores[seed]) if seed in scores else "not run" for seed in row.seeds)
    return f"**{number(median(scores.values()))}** ({each})" if scores else "not run"


def steps_of(row: Row) -> str:
    return f"{middle(row, 'steps') / 1000:,.0f}k"


def preset_line(row: Row) -> list[str]:
    score, worst = middle(row, "score"), min(run["score"] for run in runs_of(row))
    return [
        f"`{row.name}`",
        row.env,
        f"**{number(score)}**",
        number(worst),
        f"{runs_of(row)[0]['seed']} to {runs_of(row)[-1]['seed']}",
        steps_of(row),
        f"{middle(row, 'seconds'):.0f} s ({middle(row, 'cpu_seconds'):.0f} s)",
        row.published,
    ]


def memory_line(row: Row) -> list[str]:
    plain = ROWS[row.name.replace("-gru", "-plain")]
    changed = [f"`{x.removeprefix('--set=')}`" for x in row.options[2:-1]]
    cost = [steps_of(row), f"{middle(row, 'cpu_seconds'):.0f} s"] if runs_of(row) else ["", ""]
    return [row.agent, row.task, ", ".join(changed), *cost, summary(row), summary(plain)]


def locomotion_line(task: str) -> list[str]:
    def cell(row: Row, resumed: bool = False) -> str:
        runs = runs_of(row)
        used = [x["cpu_seconds"] + (x["resumed"]["cpu_seconds"] if resumed else 0) for x in runs]
        return summary(row, resumed) + (f" in {median(used) / 60:.1f} min" if runs else "")

    xqc, sac = (row for row in ROWS.values() if row.table == "locomotion" and row.task == task)
    return [task, cell(xqc), cell(sac), cell(sac, resumed=True), f"{LOCOMOTION[task]:,}"]


def draw_curves(rows: list[Row]) -> None:
    tasks = list(dict.fromkeys(row.task for row in rows))
    figure = Figure(figsize=(11, 2.5 * -(-len(tasks) // 3)), layout="constrained")
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(-(-len(tasks) // 3), 3, index + 1, title=task)
        for row in (row for row in rows if row.task == task):
            histories = [History() for _ in runs_of(row)]
            for history, run in zip(histories, runs_of(row), strict=True):
                history.steps["eval"], history.history["eval"] = run["curve_steps"], run["curve"]
            draw(axes, histories, "eval", color=f"C{AGENTS.index(row.agent)}", label=row.agent)
        low, high = axes.get_xlim()
        if len({steps_of(row) for row in rows if row.task == task}) > 1 and high > low:
            axes.set_xscale("log")
        style_axes(axes)
        axes.legend(frameon=False, fontsize="small")
    figure.supxlabel("steps"), figure.supylabel("evaluation return")
    save_figure(figure, DOCS / "images" / "results.png")


def main() -> None:
    presets = [row for row in ROWS.values() if row.table == "presets" and runs_of(row)]
    header = ["Row", "Trained on", "Median", "Worst", "Seeds", "Steps"]
    tasks = dict.fromkeys(row.task for row in ROWS.values() if row.table == "normalization")
    names = {task: f"ddpg-{task.split('-')[0].lower()}" for task in tasks}
    fill(
        "results.md",
        presets=table([*header, "Wall (CPU)", "Published"], map(preset_line, presets)),
        normalization=table(
            ["Task", '`"batch"`', '`"layer"`', '`"none"`'],
            (
                [task, *(summary(ROWS[name + kind]) for kind in ("", "-layer", "-none"))]
                for task, name in names.items()
            ),
        ),
        locomotion=table(
            ["Task", "XQC", "SAC", f"SAC at {SAC_AT_EQUAL_TIME // 1000}k", "Published XQC"],
            map(locomotion_line, LOCOMOTION),
        ),
        memory=table(
            ["Agent", "Task", "Settings", "Steps", "CPU", '`memory="gru"`', "No memory"],
            (memory_line(row) for row in ROWS.values() if row.variant == "gru"),
        ),
        defaults=table(
            ["Agent", "Task", "Steps", "Median (each seed)"],
            (
                [row.agent, row.task, steps_of(row) if runs_of(row) else "", summary(row)]
                for row in ROWS.values()
                if row.table == "defaults"
            ),
        ),
    )
    draw_curves(presets)
    kept = (run for row in ROWS.values() for run in runs_of(row))
    RESULTS.write_text("".join(json.dumps(run, separators=(",", ":")) + "\n" for run in kept))


if __name__ == "__main__":
    main()
