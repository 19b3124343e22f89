"""`restart` gives a new agent's results, and neither it nor `configure` compiles needlessly."""

import gc
import random
import weakref

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import ALL, XLA, same_weights, small, task_for, train, whole_state
from tfagents_lite import programs
from tfagents_lite.errors import SettingsError, UsageError

# Each differs from its default, and is far enough from it to change a few updates.
VALUES = {
    "anchor_weight": 2.0,
    "averaging": 0.5,
    "barrier_weight": 0.3,
    "baseline_rate": 0.5,
    "clip_range": "linear(0.02, 0.01, 100)",
    "conservatism": 3.0,
    "critic_learning_rate": 0.02,
    "drift_share": 1.0,
    "entropy_weight": 0.3,
    "epsilon": 0.4,
    "expectile": 0.55,
    "gae_lambda": 0.4,
    "gamma": 0.6,
    "greed": 30.0,
    "importance_exponent": "exponential(0.1, 1, 100)",
    "initial_stddev": 0.3,
    "learning_rate": "linear(0.05, 0.01, 100)",
    "max_gradient_norm": 0.01,
    "max_sigma_change": 0.01,
    "min_sigma": 0.2,
    "noise_scale": 0.3,
    "noise_theta": 0.6,
    "priority_exponent": 0.2,
    "shrinkage": 0.0,
    "sigma": 0.25,
    "sigma_learning_rate": 0.7,
    "target_entropy": 2.0,
    "target_kl": 1e-6,
    "target_noise": 0.6,
    "target_noise_clip": 0.1,
    "target_update_steps": 6,
    "tau": 0.3,
    "temperature": 0.7,
    "value_weight": 2.0,
    "worker_timeout": 9.0,
}
# Setting one of these for the first time adds ops, so they are set from the start.
SWITCHED_ON = {
    "anchor_weight": 0.1,
    "barrier_weight": 0.1,
    "expectile": 0.8,
    "max_gradient_norm": 5.0,
    "noise_theta": 0.1,
    "target_entropy": -1.0,
    "target_kl": 10.0,
    "prioritized": True,
    "fitness": "raw",
}


@pytest.fixture
def traces(monkeypatch):
    """The name of each program that is traced."""
    names, trace = [], programs.Traced._trace

    def noted(self, *arguments):
        names.append(self._name)
        trace(self, *arguments)

    monkeypatch.setattr(programs.Traced, "_trace", noted)
    return names


def fitting(name, table):
    fields = getattr(tfl, name).Settings.model_fields
    unused = ("averaging", *("gamma", "tau") * (name == "Bandit"))  # The first needs a game.
    return {k: x for k, x in table.items() if k in fields and k not in unused}


def assert_same_state(first, second):
    mine, theirs = whole_state(first), whole_state(second)
    assert mine.keys() == theirs.keys()
    assert [name for name in mine if not np.array_equal(mine[name], theirs[name])] == []


def use(agent):
    train(agent, 48)
    return agent.evaluate(episodes=1, seed=0, max_steps=5).returns


@pytest.mark.parametrize("name", ALL)
def test_these_tests_change_every_continuous_setting(name):
    settings = getattr(
        tfl, name
    ).Settings()  # A cost_limit needs its own env, and has its own test.
    assert settings.tunable().keys() | settings.rates().keys() <= {*VALUES, "cost_limit"}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("twin", ["", "tf/"])
def test_a_restart_traces_nothing_and_ends_as_a_new_agent_does(name, twin, traces):
    env, first, changes = twin + task_for(name), fitting(name, SWITCHED_ON), fitting(name, VALUES)
    agent = small(name, env, **first)
    use(agent)
    traces.clear()
    agent.restart(seed=7, **changes)
    assert (agent.steps, agent.updates, agent.seed) == (0, 0, 7)
    returns = use(agent)
    # A bandit's head keeps `greed` as a number, for its exports, so `act` is traced again.
    assert [x for x in traces if name != "Bandit" or x[0] != "act"] == []
    new = small(name, env, seed=7, **first | changes)
    assert np.array_equal(use(new), returns)
    assert_same_state(agent, new)


@pytest.mark.parametrize("name", ALL)
def test_configure_traces_nothing_and_ends_as_a_load_does(name, traces):
    agent, changes = small(name, **fitting(name, SWITCHED_ON)), fitting(name, VALUES)
    train(agent, 24)
    path = agent.save("agent.tfl")
    traces.clear()
    agent.configure(seed=3, **changes)
    train(agent, 24)
    assert traces == []
    loaded = tfl.load(path, seed=3, **changes)
    train(loaded, 24)
    assert_same_state(agent, loaded)


