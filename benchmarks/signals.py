"""`cost_limit` and `curiosity`: the tables "A cost limit" and "Curiosity" in docs/results.md.

python benchmarks/signals.py ppo-generator-limit    # measures this row again
python benchmarks/signals.py                        # measures whatever has no result yet

The DoorKey rows need `pip install minigrid`.
"""

import functools
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gymnasium
import numpy as np
import trials
from small_envs import LIMIT, DeepSea, Furnace, Generator, SpeedLimit

import tfagents_lite as tfl
from tfagents_lite.cli.process import prepare_process

RESULTS = Path(__file__).parent / "results" / "signals.jsonl"
SEEDS = range(1, 6)
HOPPER_LIMIT = 25


def hopper() -> gymnasium.Env:
    return SpeedLimit(gymnasium.make("Hopper-v5"))


def door_key() -> gymnasium.Env:
    """Its view holds small codes as bytes, which would be taken for nearly black pixels."""
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("minigrid:MiniGrid-DoorKey-8x8-v0"),
        lambda seen: seen["image"].ravel().astype(np.float32),
        gymnasium.spaces.Box(0, 10, (7 * 7 * 3,)),
    )


class Row(NamedTuple):
    """The best of `evaluations`, of `episodes` each, is exported and scored on `scored` more."""

    agent: str
    env: Any
    steps: int
    evaluations: int
    episodes: int
    scored: int
    settings: dict[str, Any]


def pair(name: str, label: str, row: Row) -> dict[str, Row]:
    return {f"{name}-{label}": row, f"{name}-plain": row._replace(settings={})}


_LIMITED, _CURIOUS = {"cost_limit": LIMIT}, {"curiosity": True}
ROWS = {
    "ppo-generator-limit": Row("PPO", Generator, 300_000, 30, 100, 4000, _LIMITED),
    "ppo-furnace-limit": Row("PPO", Furnace, 300_000, 30, 100, 4000, _LIMITED),
    "sac-furnace-limit": Row("SAC", Furnace, 45_000, 30, 100, 4000, _LIMITED),
    **pair("dqn-deepsea", "curious", Row("DQN", DeepSea, 200_000, 40, 1, 1, _CURIOUS)),
    **pair(
        "ppo-mountaincar", "curious", Row("PPO", "MountainCar-v0", 100_000, 10, 10, 100, _CURIOUS)
    ),
    **pair("ppo-doorkey", "curious", Row("PPO", door_key, 1_000_000, 10, 20, 100, _CURIOUS)),
    **pair("dqn-cartpole", "curious", Row("DQN", "CartPole-v1", 50_000, 10, 10, 100, _CURIOUS)),
    **pair("ppo-cartpole", "curious", Row("PPO", "CartPole-v1", 100_000, 10, 10, 100, _CURIOUS)),
    **pair(
        "dqn-lunarlander", "curious", Row("DQN", "LunarLander-v3", 300_000, 20, 10, 100, _CURIOUS)
    ),
    **pair(
        "ppo-lunarlander", "curious", Row("PPO", "LunarLander-v3", 500_000, 20, 10, 100, _CURIOUS)
    ),
    **pair(
        "ppo-hopper",
        "limit",
        Row("PPO", hopper, 1_000_000, 20, 10, 50, {"cost_limit": HOPPER_LIMIT}),
    ),
}


def recorded() -> trials.Results:
    return trials.newest(RESULTS, "row")


def measure(name: str, seed: int) -> None:
    prepare_process(1)
    warnings.simplefilter("ignore")
    row, began = ROWS[name], time.process_time()
    env = functools.partial(DeepSea, shuffle_seed=seed) if row.env is DeepSea else row.env
    every = row.steps // row.evaluations
    callbacks = [tfl.callbacks.Evaluate(every=every, episodes=row.episodes)]
    callbacks += [tfl.callbacks.StopAtReturn(0.9)] if row.env is DeepSea else []
    with getattr(tfl, row.agent)(env, seed=seed, **row.settings) as agent:
        agent.fit(row.steps, callbacks, verbose=0)
        figures = {"steps": agent.steps, "minutes": (time.process_time() - began) / 60}
        if "cost_limit" in row.settings:
            last = agent.evaluate(episodes=row.scored, seed=trials.SCORING_SEED)
            figures |= {"last_score": last.mean_return, "last_cost": last.mean_cost}
        with tempfile.TemporaryDirectory() as folder, agent.using_best():
            policy = tfl.load_policy(agent.export(folder))
            result = policy.evaluate(env, row.scored, trials.SCORING_SEED)
    figures |= {} if result.mean_cost is None else {"cost": result.mean_cost}
    if name.startswith(("ppo-mountaincar", "ppo-doorkey")):
        reached = result.returns > (-200 if "mountaincar" in name else 0)
        figures["success"] = reached.mean()
    trials.record(RESULTS, name, seed, score=result.mean_return, **figures)


if __name__ == "__main__":
    trials.run(__doc__, measure, dict.fromkeys(ROWS, SEEDS), recorded(), per_process=5)
