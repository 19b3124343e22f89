"""Dict and Tuple actions. `Random` and `Bandit` assert that each one is in its space."""

import functools
import statistics

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import XLA, same_weights, small, train
from tests.helpers.envs import UNIT, Bandit, Random
from tests.helpers.graph import Graph
from tests.helpers.server import stand_in

VALVES = spaces.Dict(valve=spaces.Discrete(3, start=1), opening=spaces.Box(0, 10, (1,)))
DEEP = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-2, 2, (2,)), spaces.MultiBinary(2)]),
    gear=spaces.Discrete(3, start=-1),
    count=spaces.Box(0, 9, (), np.int32),
)


def pay(action):
    return (action["valve"] == 3) - (action["opening"][0] / 5 - 1.5) ** 2


def assert_same(first, second):
    tf.nest.map_structure(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), first, second)


@pytest.mark.parametrize("name", ["A2C", "PGPE"])
def test_both_kinds_of_part_are_learnt(name):
    gentle = {"population_size": 16, "learning_rate": 0.03, "sigma": 0.1}
    settings = {"learning_rate": 0.02} if name == "A2C" else gentle
    agent = small(name, functools.partial(Bandit, VALVES, pay), num_envs=8, **settings)
    train(agent, 3000)
    action = agent.act([1])
    assert (action["valve"], action["opening"]) == (3, pytest.approx([7.5], abs=1))


def test_the_joint_density_is_the_product_of_the_parts():
    agent = small("PPO", observation_space=UNIT, action_space=VALVES, initial_stddev=0.5)
    output, mask = tf.constant([[np.log(3), 0, 0, 0.2]], tf.float32), tf.constant([[1, 0, 1]]) > 0
    joint, level = agent.policy.distribution(output, mask), statistics.NormalDist(0.2, 0.5)
    assert joint.log_prob([[2, 0.7]]).numpy() == pytest.approx(np.log(0.25 * level.pdf(0.7)))
    entropy = -0.75 * np.log(0.75) - 0.25 * np.log(0.25) + np.log(2 * np.pi * np.e * 0.25) / 2
    assert joint.entropy().numpy() == pytest.approx(entropy)


@pytest.mark.parametrize(
    ("name", "space", "advice"),
    [
        ("DQN", VALVES, "PPO"),
        ("SAC", VALVES, "PPO"),
        ("DQN", spaces.Tuple([UNIT]), "SAC"),
        ("TD3", spaces.Tuple([spaces.Discrete(2)]), "DQN"),
        ("DDPG", spaces.Dict(a=UNIT, b=spaces.Box(0, np.inf, (1,))), r"action\['b'\].*A2C"),
    ],
)
def test_an_agent_that_does_not_fit_names_one_that_does(name, space, advice):
    with pytest.raises(tfl.Error, match=f"{name} needs.*{advice}"):
        small(name, observation_space=UNIT, action_space=space)


def test_an_unsupported_part_is_named():
    with pytest.raises(tfl.Error, match=r"action\['note'\] space Text"):
        tfl.PPO(observation_space=UNIT, action_space=spaces.Dict(note=spaces.Text(3)))


@pytest.fixture(scope="module")
def deep():
    agent = small("PPO", functools.partial(Random, UNIT, DEEP, "info"), **XLA)
    train(agent, 200)
    return agent


LEGAL = {"arm": (None, ([1, 0], [0, 1])), "gear": [0, 0, 1]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["savedmodel", "onnx", "litert"])
def test_an_export_gives_one_output_per_leaf(deep, kind):
    policy = tfl.load_policy(path := deep.export("out", kind))
    action = policy.act([0.5], LEGAL)
    assert DEEP.contains(action)
    assert (action["gear"], action["arm"][1].tolist()) == (1, [0, 1])
    assert_same(action, deep.act([0.5], LEGAL))
    if kind == "savedmodel":
        outputs = Graph(path).run({"observation": [[0.5]], "action_mask": [[1, 0, 0, 1, 0, 0, 1]]})
        assert outputs.keys() == {"action_arm_0", "action_arm_1", "action_count", "action_gear"}
        assert DEEP.contains(policy.act([0.5], LEGAL, deterministic=False))


@pytest.mark.slow
def test_a_served_action_is_nested_as_the_caller_says(deep):
    env = functools.partial(Random, UNIT, DEEP, "info")
    with stand_in(deep.export("out").parent) as server:
        served = tfl.load_policy(server.url, action_space=DEEP)
        assert_same(served.act([0.5], LEGAL), deep.act([0.5], LEGAL))
        flat = tfl.load_policy(server.url)
        assert flat.act([0.5], LEGAL).keys() == {"arm_0", "arm_1", "count", "gear"}
        scores = [x.evaluate(env, 3, seed=0).returns.tolist() for x in (flat, deep)]
        assert scores[0] == scores[1]
        with pytest.raises(tfl.Error, match="gives.*action_gear"):
            tfl.load_policy(server.url, action_space=VALVES)


@pytest.mark.slow
def test_it_resumes_exactly_and_its_keras_file_loads(deep):
    env = functools.partial(Random, UNIT, DEEP, "info")
    first, second = (small("A2C", env) for _ in range(2))
    train(first, 48), train(second, 24)
    second = tfl.load(second.save("agent.tfl"), env)
    train(second, 24)
    assert same_weights(first, second)
    deep.policy.save("policy.keras")
    inputs = np.float32([[0.5]]), np.ones((1, 7), np.uint8)
    assert_same(keras.saving.load_model("policy.keras")(*inputs), deep.predict(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["subprocess", "vector"])
def test_other_pools_get_members_of_the_space(how):
    env = functools.partial(Random, UNIT, VALVES)
    if how == "vector":
        agent = small("A2C", gymnasium.vector.SyncVectorEnv([env] * 2))
    else:
        agent = small("A2C", env, subprocess=True)
    with agent:
        train(agent, 16)
    assert agent.updates == 2


@pytest.mark.slow
def test_your_own_loop_gives_and_takes_members():
    agent = small("A2C", observation_space=UNIT, action_space=VALVES, rollout_length=2)
    for _ in range(2):
        agent.observe([0], agent.act([0], deterministic=False), 1.0, [0], False, False)
    assert "loss/actor" in agent.update()
    for wrong in ({"valve": 0, "opening": [1]}, {"valve": 1}, 2):
        with pytest.raises(tfl.Error, match="not in the action space"):
            agent.observe([0], wrong, 1.0, [0], False, False)
