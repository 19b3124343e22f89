"""All that an agent holds comes back, and nothing is accepted without effect."""

import contextlib
import functools
import json
import pathlib
import tracemalloc
import warnings
import zipfile

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import ALL, same_weights, small, train
from tests.helpers.envs import UNIT, Counter, Ledger


@contextlib.contextmanager
def silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ALL)
def test_configure_keeps_the_networks_and_disturbs_nothing_else(name):
    agent, unbroken = (small(name, run_eagerly=name != "PGPE") for _ in range(2))
    train(agent, 20), train(unbroken, 20)
    policy = agent.policy
    agent.configure(worker_timeout=5)
    train(agent, 20), train(unbroken, 20)
    assert agent.policy is policy
    assert same_weights(agent, unbroken)


@pytest.mark.slow
def test_a_callback_may_configure_without_restarting_a_vector_envs_episodes():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(
        gymnasium.vector.SyncVectorEnv([lambda: Counter(100)])
    )
    agent = small("A2C", envs, num_envs=1)
    halve = lambda *_: agent.configure(gamma=agent.settings.gamma / 2)  # noqa: E731
    with silence():
        train(agent, 12, keras.callbacks.LambdaCallback(on_epoch_end=halve), steps_per_epoch=4)
    assert envs.unwrapped.envs[0].count == 12
    assert [(x["step"], x["after"]) for x in tfl.load(agent.save("a.tfl")).setting_changes] == [
        (4, 0.495),
        (8, 0.2475),
        (12, 0.12375),
    ]


def test_a_new_target_network_starts_as_a_copy_also_in_the_best_weights():
    agent = small("DQN", target_network=False, run_eagerly=True)
    train(agent, 24, tfl.callbacks.Evaluate(episodes=1, max_steps=2))
    agent.configure(target_network=True)
    np.testing.assert_equal(agent.target_q_network.get_weights(), agent.q_network.get_weights())
    np.testing.assert_equal(agent.best.weights, agent.get_weights())


def test_tau_alone_asks_for_a_moving_average_as_in_the_constructor():
    agent = small("DQN")
    agent.configure(tau=0.01)
    assert agent.settings.target_update_steps == 1


def test_assigning_a_setting_points_to_configure_unless_it_is_the_subclasss_own():
    class Keeps(tfl.DQN):
        def build(self):
            super().build()
            self.gamma = self.settings.gamma

    with pytest.raises(tfl.Error, match=r"agent.configure\(gamma="):
        small("DQN").gamma = 0.9
    with silence():
        agent = small("DQN", kind=Keeps)
        agent.configure(gamma=0.5)
    assert agent.gamma == 0.5
    with pytest.raises(tfl.Error, match="configure"):
        agent.settings.gamma = 0.9


class Tally(tf.Module):
    def __init__(self):
        self.count, self.inner = tf.Variable(0.0), [keras.Variable(0.0)]


class Holder(tfl.DQN):
    class Settings(tfl.DQN.Settings):
        width: int = 2
        bonus: float = 0.0

    def build(self):
        super().build()
        self.tally, self.clock = Tally(), tf.Variable(0.0)
        self.table, self.bonus = tf.Variable(tf.zeros(self.settings.width)), self.settings.bonus


def test_a_subclasss_modules_and_its_own_clock_are_restored_beside_the_librarys():
    agent = small("DQN", kind=Holder, target_update_steps=12, run_eagerly=True)
    train(agent, 20)
    agent.tally.count.assign(1), agent.tally.inner[0].assign(2), agent.clock.assign(3)
    loaded = tfl.load(agent.save("agent.tfl"), custom_objects={"Holder": Holder})
    assert [x.numpy() for x in (loaded.tally.count, *loaded.tally.inner, loaded.clock)] == [1, 2, 3]
    train(agent, 20), train(loaded, 20)
    assert same_weights(agent, loaded)


def test_a_subclasss_settings_are_free_unless_the_state_would_not_fit():
    agent = small("DQN", kind=Holder)
    agent.clock.assign(3)
    agent.configure(bonus=2.0)
    with pytest.raises(tfl.Error, match="width cannot change"):
        agent.configure(width=3, bonus=9.0)
    assert (agent.bonus, agent.clock.numpy(), agent.table.shape) == (2, 3, [2])


class Priced(Counter):
    def __init__(self, pay=1.0, data=None):
        super().__init__(trouble=lambda _: {"reward": pay})


def test_env_kwargs_are_kept_or_asked_for_again_by_name():
    kwargs = {"pay": -5.0, "data": pathlib.Path("prices.csv")}
    path = small("A2C", Priced, env_kwargs=kwargs).save("agent.tfl")
    assert tfl.load(path, Priced).settings.env_kwargs == kwargs
    small("A2C", Priced, env_kwargs=kwargs | {"data": object()}).save(path)
    with pytest.raises(tfl.Error, match="data"):
        tfl.load(path, Priced)
    for env in (functools.partial(Priced, data=1), lambda: Priced(-5.0)):
        assert tfl.load(path, env).evaluate(episodes=1).mean_return == -15


