"""A signal on top of a large offset, which float32 would round away."""

import functools

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import XLA, same_weights, small, train
from tfagents_lite.spaces.task import Task

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
TIME = 1_700_000_000
SEEN = {"flag": np.zeros((2, 1), np.uint8), "noise": np.zeros((2, 1), np.float32)}


class Clock(gymnasium.Env):
    """Pays for naming whether it shows `TIME` or a second later."""

    action_space = spaces.Discrete(2)

    def __init__(self, dtype=np.float64):
        self.observation_space = spaces.Dict(
            flag=spaces.Box(0, 1, (1,), np.uint8),
            noise=spaces.Box(-1, 1, (1,)),
            time=spaces.Box(0, 2e9, (1,), dtype),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.late = int(self.np_random.integers(2))
        self.seen = {"flag": [0], "noise": [self.np_random.random()], "time": [TIME + self.late]}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.late), True, False, {}


def times(dtype=np.float64):
    return SEEN | {"time": np.array([[TIME], [TIME + 1]], dtype)}


@pytest.fixture(scope="module")
def timed():
    agent = small("DQN", Clock, normalize_observations=True, learning_rate=0.02, **XLA)
    train(agent, 1000)
    return agent


@pytest.mark.slow
def test_float64_is_centred_before_it_is_rounded_in_every_form_of_the_policy(timed):
    timed.policy.save("policy.keras")
    loaded, exported = tfl.load(timed.save("agent.tfl"), Clock), timed.export("out")
    for policy in (timed, loaded, tfl.load_policy(exported)):
        assert policy.predict(times())["action"].tolist() == [0, 1]
        assert policy.evaluate(Clock, 20, seed=0).mean_return == 1
    assert keras.saving.load_model("policy.keras")(times())["action"].numpy().tolist() == [0, 1]
    signature = tf.saved_model.load(str(exported)).signatures["serving_default"]
    assert signature(**times())["action"].numpy().tolist() == [0, 1]
    assert set(np.ravel(timed.experience.dataset().observations["time"])) == {TIME, TIME + 1}


def test_onnx_takes_float64_and_litert_refuses_it(timed):
    policy = tfl.load_policy(timed.export("onnx", "onnx"))
    assert policy.predict(times())["action"].tolist() == [0, 1]
    with pytest.raises(tfl.Error, match="time"):
        timed.export("litert", "litert")


@pytest.mark.parametrize(
    ("name", "dtype", "settings"),
    [
        slow("PPO", np.int64, {"subprocess": True}),
        slow("PGPE", np.float64, {"population_size": 32, "learning_rate": 0.3, **XLA}),
        slow("A2C", np.int32, {}),
    ],
)
def test_other_agents_and_wide_integers_keep_the_signal(name, dtype, settings):
    settings = {"learning_rate": 0.02} | settings
    agent = small(name, functools.partial(Clock, dtype), **settings)
    train(agent, 1000)
    for policy in (agent, tfl.load_policy(agent.export("out"))):
        assert policy.predict(times(dtype))["action"].tolist() == [0, 1]


@pytest.mark.slow
def test_a_tensorflow_envs_float64_is_kept():
    class Ticking(tfl.envs.Environment):
        observation_space = spaces.Box(0, 2e9, (1,), np.float64)
        action_space, max_episode_steps = spaces.Discrete(2), 4

        def initial_state(self, key):
            return tf.fill((self.num_envs, 1), np.float64(TIME))

        def advance(self, state, action, key):
            return state + 1, tf.zeros(self.num_envs), tf.zeros(self.num_envs, tf.bool)

    agent = small("A2C", Ticking)
    train(agent, 16)
    seen = agent.policy.preprocessor.apply({"observation": TIME + np.arange(4.0)[:, None]})
    assert seen.numpy()[:, 0] == pytest.approx((np.arange(4) - 1.5) / np.std(range(4)))


@pytest.mark.slow
def test_a_run_on_float64_resumes_exactly_and_exports_float32_where_that_is_enough():
    whole, first = (
        small("SAC", "InvertedPendulum-v5", normalize_observations=True) for _ in range(2)
    )
    train(whole, 80)
    train(first, 40)
    second = tfl.load(first.save("agent.tfl"))
    train(second, 40)
    assert same_weights(whole, second)
    signature = tf.saved_model.load(str(whole.export("out"))).signatures["serving_default"]
    assert signature.structured_input_signature[1]["observation"].dtype == tf.float32
    assert whole.export("litert", "litert").exists()


def test_a_float32_box_is_refused_values_that_it_would_merge():
    agent = small("DQN", functools.partial(Clock, np.float32), warmup_steps=1000)
    with pytest.raises(tfl.Error, match=r"'time'\]\[0\] runs from 1700000000.*dtype=np.float64"):
        train(agent, 1000)
    assert agent.updates == 0


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: TIME + 0.5,
        lambda rng: rng.uniform(0, 2e9),
        lambda rng: 1 + rng.normal(0, 1e-9),
        lambda rng: 10**7 + rng.integers(3),
    ],
    ids=["constant", "spread out", "a simulator's noise", "exact"],
)
def test_a_float32_box_takes_values_that_lose_nothing_of_use(draw):
    task, rng = (
        Task(spaces.Box(0, 2e9, (1,)), spaces.Discrete(2)).unrounded(),
        np.random.default_rng(0),
    )
    for value in (draw(rng) for _ in range(300)):
        assert task.read([value], None, batched=False)["observation"] == np.float32(value)


def test_a_float64_beyond_float32s_range_is_refused():
    task = Task(spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Discrete(2)).unrounded()
    with pytest.raises(tfl.Error, match="not a finite float32"):
        task.read([1e200], None, batched=False)