@pytest.mark.parametrize("name", ["DQN", "IQL", "TD3"])
def test_learning_from_a_log_in_turn_with_an_env_traces_each_once(name, traces):
    def turns(agent):
        for _ in range(2):
            agent.fit_offline(data, 3, verbose=0)
            train(agent, 24)

    data = small(name).record(episodes=2, seed=0)
    agent = small(name, conservatism=1.0)
    turns(agent)
    assert sorted(x for x in traces if isinstance(x, str)) == ["loop", "offline"]
    changes = {"conservatism": 0.2, "gamma": 0.5, "shrinkage": 100.0}
    traces.clear()
    agent.restart(seed=1, **fitting(name, changes))
    turns(agent)
    assert traces == []
    new = small(name, seed=1, **fitting(name, changes))
    turns(new)
    assert_same_state(agent, new)


@pytest.mark.parametrize("name", ["DQN", "PGPE"])
def test_under_xla_new_agents_share_one_program_and_stay_apart(name):
    first, second, again = (small(name, seed=seed, **XLA) for seed in (0, 1, 0))
    for agent in (first, second, first, second, again, again):
        train(agent, 30)
    for key, traced in first._learner.programs.traced.items():
        assert second._learner.programs.traced[key].concrete is traced.concrete
    assert same_weights(first, again)
    assert not same_weights(first, second)
    second.restart(seed=0)
    train(second, 30)
    train(second, 30)
    assert same_weights(first, second)


def test_a_constant_in_a_users_update_tells_programs_apart():
    def scaled(factor):
        class Scaled(tfl.DQN):
            def train_step(self, batch, key):
                return super().train_step(batch, key) | {"factor": tf.constant(factor)}

        return train(small("DQN", kind=Scaled, **XLA), 24)["factor"]

    assert [scaled(2.0), scaled(3.0)] == [[2.0], [3.0]]


def test_no_program_keeps_a_replay_alive():
    agent = small("DQN", **XLA)
    train(agent, 24)
    handle = weakref.ref(agent.experience.buffer.variables["table/float32"].handle)
    agent.close()
    del agent
    gc.collect()
    assert handle() is None


@pytest.mark.parametrize(
    ("read", "change", "expected"),
    [
        (lambda agent: agent.settings.gamma, {"gamma": 0.5}, 0.5),
        (lambda agent: dict(agent.settings)["gamma"], {"gamma": 0.5}, 0.5),
        (lambda agent: agent.settings.model_dump()["gamma"], {"gamma": 0.5}, 0.5),
        (lambda agent: agent.settings.learning_rate, {"learning_rate": 0.25}, 0.25),
        (lambda agent: agent.seed, {"seed": 9}, 9),
    ],
)
@pytest.mark.parametrize("method", ["restart", "configure"])
def test_a_setting_that_was_read_as_a_number_is_traced_again(
    read, change, expected, method, traces
):
    class Reader(tfl.DQN):
        def train_step(self, batch, key):
            return super().train_step(batch, key) | {"read": tf.constant(float(read(self)))}

    agent = small("DQN", kind=Reader)
    train(agent, 24)
    getattr(agent, method)(**change)
    assert train(agent, 24)["read"] == [expected]


def test_a_subclass_keeps_its_programs_for_what_it_has_not_read(traces):
    class Reader(tfl.DQN):
        bonus = None

        def train_step(self, batch, key):
            read = {"read": self.settings.gamma * self.tunables.tau + (self.bonus or 0.0)}
            return super().train_step(batch, key) | read

    agent = small("DQN", kind=Reader, gamma=0.5, tau=0.5)
    train(agent, 24)
    agent.restart(seed=1, tau=0.25)
    assert (train(agent, 24)["read"], traces) == ([0.125], ["loop"])
    agent.bonus = 1.0
    agent.restart()
    assert train(agent, 24)["read"] == [1.125]


def test_a_number_that_a_users_build_has_stored_takes_effect():
    class Storing(tfl.DQN):
        def build(self):
            super().build()
            self.stored = [self.settings.gamma]

        def train_step(self, batch, key):
            return super().train_step(batch, key) | {"read": tf.constant(self.stored[0])}

    agent = small("DQN", kind=Storing)
    train(agent, 24)
    agent.configure(gamma=0.5)
    assert train(agent, 24)["read"] == [0.5]


def test_a_constant_that_a_users_model_draws_follows_the_seed():
    def encoder():
        scale = random.random()
        return keras.layers.Lambda(lambda x: x * scale)

    agent, new = (small("DQN", encoder=encoder, seed=seed) for seed in (0, 1))
    train(agent, 24)
    agent.restart(seed=1)
    for each in (agent, new):
        train(each, 24)
    assert same_weights(agent, new)


