"""Small agents, and ways to look inside them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tfagents_lite.agent.saving import snapshot
from tfagents_lite.experience.buffer import Returns
from tfagents_lite.state import as_array

ROOT = Path(__file__).parents[2]
CONTINUOUS = ["DDPG", "TD3", "SAC", "XQC"]
FOR_LOGS = ["IQL", "Bandit"]
FOR_ENVS = ["DQN", "A2C", "PPO", *CONTINUOUS, "PGPE"]
ALL = [*FOR_ENVS, *FOR_LOGS]
GRADIENT = [name for name in ALL if name != "PGPE"]
XLA = {"jit_compile": True}

_REPLAY = {"batch_size": 8, "warmup_steps": 16, "replay_capacity": 500, "rollout_length": 2}
_REPLAY |= {"n_step": 1, "normalize_observations": False}
_SMALL = {
    "A2C": {"rollout_length": 4},
    "PPO": {"rollout_length": 4, "batch_size": 4, "passes": 2},
    "PGPE": {"population_size": 4},
}


def small_settings(name, **settings):
    # XLA takes seconds to compile each agent, so tests that are not about it go without.
    return {"hidden_units": (8,), "jit_compile": False, **_SMALL.get(name, _REPLAY), **settings}


def small(name, env=None, kind=None, **settings):
    """An agent that starts to learn within a few steps, on `env` or on a fitting task."""
    if env is None and "action_space" not in settings:
        env = task_for(name)
    if env is not None and not (hasattr(env, "reset") and not isinstance(env, type)):
        settings.setdefault("num_envs", 2)
    return (kind or getattr(tfl, name))(env, **small_settings(name, **{"seed": 0, **settings}))


def task_for(name):
    return "Pendulum-v1" if name in CONTINUOUS else "CartPole-v1"


def actions_for(name):
    return spaces.Box(-1, 1, (1,)) if name in CONTINUOUS else spaces.Discrete(2)


def train(agent, steps, *callbacks, **options):
    return agent.fit(steps, callbacks, verbose=0, **options).history


def whole_state(agent):
    """Every array that a checkpoint would hold."""
    return {name: as_array(x) for name, x in snapshot(agent, replay=True)[1].items()}


def same_weights(first, second):
    pairs = zip(first.get_weights(), second.get_weights(), strict=True)
    return all(np.array_equal(a, b) for a, b in pairs)


def assert_resumes_exactly(agent, before, after):
    train(agent, before)
    loaded = tfl.load(agent.save("agent.tfl"))
    train(agent, after)
    assert not same_weights(agent, loaded)
    train(loaded, after)
    assert same_weights(agent, loaded)


def replayed(agent, count=512, n_step=1):
    returns = Returns(n_step, 0.5, lambda x: x)
    drawn = agent.experience.buffer.sample(count, tf.constant([1, 2]), returns)
    return tf.nest.map_structure(lambda x: None if x is None else x.numpy(), drawn)


def child_environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def python(*arguments, check=True, **variables):
    """Run a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=child_environment(**variables),
        capture_output=True,
        text=True,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
