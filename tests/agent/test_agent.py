"""What all agents promise."""

import random
import signal

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import (
    ALL,
    CONTINUOUS,
    GRADIENT,
    XLA,
    python,
    same_weights,
    small,
    task_for,
    train,
    whole_state,
)
from tests.helpers.envs import Counter
from tfagents_lite.schedules import Linear


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("DQN", "tf/CartPole-v1", XLA),
        ("A2C", "CartPole-v1", XLA),
        ("DDPG", "Pendulum-v1", {}),
        ("PGPE", "CartPole-v1", {}),
    ],
)
def test_a_seed_fixes_the_weights_however_the_run_is_cut_or_watched(name, env, settings):
    whole, cut = (small(name, env, **settings) for _ in range(2))
    train(whole, 250)
    for steps in (1, 100, 149):
        watchers = tfl.callbacks.Evaluate(episodes=1, max_steps=5), tfl.callbacks.TensorBoard()
        train(cut, steps, *watchers, steps_per_epoch=60)
        cut.act(cut.observation_space.sample())
    assert (whole.steps, whole.updates) == (cut.steps, cut.updates)
    assert same_weights(whole, cut)
    assert not same_weights(small(name), small(name, seed=1))


@pytest.mark.slow
def test_envs_and_episodes_start_differently():
    starts = []

    class Noting(gymnasium.Wrapper):
        def reset(self, **arguments):
            reply = self.env.reset(**arguments)
            starts.append(tuple(reply[0]))
            return reply

    for seed in (0, 1):
        agent = small("A2C", lambda: Noting(gymnasium.make("CartPole-v1")), seed=seed)
        starts.pop()  # The look at whether it has masks.
        train(agent, 200)
    assert len(set(starts)) == len(starts) > 10


def test_the_callers_globals_are_left_alone():
    def state():
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return random.getstate(), np.random.get_state()[1].tolist(), threads, handlers

    before = state()
    agent = small("SAC", seed=None)
    train(agent, 40, tfl.callbacks.Checkpoint("saved"), tfl.callbacks.Evaluate(max_steps=3))
    tfl.load("saved").export("out")
    assert state() == before


def test_nothing_is_traced_again():
    traces = []

    class Counting(tfl.DQN):
        def train_step(self, batch, key):
            traces.append(1)
            return super().train_step(batch, key)

    agent = small("DQN", kind=Counting, learning_rate=Linear(0.1, 0, 500))
    train(agent, 40)
    first = len(traces)
    for size in (1, 2, 7, 33):
        train(agent, size * 4)
        assert agent.predict(np.zeros((size, 4)))["action"].shape == (size,)
    assert len(traces) == first
    assert len(agent._acting.call.traced) == 1


@pytest.mark.slow_after_first
@pytest.mark.parametrize("how", ["assigned", "ours", "keras"])
def test_a_learning_rate_of_zero_stops_the_weights_after_tracing(how):
    keras_decay = keras.optimizers.schedules.PiecewiseConstantDecay([4], [0.1, 0.0])
    rate = {"assigned": 0.1, "ours": Linear(0.1, 0, 40), "keras": keras_decay}[how]
    agent = small("A2C", learning_rate=rate, **XLA)
    start, before = agent.actor.get_weights(), []

    def halfway(epoch, logs):
        if epoch == 1:
            before.extend(agent.actor.get_weights())
            if how == "assigned":
                agent.optimizer.learning_rate = 0

    train(agent, 80, keras.callbacks.LambdaCallback(on_epoch_begin=halfway), steps_per_epoch=40)
    assert not np.array_equal(start[0], before[0])
    assert all(map(np.array_equal, before, agent.actor.get_weights()))


@pytest.mark.parametrize("name", GRADIENT)
def test_an_agent_can_be_driven_from_the_users_own_loop(name):
    env = gymnasium.make(task_for(name))
    agent = small(name, observation_space=env.observation_space, action_space=env.action_space)
    start, (observation, _) = agent.get_weights(), env.reset(seed=0)
    for _ in range(24):
        action = agent.act(observation, deterministic=False)
        assert env.action_space.contains(action)
        following, reward, terminated, truncated, _ = env.step(action)
        agent.observe(observation, action, reward, following, terminated, truncated)
        logs = agent.update()
        observation = env.reset()[0] if terminated else following
    # An update a step from the 16th on, or one a rollout of 4 steps, or in PPO two passes over it.
    assert (agent.steps, agent.updates) == (24, {"A2C": 6, "PPO": 12}.get(name, 9))
    assert any(tag.startswith("loss/") for tag in logs)
    assert not np.array_equal(start[0], agent.get_weights()[0])
    with pytest.raises(tfl.Error, match="no env"):
        train(agent, 1)


