"""Time one library on one workload, once for each line of input, and print each result as JSON.

    echo 3 | python benchmarks/measure.py LIBRARY WORKLOAD THREADS

A line gives the seconds to aim at. Our own library sets its threads as its command line does.
"""

import itertools
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from workloads import REPLAY_CAPACITY, TARGET_UPDATE_STEPS, WORKLOADS, Workload

STARTED = time.perf_counter()
# Train for some steps, and count the optimizer steps that the critic or Q-network has taken.
Trainer = tuple[Callable[[int], Any], Callable[[], int]]


def our_settings(w: Workload) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "hidden_units": w.hidden,
        "num_envs": w.num_envs,
        "rollout_length": w.rollout,
        "learning_rate": 3e-4,
        "normalize_observations": False,
        "normalize_rewards": False,
    }
    if w.warmup:
        settings |= {
            "batch_size": w.batch,
            "warmup_steps": w.warmup,
            "replay_capacity": REPLAY_CAPACITY,
            "updates_per_rollout": w.updates_per_rollout,
            "n_step": 1,
        }
    if w.lstm_units:
        # sb3-contrib's gradients also run through a whole rollout of an env.
        settings |= {"memory": "lstm", "memory_units": w.lstm_units, "sequence_length": w.rollout}
    extra = {
        "DQN": {
            "activation": "relu",
            "double": False,
            "dueling": False,
            "tau": 1,
            "target_update_steps": TARGET_UPDATE_STEPS,
        },
        "DDPG": {"normalization": "none"},
        "SAC": {"normalization": "none", "unit_norm": False},
        "A2C": {"optimizer": "rmsprop"},
        "PPO": {
            "batch_size": w.batch,
            "passes": w.updates_per_rollout * w.batch // w.rollout_steps,
        },
    }
    return settings | extra.get(w.algorithm, {})


def _one_env(w: Workload) -> Any:
    import gymnasium

    from tfagents_lite.envs.maker import EnvMaker

    class Computing(gymnasium.Wrapper):
        """Keeps a core and Python's lock busy, as a simulator written in Python does."""

        def step(self, action: Any) -> Any:
            until = time.perf_counter() + w.env_seconds
            result = self.env.step(action)
            while time.perf_counter() < until:
                pass
            return result

    env = EnvMaker(w.env).factory()
    return Computing(env) if w.env_seconds else env


def env_alone(w: Workload) -> Trainer:
    env, steps = _one_env(w), 0
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(99)]
    cycle = itertools.cycle([action if action.shape else int(action) for action in actions])

    def play(count: int) -> None:
        nonlocal steps
        steps += count
        for action in itertools.islice(cycle, count):
            if any(env.step(action)[2:4]):
                env.reset()

    return play, lambda: steps // w.rollout_steps * w.updates_per_rollout


def _idle_env(w: Workload) -> Any:
    import tensorflow as tf

    import tfagents_lite as tfl

    real = _one_env(w)
    first = real.reset(seed=0)[0]
    first = first.astype("float32") if first.dtype.kind == "f" else first

    class Idle(tfl.envs.Environment):
        observation_space, action_space = real.observation_space, real.action_space
        max_episode_steps = 200

        def initial_state(self, key: Any) -> Any:
            return tf.repeat(first[None], self.num_envs, axis=0)

        def advance(self, state: Any, action: Any, key: Any) -> Any:
            return state, tf.ones(self.num_envs), tf.zeros(self.num_envs, tf.bool)

    return Idle()


def ours(w: Workload, way: str) -> Trainer:
    from tfagents_lite.cli.process import prepare_process, threads_for

    settings = our_settings(w)
    if way != "tfl-unset":
        prepare_process(threads_for(w.hidden, w.batch, images=not w.hidden or "MinAtar" in w.env))
    import tfagents_lite as tfl

    prefix = {"tfl-tf": "tf/", "tfl-gymnax": "gymnax/"}.get(way, "")
    env = _idle_env(w) if way == "tfl-learner" else prefix + w.env
    if "MinAtar" in w.env:
        import keras

        settings["encoder"] = keras.layers.Flatten()  # As in rejax.
    if w.env_seconds and way != "tfl-learner":
        env = _one_env(w)
    settings |= {"overlap": False} if way == "tfl-serial" else {}
    settings |= {"env_thread": "caller"} if way == "tfl-own" else {}
    settings |= {} if w.hidden else {"frame_stack": 4}
    agent = getattr(tfl, w.algorithm)(env, seed=0, **settings)
    optimizer = getattr(agent, "critic_optimizer", agent.optimizer)
    # One long epoch, since the peers log nothing either.
    return lambda steps: agent.fit(steps, (), 0, steps_per_epoch=10**9), lambda: int(
        optimizer.iterations
    )


