"""What an agent does is the same in any units, and what it reports is in the env's."""

import functools
import zlib

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from benchmarks.probes import WideBounds
from tests.helpers.agents import ALL, CONTINUOUS, GRADIENT, XLA, actions_for, small, train
from tests.helpers.envs import Constant
from tfagents_lite.algorithms.dqn import _step_share
from tfagents_lite.preprocessing import Preprocessor
from tfagents_lite.schedules import Linear
from tfagents_lite.spaces.task import Task

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def box(size, dtype=np.float32):
    return spaces.Box(-np.inf, np.inf, size if isinstance(size, tuple) else (size,), dtype)


class Tank(gymnasium.Env):
    """Its rewards and each of its readings are in the units `scales`. It notes every action.

    One reading never varies, one is far from zero, and the first episode pays nothing.
    """

    def __init__(self, action_space, scales, actions, picture=False):
        parts = {"near": box(3), "far": box(1, np.float64)}
        self.observation_space = spaces.Dict(parts | ({"heat": box((5, 5, 2))} if picture else {}))
        self.action_space, self.scales, self.actions, self.total = action_space, scales, actions, 0

    def look(self):
        readings = np.array([self.level, self.np_random.normal(), 21, 1.7e9 + self.age])
        readings *= self.scales[1:5]
        heat = self.np_random.random((5, 5, 2)) * self.scales[5:]
        seen = {"near": np.float32(readings[:3]), "far": readings[3:], "heat": np.float32(heat)}
        return {name: seen[name] for name in self.observation_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.age = self.np_random.normal(), 0
        return self.look(), {}

    def step(self, action):
        self.actions.append(float(np.sum(action)))
        self.level += self.actions[-1] - 0.5
        self.age, self.total = self.age + 1, self.total + 1
        reward = -abs(self.level) * (self.total > 6) * self.scales[0]
        return self.look(), reward, abs(self.level) > 2.5, self.age == 6, {}


def units(*case):
    """Ordinary units, and powers of two that are drawn for this case. Both extremes are in."""
    rng = np.random.default_rng(zlib.crc32(repr(case).encode()))
    return np.ones(7), 2.0 ** np.append(rng.permutation([-20, 20]), rng.integers(-20, 21, 5))


def assert_same_actions(found):
    assert found[0] == found[1]
    assert len(set(found[0])) > 1


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ALL),
        *(slow(name, XLA) for name in ALL),
        slow("DQN", {"loss": "huber", "prioritized": True, "n_step": 3, "frame_stack": 2}),
        slow("DQN", {"memory": "gru", "memory_inputs": ["reward"], "sequence_length": 4}),
        slow("PPO", {"memory": "gru", "memory_inputs": ["reward"]}),
        slow("PGPE", {"memory": "gru", "memory_inputs": ["reward"], "fitness": "raw"}),
        slow("A2C", {"entropy_weight": 0.1, "env_kwargs": {"picture": True}}),
    ],
    ids=str,
)
def test_other_units_leave_a_runs_actions_unchanged(name, settings):
    found, outputs = [], []
    for scales in units(name, settings):
        actions = []
        env = functools.partial(Tank, actions_for(name), scales, actions)
        greedy = {"epsilon": 0.1} if name == "DQN" else {}
        agent = small(name, env, normalize_observations=True, **greedy, **settings)
        train(agent, 120)
        found.append(actions)
        outputs.append([x.numpy() for x in agent.policy.trainable_weights])
    assert_same_actions(found)
    np.testing.assert_equal(*outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("DQN", "fit_offline"),
        *(slow(name, "fit_offline") for name in CONTINUOUS),
        *(slow(name, "imitate") for name in GRADIENT),
    ],
)
def test_other_units_leave_what_a_log_teaches_unchanged(name, method):
    found, weights = [], []
    for scales in units(name, method):
        actions = []
        env = functools.partial(Tank, actions_for(name), scales, actions)
        log = tfl.record(None, env, 10, seed=0)
        agent = small(name, env, normalize_observations=True)
        getattr(agent, method)(log, 20, verbose=0)
        actions.clear()
        train(agent, 40)
        found.append(actions)
        weights.append([x.numpy() for x in agent.policy.trainable_weights])
    assert_same_actions(found)
    np.testing.assert_equal(*weights)


