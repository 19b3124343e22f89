"""Self-play and teams with PPO's defaults: the table of that name in docs/results.md.

python benchmarks/games.py kuhn_poker    # measures this row again
python benchmarks/games.py               # measures whatever has no result yet

The poker rows need `pip install open_spiel`. Time `speed` on an idle machine, with --jobs 1.
"""

import functools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import trials
from game_envs import Muted, Poker, chance_of_losing, exploitability, minimax, two_ply

import tfagents_lite as tfl
from tfagents_lite.cli.process import prepare_process

RESULTS = Path(__file__).parent / "results" / "games.jsonl"
SEEDS = range(1, 6)
EPISODES = {"kuhn_poker": 500_000, "leduc_poker": 2_000_000}
STEPS = {
    "tic_tac_toe": 4_200_000,
    "connect_four": 3_000_000,
    "simple_spread": 2_100_000,
    "speaker_listener": 1_000_000,
    "speaker_muted": 1_000_000,
}
_ROLLOUT, _TIMED = 4096, 40_960


def env_of(name: str) -> Any:
    from mpe2 import simple_speaker_listener_v4, simple_spread_v4
    from pettingzoo.classic import connect_four_v3, tictactoe_v3

    return {
        "tic_tac_toe": tictactoe_v3.env,
        "connect_four": connect_four_v3.env,
        "simple_spread": simple_spread_v4.parallel_env,
        "speaker_listener": simple_speaker_listener_v4.parallel_env,
        "speaker_muted": lambda: Muted(simple_speaker_listener_v4.parallel_env()),
    }.get(name, functools.partial(Poker, name))


def trained(name: str, seed: int) -> Any:
    if name.startswith("speaker"):
        model = tfl.Team(env_of(name), {"speaker_0": tfl.PPO, "listener_0": tfl.PPO}, seed=seed)
    else:
        model = tfl.PPO(env_of(name), seed=seed)
    if name in STEPS:
        model.fit(STEPS[name], verbose=0)
    # A hand of poker takes at least two steps.
    while (left := EPISODES.get(name, 0) - Poker.episodes) > _ROLLOUT:
        model.fit(left, verbose=0)
    return model


def scores(name: str, exported: Any) -> dict[str, float]:
    env, how = env_of(name), {"episodes": 1000, "seed": trials.SCORING_SEED}
    if name.startswith("speaker"):
        return {"score": tfl.Team(env, exported).evaluate(**how).mean_return}
    policy, generator = tfl.load_policy(exported), np.random.default_rng(0)
    if name in EPISODES:
        return {"score": exploitability(name, policy)}
    if name == "simple_spread":
        return {"score": policy.evaluate(env, **how).mean_return}
    found = {"random": policy.evaluate(env, opponent="random", **how).wins}
    if name == "connect_four":
        opponent = functools.partial(two_ply, generator)
        return found | {"score": policy.evaluate(env, opponent=opponent, **how).wins}
    games = policy.evaluate(env, 2000, how["seed"], opponent=functools.partial(minimax, generator))
    return found | {"score": np.sum(games.outcomes < 0), "losing": chance_of_losing(policy)}


def random_play(env: Any, steps: int) -> None:
    generator = np.random.default_rng(0)
    while steps > 0:
        env.reset(seed=steps)
        for _ in env.agent_iter():
            seen, _, terminated, truncated, _ = env.last()
            if terminated or truncated:
                env.step(None)
            else:
                legal, steps = np.flatnonzero(seen["action_mask"]), steps - 1
                env.step(int(legal[int(generator.random() * len(legal))]))


def speed(seed: int) -> dict[str, float]:
    """Steps a second, of the env alone and of training in it, taken in turns."""
    env = env_of("tic_tac_toe")
    agent = tfl.PPO(env, seed=seed)
    agent.fit(_TIMED, verbose=0)
    work = {
        "alone": functools.partial(random_play, env(), _TIMED),
        "training": functools.partial(agent.fit, _TIMED, verbose=0),
    }
    seconds = dict.fromkeys(work, 0.0)
    for name in [*work] * 2:
        began = time.perf_counter()
        work[name]()
        seconds[name] += time.perf_counter() - began
    found = {name: 2 * _TIMED / x for name, x in seconds.items()}
    return found | {"score": found["training"] / found["alone"]}


def recorded() -> trials.Results:
    return trials.newest(RESULTS, "row")


def measure(name: str, seed: int) -> None:
    prepare_process(1)
    if name == "speed":
        trials.record(RESULTS, name, seed, **speed(seed))
        return
    model = trained(name, seed)
    with tempfile.TemporaryDirectory() as folder:
        exported = model.export(folder)
        minutes = time.process_time() / 60
        figures = scores(name, exported)
    trials.record(RESULTS, name, seed, steps=model.steps, minutes=minutes, **figures)


if __name__ == "__main__":
    trials.run(__doc__, measure, dict.fromkeys([*EPISODES, *STEPS, "speed"], SEEDS), recorded())
