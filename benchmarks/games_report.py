"""Write the table of games in docs/results.md from benchmarks/results/games.jsonl."""

import numpy as np
from games import SEEDS, recorded
from pages import each_seed, fill, table

DONE = recorded()
# The row, the key, the task, what is measured, and its format.
LINES = [
    ("tic_tac_toe", "score", "Tic-tac-toe", "Games lost to minimax, of 2,000", ".0f"),
    ("tic_tac_toe", "losing", "Tic-tac-toe", "Exact chance of losing to it", ".4%"),
    ("kuhn_poker", "score", "Kuhn poker, 500,000 hands", "Exploitability", ".3f"),
    ("leduc_poker", "score", "Leduc poker, 2 million hands", "Exploitability", ".3f"),
    ("connect_four", "random", "Connect Four", "Wins against random", ".1%"),
    ("connect_four", "score", "Connect Four", "Wins against a two-ply search", ".1%"),
    ("simple_spread", "score", "`simple_spread`", "Return", ".1f"),
    ("speaker_listener", "score", "`simple_speaker_listener`, as a `Team`", "Return", ".1f"),
    ("speaker_muted", "score", "The same, with the speaker muted", "Return", ".1f"),
    ("speed", "score", "Tic-tac-toe, on an idle machine", "Speed over the env's alone", ".0%"),
]


def line(row: str, key: str, task: str, measure: str, form: str) -> list[str]:
    runs = [DONE[row, seed] for seed in SEEDS]
    score = each_seed([run[key] for run in runs], form)
    if row == "speed":
        return [task, measure, score, "", ""]
    steps, minutes = (np.median([run[name] for run in runs]) for name in ("steps", "minutes"))
    return [task, measure, score, f"{steps / 1e6:.1f}M", f"{minutes:.1f}"]


if __name__ == "__main__":
    lines = (line(*x) for x in LINES if all((x[0], seed) in DONE for seed in SEEDS))
    fill(
        "results.md",
        games=table(["Task", "Measure", "Median (each seed)", "Steps", "Minutes"], lines),
    )