class Reach(gymnasium.Env):
    """Pays `prize` at a goal that is never reached, so only hindsight ever sees a reward."""

    observation_space = spaces.Dict(achieved_goal=box(1), desired_goal=box(1))
    action_space = spaces.Discrete(2)

    def __init__(self, prize):
        self.prize = prize

    def look(self):
        return {"achieved_goal": np.float32([self.at]), "desired_goal": np.float32([99])}

    def reset(self, *, seed=None, options=None):
        self.at = self.age = 0
        return self.look(), {}

    def step(self, action):
        self.at, self.age = self.at + 2 * action - 1, self.age + 1
        return self.look(), 0.0, False, self.age == 5, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.prize * (achieved_goal == desired_goal).all(axis=-1)


@pytest.mark.slow
def test_rewards_that_only_hindsight_sees_are_scaled_too():
    values, seen = [], {"achieved_goal": [[0.0]], "desired_goal": [[1.0]]}
    for prize in (1.0, 2.0**20):
        agent = small("DQN", functools.partial(Reach, prize), hindsight=4)
        train(agent, 60)
        values.append(agent.value(seen) / prize)
    assert values[0] == values[1] != 0


@pytest.mark.slow
@pytest.mark.parametrize(("gamma", "horizon"), [(0.9, 10), (1, 100)])
def test_hindsight_scales_by_what_a_goal_can_be_worth_past_a_short_episode(gamma, horizon):
    agent = small("DQN", functools.partial(Reach, 3.0), hindsight=4, gamma=gamma)
    train(agent, 60)
    assert float(agent.experience.scale_reward(3.0 * horizon)) == pytest.approx(50)


@pytest.mark.slow
def test_hindsight_lets_one_prize_span_xqcs_atoms():
    class Glide(Reach):
        action_space = actions_for("XQC")

        def step(self, action):
            return super().step(int(action[0] > 0))

    agent = small("XQC", functools.partial(Glide, 3.0), hindsight=4)
    train(agent, 60)
    assert float(agent.experience.scale_reward(3.0)) == pytest.approx(5)


@pytest.mark.parametrize("name", ["DQN", *map(slow, GRADIENT[1:])])
def test_values_and_losses_are_in_the_envs_units(name):
    logs, values = [], []
    for scale in (1.0, 1024.0):
        env = functools.partial(Tank, actions_for(name), np.array([scale, *[1] * 6]), [])
        agent = small(name, env, normalize_observations=True)
        train(agent, 24)  # Before the first reward there is no unit.
        logs.append(train(agent, 40))
        values.append(agent.value({"near": [[1, 0, 21]], "far": [[1.7e9]]}))
    assert values[1] == 1024 * values[0] != 0
    powers = {"train/q_value": 1, "train/value": 1, "loss/q": 2, "train/entropy": 0}
    powers |= {"loss/critic": 0 if name == "XQC" else 2, "loss/actor": name in CONTINUOUS}
    for tag in powers.keys() & logs[0].keys():
        assert logs[1][tag] == pytest.approx([1024 ** powers[tag] * x for x in logs[0][tag]]), tag


@pytest.mark.slow
def test_q_values_are_in_the_envs_units_wherever_the_policy_goes():
    env = functools.partial(Constant, 1, True, trouble=lambda env: {"reward": 5000.0})
    agent = small("DQN", env, learning_rate=Linear(0.2, 0, 1500))
    history = train(agent, 1500)
    assert history["train/q_value"][-1] == pytest.approx(5000, rel=0.02)
    other = small("DQN", env)
    other.set_weights(agent.get_weights())
    for policy in (agent, other, tfl.load_policy(agent.export("out"))):
        assert policy.predict([[1.0]])["q_values"][0] == pytest.approx([5000] * 2, rel=0.02)
    masked = agent.predict([[1.0]], [[0, 1]])["q_values"][0]
    assert masked == pytest.approx([tf.float32.min, 5000], rel=0.02)
    agent.policy.save("policy.keras")
    stored = keras.saving.load_model("policy.keras")(np.float32([[1.0]]))
    assert stored["q_values"].numpy()[0] == pytest.approx([5000] * 2, rel=0.02)


