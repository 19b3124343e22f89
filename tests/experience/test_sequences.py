"""What `train_step` sees with memory is what stepping through the episode gives."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import UNIT, Ledger
from tfagents_lite.experience import Sequences

ENV = functools.partial(Ledger, spaces.Discrete(2))
FROZEN = {"memory_units": 3, "memory_inputs": ["action", "reward"], "learning_rate": 0.0}
FROZEN |= {"run_eagerly": True, "normalize_observations": False}


def true_features(agent):
    """By observation, from running each of the Ledger's episodes from its start."""
    features = {}
    for start in (np.frombuffer(key, np.float32) for key in Ledger.happened):
        seen, state = start, agent.policy.memory.zeros(1)
        while start[1] == 0:
            found, core = agent.encoder.step(seen[None], state)
            features[seen.tobytes()] = found[0].numpy()
            if seen.tobytes() not in Ledger.happened:
                break
            ((action, seen, reward, *_),) = Ledger.happened[seen.tobytes()]
            state = np.float32([[*core[0], action == 0, action == 1, reward]])
    return features


def assert_true(agent, encoded):
    features, rows = true_features(agent), np.concatenate(encoded)
    assert len(rows) > 50
    np.testing.assert_allclose(rows, [features[row[:2].tobytes()] for row in rows], atol=1e-5)


class NotingDQN(tfl.DQN):
    def train_step(self, batch, key):
        self.batches.append(batch)
        return {"td_error": batch.reward}


@pytest.fixture(autouse=True)
def blank_ledger():
    Ledger.happened.clear()
    NotingDQN.batches = []


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "settings",
    [
        {"memory": "gru", "burn_in": 0},
        {"memory": "lstm", "burn_in": 3, "n_step": 3, "replay_capacity": 12},
        {"memory": "gru", "n_step": 2, "prioritized": True},
    ],
)
def test_replayed_sequences_and_their_outcomes_have_the_true_state(settings):
    agent = small("DQN", ENV, NotingDQN, **FROZEN, **settings, sequence_length=4, warmup_steps=0)
    train(agent, 32)
    agent.configure(num_envs=3)
    train(agent, 30)
    sides = [x for batch in agent.batches for x in (batch.observation, batch.next_observation)]
    assert_true(agent, [agent.encoder(x) for x in sides] + [agent.target_encoder(sides[-1])])
    assert agent.batches[0].weight.numpy().min() == 0  # Its sequences reach before the first step.
    assert agent.experience.buffer.layout.extras["state"] == (agent.policy.memory.size,)


@pytest.mark.slow
@pytest.mark.parametrize("own_loop", [False, True])
def test_rollouts_have_the_true_state_and_time_limits_bootstrap_from_it(own_loop):
    encoded = []

    class Noting(tfl.PPO):
        def estimate_value(self, features, mask):
            encoded.append(features)
            return super().estimate_value(features, mask)

        def train_step(self, batch, key):
            assert batch.observation.first.shape == (2, 4)
            encoded.append(self.encoder(batch.observation))
            results = super().train_step(batch, key)
            assert abs(results["train/kl"]) < 1e-6
            return results

    sizes = {"rollout_length": 10, "sequence_length": 4, "batch_size": 8}
    agent = small("PPO", ENV, Noting, memory="gru", num_envs=2 - own_loop, **sizes, **FROZEN)
    if own_loop:
        env, player, done = ENV(), agent.player(), True
        for step in range(30):
            if done:
                seen, reward = env.reset(seed=step)[0], None
                player.reset()
            action = player.act(seen, deterministic=False, reward=reward)
            following, reward, *flags, _ = env.step(action)
            agent.observe(seen, action, reward, following, *flags)
            seen, done = following, any(flags)
            agent = tfl.load(agent.save("a.tfl"), None, {"Noting": Noting}) if step == 14 else agent
            agent.update()
    else:
        train(agent, 40)
    assert_true(agent, encoded)


def test_no_gradient_crosses_an_episode_s_start_or_enters_the_burn_in():
    spaces_ = {"observation_space": UNIT, "action_space": spaces.Discrete(2)}
    encoder = small("DQN", **spaces_, memory="gru", memory_units=3).encoder
    early, seen, state = tf.ones((2, 1)), tf.ones((5, 1)), tf.zeros((5, 3))
    burn_in = Sequences(early, state[:2], tf.zeros((1, 2)))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([early, seen])
        features = encoder(Sequences(seen, state, tf.constant([[0.0, 0, 1, 0, 0]]), burn_in))
        second, last = features[1], features[4]
    assert (tape.gradient(last, seen).numpy()[:, 0] != 0).tolist() == [0, 0, 1, 1, 1]
    assert (tape.gradient(second, seen).numpy()[:, 0] != 0).tolist() == [1, 1, 0, 0, 0]
    assert tape.gradient(second, early) is None


@pytest.mark.slow
def test_a_burn_in_brings_a_stale_state_up_to_date():
    agent = small("DQN", ENV, NotingDQN, memory="gru", **FROZEN, sequence_length=2, burn_in=12)
    train(agent, 60)
    for weight in agent.encoder.weights:
        weight.assign(weight * -0.5)
    assert_true(agent, [agent.encoder(batch.observation) for batch in agent.batches])


def test_a_long_sequence_gives_the_same_features_and_gradients_in_pieces(monkeypatch):
    encoder = small("DQN", ENV, memory="lstm", memory_units=3).encoder
    seen, found = tf.random.stateless_normal((10, 2), [0, 0]), []
    for longest in (5, 2):
        monkeypatch.setattr("tfagents_lite.recurrent._LONGEST_SCAN", longest)
        with tf.GradientTape() as tape:
            tape.watch(seen)
            features = encoder(Sequences(seen, tf.zeros((10, 6)), tf.zeros((2, 5))))
            last = features[4::5]
        found.append(np.hstack([features, tape.gradient(last, seen)]))
    np.testing.assert_allclose(*found, atol=1e-6)
