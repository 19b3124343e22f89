"""PPO in JAX envs: the table of that name in docs/results.md. Run it with .venv-jax/bin/python.

python benchmarks/jax_envs.py breakout    # measures this row again
python benchmarks/jax_envs.py             # measures whatever has no result yet

Time the rows named speed-* on an idle machine, with --jobs 1.
"""

import os
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import keras
import trials

import tfagents_lite as tfl
from tfagents_lite.cli.process import prepare_process

RESULTS = Path(__file__).parent / "results" / "jax_envs.jsonl"
GAMES = {"breakout": "gymnax/Breakout-MinAtar", "space_invaders": "gymnax/SpaceInvaders-MinAtar"}
STEPS = 5_000_000
MINATAR = {
    "encoder": lambda: keras.layers.Flatten(),
    "hidden_units": (64, 64),
    "activation": "relu",
    "num_envs": 64,
    "batch_size": 512,
    "passes": 3,
    "entropy_weight": 0.01,
    "learning_rate": f"linear(0.002, 0, {STEPS})",
}
SEEDS = dict.fromkeys(GAMES, range(1, 6)) | dict.fromkeys(["speed-small", "speed-board"], (1, 2, 3))
_SECONDS = 4


def speed(name: str, seed: int) -> dict[str, float]:
    """Steps a second of `fit` in each Connect Four, taken in turns."""
    from pettingzoo.classic import connect_four_v3

    def flat() -> keras.Layer:
        board = keras.layers.Lambda(lambda seen: seen["observation"])
        return keras.Sequential([board, keras.layers.Flatten()])

    small = {"encoder": flat, "hidden_units": (64, 64), "num_envs": 256, "rollout_length": 32}
    settings = small if name == "speed-small" else {}
    envs = {"pgx": "pgx/connect_four", "pettingzoo": connect_four_v3.env}
    agents = {key: tfl.PPO(env, seed=seed, **settings) for key, env in envs.items()}
    speeds = {key: [4096.0] for key in envs}
    for key in [*envs] * 4:
        agent = agents[key]
        before, began, steps = agent.steps, time.perf_counter(), int(_SECONDS * speeds[key][-1])
        agent.fit(steps, verbose=0, steps_per_epoch=steps)
        speeds[key].append((agent.steps - before) / (time.perf_counter() - began))
    found = {key: sum(x[-2:]) / 2 for key, x in speeds.items()}
    return found | {"score": found["pgx"] / found["pettingzoo"]}


def recorded() -> trials.Results:
    return trials.newest(RESULTS, "row")


def measure(name: str, seed: int) -> None:
    prepare_process(1)
    if name not in GAMES:
        trials.record(RESULTS, name, seed, **speed(name, seed))
        return
    agent = tfl.PPO(GAMES[name], seed=seed, **MINATAR)
    agent.fit(STEPS, verbose=0)
    minutes = time.process_time() / 60
    with tempfile.TemporaryDirectory() as folder:
        result = tfl.load_policy(agent.export(folder)).evaluate(
            GAMES[name], 200, trials.SCORING_SEED
        )
    trials.record(RESULTS, name, seed, score=result.mean_return, steps=STEPS, minutes=minutes)


if __name__ == "__main__":
    trials.run(__doc__, measure, SEEDS, recorded())
