"""Judge the defaults on varied tasks, beside the last release's defaults.

python benchmarks/breadth.py sac-hopper    # measures this row again
python benchmarks/breadth.py               # measures whatever has no result yet
"""

from pathlib import Path
from typing import NamedTuple

import probes  # noqa: F401 - registers them
import trials

RESULTS = Path(__file__).parent / "results" / "breadth.jsonl"
# The format of the last release's settings files, which stands for its defaults.
RELEASED = 2


class Task(NamedTuple):
    env: str
    episodes: int
    steps: dict[str, int]
    """By agent."""


# Defaults may be tuned on these, with seeds from 100 up.
TUNED_ON = [
    Task("FrozenLake-v1", 300, {"DQN": 30_000, "PPO": 60_000}),
    Task("Taxi-v4", 30, {"DQN": 50_000}),
    Task("CliffWalking-v1", 1, {"DQN": 20_000, "PPO": 60_000}),
    Task("LunarLander-v3", 10, {"DQN": 60_000}),
    Task("LunarLanderContinuous-v3", 10, {"SAC": 25_000}),
    Task("InvertedDoublePendulum-v5", 10, {"SAC": 50_000}),
    Task("Reacher-v5", 30, {"SAC": 15_000, "DDPG": 15_000}),
    Task("Hopper-v5", 5, {"TD3": 30_000}),
    Task("Catch-v0", 50, {"DQN": 10_000, "A2C": 50_000}),
    Task("Pricing-v0", 300, {"DQN": 20_000}),
    Task("WideBounds-v0", 300, {"SAC": 30_000}),
]
# No default is ever chosen by its score on these.
HELD_OUT = [
    Task("Blackjack-v1", 2000, {"DQN": 20_000}),
    Task("BipedalWalker-v3", 3, {"PPO": 100_000}),
    Task("InvertedPendulum-v5", 5, {"DDPG": 15_000, "XQC": 15_000, "PGPE": 100_000}),
    Task("Pusher-v5", 20, {"TD3": 20_000}),
    Task("HalfCheetah-v5", 2, {"SAC": 30_000}),
    Task("Swimmer-v5", 2, {"PPO": 60_000}),
    Task("NoisyBandit-v0", 2000, {"DQN": 10_000, "A2C": 20_000}),
    Task("Umbrella-v0", 1000, {"DQN": 20_000}),
    Task("DeepSea-v0", 1, {"DQN": 20_000}),
    Task("Inventory-v0", 200, {"DQN": 20_000}),
    Task("Boiler-v0", 20, {"SAC": 10_000, "DDPG": 10_000}),
]


def row_name(agent: str, task: Task) -> str:
    return f"{agent}-{task.env.split('-')[0]}".lower()


ROWS = {row_name(agent, x): (agent, x) for x in TUNED_ON + HELD_OUT for agent in x.steps}


def seeds_of(name: str) -> range:
    # Runs of these either find their way or do not, so three seeds say little.
    return range(10 if name.split("-")[1] in ("inverteddoublependulum", "frozenlake") else 3)


def measure(name: str, seed: int) -> None:
    import tfagents_lite as tfl
    from tfagents_lite.checkpoints.upgrade import former_defaults

    kind, task = ROWS[name.removesuffix("-released")]
    settings = former_defaults(RELEASED, kind, {}, False) if name not in ROWS else {}
    scores = []
    with getattr(tfl, kind)(task.env, seed=seed, **settings) as agent, agent.evaluator() as judge:
        for tenths in (8, 1, 1):
            agent.fit(task.steps[kind] * tenths // 10, verbose=0)
            limit = 100 if task.env == "CliffWalking-v1" else None  # It has none of its own.
            scores.append(judge.run(task.episodes, trials.SCORING_SEED + seed, limit).mean_return)
    trials.record(RESULTS, name, seed, score=sum(scores) / 3, last=scores[-1])


if __name__ == "__main__":
    names = [name + suffix for suffix in ("-released", "") for name in ROWS]
    seeds = {name: seeds_of(name) for name in names}
    trials.run(__doc__, measure, seeds, trials.newest(RESULTS, "row"), per_process=12)
