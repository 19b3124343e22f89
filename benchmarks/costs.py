"""What single features cost. Each measurement gets a new process; keep the machine idle.

python benchmarks/costs.py [NAME ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium
import numpy as np
import psutil
from measure import our_settings
from workloads import WORKLOADS

import tfagents_lite as tfl
from tfagents_lite.cli.process import prepare_process, threads_for

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "costs.json"
Figures = dict[str, float]


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def interleaved(agents: dict[str, Any], steps: int, rounds: int = 5) -> Figures:
    """The median seconds that each agent takes for `steps`, after one untimed round."""
    times = [
        {name: seconds(lambda a=a: a.fit(steps, verbose=0)) for name, a in agents.items()}
        for _ in range(rounds + 1)
    ]
    return {name: median(each[name] for each in times[1:]) for name in agents}


def megabytes(process: psutil.Process | None = None) -> float:
    return (process or psutil.Process()).memory_info().rss / 1e6


def _batch_norm(workload: str, rollouts: int) -> Figures:
    w = WORKLOADS[workload]
    settings = our_settings(w) | {"updates_per_rollout": 50, "warmup_steps": 0}
    prepare_process(threads_for(w.hidden, settings["batch_size"]))
    kinds = ("none", "batch")
    agents = {k: tfl.DDPG(w.env, seed=0, **settings | {"normalization": k}) for k in kinds}
    return {k: 1e6 * t / (50 * rollouts) for k, t in interleaved(agents, rollouts).items()}


def batch_norm_small() -> Figures:
    return _batch_norm("ddpg-small", 10)


def batch_norm_cheetah() -> Figures:
    return _batch_norm("ddpg-cheetah", 2)


def matmul() -> Figures:
    square = np.ones((1500, 1500), np.float32)
    return {"gflops": 2 * 1500**3 / min(seconds(lambda: square @ square) for _ in range(20)) / 1e9}


def act() -> Figures:
    prepare_process(1)
    agent, seen = tfl.DQN("CartPole-v1", hidden_units=(64, 64)), np.zeros(4, np.float32)
    return {"microseconds": 1e6 * median(seconds(lambda: agent.act(seen)) for _ in range(3000))}


def replay() -> Figures:
    prepare_process(1)
    settings = our_settings(WORKLOADS["dqn-small"]) | {"num_envs": 4, "rollout_length": 1}
    agents = {}
    for kind in ("uniform", "prioritized"):
        for size in (10_000, 1_000_000):
            full = {"replay_capacity": size, "warmup_steps": size, "prioritized": kind != "uniform"}
            agents[f"{kind} {size}"] = tfl.DQN("tf/CartPole-v1", seed=0, **settings | full)
            agents[f"{kind} {size}"].fit(size, verbose=0)
    return {name: 1e6 * t / 10_000 for name, t in interleaved(agents, 10_000).items()}


def memory() -> Figures:
    prepare_process(1)
    settings = our_settings(WORKLOADS["dqn-small"]) | {"num_envs": 8, "rollout_length": 2}
    agent, sizes = tfl.DQN("CartPole-v1", seed=0, **settings), {}
    for total in (50_000, 500_000):
        agent.fit(total - agent.steps, [tfl.callbacks.TensorBoard()], verbose=0)
        sizes[str(total)] = megabytes()
    return sizes


def pong() -> Figures:
    prepare_process(0)
    settings = our_settings(WORKLOADS["dqn-pong"]) | {"replay_capacity": 100_000}
    agent = tfl.DQN("ALE/Pong-v5", seed=0, **settings | {"warmup_steps": 15_000})
    agent.fit(20_000, verbose=0)
    arrays = agent.experience.buffer.variables.values()
    stored = sum(x.shape.num_elements() * x.dtype.size for x in arrays)
    return {"replay_megabytes": stored / 1e6, "process_megabytes": megabytes()}


def watching() -> Figures:
    """The share of a default run, compiling aside, that logs and checkpoints take."""
    prepare_process(1)
    from tfagents_lite.cli.run_files import ProgressFile

    spent = []

    def timed(hook: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: spent.append(seconds(lambda: hook(*arguments)))

    callbacks = [ProgressFile(Path()), tfl.callbacks.TensorBoard(), tfl.callbacks.Checkpoint("c")]
    for callback in callbacks:
        for name in ("on_train_begin", "on_epoch_end", "on_train_stop", "on_train_end"):
            setattr(callback, name, timed(getattr(callback, name)))
    agent = tfl.DQN.from_preset("CartPole-v1", seed=0)
    agent.fit(2000, verbose=0)
    total = seconds(lambda: agent.fit(callbacks=callbacks, verbose=0))
    return {"percent": 100 * sum(spent) / total}


def command_help() -> Figures:
    command = [sys.executable, "-m", "tfagents_lite", "--help"]
    return {"seconds": median(seconds(lambda: subprocess.check_output(command)) for _ in range(5))}


def pgpe() -> Figures:
    prepare_process(1)
    times = {}
    for seed in range(3):
        agent = tfl.PGPE.from_preset("tf/CartPole-v1", seed=seed)
        agent.fit(1, verbose=0)  # The first generation compiles.
        times[f"seconds {seed}"] = seconds(lambda a=agent: a.fit(verbose=0))
        times[f"score {seed}"] = agent.evaluate("CartPole-v1", 100, seed).mean_return
    return times


def _any_batch(card: dict[str, Any], size: int) -> dict[str, np.ndarray]:
    """Ones, so that a mask allows every action, and in a game the first agent's name."""
    batch = {}
    for key, spec in card["inputs"].items():
        shape = (size, *spec["shape"][1:])
        if spec["dtype"] == "string":
            batch[key] = np.full(shape, card["spaces"]["group"]["agents"][0], object)
        else:
            batch[key] = np.ones(shape, spec["dtype"])
    return batch


