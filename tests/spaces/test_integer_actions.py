import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.envs import Bandit
from tfagents_lite.errors import SpaceError
from tfagents_lite.spaces.actions import Actions

WIDE = [
    spaces.Box(0, 2**31 - 1, (2,), np.int32),
    spaces.Box(-(2**63), 2**63 - 1, (), np.int64),
    spaces.Box(2**62 + 1, 2**62 + 9, (1, 2), np.int64),
    spaces.Box(2**64 - 9, 2**64 - 1, (1,), np.uint64),
]


@pytest.mark.parametrize("space", WIDE, ids=str)
def test_check_env_plays_varied_members_of_a_wide_integer_box(space):
    env = Bandit(space, lambda _: 0)  # It fails on any action outside its space.
    tfl.check_env(env, steps=20)
    assert len(np.unique(env.actions)) > 3


def test_random_actions_reach_the_ends_of_an_integer_box_as_often_as_its_middle():
    env = Bandit(spaces.Box(0, 2, (1,), np.int32), lambda _: 0)
    tfl.check_env(env, steps=1200)
    shares = np.bincount(np.ravel(env.actions)) / len(env.actions)
    assert shares == pytest.approx([1 / 3] * 3, abs=0.05)


@pytest.mark.parametrize("space", WIDE, ids=str)
def test_the_bounds_of_a_wide_integer_box_are_encoded_exactly(space):
    actions = Actions(space)
    assert (actions.encode(space.low) == -1).all()
    assert (actions.encode(space.high) == 1).all()
    assert space.contains(actions.member(space.high))


@pytest.mark.parametrize("action", [[-5, 0], [0, 2**31], [0, np.nan], [0], "no"])
def test_an_integer_just_outside_a_wide_box_is_refused(action):
    with pytest.raises(SpaceError, match="not in the action space"):
        Actions(WIDE[0]).encode(action)


def test_an_output_that_was_rounded_past_a_bound_does_not_wrap():
    member = Actions(WIDE[0]).member(np.array([2**31, 7]))
    assert (member.dtype, member.tolist()) == (np.int32, [2**31 - 1, 7])
