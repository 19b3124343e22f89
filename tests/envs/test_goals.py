"""Hindsight on goal envs as people write them: with effects, wrappers, moving goals and `info`."""

import functools
import socket

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward

import tfagents_lite as tfl
from tests.helpers.agents import small, train, whole_state
from tfagents_lite.envs.goals import Info, StandIns, UncopyableError
from tfagents_lite.experience.buffer import Returns

CELLS = 6
CELL = spaces.Box(0, CELLS, (1,))


class Ring(gymnasium.Env):
    """Moves one or two cells round a ring, and pays 1 within `reach` of the goal, else 0."""

    observation_space = spaces.Dict(achieved_goal=CELL, desired_goal=CELL)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.goal, self.reach = np.zeros(1, np.float32), 0.5

    def look(self):
        return {"achieved_goal": np.float32([self.at]), "desired_goal": self.goal.copy()}

    def deal(self):
        self.goal[:] = (self.at + self.np_random.integers(1, CELLS)) % CELLS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.time = 0
        self.deal()
        return self.look(), {}

    def step(self, action):
        self.at, self.time = (self.at + 1 + action) % CELLS, self.time + 1
        seen, info = self.look(), {"hurried": action == 1, "picture": object()}
        reward = float(self.compute_reward(seen["achieved_goal"], self.goal, info))
        return seen, reward, False, self.time == 12, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * (np.abs(achieved_goal - desired_goal)[..., 0] < self.reach)


def trained(env, steps=160, **settings):
    agent = small("DQN", env, **{"hindsight": 4, "warmup_steps": 999, **settings})
    train(agent, steps)
    return agent


def drawn(agent):
    """Each sample's distance from its goal, its action, its reward and its discount."""
    replay = agent.experience
    returns = Returns(1, 0.5, tf.identity)
    sample = replay._hindsight.sample(replay.buffer, 1000, tf.constant([1, 2]), returns)
    after = sample.next_observation
    distance = np.abs(after["achieved_goal"] - after["desired_goal"])[:, 0]
    assert np.mean(distance == 0) > 0.2
    return distance, sample.action.numpy().ravel(), sample.reward.numpy(), sample.discount.numpy()


class Dealing(Ring):
    """`compute_terminated` deals the next goal, as in the first PointMaze."""

    def step(self, action):
        np.testing.assert_equal((self.goal, self.np_random.bit_generator.state), self.left)
        seen, *outcome = super().step(action)
        self.compute_terminated(seen["achieved_goal"], self.goal, {})
        self.left = self.goal.copy(), self.np_random.bit_generator.state
        return seen, *outcome

    def reset(self, **options):
        first = super().reset(**options)
        self.left = self.goal.copy(), self.np_random.bit_generator.state
        return first

    def compute_terminated(self, achieved_goal, desired_goal, info):
        if np.array_equal(achieved_goal, desired_goal):
            self.deal()
        return False


@pytest.mark.slow
@pytest.mark.parametrize("env", [Dealing, Dealing()], ids=["class", "object"])
def test_relabelling_never_changes_an_env_that_is_being_played(env):
    assert trained(env, 80, warmup_steps=16).updates > 10


def test_a_stand_in_keeps_effects_to_itself_and_refuses_to_share_a_connection():
    env = Ring()
    env.reset(seed=0)
    env.move = lambda: env.goal.fill(9)
    with socket.socket() as env.connection:
        stand_in = StandIns().of(gymnasium.Wrapper(env))
        stand_in.unwrapped.move()
        assert (stand_in.unwrapped.goal[0], env.goal[0] < CELLS) == (9, True)
        with pytest.raises(UncopyableError, match="socket"):
            stand_in.unwrapped.connection.fileno()


@pytest.mark.parametrize("subprocess", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_relabelling_follows_a_curriculum(subprocess):
    with trained(Ring, 40, subprocess=subprocess) as agent:
        agent.envs.set_attr("reach", 1.5)
        train(agent, 200)
        distance, _, reward, _ = drawn(agent)
    assert reward[distance == 1].mean() > 0.9
    assert not reward[distance > 1].any()


class Moving(Ring):
    """Deals a new goal on success, and shows it at once or, as PointMaze does, a step late."""

    def __init__(self, late, cost=0.0):
        super().__init__()
        self.late, self.cost = late, cost

    def step(self, action):
        seen, reward, *rest = super().step(action)
        if reward:
            self.deal()
        return seen if self.late else self.look(), reward - self.cost * action, *rest


@pytest.mark.slow
@pytest.mark.parametrize(("late", "cost"), [(True, 0), (False, 0), (True, 0.25)])
def test_a_goal_that_changes_on_success_gives_only_rewards_that_the_env_could_pay(late, cost):
    distance, action, reward, _ = drawn(trained(functools.partial(Moving, late, cost)))
    assert set(reward + cost * action) == {0, 1}
    assert (reward + cost * action)[distance == 0].all()


def with_goals(change, space=Ring.observation_space):
    return lambda: TransformObservation(
        Ring(), lambda seen: {key: change(x) for key, x in seen.items()}, space
    )


class Shrunk(gymnasium.Wrapper):
    def reset(self, **options):
        seen, info = self.env.reset(**options)
        return {key: x / CELLS for key, x in seen.items()}, info

    def step(self, action):
        seen, *outcome = self.env.step(action)
        return {key: x / CELLS for key, x in seen.items()}, *outcome


class Undoing(Shrunk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.env.compute_reward(achieved_goal * CELLS, desired_goal * CELLS, info)


def test_a_wrapper_that_scales_the_goals_is_refused_by_name():
    with pytest.raises(tfl.Error, match="wrapper TransformObservation changes the goals"):
        small("DQN", with_goals(lambda x: x / CELLS), hindsight=4)
    with pytest.raises(tfl.Error, match="wrapper Shrunk scales the goals"):
        trained(lambda: Shrunk(Ring()))


class Multiplied(gymnasium.Wrapper):
    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return seen, 1e-6 * reward, *rest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "prize"),
    [
        (with_goals(lambda x: x + 16), 1),
        (lambda: Undoing(Ring()), 1),
        (lambda: TransformReward(Ring(), lambda x: 1e4 * x), 1e4),
        (lambda: Multiplied(Ring()), 1e-6),
    ],
)
def test_wrappers_that_can_be_followed_pay_as_they_would_have(env, prize):
    distance, _, reward, _ = drawn(trained(env))
    np.testing.assert_allclose(reward, prize * (distance == 0), rtol=1e-5, atol=1e-6 * prize)


