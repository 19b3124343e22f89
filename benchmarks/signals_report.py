"""Write the tables of `cost_limit` and `curiosity` from benchmarks/results/signals.jsonl."""

from pages import each_seed, fill, table
from signals import HOPPER_LIMIT, ROWS, SEEDS, recorded
from small_envs import LIMIT

DONE = recorded()
SMALL = {
    "ppo-generator-limit": "PPO, generator",
    "ppo-furnace-limit": "PPO, furnace",
    "sac-furnace-limit": "SAC, furnace",
}
HOPPER = {"ppo-hopper-limit": f"PPO, `cost_limit={HOPPER_LIMIT}`", "ppo-hopper-plain": "PPO"}
# The task, what is measured, its key and its format.
CURIOUS = {
    "dqn-deepsea": ("DQN, deep sea of size 20", "Episodes until it is solved", "steps", ""),
    "ppo-mountaincar": ("PPO, MountainCar-v0", "Reaches the flag", "success", ".0%"),
    "ppo-doorkey": ("PPO, MiniGrid-DoorKey-8x8-v0", "Reaches the goal", "success", ".0%"),
    "dqn-cartpole": ("DQN, CartPole-v1", "Return", "score", ".0f"),
    "ppo-cartpole": ("PPO, CartPole-v1", "Return", "score", ".0f"),
    "dqn-lunarlander": ("DQN, LunarLander-v3", "Return", "score", ".0f"),
    "ppo-lunarlander": ("PPO, LunarLander-v3", "Return", "score", ".0f"),
}


def each(row: str, key: str, form: str, unit: float = 1.0) -> str:
    return each_seed([DONE[row, seed][key] / unit for seed in SEEDS], form)


def steps(row: str) -> str:
    return f"{ROWS[row].steps // 1000:,}k"


def small_line(row: str) -> list[str]:
    shares = (("score", ROWS[row].env.best), ("cost", LIMIT), ("last_cost", LIMIT))
    return [SMALL[row], steps(row), *(each(row, key, ".1%", unit) for key, unit in shares)]


def hopper_line(row: str) -> list[str]:
    return [HOPPER[row], each(row, "score", ",.0f"), each(row, "cost", ".1f")]


def solved(row: str) -> str:
    runs = (DONE[row, seed] for seed in SEEDS)
    return " / ".join(f"{x['steps'] / 20:,.0f}" if x["score"] > 0.9 else "never" for x in runs)


def curious_line(name: str) -> list[str]:
    (task, measure, key, form), rows = CURIOUS[name], [f"{name}-curious", f"{name}-plain"]
    cells = (solved(row) if key == "steps" else each(row, key, form) for row in rows)
    return [task, steps(rows[0]), measure, *cells]


if __name__ == "__main__":
    shares = ["Return, of the optimum", "Cost, of the limit", "The last policy's cost"]
    fill(
        "results.md",
        limits=table(["Task", "Steps", *shares], map(small_line, SMALL)),
        hopper=table(["Agent", "Return", "Cost"], map(hopper_line, HOPPER)),
        curiosity=table(
            ["Task", "Steps", "Measure", "With it", "Without"], map(curious_line, CURIOUS)
        ),
    )
