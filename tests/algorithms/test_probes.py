"""Tasks whose right answers are known, for every agent."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import (
    CONTINUOUS,
    GRADIENT,
    XLA,
    actions_for,
    replayed,
    small,
    train,
)
from tests.helpers.envs import Bandit, Counter
from tfagents_lite.schedules import Linear

QUICK = {
    "DQN": {"tau": 0.2},
    "DDPG": {"tau": 0.2},
    "TD3": {"tau": 0.4},
    "IQL": {"tau": 0.2, "expectile": 0.7},  # Nearer 1, so small a network's errors add up.
    "SAC": {"tau": 0.2, "temperature": 1e-4, "learn_temperature": False},
    "XQC": {"tau": 0.2, "temperature": 1e-6, "target_entropy": -50},
}


class Noise(Counter):
    """Observes noise. A constant has no variance, so batch-norm would magnify its mean's lag."""

    def observe(self):
        return self.np_random.uniform(0, 2, 1).astype(np.float32)


@pytest.mark.parametrize(
    ("terminates", "length", "expected"),
    [(False, 5, 10), pytest.param(True, 1, 1, marks=pytest.mark.slow)],
)
@pytest.mark.every_agent
@pytest.mark.parametrize("name", [name for name in GRADIENT if name != "Bandit"])
def test_time_limits_bootstrap_and_terminations_do_not(name, terminates, length, expected):
    env = functools.partial(Noise, length, terminates, actions_for(name))
    rate = Linear(0.05, 0, 4000)
    jit = False if terminates else "auto"  # Each agent takes the default path once, and the other.
    agent = small(name, env, gamma=0.9, learning_rate=rate, jit_compile=jit, **QUICK.get(name, {}))
    train(agent, 4000)
    assert agent.value([[1.0]]) == pytest.approx([expected], rel=0.03)


@pytest.mark.every_agent
@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["PGPE", "DQN", "A2C", "PPO"])
def test_the_paying_action_is_found_from_a_negative_start(name):
    env = Bandit(spaces.Discrete(3, start=-1), lambda action: action == -1)
    agent = small(name, env, learning_rate=0.02, jit_compile="auto")
    train(agent, 400)
    assert set(env.actions) == {-1, 0, 1}
    agent.save("agent.tfl")
    for policy in (agent, tfl.load("agent.tfl"), tfl.load_policy(agent.export("out"))):
        assert policy.act([1.0]) == -1
    assert agent.act([1.0], action_mask=[0, 0, 1]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CONTINUOUS, "A2C", "PPO", "PGPE"])
def test_the_best_action_is_found_inside_lopsided_bounds(name):
    box = spaces.Box(np.float32([0, -3]), np.float32([10, -1]))
    env = Bandit(box, lambda action: -np.square((action - [2, -2.5]) / [5, 1]).sum())
    settings = {"learning_rate": Linear(0.01, 0, 5000), "hidden_units": (32, 32)}
    if name in CONTINUOUS:
        settings |= {"batch_size": 64, "warmup_steps": 300, "learning_rate": Linear(0.003, 0, 5000)}
    if name == "PPO":  # Its batches of 4 are too noisy for larger steps.
        settings |= {"learning_rate": Linear(0.002, 0, 5000)}
    if name == "DDPG":  # A ReLU critic peaks at a kink, which can be far from the best action.
        settings |= {"activation": "silu"}
    if name == "PGPE":
        settings |= {"hidden_units": (), "population_size": 16}
    agent = small(name, env, **settings, **XLA)
    train(agent, 5000)
    assert (agent.act([1.0]) - [2, -2.5]) / [5, 1] == pytest.approx([0, 0], abs=0.25)


@pytest.mark.slow
def test_huge_noise_stays_in_bounds_and_replay_holds_what_was_done():
    env = Bandit(spaces.Box(np.float32([0, -3]), np.float32([10, -1])), lambda action: action[0])
    agent = small("DDPG", env, noise_scale=100, noise="ou")
    train(agent, 100)
    drawn = replayed(agent)
    assert {0, 10} <= {action[0] for action in env.actions}
    assert 5 + 5 * drawn.action[:, 0] == pytest.approx(drawn.reward, abs=1e-5)


class Echo(gymnasium.Env):
    """Pays 1 for repeating the four bits that it shows."""

    observation_space = action_space = spaces.MultiBinary(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(0, 2, 4, np.int8)
        return self.bits, {}

    def step(self, action):
        right = float(np.array_equal(action, self.bits))
        return self.reset()[0], right, False, False, {}


@pytest.mark.slow
def test_a2cs_defaults_learn_to_echo_bits_in_a_short_run():
    every, right = np.int8(list(itertools.product([0, 1], repeat=4))), []
    for seed in range(3):
        agent = tfl.A2C(Echo, seed=seed, gamma=0.4)
        train(agent, 1500)
        right.append((agent.predict(every)["action"] == every).all(axis=1))
    # Chance is 1 in 16. Some seeds settle with a few patterns wrong.
    assert np.mean(right) > 0.7