def export() -> Figures:
    prepare_process(1)
    figures = {}
    for version in sorted(ROOT.glob("savedmodels/*/1")):
        policy, name = tfl.load_policy(version), version.parent.name
        files = (path for path in version.rglob("*") if path.is_file())
        figures[f"{name} kilobytes"] = sum(path.stat().st_size for path in files) / 1000
        for size in (1, 256):
            batch = _any_batch(policy.card, size)

            def ask(run: Any = policy._run, batch: Any = batch) -> None:
                run("serving_default", batch)

            figures[f"{name} {size}"] = 1e6 * median(seconds(ask) for _ in range(500))
    return figures


def slow_cartpole() -> gymnasium.Env:
    return gymnasium.wrappers.TransformReward(
        gymnasium.make("CartPole-v1"), lambda reward: time.sleep(0.02) or reward
    )


def _steps_per_second(agent: Any, steps: int) -> float:
    agent.fit(steps // 2, verbose=0)
    # Asynchronous workers start one by one, and the first need not wait for the last.
    while agent.settings.workers and any(
        worker.starting for worker in agent._trainer.pool()._workers
    ):
        agent.fit(steps // 8, verbose=0)
    return steps / seconds(lambda: agent.fit(steps, verbose=0))


def workers() -> Figures:
    prepare_process(1)
    figures = {}
    settings = {"seed": 0, "warmup_steps": 0}
    for count in (1, 8):
        with tfl.DQN(slow_cartpole, workers=count, **settings) as agent:
            figures[str(count)] = _steps_per_second(agent, 192 * count)
            family = psutil.Process().children(recursive=True)
            busy = [p for p in family if "ray::Worker" in p.cmdline()[0]]
            figures["megabytes"] = median(map(megabytes, busy))
            figures["own_megabytes"] = median(p.memory_full_info().uss / 1e6 for p in busy)
    with tfl.DQN(slow_cartpole, subprocess=True, num_envs=8, **settings) as agent:
        figures["subprocess"] = _steps_per_second(agent, 1536)
    return figures


def ceiling() -> Figures:
    """Transitions per second of the learner process's CPU time, in which waiting does not count."""
    prepare_process(1)
    figures = {}
    for name, env, updates in (("DQN", "CartPole-v1", 16), ("DDPG", "Pendulum-v1", 64)):
        settings = {"rollout_length": 32, "updates_per_rollout": updates, "warmup_steps": 0}
        with getattr(tfl, name)(env, seed=0, workers=2, **settings) as agent:
            agent.fit(640, verbose=0)
            before, used = agent.steps, time.process_time()
            agent.fit(3200, verbose=0)
            figures[name] = (agent.steps - before) / (time.process_time() - used)
    return figures


def ddpg_on_workers() -> Figures:
    prepare_process(1)
    scores = {}
    for seed in range(3):
        settings = {"workers": 4, "num_envs": 4, "rollout_length": 8, "updates_per_rollout": 32}
        with tfl.DDPG.from_preset("Pendulum-v1", seed=seed, **settings) as agent:
            agent.fit(verbose=0)
        scores[str(seed)] = agent.evaluate(episodes=100, seed=seed).mean_return
    return scores


MEASUREMENTS = {
    function.__name__: function
    for function in (
        *(batch_norm_small, batch_norm_cheetah, matmul, act, replay, memory, pong, watching),
        *(command_help, pgpe, export, workers, ceiling, ddpg_on_workers),
    )
}


def record(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        figures = {key: round(value, 2) for key, value in MEASUREMENTS[name]().items()}
    print(name, figures, flush=True)
    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(kept | {name: figures}, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        record(sys.argv[1])
    else:
        for name in sys.argv[1:] or MEASUREMENTS:
            subprocess.run([sys.executable, __file__, name], check=True)
