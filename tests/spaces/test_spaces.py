import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import tfagents_lite as tfl
from tests.helpers.agents import ALL, CONTINUOUS, XLA, actions_for, small, train
from tests.helpers.envs import UNIT, Random, choice_sizes
from tfagents_lite.spaces.description import describe, rebuild
from tfagents_lite.spaces.task import Task

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
sizes = st.lists(st.integers(2, 3), min_size=1, max_size=3)
categorical = st.one_of(
    st.builds(spaces.Discrete, st.integers(2, 4), start=st.integers(-3, 3)),
    sizes.map(lambda n: spaces.MultiDiscrete(n, start=[i - 1 for i in range(len(n))])),
    st.sampled_from([1, 3, (2, 2)]).map(spaces.MultiBinary),
)
dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.int16, np.int64, np.uint8])
boxes = st.builds(spaces.Box, st.integers(0, 2), st.integers(3, 9), shapes, dtypes)
keys = st.sampled_from(["a", "B", "arm angle", "1st", "a/b", "class", "é"])


def nests_of(leaves, most):
    def nest(inner):
        dicts = st.dictionaries(keys, inner, min_size=1, max_size=3).map(spaces.Dict)
        return dicts | st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)

    return nest(st.recursive(leaves, nest, max_leaves=most))


observation_spaces = boxes | categorical | nests_of(boxes | categorical, 2)
torques = st.builds(
    spaces.Box, st.integers(-5, 0), st.integers(1, 2), shapes, st.sampled_from(["f4", "f8"])
)


def action_spaces(name, nested):
    leaves = categorical | torques
    joint = name in ("DQN", "Bandit")
    leaves = torques if name in CONTINUOUS else categorical if joint else leaves
    nests = nests_of(leaves, 2).filter(lambda x: not joint or np.prod(choice_sizes(x)) < 5000)
    return nests if nested else leaves


def assert_all_agree(agent, env, policies):
    observation, _ = env.reset(seed=1)
    for _ in range(3):
        mask = None if env.mask_from == "key" else env.mask
        action = agent.act(observation, mask)
        for policy in policies:
            theirs = policy.act(observation, mask)
            tf.nest.map_structure(
                lambda *x: np.testing.assert_allclose(*x, atol=1e-5), theirs, action
            )
        observation, *_ = env.step(action)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
def test_generated_spaces_go_through_training_and_export(name, nested):
    @seed(ALL.index(name) + 10 * nested)
    @settings(
        max_examples=2,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        observation_spaces,
        action_spaces(name, nested),
        st.sampled_from(["key", "info", "method", None]),
    )
    def check(observation_space, action_space, mask):
        mask = mask if choice_sizes(action_space) else None
        env = functools.partial(Random, observation_space, action_space, mask)
        agent = small(name, env, normalize_observations=True)
        train(agent, 24)
        assert agent.updates > 0
        assert_all_agree(agent, env(), [tfl.load_policy(agent.export("out"))])

    check()


@seed(0)
@settings(max_examples=100, deadline=None, database=None)
@given(observation_spaces)
def test_a_space_survives_its_description_and_gets_distinct_valid_names(space):
    assert describe(rebuild(describe(space))) == describe(space)
    assert rebuild(describe(space)).contains(space.sample())
    names = [field.name for field in Task(space, UNIT).fields]
    assert len(set(names)) == len(names)
    assert all(name.isidentifier() and name.isascii() for name in names)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ALL)
def test_a_dict_with_an_image_trains_reloads_and_exports(name):
    image = spaces.Box(0, 255, (6, 6, 3), np.uint8)
    space = spaces.Dict(place=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3), view=image)
    mask = None if name in CONTINUOUS else "info"
    env = functools.partial(Random, space, actions_for(name), mask)
    agent = small(name, env)
    train(agent, 24)
    policies = [tfl.load(agent.save("agent.tfl")), tfl.load_policy(agent.export("out"))]
    assert_all_agree(agent, env(), policies)
    sample, legal = space.sample(), mask and [1, 1]
    assert agent.act(dict(reversed(sample.items())), legal) == agent.act(sample, legal)
    del sample["gear"]
    with pytest.raises(tfl.Error, match="'gear'.* is missing"):
        agent.act(sample, legal)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "value", "shape", "expected"),
    [
        (spaces.Box(0, 255, (5, 5, 1), np.uint8), 255, (5, 5, 1), 1),
        (spaces.Box(0, 255, (40, 40), np.uint8), 255, (40, 40, 1), 1),
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), 255, (84, 84, 4), 1),
        (spaces.Box(0, 1, (15, 15, 3)), 0.5, (15, 15, 3), 0.5),
        (spaces.Box(0, 3, (7, 7, 3), np.uint8), 3, (7, 7, 3), 3),
    ],
)
def test_only_true_pixels_are_scaled(space, value, shape, expected):
    agent = small("DQN", observation_space=space, action_space=spaces.Discrete(2))
    batch = np.full((1, *space.shape), value, space.dtype)
    features = agent.encoder(np.full((1, *shape), expected, np.float32))
    for policy in (agent, tfl.load_policy(agent.export("out"))):
        q_values = policy.predict(batch)["q_values"]
        assert q_values == pytest.approx(agent.q_network(features).numpy(), abs=1e-5)


@pytest.mark.slow
def test_an_action_box_keeps_its_shape():
    agent = small("TD3", functools.partial(Random, UNIT, spaces.Box(-2, 2, (2, 3))))
    train(agent, 24)
    assert agent.act([0]).shape == (2, 3)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("mask", ["key", "info", "method"])
@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_no_illegal_action_reaches_the_env(name, mask):
    env = functools.partial(Random, UNIT, spaces.MultiDiscrete([3, 2], start=[-1, 4]), mask)
    agent = small(name, env, **(XLA if mask == "key" else {}))
    train(agent, 400)  # The env asserts that each action is legal.
    assert agent.evaluate(episodes=20).lengths.tolist() == [4] * 20


def test_an_unsupported_space_is_named():
    with pytest.raises(tfl.Error, match=r"observation\['note'\] space Text"):
        tfl.A2C(observation_space=spaces.Dict(note=spaces.Text(3)), action_space=UNIT)
