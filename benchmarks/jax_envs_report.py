"""Write the tables of JAX envs from benchmarks/results/jax_envs.jsonl."""

import numpy as np
from jax_envs import GAMES, SEEDS, STEPS, recorded
from pages import each_seed, fill, table

DONE = recorded()
NETWORKS = {
    "speed-board": "The defaults",
    "speed-small": "Two of 64\N{MULTIPLICATION SIGN}64 on a flat board, in 256 games",
}


def values(row: str, key: str) -> list[float]:
    return [DONE[row, seed][key] for seed in SEEDS[row]]


def each(row: str) -> str:
    return each_seed(values(row, "score"), ".1f")


def score_line(row: str) -> list[str]:
    minutes = np.median(values(row, "minutes"))
    return [f"`{GAMES[row]}`", each(row), f"{STEPS / 1e6:.0f}M", f"{minutes:.1f}"]


def speed_line(row: str) -> list[str]:
    speeds = (f"{np.median(values(row, key)):,.0f}" for key in ("pgx", "pettingzoo"))
    return [NETWORKS[row], *speeds, each(row)]


if __name__ == "__main__":
    header = ["Task", "Median (each seed)", "Steps", "Minutes"]
    fill("results.md", minatar=table(header, map(score_line, GAMES)))
    header = ["Settings", "Pgx, steps/s", "PettingZoo, steps/s", "Ratio (each round)"]
    fill("performance.md", pgx=table(header, map(speed_line, NETWORKS)))
