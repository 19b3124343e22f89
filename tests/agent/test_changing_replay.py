"""The replay under another shape, another env, or a break."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import replayed, same_weights, small, train
from tests.helpers.envs import Counter

ENDLESS = functools.partial(Counter, 10**6)


def collector(env=ENDLESS, **settings):
    return small(
        "DQN", env, **{"warmup_steps": 10**6, "num_envs": 1, "exact_resume": True, **settings}
    )


def held(agent):
    drawn = replayed(agent, 30_000)
    before, after = (
        x["observation"].reshape(30_000, -1)[:, -1]
        for x in (drawn.observation, drawn.next_observation)
    )
    assert (drawn.reward == 1).all()
    assert (after == before + 1).all()
    return set(before.astype(int).tolist())


@pytest.mark.slow_after_first
@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize("envs", [4, 7])
def test_other_envs_keep_every_transition_and_sample_no_other(envs, stack):
    agent = collector(replay_capacity=2000, frame_stack=stack, rollout_length=10)
    train(agent, 1000)
    loaded = tfl.load(agent.save("agent.tfl"), num_envs=envs)
    assert held(loaded) == set(range(1000))
    assert (replayed(loaded, 4000, n_step=3).reward == 1.75).mean() > 0.95


@pytest.mark.slow_after_first
@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize(("capacity", "oldest"), [(100, 15), (4, 21)])
def test_another_capacity_keeps_the_newest_and_the_episode_goes_on(capacity, oldest, stack):
    agent = collector(replay_capacity=10, rollout_length=1, frame_stack=stack)
    train(agent, 25)
    agent = tfl.load(agent.save("agent.tfl"), ENDLESS, replay_capacity=capacity)
    assert held(agent) == set(range(oldest, 25))
    train(agent, 2)
    assert held(agent) == set(range(max(oldest, 27 - capacity), 27))


def test_priorities_follow_their_transitions_and_a_new_exponent():
    class ByCount(tfl.DQN):
        def train_step(self, batch, key):
            return {"td_error": batch.observation[:, 0] + 1}

    settings = {"prioritized": True, "priority_exponent": 1, "batch_size": 256, "warmup_steps": 4}
    agent = collector(kind=ByCount, run_eagerly=True, **settings)
    train(agent, 4)
    agent.configure(num_envs=2, priority_exponent=0.5)
    drawn = replayed(agent)
    expected = np.sqrt(drawn.observation["observation"][:, 0] + 1)
    assert drawn.priority == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_no_window_joins_an_observed_step_to_the_envs(saved):
    agent = collector(n_step=3)
    train(agent, 4)
    if saved:
        agent = tfl.load(agent.save("agent.tfl"), ENDLESS)
    agent.observe([500], 0, 100, [501], False, False)
    train(agent, 4)
    assert set(replayed(agent, n_step=3).reward) == {1, 1.5, 1.75, 100}


class Pays(Counter):
    def __init__(self, pay=1.0):
        super().__init__(trouble=lambda _: {"reward": pay})


def harder():
    return Pays(5.0)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["load", "configure"])
@pytest.mark.parametrize(("replay", "rewards"), [(True, {1, 5}), (False, {5}), (None, {5})])
def test_fine_tuning_takes_the_replay_along_or_not_and_forgets_the_best(how, replay, rewards):
    agent = small("DQN", Pays)
    train(agent, 24, tfl.callbacks.Evaluate(episodes=1))
    tuned = tfl.load(agent.save("agent.tfl"), *([harder] * (how == "load")), replay=replay)
    if how == "configure":
        tuned.configure(harder, replay=replay)
    assert same_weights(agent, tuned)
    assert tuned.best is None
    assert tfl.load_policy(tuned.export("out")).card["score"] is None
    train(tuned, 24)
    assert set(replayed(tuned).reward) == rewards
    assert tuned.setting_changes == [
        {"step": 24, "setting": "env", "before": "Pays", "after": "harder"}
    ]


@pytest.mark.slow
def test_an_env_of_other_spaces_is_refused_and_training_goes_on_as_before():
    agent, twin = small("DQN", Counter), small("DQN", Counter)
    train(agent, 20), train(twin, 40)
    with pytest.raises(tfl.Error, match="other spaces"):
        agent.configure(env_kwargs={"action_space": spaces.Discrete(3)}, gamma=0.1)
    with pytest.raises(MemoryError):
        agent.configure(replay_capacity=10**13, gamma=0.1)
    train(agent, 20)
    assert agent.settings.gamma == 0.99
    assert same_weights(agent, twin)
