"""A named column travels from an env's info, or from the actor, to `train_step`."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, XLA, same_weights, small, train
from tests.helpers.columns import Costly, with_columns

NAMES = ["DQN", "PPO"]


def build(name, env=Costly, **settings):
    return small(name, env, kind=with_columns(name), normalize_observations=False, **settings)


def assert_columns_match_their_steps(logs):
    assert np.min(logs["mean_cost"]) > 1
    assert np.max([logs[tag] for tag in ("cost_error", "pair_error", "choice_error")]) == 0


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DQN", XLA | {"n_step": 3}),
        ("PPO", XLA | {"rollout_length": 12}),
        ("DQN", {"subprocess": True, "prioritized": True}),
        pytest.param("DQN", {"memory": "gru", "memory_units": 4}, marks=pytest.mark.slow),
        pytest.param("PPO", {"memory": "gru", "memory_units": 4}, marks=pytest.mark.slow),
        pytest.param("DQN", {"workers": 2}, marks=pytest.mark.ray),
        pytest.param("PPO", {"workers": 2}, marks=pytest.mark.ray),
    ],
    ids=str,
)
def test_each_row_of_a_batch_has_the_columns_of_its_own_step(name, settings):
    with build(name, **settings) as agent:
        assert_columns_match_their_steps(train(agent, 48))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_columns_come_through_your_own_loop_and_a_checkpoint(name):
    env = Costly()
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    agent, (seen, _) = build(name, None, run_eagerly=True, **spaces), env.reset()
    for _ in range(18):
        action = agent.act(seen, deterministic=False)
        following, *outcome, info = env.step(action)
        agent.observe(seen, action, outcome[0], following, *outcome[1:], info=info)
        seen = env.reset()[0] if any(outcome[1:]) else following
    loaded = tfl.load(agent.save("agent.tfl"), custom_objects={"WithColumns": type(agent)})
    assert_columns_match_their_steps(loaded.update())
    with pytest.raises(tfl.Error, match="info has no 'cost'"):
        agent.observe(seen, action, 0.0, seen, False, False)


def test_a_resume_with_columns_is_exact_and_a_converted_replay_keeps_them():
    agent = build("DQN", exact_resume=True)
    train(agent, 40)
    loaded = tfl.load(agent.save("agent.tfl"), Costly, {"WithColumns": type(agent)})
    assert train(agent, 20)["mean_cost"] == train(loaded, 20)["mean_cost"]
    assert same_weights(agent, loaded)
    loaded.configure(num_envs=3)
    log = loaded.experience.dataset()
    np.testing.assert_equal(log.extras["cost"], 10 * log.observations[:, 0] + log.actions)


@pytest.mark.slow
def test_stored_steps_with_other_columns_are_refused_unless_they_are_dropped():
    class Renamed(tfl.DQN):
        class Settings(tfl.DQN.Settings):
            column: str = "cost"

        def build(self):
            super().build()
            self.add_info_column(self.settings.column, default=-1.0)

    agent = small("DQN", Costly, kind=Renamed, warmup_steps=100)
    with pytest.warns(match="no update"):
        train(agent, 4)
    with pytest.raises(tfl.Error, match="columns .*cost.*price.*replay=False"):
        agent.configure(column="price")
    agent.configure(column="price", replay=False)
    with pytest.warns(match="no update"):
        train(agent, 4)
    assert agent.experience.dataset().extras["price"].tolist() == [-1] * 4


def test_columns_are_recorded_stored_joined_and_learnt_from(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    agent = build("DQN")
    log = tfl.Dataset.load(agent.record(3, epsilon=0.5, seed=0).save("log.npz"))
    (log + log).to_minari("costly-v0")
    log = tfl.Dataset.from_minari("costly-v0", info_keys=list(log.extras))
    assert {k: x.shape for k, x in log.extras.items()} == {
        "choice": (30,),
        "cost": (30,),
        "pair": (30, 2),
    }
    assert_columns_match_their_steps(agent.fit_offline(log, 5, verbose=0).history)
    agent.remember(log)
    np.testing.assert_equal(agent.experience.dataset().extras, log.extras)


def test_a_dataset_without_a_column_is_refused_except_for_cloning():
    agent, log = build("DQN"), tfl.record(None, Costly, 2, seed=0, info_keys="cost")
    np.testing.assert_equal(log.extras, {"cost": 10 * log.observations[:, 0] + log.actions})
    for use in (agent.remember, lambda log: agent.fit_offline(log, 1)):
        with pytest.raises(tfl.Error, match="needs the column 'choice'"):
            use(log)
    with pytest.raises(tfl.Error, match="extras differ"):
        log + tfl.record(None, Costly, 1)
    assert agent.imitate(log, 2, verbose=0).history["train/steps"] == [2]


def test_a_stored_dataset_with_columns_opens():
    log = tfl.Dataset.load(ROOT / "tests/fixtures/v3/log.npz")
    assert log.extras["cost"].tolist() == (10 * log.observations[:, 0] + log.actions).tolist()


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({}, "Env 0, step 1: info has no 'cost'"),
        ({"cost": np.nan}, "not a finite float32"),
        ({"cost": "high"}, "not a finite float32"),
        ({"cost": [1, 2]}, r"shape \(2,\), not \(\)"),
    ],
)
def test_a_bad_value_in_info_is_named(info, message):
    class Faulty(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], info

    with pytest.raises(tfl.Error, match=message):
        train(build("DQN", lambda: Faulty(Costly()), run_eagerly=True), 4)


@pytest.mark.parametrize(
    ("name", "env", "add", "message"),
    [
        ("DQN", "tf/CartPole-v1", lambda x: x.add_info_column("cost"), "has no info"),
        ("PGPE", None, lambda x: x.add_info_column("cost"), "cannot hold columns"),
        ("DQN", None, lambda x: x.add_info_column("state"), "not 'state'"),
        ("DQN", None, lambda x: [x.add_info_column("a") for _ in "aa"], "already has"),
        ("DQN", None, lambda x: x.add_actor_column("a", lambda *_: tf.ones(())), "a row for each"),
    ],
)
def test_a_column_that_cannot_work_is_refused(name, env, add, message):
    class Mistaken(getattr(tfl, name)):
        def build(self):
            super().build()
            add(self)

    with pytest.raises(tfl.Error, match=message):
        train(small(name, env, kind=Mistaken), 4)


def test_a_column_cannot_be_added_after_build():
    with pytest.raises(tfl.Error, match="only be added in build"):
        small("DQN").add_info_column("cost")
