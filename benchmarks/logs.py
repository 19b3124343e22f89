"""Learning from logs, demonstrations and goals: the tables of that name in docs/results.md.

python benchmarks/logs.py bits    # measures this task again
python benchmarks/logs.py         # measures whatever has no result yet
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trials
from bits import Bits
from filelock import FileLock

import tfagents_lite as tfl
from tfagents_lite.cli.process import prepare_process

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "logs.jsonl"
SHARED = Path("runs/logs")
SEEDS = range(5)
Figures = dict[str, float]


def scored(policy: Any, env: Any, seed: int, episodes: int = 100) -> Any:
    return policy.evaluate(env, episodes, trials.SCORING_SEED + seed)


def taught(kind: Any, method: str, log: tfl.Dataset, updates: int, seed: int, **more: Any) -> Any:
    """An agent that has never seen the env."""
    spaces = {"observation_space": log.observation_space, "action_space": log.action_space}
    agent = kind(seed=seed, **spaces, **more)
    getattr(agent, method)(log, updates, verbose=0)
    return agent


def cloned(kind: Any, shipped: str, env: str, seed: int) -> Figures:
    teacher = tfl.load_policy(ROOT / "savedmodels" / shipped)
    clone = taught(kind, "imitate", teacher.record(50, env, seed), 20_000, seed)
    return {
        "score": scored(clone, env, seed).mean_return,
        "beside": scored(teacher, env, seed).mean_return,
    }


def imitate_cartpole(seed: int) -> Figures:
    return cloned(tfl.DQN, "dqn_cartpole", "CartPole-v1", seed)


def imitate_lunarlander(seed: int) -> Figures:
    return cloned(tfl.PPO, "ppo_lunarlander", "LunarLander-v3", seed)


def offline(
    kind: Any, log: tfl.Dataset, env: str, episodes: int, seed: int, updates: int, **more: Any
) -> Figures:
    return {
        name: scored(
            taught(kind, method, log, updates, seed, **more), env, seed, episodes
        ).mean_return
        for name, method in (("score", "fit_offline"), ("beside", "imitate"))
    }


def offline_cartpole(seed: int, **more: Any) -> Figures:
    teacher, env = tfl.load_policy(ROOT / "savedmodels/dqn_cartpole"), "CartPole-v1"
    log = teacher.record(200, env, seed, epsilon=1) + teacher.record(50, env, seed + 1)
    return offline(tfl.DQN, log, env, 100, seed, 20_000, **more)


def shared(name: str, make: Callable[[Path], Any]) -> Path:
    """Something that all the seeds use, made by the first to ask."""
    SHARED.mkdir(parents=True, exist_ok=True)
    with FileLock(SHARED / f"{name}.lock"):
        if not (SHARED / name).exists():
            make(SHARED / name)
    return SHARED / name


def cheetah_replay(path: Path) -> None:
    agent = tfl.TD3.from_preset("HalfCheetah-v5", seed=0)
    agent.fit(verbose=0)
    agent.experience.dataset().save(path)


def offline_halfcheetah(seed: int, **more: Any) -> Figures:
    log = tfl.Dataset.load(shared("cheetah.npz", cheetah_replay))
    return offline(tfl.TD3, log, "HalfCheetah-v5", 20, seed, 50_000, **more)


def iql_halfcheetah(seed: int) -> Figures:
    log = tfl.Dataset.load(shared("cheetah.npz", cheetah_replay))
    agent = taught(tfl.IQL, "fit_offline", log, 50_000, seed)
    score = scored(agent, "HalfCheetah-v5", seed, 20).mean_return
    return {"score": score, "beside": log.returns().mean()}


def pendulum_policies(path: Path) -> None:
    agent = tfl.SAC("Pendulum-v1", seed=0)
    for steps in (2000, 3000, 12_000):
        agent.fit(steps - agent.steps, verbose=0)
        agent.export(path)


def estimated(policy: Any, log: tfl.Dataset, seed: int, suffix: str = "", **more: Any) -> Figures:
    estimate = tfl.estimate_return(policy, log, 0.99, seed=seed, verbose=0, **more)
    truth = policy.record(1000, "Pendulum-v1", trials.SCORING_SEED).returns(0.99).mean()
    names = (f"{name}{suffix}" for name in ("score", "low", "high", "beside"))
    return dict(zip(names, (float(estimate), *estimate.interval, truth), strict=True))


def estimate_pendulum(seed: int, **more: Any) -> Figures:
    folder, env = shared("pendulum", pendulum_policies), "Pendulum-v1"
    policies = [tfl.load_policy(folder / version) for version in "123"]
    first, *rest = (x.record(100, env, 3 * seed + i, epsilon=0.3) for i, x in enumerate(policies))
    log, figures = sum(rest, first), {}
    for version, policy in enumerate(policies, 1):
        figures |= estimated(policy, log, seed, f" {version}", **more)
    return figures


def estimate_from_random(seed: int) -> Figures:
    policy = tfl.load_policy(ROOT / "savedmodels/td3_pendulum")
    return estimated(policy, tfl.record(None, "Pendulum-v1", 200, seed), seed)


def success(agent: Any, seed: int) -> float:
    agent.fit(100_000, verbose=0)
    return scored(agent, None, seed).success_rate


def bits(seed: int, **more: Any) -> Figures:
    return {
        name: success(tfl.DQN(Bits, seed=seed, hindsight=goals, **more), seed)
        for name, goals in (("score", 4), ("beside", 0))
    }


def pointmaze(seed: int, **more: Any) -> Figures:
    env, ends = "gymnasium_robotics:PointMaze_UMaze-v3", {"continuing_task": False}
    settings = {"env_kwargs": ends, "rollout_length": 4, "gamma": 0.98, **more}
    return {"score": success(tfl.SAC(env, seed=seed, hindsight=4, **settings), seed)}


TASKS = {
    task.__name__: task
    for task in (
        *(imitate_cartpole, imitate_lunarlander, offline_cartpole, offline_halfcheetah),
        *(iql_halfcheetah, estimate_pendulum, estimate_from_random, bits, pointmaze),
    )
}


def recorded() -> trials.Results:
    return trials.newest(RESULTS, "task")


def measure(name: str, seed: int) -> None:
    prepare_process(1)
    used = time.process_time()
    figures = TASKS[name](seed) | {"cpu_seconds": time.process_time() - used}
    line = json.dumps({"task": name, "seed": seed} | {k: round(x, 2) for k, x in figures.items()})
    with RESULTS.open("a") as file:
        file.write(line + "\n")
    print(line, flush=True)


if __name__ == "__main__":
    trials.run(__doc__, measure, dict.fromkeys(TASKS, SEEDS), recorded())