def _peer_env(w: Workload) -> Any:
    import gymnasium
    from stable_baselines3.common.env_util import make_vec_env

    if w.hidden:
        return make_vec_env(
            lambda: gymnasium.make(w.env, disable_env_checker=True), w.num_envs, seed=0
        )
    import ale_py  # noqa: F401

    frames = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(w.env, frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(frames, 4)


def stable_baselines(w: Workload, jax: bool, threads: int) -> Trainer:
    import numpy as np
    import stable_baselines3
    import torch
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(threads)
    library = __import__("sbx") if jax else stable_baselines3
    env = _peer_env(w)
    settings: dict[str, Any] = {"learning_rate": 3e-4, "seed": 0}
    if w.hidden:
        settings["policy_kwargs"] = {"net_arch": list(w.hidden)}
    if w.algorithm != "A2C":
        settings["batch_size"] = w.batch
    if w.warmup:
        settings |= {
            "learning_starts": w.warmup,
            "buffer_size": REPLAY_CAPACITY,
            "train_freq": w.rollout,
            "gradient_steps": w.updates_per_rollout,
        }
    else:
        settings["n_steps"] = w.rollout
    if w.algorithm == "DQN":
        settings["target_update_interval"] = TARGET_UPDATE_STEPS
    if w.algorithm == "DDPG":
        size = env.action_space.shape
        settings["action_noise"] = NormalActionNoise(np.zeros(size), np.full(size, 0.1))
    policy, algorithm = "MlpPolicy" if w.hidden else "CnnPolicy", getattr(library, w.algorithm)
    if w.lstm_units:
        from sb3_contrib import RecurrentPPO

        policy, algorithm = "MlpLstmPolicy", RecurrentPPO
        one_core = {"shared_lstm": True, "enable_critic_lstm": False}
        settings["policy_kwargs"] |= {"lstm_hidden_size": w.lstm_units, **one_core}
    model = algorithm(policy, env, **settings)

    def updates() -> int:
        if jax:
            return int((getattr(model.policy, "qf_state", None) or model.policy.vf_state).step)
        optimizer = getattr(model, "critic", model.policy).optimizer
        return int(next(iter(optimizer.state.values()))["step"])

    return lambda steps: model.learn(steps, reset_num_timesteps=False, log_interval=None), updates


def rejax_trainer(w: Workload) -> Trainer:
    import jax
    import rejax

    if w.algorithm == "DQN":
        # It takes one step per env between updates, so a rollout of four is four envs.
        algorithm = rejax.DQN.create(
            env=w.env,
            num_envs=w.rollout_steps,
            batch_size=w.batch,
            buffer_size=REPLAY_CAPACITY,
            fill_buffer=w.warmup,
            target_update_freq=TARGET_UPDATE_STEPS,
            ddqn=False,
            agent_kwargs={"activation": "relu"},
        )
    else:
        # It has no A2C, which is PPO with one pass over one batch.
        batches = w.rollout_steps // w.batch
        algorithm = rejax.PPO.create(
            env=w.env,
            num_envs=w.num_envs,
            num_steps=w.rollout,
            num_minibatches=batches,
            num_epochs=w.updates_per_rollout // batches,
            agent_kwargs={"activation": "tanh", "hidden_layer_sizes": w.hidden},
        )
    state = algorithm.init_state(jax.random.PRNGKey(0))
    loop = jax.jit(
        lambda state, count: jax.lax.fori_loop(
            0, count, lambda _, s: algorithm.train_iteration(s), state
        )
    )

    def train(steps: int) -> None:
        nonlocal state
        state = jax.block_until_ready(loop(state, steps // w.rollout_steps))

    return train, lambda: int((state.q_ts if w.algorithm == "DQN" else state.critic_ts).step)


def measure(library: str, w: Workload, threads: int) -> Iterator[dict[str, float]]:
    if library.startswith("tfl"):
        train, updates = ours(w, library)
    elif library == "env":
        train, updates = env_alone(w)
    elif library == "rejax":
        train, updates = rejax_trainer(w)
    else:
        train, updates = stable_baselines(w, library == "sbx", threads)
    train(w.warmup + 2 * w.rollout_steps)
    startup = time.perf_counter() - STARTED

    def timed(rollouts: int) -> float:
        began = time.perf_counter()
        train(rollouts * w.rollout_steps)
        return time.perf_counter() - began

    timed(1)  # Some libraries compile once more for their second call.
    rollouts = 1
    while (elapsed := timed(rollouts)) < 0.2:
        rollouts *= 4
    pace = rollouts / elapsed
    for line in sys.stdin:
        rollouts = max(1, round(pace * float(line)))
        before, elapsed = updates(), timed(rollouts)
        made, expected = updates() - before, rollouts * w.updates_per_rollout
        if made != expected:
            raise SystemExit(f"{library} made {made} updates on {w.name}, not {expected}")
        yield {
            "threads": threads,
            "steps_per_second": rollouts * w.rollout_steps / elapsed,
            "startup_seconds": startup,
            "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }


if __name__ == "__main__":
    library, name, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if library in ("sbx", "rejax") and threads == 1:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX sizes its pools from this.
    for result in measure(library, WORKLOADS[name], threads):
        print(json.dumps(result), flush=True)
