"""Gymnasium envs: interruptions, vector envs and sloppy replies."""

import functools
import itertools
import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import tfagents_lite as tfl
from tests.helpers.agents import actions_for, replayed, same_weights, small, train, whole_state
from tests.helpers.envs import Counter, Sloppy


def test_ctrl_c_drops_the_unfinished_rollout_and_leaves_the_agent_usable():
    def interrupt(env):
        if env.total == 43:
            signal.raise_signal(signal.SIGINT)

    env = Counter(length=1000, trouble=interrupt)
    agent = small("DQN", env, rollout_length=4)
    with pytest.raises(KeyboardInterrupt):
        train(agent, 1000)
    assert (env.total, agent.steps) == (43, 40)
    train(agent, 20)
    assert agent.steps == 60
    drawn = replayed(agent, n_step=2)
    gap = drawn.next_observation["observation"] - drawn.observation["observation"]
    assert set(gap.ravel()) == {1, 2}


@pytest.mark.slow
def test_ctrl_c_stops_a_tensorflow_env_too():
    agent = small("DQN", "tf/CartPole-v1")
    train(agent, 100)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        train(agent, 10**6, steps_per_epoch=10**6)
    stopped = agent.steps
    train(agent, 8)
    assert agent.steps >= stopped + 4


@pytest.mark.slow
def test_sloppy_replies_give_the_same_weights():
    clean = small("DQN")
    train(clean, 80)
    for style in ("list", "double", "buffer"):
        agent = small("DQN", lambda s=style: Sloppy(gymnasium.make("CartPole-v1"), s))
        train(agent, 80)
        assert same_weights(agent, clean)


# A bare SyncVectorEnv's envs are stepped one by one, so its mode plays no part.
@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("sync", AutoresetMode.NEXT_STEP), *itertools.product(["wrapped", "async"], AutoresetMode)],
)
def test_no_autoreset_step_is_learnt_from_or_counted(mode, kind):
    makers = [functools.partial(Counter, length) for length in (2, 3)]
    if kind == "async":
        envs = AsyncVectorEnv(makers, context="spawn", autoreset_mode=mode)
    else:
        envs = SyncVectorEnv(makers, autoreset_mode=mode)
    envs = VectorWrapper(envs) if kind == "wrapped" else envs
    agent = small("DQN", envs, warmup_steps=99)
    history = train(agent, 24, steps_per_epoch=24)
    envs.close()
    drawn = replayed(agent)
    assert (drawn.reward == 1).all()
    assert (drawn.next_observation["observation"] == drawn.observation["observation"] + 1).all()
    # Six episodes of two steps, and four of three.
    assert history["train/return"] == history["train/length"] == pytest.approx([2.4])


def test_a_vector_env_that_cannot_be_handled_is_refused_with_the_fix():
    with pytest.raises(tfl.Error, match=r"NextStep.*vectorization_mode='sync'"):
        train(tfl.DQN(gymnasium.make_vec("CartPole-v1", 2)), 10)


@pytest.mark.parametrize(
    ("name", "change", "field"),
    [
        ("DQN", {"reward": float("nan")}, "reward"),
        ("A2C", {"observation": np.float32([np.inf])}, r"observation\[0\]"),
        ("DDPG", {"reward": 1e300}, "reward"),
        ("PGPE", {"observation": [np.nan]}, "observation"),
    ],
)
def test_a_value_that_is_not_finite_is_named_before_anything_takes_it_in(name, change, field):
    troubles = iter([None, lambda env: env.total == 7 and change])
    agent = small(
        name,
        lambda: Counter(20, action_space=actions_for(name), trouble=next(troubles)),
        normalize_observations=True,
    )
    with pytest.raises(tfl.Error, match=f"Env 1, step 7: {field}"):
        train(agent, 100)
    assert agent.steps <= 12
    assert all(np.isfinite(x).all() for x in whole_state(agent).values())


def test_an_old_gym_env_is_told_how_to_convert():
    class Old(Counter):
        def step(self, action):
            return self.observe(), 0.0, False, {}

    with pytest.raises(tfl.Error, match="old gym API.*five values.*shimmy"):
        tfl.check_env(Old)


def test_a_misspelt_id_gets_a_suggestion_and_case_does_not_matter():
    with pytest.raises(tfl.Error, match="Did you mean CartPole-v1"):
        tfl.DQN("CartPol-v1")
    assert "CartPole-v1" in repr(tfl.DQN(" cartpole-V1 "))


@pytest.mark.slow
def test_atari_is_preprocessed_and_logs_raw_scores():
    agent = tfl.DQN("ALE/SpaceInvaders-v5", seed=0, replay_capacity=1500, warmup_steps=9999)
    history = train(agent, 1200)
    assert agent.observation_space.shape == (4, 84, 84)
    assert agent.settings.clip_rewards
    assert replayed(agent, 1000).reward.max() >= 5
    assert max(history["train/return"]) >= 30


def test_box2d_trains():
    agent = small("PPO", "LunarLander-v3")
    assert len(train(agent, 400)["train/return"]) == 1