class Signals(gymnasium.Env):
    """Pays a ten-thousandth of the signal that is chosen."""

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signals = np.float32(self.np_random.uniform(-1, 1, 3))
        return self.signals, {}

    def step(self, action):
        return self.signals, 1e-4 * float(self.signals[action]), True, False, {}


@pytest.mark.slow
def test_dqn_learns_from_tiny_rewards():
    agent = tfl.DQN(Signals, seed=0)
    train(agent, 5000)
    signals = np.random.default_rng(0).uniform(-1, 1, (1000, 3))
    chosen = signals[np.arange(1000), agent.predict(signals)["action"]]
    assert chosen.mean() > 0.9 * signals.max(axis=1).mean()


@pytest.mark.parametrize("name", ["PPO", *map(slow, CONTINUOUS)])
def test_an_input_that_never_varied_has_no_effect(name):
    warmth = np.random.default_rng(0).uniform(15, 25, 400)
    seen, ended = np.stack([warmth, np.full(400, 21.0)], axis=1), np.ones(400, bool)
    valve = np.clip((21 - warmth) / 6, -1, 1)[:, None]
    task = {"observation_space": box(2), "action_space": spaces.Box(-1, 1, (1,))}
    log = tfl.Dataset.from_arrays(np.float32(seen), valve, warmth * 0, seen, ended, ~ended, **task)
    agent = small(name, **task, normalize_observations=True, learning_rate=0.02)
    agent.imitate(log, 300, verbose=0)
    usual, nudged = (agent.predict(seen + [0, x])["action"] for x in (0, 0.01))
    np.testing.assert_equal(usual, nudged)
    assert np.abs(usual - valve).mean() < 0.15


@pytest.mark.parametrize("summed", [False, True])
def test_statistics_are_those_of_numpy_however_far_from_zero(summed):
    noise = np.random.default_rng(0).normal(size=(4, 50, 4))
    batches = noise * [1e-9, 1, 1e6, 0] + [0, 1.7e12, -3e6, 0.1]
    task = Task(box(4, np.float64), spaces.Discrete(2)).unrounded()
    layer = Preprocessor(task, normalize=True, unit_free=True, takes_reward=False)
    for batch in map(tf.constant, batches):
        if summed:
            layer.add_moments(layer.moments({"observation": batch}, tf.ones(50)))
        else:
            layer.adapt({"observation": batch})
    rows = batches.reshape(-1, 4)
    found = layer.apply({"observation": tf.constant(rows)}).numpy()
    # A first sum that was too far from zero only serves to find the origin.
    counted = [rows[50:, i] if summed and i == 1 else rows[:, i] for i in range(3)]
    expected = (rows[:, :3] - [x.mean() for x in counted]) / [x.std() for x in counted]
    np.testing.assert_allclose(found[:, :3], expected, atol=2e-3)
    assert not found[:, 3].any()


@pytest.mark.slow
def test_sac_matches_a_target_that_needs_a_hundredth_of_its_bounds():
    agent = tfl.SAC(WideBounds, seed=0)
    train(agent, 15_000)
    assert agent.evaluate(episodes=200, seed=0).mean_return > -0.15  # Doing nothing gives -0.5.


class WideBoundsForLonger(WideBounds):
    def play(self, action):
        miss = super().play(action)[0]
        self.begin()
        return -(miss**2), False


@pytest.mark.slow
def test_sac_matches_such_targets_one_after_another_at_a_squared_cost():
    agent = tfl.SAC(lambda: gymnasium.wrappers.TimeLimit(WideBoundsForLonger(), 50), seed=0)
    train(agent, 30_000)
    wanted = np.linspace(-1, 1, 101, dtype=np.float32)[:, None]
    assert np.abs(agent.predict(wanted)["action"] - wanted).mean() < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DDPG", *map(slow, CONTINUOUS[1:])])
