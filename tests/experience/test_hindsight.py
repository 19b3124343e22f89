import functools

import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import XLA, actions_for, small, train, whole_state
from tests.helpers.goals import LENGTH, March


class OneAtATime(March):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.array_equal(achieved_goal, desired_goal)) - 1

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


def drawn(env, n_step, **settings):
    agent = small("DQN", env, hindsight=3, n_step=n_step, gamma=0.5, warmup_steps=999, **settings)
    train(agent, 120)
    replay = agent.experience
    sizes = replay.sampler.sizes._replace(rows=2000)
    sampler = replay.sampler._replace(sizes=sizes, scale_reward=tf.identity)
    sample = sampler.draw(replay.buffer, tf.constant([1, 2])).sample
    before, after = (
        {k: x.numpy().reshape(2000, -1)[:, -1] for k, x in fields.items()}
        for fields in (sample.observation, sample.next_observation)
    )
    np.testing.assert_equal(before["desired_goal"], after["desired_goal"])
    places = before["achieved_goal"], after["achieved_goal"], before["desired_goal"]
    return *places, sample.reward.numpy(), sample.discount.numpy()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("env", "ends", "settings"),
    [
        (March, False, {"replay_capacity": 46, "prioritized": True}),
        (functools.partial(March, near=True), False, {"frame_stack": 2}),
        (functools.partial(March, near=True, ends=True), True, {}),
        (functools.partial(OneAtATime, ends=True), True, {"num_envs": 3}),
    ],
)
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_new_goal_is_later_in_the_episode_and_pays_as_it_would_have(env, ends, settings, n_step):
    start, end, goal, reward, discount = drawn(env, n_step, **settings)
    if not env().near:
        assert np.mean(goal > 0) == pytest.approx(3 / 4, abs=0.04)
        assert set((goal - start)[goal > 0]) == set(range(1, LENGTH + 1))
    assert (goal // 10 == start // 10)[goal > 0].all()
    assert (end // 10 == start // 10).all()
    assert set(end - start) == set(range(1, n_step + 1))
    ahead = np.arange(n_step)[:, None]
    taken, met = start + ahead < end, start + ahead + 1 == goal
    np.testing.assert_allclose(reward, np.sum(taken * (met - 1.0) * 0.5**ahead, axis=0))
    np.testing.assert_allclose(discount, 0.5 ** (end - start) * ~((end == goal) & ends))
    assert not (ends and ((start < goal) & (goal < end)).any())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [("DQN", XLA), ("SAC", {"prioritized": True})])
def test_it_resumes_exactly_and_stores_each_step_once(name, settings):
    env = functools.partial(March, actions_for(name), True, True)
    whole = small(name, env, hindsight=4, exact_resume=True, **settings)
    train(whole, 32)
    resumed = tfl.load(whole.save("agent.tfl"), env, exact_resume=True)
    train(whole, 16), train(resumed, 16)
    np.testing.assert_equal(whole_state(resumed), whole_state(whole))
    assert len(whole.experience.buffer) == 48


class Unpaid(March):
    compute_reward = None


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "lacks 'achieved_goal' and 'desired_goal'"),
        (March, {"observation_keys": ["desired_goal"]}, "lacks 'achieved_goal'"),
        (Unpaid, {}, "Unpaid to have compute_reward"),
        (March, {"memory": "gru"}, "hindsight cannot go with memory"),
    ],
)
def test_an_env_is_told_what_it_lacks(env, settings, message):
    with pytest.raises(tfl.Error, match=message):
        small("DQN", env, hindsight=4, **settings)
