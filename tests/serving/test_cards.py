import datetime
import json
import math
import shutil
from pathlib import Path

import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import tfagents_lite as tfl
from tests.helpers.agents import ROOT
from tfagents_lite.checkpoints.settings import encode_settings
from tfagents_lite.errors import FormatError, SettingsError

RELEASED = ROOT / "tests/fixtures/v1/export/1"


def with_card(without=None, **changes):
    """A released export, loaded with another card."""
    shutil.copytree(RELEASED, "copy", dirs_exist_ok=True)
    path = Path("copy/assets.extra/card.json")
    card = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in card.items() if key != without}))
    return tfl.load_policy("copy")


def trained_with(**kwargs):
    return with_card(env="pole", **encode_settings({"env_kwargs": kwargs}, {}))


def kwargs_used(policy, given=None):
    used = []

    def pole(**kwargs):
        used.append(kwargs)
        return CartPoleEnv()

    policy.evaluate(pole, episodes=1, max_steps=1, env_kwargs=given)
    return used[0]


def test_evaluation_gets_env_kwargs_back_as_they_went_in():
    kwargs = {"data": Path("a.csv"), "start": datetime.date(2020, 1, 1), "limit": math.inf}
    policy = trained_with(**kwargs)
    assert kwargs_used(policy) == kwargs
    assert kwargs_used(policy, {"limit": 3}) == {"limit": 3}


def test_a_kwarg_that_could_not_be_stored_is_asked_for_by_name_and_the_rest_are_kept():
    policy = trained_with(pay=-5, reward=print)
    for given in (None, {"pay": 1}):
        with pytest.raises(SettingsError, match="'reward'.*Pass env_kwargs again"):
            kwargs_used(policy, given)
    assert kwargs_used(policy, {"reward": abs}) == {"pay": -5, "reward": abs}


def test_an_older_cards_kwargs_come_from_its_settings():
    assert kwargs_used(with_card(env="pole", settings={"env_kwargs": {"pay": 2}})) == {"pay": 2}
    policy = with_card(settings={"env_kwargs": "<custom>"})
    with pytest.raises(SettingsError, match="Pass all env_kwargs again"):
        policy.recorder("CartPole-v1")
    assert policy.evaluator("CartPole-v1", {"max_episode_steps": 3}).run(1).lengths == [3]


def test_a_card_cannot_make_keras_build_anything():
    layer = {"$keras": {"module": "keras.layers", "class_name": "ReLU", "config": {}}}
    policy = with_card(env="pole", env_kwargs={"x": layer | {"builder": False}})
    assert isinstance(kwargs_used(policy)["x"], dict)


CARD = json.loads((RELEASED / "assets.extra/card.json").read_text())


@pytest.mark.parametrize("key", CARD)
def test_a_card_key_that_is_missing_or_of_another_type_is_a_format_error(key):
    with pytest.raises(FormatError, match=f"card.json is corrupt: '{key}' is missing"):
        with_card(without=key)
    with pytest.raises(FormatError, match="card.json"):
        with_card(**{key: 7.5})


@pytest.mark.parametrize("key", ["env_maker", "env_kwargs", "env_recipe"])
def test_so_is_another_type_in_a_key_that_older_cards_lack(key):
    with pytest.raises(FormatError, match="card"):
        with_card(**{key: 7.5})


@pytest.mark.parametrize(
    "changes",
    [
        {"settings": {}},
        {"env_kwargs": 3},
        {"env_kwargs": {"start": {"$date": "soon"}}},
        {"spaces": CARD["spaces"] | {"frame_stack": 10**12}},
        {"spaces": CARD["spaces"] | {"frame_stack": 2}},
        {"spaces": CARD["spaces"] | {"masked": True}},
        {"spaces": CARD["spaces"] | {"action_space": {"type": "MultiBinary", "shape": [3]}}},
    ],
)
def test_a_card_that_is_damaged_inside_or_does_not_fit_the_model_is_a_format_error(changes):
    with pytest.raises(FormatError, match="card"):
        with_card(**changes)
