"""Agents with memory, from their settings to their checkpoints."""

import functools

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import ALL, ROOT, XLA, same_weights, small, train
from tests.helpers.envs import UNIT, Cue, Random
from tfagents_lite import bridge
from tfagents_lite.ops import derive_seed

MEMORY = {"memory": "gru", "memory_units": 4}
BOTH = {"memory_inputs": ["action", "reward"]}


def returns_of(player, env, seeds, reward=False):
    scores = []
    for seed in seeds:
        seen, paid, done = env.reset(seed=seed)[0], None, False
        player.reset(), scores.append(0)
        while not done:
            seen, last, *flags, _ = env.step(player.act(seen, reward=paid))
            scores[-1], paid, done = scores[-1] + last, last if reward else None, any(flags)
    return scores


@pytest.mark.parametrize(
    ("name", "steps", "settings"),
    [
        ("PPO", 8000, {"memory": "lstm"}),
        ("DQN", 4000, {"memory": "gru", "epsilon": 0.3}),
        ("PGPE", 16_000, {"memory": "gru"}),
    ],
)
@pytest.mark.slow
def test_the_defaults_learn_to_repeat_a_cue(name, steps, settings):
    agent = getattr(tfl, name)(Cue, seed=0, **settings)
    train(agent, steps)
    assert agent.evaluate(episodes=30, seed=0).mean_return == 1
    assert returns_of(agent.player(), Cue(), range(8)) == [1] * 8


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
def test_a_resume_in_mid_episode_is_exact(name):
    env = {"A2C": "tf/Pendulum-v1", "PGPE": "Pendulum-v1"}.get(name)
    extra = {"max_episode_steps": 4} if name == "PGPE" else {}
    agent = small(name, env, **MEMORY, **BOTH, **extra, **(XLA if name == "A2C" else {}))
    start = agent.encoder.get_weights()
    train(agent, 24)
    loaded = tfl.load(agent.save("agent.tfl"))
    train(agent, 16), train(loaded, 16)
    assert same_weights(agent, loaded)
    assert not any(map(np.array_equal, start, agent.encoder.get_weights()))


@pytest.mark.slow
def test_masks_images_and_a_cell_of_your_own_go_through_checkpoints_and_keras_files():
    image = spaces.Box(0, 255, (20, 20, 3), np.uint8)
    space = spaces.Dict(view=image, gear=spaces.Discrete(3))
    env = functools.partial(Random, space, spaces.Discrete(3), "info")
    cells = [keras.layers.LSTMCell(3), keras.layers.SimpleRNNCell(2)]
    agent = small("DQN", env, memory=keras.layers.StackedRNNCells(cells), burn_in=2)
    train(agent, 24)
    assert agent.evaluate(episodes=3).lengths.tolist() == [4] * 3
    seen = {key: np.array([x]) for key, x in space.sample().items()}
    mask, state = np.ones((1, 3), np.uint8), np.full((1, 8), 0.5, np.float32)
    expected = agent.predict(seen, mask, state=state)
    np.testing.assert_equal(
        tfl.load(agent.save("a.tfl")).predict(seen, mask, state=state), expected
    )
    assert agent.value(seen, mask, state=state) == pytest.approx(expected["q_values"].max())
    agent.policy.save("policy.keras")
    found = keras.saving.load_model("policy.keras")(seen, mask, state)
    np.testing.assert_allclose(found["next_state"], expected["next_state"], atol=1e-6)


def test_evaluation_and_video_hold_the_state_as_a_player_does():
    env = functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=6)
    agent = small("PPO", env, **MEMORY, **BOTH)
    agent.actor.weights[-2].assign(agent.actor.weights[-2] * 100)
    seeds = [derive_seed(1, "evaluate", episode) for episode in range(22)]
    expected = returns_of(agent.player(), env(), seeds, reward=True)
    assert agent.evaluate(episodes=22, seed=1).returns == pytest.approx(expected, rel=1e-5)
    recorder = agent.recorder()
    list(recorder.frames(2, seed=1))
    assert recorder.returns == pytest.approx(expected[:2], rel=1e-5)


@pytest.mark.slow
def test_a_population_scores_the_same_through_the_bridge_and_member_by_member(monkeypatch):
    env = functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)
    agents = [small("PGPE", env, **MEMORY, **BOTH, **XLA) for _ in range(2)]
    bridged = train(agents[0], 20)["train/return"]
    monkeypatch.setattr(bridge, "available", lambda: False)
    assert train(agents[1], 20)["train/return"] == pytest.approx(bridged, rel=1e-5)
    agents[0].ask()
    scores = [returns_of(agents[0].player(member=i), env(), [0], True)[0] for i in range(4)]
    assert len(set(scores)) == 4
    with pytest.raises(tfl.Error, match=r"player\(member=i\)"):
        agents[0].act([1, 0, 0], member=0)


def test_act_points_to_the_player_which_also_works_without_memory():
    seen = [0, 0, 0.1, 1]
    with pytest.raises(tfl.Error, match=r"has memory.*player\(\)"):
        small("DQN", **MEMORY).act(seen)
    agent = small("DQN")
    assert (agent.player().act(seen), agent.player().state) == (agent.act(seen), None)
    with pytest.raises(tfl.Error, match="takes no reward"):
        agent.player().act(seen, reward=1.0)
    player = small("DQN", **MEMORY, **BOTH).player()
    player.act(seen)
    with pytest.raises(tfl.Error, match="Pass reward"):
        player.act(seen)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": "rnn"}, "'gru', 'lstm' or a Keras RNN cell"),
        ({"memory_units": 8}, "memory_units needs memory"),
        ({"burn_in": 0}, "burn_in needs memory"),
        ({"memory": "gru", "memory_inputs": "speed"}, "'action', 'reward' or both"),
        ({"memory": "gru", "sequence_length": 9}, "batch_size is only 8"),
        ({"memory": lambda: keras.layers.GRU(3)}, "must be a Keras RNN cell"),
        ({"memory": lambda: keras.layers.GRUCell(3), "memory_units": 3}, "cannot go with yours"),
    ],
)
def test_settings_that_could_not_take_effect_are_refused(settings, message):
    with pytest.raises(tfl.Error, match=message):
        small("DQN", **settings)


def test_an_older_checkpoint_cannot_be_given_memory():
    path = next((ROOT / "tests" / "fixtures" / "v1").glob("**/*.tfl"))
    with pytest.raises(tfl.Error, match="memory cannot change"):
        tfl.load(path, memory="gru")


def test_a_sequence_must_fit_in_a_rollout():
    with pytest.raises(tfl.Error, match="sequence_length is 5, but rollout_length is only 4"):
        small("A2C", functools.partial(Random, UNIT, UNIT), **MEMORY, sequence_length=5)
