import gymnasium
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import XLA, small, train
from tfagents_lite.envs.classic import TWINS

KEY = tf.constant([1, 2])


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_matches_gymnasium_step_by_step(name):
    real, rng = gymnasium.make(name[3:]), np.random.default_rng(0)
    real.action_space.seed(0)
    real.reset(seed=0)
    rows = []
    for step in range(1500):
        if step % 25 == 0 and "MountainCar" in name:  # Random actions never leave the valley.
            real.unwrapped.state = rng.uniform([-1.2, -0.07], [0.44, 0.07])
        if step % 25 == 0 and "Acrobot" in name:
            real.unwrapped.state = rng.uniform(-3, 3, 4)
        state, action = np.array(real.unwrapped.state), real.action_space.sample()
        observation, reward, terminated, truncated, _ = real.step(action)
        rows.append((state, action, observation, reward, terminated))
        if terminated or truncated:
            real.reset()
    state, action, observation, reward, terminated = map(np.array, zip(*rows, strict=True))
    twin = TWINS[name]().batched(len(rows))
    start = tfl.envs.State(tf.constant(state, tf.float32), tf.zeros(len(rows), tf.int32))
    _, outcome = tf.function(twin.step, jit_compile=True)(start, action, KEY)
    np.testing.assert_allclose(outcome.final_observation, observation, atol=2e-4)
    np.testing.assert_allclose(outcome.reward, reward, atol=1e-4)
    assert (outcome.terminated.numpy() == terminated).all()
    assert terminated.any() == ("Pendulum" not in name)
    assert (twin.observation_space, twin.action_space) == (
        real.observation_space,
        real.action_space,
    )
    assert twin.max_episode_steps == real.spec.max_episode_steps


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_starts_where_gymnasium_does(name):
    real = gymnasium.make(name[3:])
    expected = [real.reset(seed=seed)[0] for seed in range(2000)]
    starts = TWINS[name]().batched(2000).reset(KEY)[1]
    for ours, theirs in zip(np.transpose(starts), np.transpose(expected), strict=True):
        spread = np.quantile(theirs, [0, 0.5, 1])
        assert np.quantile(ours, [0, 0.5, 1]) == pytest.approx(
            spread, abs=0.1 * float(np.ptp(theirs))
        )


def test_a_time_limit_reports_the_true_last_observation_and_restarts():
    env = tfl.envs.Pendulum().batched(2)
    state = tfl.envs.State(tf.constant([[0.0, 7.0]] * 2), tf.constant([199, 3]))
    state, outcome = env.step(state, tf.zeros((2, 1)), KEY)
    assert outcome.truncated.numpy().tolist() == [True, False]
    assert state.elapsed.numpy().tolist() == [0, 4]
    assert outcome.final_observation.numpy()[:, 2].tolist() == [7, 7]
    assert abs(outcome.observation[0, 2]) <= 1


@pytest.mark.parametrize("name", ["A2C", "DDPG"])
def test_on_a_twin_the_loop_is_one_xla_program(name):
    agent = small(name, "tf/Pendulum-v1" if name == "DDPG" else "tf/CartPole-v1", **XLA)
    train(agent, 32)
    assert agent._learner.programs.traced["loop"].concrete.function_def.attr["_XlaMustCompile"].b
    assert agent.updates > 0