def test_fixed_settings_may_change_and_defaults_follow_them():
    agent = small("PPO")
    train(agent, 16)
    agent.restart(memory="gru", frame_stack=2)
    new = small("PPO", memory="gru", frame_stack=2)
    assert agent.settings == new.settings
    assert agent.settings.memory_units == 64
    for each in (agent, new):
        train(each, 16)
    assert_same_state(agent, new)


def test_a_replay_of_frames_is_emptied_in_place():
    settings = {"frame_stack": 2, "prioritized": True, "replay_capacity": 40}
    agent, new = small("DQN", **settings), small("DQN", seed=1, **settings)
    train(agent, 100)
    buffer = agent.experience.buffer
    agent.restart(seed=1)
    assert agent.experience.buffer is buffer
    for each in (agent, new):
        train(each, 20)
    assert_same_state(agent, new)


def test_frozen_layers_are_part_of_the_program_and_a_restart_forgets_them():
    agent, new = small("DQN"), small("DQN")
    agent.q_network.layers[0].trainable = False
    train(agent, 24)
    agent.restart()
    for each in (agent, new):
        train(each, 24)
    assert same_weights(agent, new)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda: model])
def test_a_model_object_goes_back_to_the_weights_that_it_was_given_with(wrap):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    start = model.get_weights()
    agent = small("DQN", encoder=wrap(model))
    train(agent, 40)
    trained = agent.get_weights()
    agent.configure(gamma=0.99)
    agent.restart()
    assert all(map(np.array_equal, model.get_weights(), start))
    train(agent, 40)
    assert all(map(np.array_equal, agent.get_weights(), trained))


def test_a_loaded_agent_restarts_but_needs_its_own_models_again():
    agent = tfl.load(small("DQN").save("plain.tfl"))
    agent.restart(seed=2)
    assert same_weights(agent, small("DQN", seed=2))
    agent = tfl.load(small("DQN", encoder=lambda: keras.layers.Dense(3)).save("own.tfl"))
    with pytest.raises(SettingsError, match=r"restart\(encoder=...\)"):
        agent.restart()
    agent.restart(encoder=lambda: keras.layers.Dense(5))
    assert agent.feature_size == 5


def test_an_agent_without_an_env_keeps_its_spaces_and_labels():
    rows = {"age": [1.0, 2.0, 3.0, 4.0], "offer": list("abab"), "paid": [0.0, 1.0, 0.0, 1.0]}
    table = pytest.importorskip("pandas").DataFrame(rows)
    data = tfl.Dataset.from_table(table, observation=["age"], action="offer", reward="paid")
    agent = tfl.Bandit(data, seed=0)
    agent.restart(seed=1)
    assert same_weights(agent, tfl.Bandit(data, seed=1))
    assert agent.act({"age": 2}) in "ab"


@pytest.mark.parametrize(
    "change", [{"gamma": 7}, {"q_network": lambda: keras.layers.Dense(9)}, {"env": "Acrobot-v1"}]
)
def test_a_refused_restart_loses_nothing(change):
    model = keras.layers.Dense(3)
    agent = small("DQN", encoder=model)
    train(agent, 24)
    unbroken = tfl.load(agent.save("agent.tfl"))
    with pytest.raises(SettingsError):
        agent.restart(seed=1, **change)
    for each in (agent, unbroken):
        train(each, 24)
    assert_same_state(agent, unbroken)


def test_a_restart_drops_the_best_and_closes_the_old_envs():
    closed = []

    class Closing(gymnasium.Wrapper):
        def close(self):
            closed.append(self)

    agent = small("DQN", lambda: Closing(gymnasium.make("CartPole-v1")))
    train(agent, 24, tfl.callbacks.Evaluate(every=12, episodes=1))
    agent.configure(gamma=0.5)
    old = agent._envs.local_envs
    agent.restart()
    assert (agent.best, agent.setting_changes, agent.settings.gamma) == (None, [], 0.5)
    assert all(env in closed for env in old)


def test_what_a_restart_could_not_make_new_is_refused():
    class Counting(tfl.DQN):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings)
            self.visits = tf.Variable(0)

    with pytest.raises(UsageError, match="visits"):
        small("DQN", kind=Counting).restart()
    agent = small("DQN")
    restart = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: agent.restart())
    with pytest.raises(UsageError, match="during fit"):
        train(agent, 24, restart)
    agent.restart()


def test_a_method_that_is_traced_for_good_cannot_train_old_networks():
    class Decorated(tfl.DQN):
        def build(self):
            super().build()

        def train_step(self, batch, key):
            return self.step(batch, key)

        @tf.function
        def step(self, batch, key):
            return tfl.DQN.train_step(self, batch, key)

    agent = small("DQN", kind=Decorated)
    train(agent, 24)
    old = dict(vars(agent))
    agent.restart(seed=1)
    with pytest.raises(UsageError, match="tf.function"):
        train(agent, 24)
    assert old["q_network"] is not agent.q_network
