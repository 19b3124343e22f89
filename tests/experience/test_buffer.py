import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import replayed, small, train
from tests.helpers.envs import Counter
from tfagents_lite.experience.buffer import SumTree


def own_loop(observation_space=Counter.observation_space, **settings):
    return small(
        "DQN", observation_space=observation_space, action_space=spaces.Discrete(2), **settings
    )


@pytest.mark.parametrize("earlier", [0, 7, 8])
def test_n_step_windows_stop_at_a_time_limit_also_across_the_rings_seam(earlier):
    agent = own_loop(replay_capacity=9)
    for _ in range(earlier):
        agent.observe([50], 0, 0, [51], True, False)
    agent.observe([0], 0, 1, [1], False, False)
    agent.observe([1], 0, 1, [2], False, True)
    agent.observe([10], 0, 100, [11], False, False)
    drawn = replayed(agent, n_step=3)
    outcome = np.stack([drawn.reward, drawn.discount, drawn.next_observation["observation"][:, 0]])
    for start, expected in {0: [1.5, 0.25, 2], 1: [1, 0.5, 2], 10: [100, 0.5, 11]}.items():
        rows = outcome[:, drawn.observation["observation"][:, 0] == start]
        assert np.unique(rows, axis=1).T.tolist() == [expected]


class Film(Counter):
    observation_space = spaces.Box(0, 255, (40, 40), np.uint8)

    def observe(self):
        return np.full((40, 40), self.count, np.uint8)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("env", "stack"), [(Counter, 1), (Counter, 3), (Film, 1), (Film, 2)])
def test_a_reset_never_overwrites_the_last_observation(env, stack, prioritized):
    settings = {"frame_stack": stack, "prioritized": prioritized, "warmup_steps": 99}
    agent = small("DQN", env, replay_capacity=10, **settings)
    train(agent, 44)
    drawn = replayed(agent)
    before, after = (
        x["observation"].reshape(512, stack, -1)[:, :, 0].astype(int)
        for x in (drawn.observation, drawn.next_observation)
    )
    assert set(before[:, -1]) == {0, 1, 2}
    history = np.arange(1 - stack, 1)
    assert (before == np.maximum(before[:, -1:] + history, 0)).all()
    assert (after == np.maximum(before[:, -1:] + 1 + history, 0)).all()


def test_100k_atari_transitions_take_under_a_gigabyte():
    frames = spaces.Box(0, 255, (84, 84), np.uint8)
    agent = own_loop(frames, frame_stack=4, replay_capacity=2000)
    held = sum(v.numpy().nbytes for v in agent.experience.buffer.variables.values())
    assert 2000 * 84 * 84 < held < 1e9 / 50


def test_a_capacity_beyond_memory_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB") as caught:
        own_loop(spaces.Box(0, 255, (84, 84, 4), np.uint8), replay_capacity=10**9)
    assert isinstance(caught.value, tfl.Error)


def test_the_sum_tree_draws_in_proportion_and_never_an_empty_slot():
    tree = SumTree(1000)
    tree.set(tf.constant([0, 17, 999]), tf.constant([1.0, 3.0, 6.0]))
    index, priority = tree.sample(20_000, tf.constant([1, 2]))
    values, counts = np.unique(index, return_counts=True)
    assert values.tolist() == [0, 17, 999]
    assert counts / 20_000 == pytest.approx([0.1, 0.3, 0.6], abs=0.015)
    assert (priority.numpy()[index == 17] == 3).all()


def test_importance_weights_undo_the_priorities():
    batches = []

    class Fixed(tfl.DQN):
        def train_step(self, batch, key):
            batches.append(batch)
            return {"td_error": batch.reward}

    settings = {"priority_exponent": 1, "importance_exponent": 1, "normalize_rewards": False}
    agent = own_loop(
        kind=Fixed, prioritized=True, run_eagerly=True, batch_size=4000, warmup_steps=0, **settings
    )
    for reward in (1, 4):
        agent.observe([reward], 0, reward, [0], True, False)
    agent.update(), agent.update()
    reward, weight = batches[1].reward.numpy(), batches[1].weight.numpy()
    assert (reward == 4).mean() == pytest.approx(0.8, abs=0.02)
    assert weight == pytest.approx(1 / reward, rel=1e-4)


@pytest.mark.slow
def test_many_keys_keep_their_places_in_the_table_and_across_a_resume():
    class Many(gymnasium.Env):
        observation_space = spaces.Dict({f"k{i}": spaces.Box(0, 999, (2,)) for i in range(8)})
        action_space = spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.time = -1
            return self.step(0)[0], {}

        def step(self, action):
            self.time += 1
            seen = {f"k{i}": np.float32([100 * i, self.time]) for i in range(8)}
            return seen, 0.0, False, False, {}

    agent = small("DQN", Many, warmup_steps=99, rollout_length=9)
    train(agent, 18)
    agent = tfl.load(agent.save("agent.tfl"), Many, exact_resume=True)
    train(agent, 18)
    drawn = replayed(agent)
    times = drawn.observation["k0"][:, 1]
    assert set(times) == set(range(18))
    for i in range(8):
        assert drawn.next_observation[f"k{i}"].tolist() == [[100 * i, t + 1] for t in times]
    first_row = agent.experience.buffer.variables["table/float32"][0].numpy()
    assert first_row[4:12].tolist() == [0, 0, 0, 1, 100, 0, 100, 1]
