"""Write the table of logs and goals in docs/results.md from benchmarks/results/logs.jsonl."""

from statistics import median

import numpy as np
from logs import SEEDS, recorded
from pages import fill, table

DONE = recorded()
# The task, the suffix of its figures, the method, what it is given, and what stands beside it.
LINES = [
    ("imitate_cartpole", "", "`imitate`, DQN", "50 episodes of `dqn_cartpole`", "teacher"),
    ("imitate_lunarlander", "", "`imitate`, PPO", "50 episodes of `ppo_lunarlander`", "teacher"),
    (
        "offline_cartpole",
        "",
        "`fit_offline`, DQN",
        "200 random episodes, 50 of `dqn_cartpole`",
        "cloning",
    ),
    (
        "offline_halfcheetah",
        "",
        "`fit_offline`, TD3",
        "The replay of TD3's HalfCheetah preset",
        "cloning",
    ),
    ("iql_halfcheetah", "", "`fit_offline`, IQL", "The same", "the log's mean"),
    *(
        (
            "estimate_pendulum",
            f" {number}",
            "`estimate_return`",
            f"SAC on Pendulum after {steps} steps",
            "true value",
        )
        for number, steps in enumerate(("2k", "3k", "12k"), 1)
    ),
    (
        "estimate_from_random",
        "",
        "`estimate_return`",
        "`td3_pendulum`, from 200 random episodes",
        "true value",
    ),
    ("bits", "", "`hindsight=4`, DQN", "15 bits to flip: success", "without"),
    ("pointmaze", "", "`hindsight=4`, SAC", "PointMaze_UMaze-v3: success", ""),
]


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 2}f}"


def line(task: str, suffix: str, method: str, given: str, beside: str) -> list[str]:
    def each(key: str) -> list[float]:
        return [DONE[task, seed][key] for seed in SEEDS]

    def summary(key: str) -> str:
        seeds = "" if len(set(each(key))) == 1 else f" ({' / '.join(map(number, each(key)))})"
        return f"**{number(median(each(key)))}**{seeds}"

    other = beside and f"{beside}: {summary('beside' + suffix)}"
    score = summary("score" + suffix)
    if method == "`estimate_return`":
        low, truth, high = (np.array(each(key + suffix)) for key in ("low", "beside", "high"))
        score += f", ±{np.median(high - low) / 2:,.0f}"
        other += f", inside {np.sum((low <= truth) & (truth <= high))} of {len(SEEDS)} intervals"
    return [method, given, score, other, f"{median(each('cpu_seconds')):.0f} s"]


if __name__ == "__main__":
    header = ["Method", "Task", "Median (each seed)", "Beside it", "CPU"]
    fill("results.md", logs=table(header, (line(*row) for row in LINES)))