class Unwritten(Ring):
    """As a subclass of Gymnasium-Robotics' `GoalEnv` that leaves the method out."""

    def step(self, action):
        seen, reward, _, *rest = super().step(action)
        return seen, reward, reward == 1, *rest

    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


def test_without_compute_terminated_a_new_goal_ends_the_episode_as_real_ones_do():
    distance, _, _, discount = drawn(trained(Unwritten))
    np.testing.assert_equal(discount, 0.5 * (distance > 0))


class Informed(Ring):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) * (1 + info["hurried"])


def assert_informed(agent):
    distance, action, reward, _ = drawn(agent)
    assert np.mean(distance == 0) > 0.25
    np.testing.assert_equal(reward, (distance == 0) * (1.0 + action))


@pytest.mark.parametrize(
    "settings",
    [
        {"replay_capacity": 100},
        pytest.param({"subprocess": True}, marks=pytest.mark.slow),
        pytest.param({"jit_compile": True, "warmup_steps": 16}, marks=pytest.mark.slow),
    ],
)
def test_compute_reward_gets_the_info_of_its_step_also_after_a_change_of_layout(settings):
    with trained(Informed, **settings) as agent:
        assert_informed(agent)
        agent.configure(num_envs=3)
        assert_informed(agent)


@pytest.mark.slow
def test_a_checkpoint_holds_the_infos():
    whole = trained(Informed, 40, warmup_steps=16, exact_resume=True, replay_capacity=30)
    resumed = tfl.load(whole.save("agent.tfl"), Informed)
    train(whole, 8), train(resumed, 8)
    np.testing.assert_equal(whole_state(resumed), whole_state(whole))


@pytest.mark.slow
def test_a_step_without_the_info_that_is_read_is_refused():
    class Misspelt(Ring):
        def step(self, action):
            return self.look(), 0.0, False, False, {}

        def compute_reward(self, achieved_goal, desired_goal, info):
            return info["distance"]

    with pytest.raises(tfl.Error, match=r"reads info\['distance'\].*no such key"):
        trained(Misspelt)
    agent, (seen, _) = small("DQN", env := Informed(), hindsight=4), env.reset()
    with pytest.raises(tfl.Error, match=r"reads info\['hurried'\].*observe"):
        agent.observe(seen, 0, 0.0, env.step(0)[0], False, False)


@pytest.mark.slow
def test_a_dataset_is_relabelled_unless_the_reward_needs_its_info():
    agent = small("DQN", Ring, hindsight=4)
    agent.fit_offline(tfl.record(None, Ring, 10, seed=0), 20, verbose=0)
    assert agent.updates == 20
    with pytest.raises(tfl.Error, match=r"reads info\['hurried'\].*dataset"):
        small("DQN", Informed, hindsight=4).fit_offline(tfl.record(None, Informed, 2), 2, verbose=0)


def test_a_reward_that_ignores_the_goals_is_refused():
    class Blind(Ring):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return float(info["hurried"])

    with pytest.raises(tfl.Error, match="same reward for every goal"):
        trained(Blind)


@pytest.mark.parametrize(
    ("read", "keys"),
    [
        (lambda info: info.get("cost"), {"cost"}),
        (lambda info: info.get("absent", 7), {"absent"}),
        (lambda info: info and info["cost"], {"cost"}),
        (lambda info: sorted(info), {"cost", "wind"}),
        (lambda info: list(info.items()), {"cost", "wind"}),
        (lambda info: sum(info.values()), {"cost", "wind"}),
        (lambda info: info.copy(), {"cost", "wind"}),
    ],
)
def test_each_way_to_read_info_gives_its_values_and_tells_which_keys_to_store(read, keys):
    entries, asked = {"cost": 2, "wind": 3}, set()
    assert read(Info(entries, asked)) == read(entries)
    assert asked == keys