def test_a_narrow_actor_learns_from_single_steps(name):
    agent = small(name, n_step=3, gamma=0.5, batch_size=64)
    train(agent, 80)
    for reach, discount in ((1.0, 0.125), (0.02, 0.5)):
        agent.reach.reach.assign(reach)
        drawn = agent.experience.sampler.draw(agent.experience.buffer, tf.constant([1, 2]))
        assert np.min(drawn.batch.discount) == discount


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DDPG", *map(slow, CONTINUOUS[1:])])
def test_a_narrow_actor_takes_a_share_of_each_step(name):
    moves = []
    for reach in (1.0, 0.02):
        agent = small(name, warmup_steps=0, normalization="none", unit_norm=False, num_envs=1)
        agent.actor.weights[-2].assign(tf.zeros_like(agent.actor.weights[-2]))
        agent.reach.reach.assign(reach)
        before = agent.actor.get_weights()[-1]
        train(agent, 4 if name in ("TD3", "XQC") else 2)
        moves.append(np.abs(agent.actor.get_weights()[-1] - before).max())
    assert moves[1] / moves[0] == pytest.approx(0.04, rel=0.3)


def test_a_batch_norm_critic_is_trained_on_its_inference_values():
    critic = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    rows = tf.constant([[5.0], [7.0], [12.0]])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(rows)
        found = tfl.losses.in_training(critic, rows)
        first, usual = found[0], critic(rows, training=False)
        wanted = critic(rows, training=True)[0]
    np.testing.assert_allclose(found, usual, atol=1e-5)
    np.testing.assert_allclose(tape.gradient(first, rows), tape.gradient(wanted, rows), atol=1e-6)
    assert critic.layers[0].moving_mean.numpy() > 0


@pytest.mark.slow
def test_ddpg_learns_with_the_papers_critic():
    def critic():
        seen, action, layers = keras.Input((3,)), keras.Input((1,)), keras.layers
        x = layers.BatchNormalization()(layers.Dense(128)(layers.BatchNormalization()(seen)))
        x = layers.Dense(128, "relu")(layers.Concatenate()([layers.ReLU()(x), action]))
        return keras.Model([seen, action], layers.Dense(1)(x))

    agent = tfl.DDPG("tf/Pendulum-v1", seed=0, critic=critic)
    train(agent, 8000)
    assert agent.evaluate("Pendulum-v1", 100, seed=0).mean_return > -180


@pytest.mark.slow
def test_ddpg_learns_and_serves_a_pendulum_in_raw_units():
    def raw():
        env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda x: 1e4 * x)
        return gymnasium.wrappers.TransformObservation(env, lambda x: 1e3 * x + 1e5, box(3))

    agent = tfl.DDPG(raw, seed=0)
    history = train(agent, 10_000)
    assert -1e7 < history["train/q_value"][-1] < -1e5
    assert tfl.load_policy(agent.export("out")).evaluate(raw, 100, seed=0).mean_return > -200e4


@pytest.mark.parametrize(
    ("rewards", "share"),
    [([0, 0], 1), ([0, 50], 1), ([-0.125, 0], 0.5), ([1 / 64, -1], 0.5), ([1e-9, 1e-9], 0.25)],
)
def test_dqn_takes_a_share_of_a_step_by_the_size_of_the_usual_reward(rewards, share):
    assert float(_step_share(tf.constant(rewards, tf.float32))) == pytest.approx(share)


@pytest.mark.slow
def test_dqn_keeps_its_way_where_a_rare_penalty_dwarfs_the_usual_reward():
    arrived = []
    for seed in range(3):
        with tfl.DQN("CliffWalking-v1", seed=seed) as agent, agent.evaluator() as judge:
            train(agent, 10_000)
            for _ in range(30):
                train(agent, 334)
                arrived.append(judge.run(1, seed, 30).mean_return > -30)
    assert np.mean(arrived) > 0.7
