"""Write the tables of simulated offers in docs/results.md from benchmarks/results/offers.jsonl."""

from collections.abc import Iterable

import numpy as np
from offers import DIGITS, INTERVALS, LEARNING, SEEDS, WORLDS, recorded
from pages import fill, table

DONE = recorded()
WORDS = {"step": "One step", "episodes": "Episodes"}


def each(row: str, key: str, seeds: Iterable[int]) -> np.ndarray:
    return np.array([DONE[row, seed][key] for seed in seeds])


def interval_line(row: str) -> list[str]:
    length, kind, overlap = row.split("_")
    holds, gain_holds, better, error, gain = (
        each(row, key, WORLDS).mean() for key in ("holds", "gain_holds", "better", "error", "gain")
    )
    width = np.median(each(row, "half_width", WORLDS))
    figures = [f"{holds:.1%}", f"{gain_holds:.1%}", f"{error:+.1%}", f"{gain:.1%}", f"±{width:.1%}"]
    return [f"{WORDS[length]}, {kind}", overlap, *figures, f"{better:.1%}"]


def learning_line(row: str) -> list[str]:
    name, length, kind, _ = row.split("_")

    def summary(shares: np.ndarray) -> str:
        return f"**{shares.mean():.1%}** ({' / '.join(f'{100 * x:.1f}' for x in shares)})"

    old, best, score = (each(row, key, SEEDS) for key in ("old", "best", "score"))
    narrow = row.replace("broad", "narrow")
    beside = narrow in LEARNING and summary(
        each(narrow, "score", SEEDS) / each(narrow, "cloned", SEEDS)
    )
    return [f"{WORDS[length]}, {kind}", name, summary((score - old) / (best - old)), beside or ""]


def digits_line() -> str:
    error, holds = (each("digits", key, DIGITS) for key in ("error", "holds"))
    return (
        f"Over {len(error)} logs the mean relative error is {error.mean():.4f}, with a standard "
        f"error of {error.std(ddof=1) / len(error) ** 0.5:.4f}, and {holds.sum():.0f} intervals "
        "hold the truth."
    )


if __name__ == "__main__":
    holding = ["Holds the return", "Holds the gain", "Mean error"]
    fill(
        "results.md",
        offers=table(
            ["Log", "Agent", "Broad: share of the possible gain", "Narrow: return over a clone's"],
            (learning_line(row) for row in LEARNING if row.endswith("broad")),
        ),
        intervals=table(
            ["Log", "Overlap", *holding, "True gain", "Its interval", 'Says "better"'],
            map(interval_line, INTERVALS),
        ),
        digits=digits_line(),
    )