@pytest.mark.slow
def test_episodes_that_an_error_cut_short_are_not_resumed_in_silence():
    def trouble(env):
        if env.total == 7:
            raise OSError("gone")

    agent = small("A2C", lambda: Counter(100, trouble=trouble))
    with pytest.raises(OSError, match="gone"):
        train(agent, 100, tfl.callbacks.Checkpoint("saved"))
    with pytest.warns(UserWarning, match="will not match an unbroken run"):
        train(tfl.load("saved", lambda: Counter(100)), 8)


def actor_with(layer):
    return lambda: keras.Sequential([keras.layers.Dense(8), layer(), keras.layers.Dense(2)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer", [keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.5, trainable=False)]
)
def test_ppo_clips_nothing_while_its_policy_stands_still(layer):
    actor = actor_with(layer)
    agent = small("PPO", actor=actor, learning_rate=0, clip_range=1e-3, run_eagerly=True)
    before = agent.actor.get_weights()
    assert train(agent, 16)["train/clip_fraction"] == [0]
    statistics_moved = not all(map(np.array_equal, before, agent.actor.get_weights()))
    assert statistics_moved == (layer is keras.layers.BatchNormalization)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"actor": actor_with(lambda: keras.layers.Dropout(0.5))},
        lambda: {"encoder": lambda: keras.layers.GaussianNoise(0.1)},
        lambda: {"memory": [keras.layers.GRUCell(2), keras.layers.GRUCell(2, dropout=0.1)]},
    ],
)
def test_ppo_refuses_a_random_layer_that_it_would_leave_off(settings):
    agent = small("PPO", **settings())
    with pytest.raises(tfl.Error, match=r"PPO cannot train.*trainable=False"):
        train(agent, 16)
    assert agent.steps == 0


def test_waiting_rollouts_keep_the_acting_policys_probabilities():
    seen = []

    class Spy(tfl.PPO):
        def train_step(self, batch, key):
            seen.extend(batch.log_prob.numpy())
            return super().train_step(batch, key)

    task = {"observation_space": UNIT, "action_space": spaces.Discrete(2)}
    agent = small("PPO", kind=Spy, learning_rate=0.5, passes=1, run_eagerly=True, **task)
    for step in range(10):
        agent.observe([0], step % 2, step % 2, [0], True, False)
    agent.update()
    agent = tfl.load(agent.save("agent.tfl"), custom_objects={"Spy": Spy})
    now = np.log(agent.predict([[0]])["probabilities"][0, 0])
    for _ in range(2):
        agent.observe([0], 0, 0, [0], True, False)
    agent.update()
    assert abs(now - np.log(0.5)) > 0.1
    assert seen == pytest.approx([np.log(0.5)] * 10 + [now] * 2, abs=1e-5)


@pytest.mark.slow
def test_a_large_replay_is_loaded_a_block_at_a_time():
    class Film(Ledger):
        observation_space = spaces.Box(0, 1, (20_000,))

        def reset(self, **_):
            return np.ones(20_000, np.float32), {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    settings = {"replay_capacity": 1000, "warmup_steps": 10**6, "hidden_units": ()}
    agent = small("DQN", Film(spaces.Discrete(2)), rollout_length=10, **settings)
    train(agent, 1000)
    size = agent.save("agent.tfl").stat().st_size
    tracemalloc.start()
    tfl.load("agent.tfl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 2 and size > 80e6


@pytest.mark.parametrize(
    "damage",
    [
        lambda manifest: manifest["settings"].update(hidden_units=[20_000, 20_000]),
        lambda manifest: manifest["settings"].update(num_envs=10**10),
        lambda manifest: manifest["settings"].update(gamma="high"),
        lambda manifest: manifest.pop("seed"),
        lambda manifest: manifest.update(best={"mean_return": 1, "steps": 1}),
        lambda manifest: manifest.update(settings=[]),
        lambda manifest: manifest["task"].clear(),
    ],
)
def test_a_damaged_manifest_is_a_format_error_and_allocates_little(damage, monkeypatch):
    path = small("A2C").save("agent.tfl")
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    damage(manifest := json.loads(parts["manifest.json"]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (parts | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    draw = keras.initializers.Orthogonal.__call__

    def small_only(self, shape, dtype=None):
        assert np.prod(shape) < 1e7
        return draw(self, shape, dtype)

    monkeypatch.setattr(keras.initializers.Orthogonal, "__call__", small_only)
    with pytest.raises(tfl.errors.FormatError):
        tfl.load(path)


def test_a_bare_agent_names_what_to_use():
    class Bare(tfl.Agent):
        def build(self):
            pass

    with pytest.raises(tfl.Error, match="tfl.DQN"):
        train(Bare("CartPole-v1"), 10)