@pytest.mark.parametrize("name", ALL)
def test_run_eagerly_lets_train_step_see_numbers(name):
    keys = []

    class Debugged(getattr(tfl, name)):
        def train_step(self, batch, key):
            keys.append(tuple(key.numpy()))
            return super().train_step(batch, key) | {"mine": tf.constant(3.0)}

    agent = small(name, kind=Debugged, run_eagerly=True)
    assert train(agent, 20)["mine"] == [3]
    assert len(set(keys)) == agent.updates > 0


@pytest.mark.parametrize("name", ["DQN", "A2C", "DDPG"])
def test_a_diverged_loss_stops_with_finite_weights_and_no_export(name):
    agent = small(
        name, learning_rate=1e30, optimizer="sgd", max_gradient_norm=None, jit_compile=name == "DQN"
    )
    with pytest.raises(FloatingPointError, match="diverged"):
        train(agent, 1000)
    assert agent.steps < 1000
    assert all(np.isfinite(w).all() for w in agent.get_weights())
    with pytest.raises(tfl.Error, match="Cannot export"):
        agent.export("out")


def test_gradients_are_clipped_by_their_global_norm():
    agent = small("DQN", optimizer="sgd", learning_rate=1, max_gradient_norm=1)
    pair = [keras.Variable(0.0), keras.Variable(0.0)]
    optimizer = agent.make_optimizer(pair)
    agent.minimize(lambda: 3 * pair[0] + 4 * pair[1], pair, optimizer)
    assert [float(v.numpy()) for v in pair] == pytest.approx([-0.6, -0.8])


def test_evaluation_gives_each_env_its_share_and_changes_nothing():
    agent = small("A2C", Counter)
    train(agent, 16)
    before = whole_state(agent)
    envs = gymnasium.vector.SyncVectorEnv([lambda: Counter(1), lambda: Counter(9)])
    result = agent.evaluate(envs, episodes=4)
    assert sorted(result.returns) == sorted(result.lengths) == [1, 1, 9, 9]
    assert (result.mean_return, result.std_return) == (5, 4)
    np.testing.assert_equal(whole_state(agent), before)


@pytest.mark.slow
def test_an_endless_task_is_cut_with_a_warning():
    with pytest.warns(UserWarning, match="had not ended"):
        assert small("DQN", lambda: Counter(10**9)).evaluate(episodes=1).lengths == [30_000]


def test_an_agent_on_an_env_object_will_not_evaluate_in_it():
    with pytest.raises(tfl.Error, match="Pass another"):
        small("DQN", Counter()).evaluate()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"buffer_size": 9}, "Did you mean 'replay_capacity'"),
        ({"gamma": 1.5}, "gamma=1.5: it must be from 0 to 1"),
        ({"batch_size": 0}, "at least 1"),
        ({"learning_rate": float("nan")}, "finite"),
        ({"epsilon": Linear(2, 0, 5)}, "from 0 to 1"),
        ({"device": "gpu:7"}, "is not here"),
    ],
)
def test_a_wrong_setting_says_how_to_mend_it(settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        tfl.DQN("CartPole-v1", **settings)
    assert isinstance(caught.value, tfl.Error)


def test_another_keras_backend_gets_one_clear_error():
    done = python("-c", "import tfagents_lite as t; t.DQN", check=False, KERAS_BACKEND="jax")
    assert "Set KERAS_BACKEND=tensorflow" in done.stderr.splitlines()[-1]
    assert done.stderr.count("Traceback") == 1


@pytest.mark.parametrize("name", ["DQN", *CONTINUOUS])
def test_a_fit_that_makes_no_update_says_so(name, recwarn):
    agent = small(name, run_eagerly=True)
    train(agent, 0)
    with pytest.warns(UserWarning, match="no update in these 8 steps.*warmup_steps=16") as caught:
        agent.fit(8, verbose=0)
    assert caught[0].filename == __file__
    train(agent, 8)
    assert [x for x in recwarn if "no update" in str(x.message)] == []
