"""A callback that would wait for a tag that never comes is refused."""

import keras
import pytest

from tests.helpers.agents import small, train
from tests.helpers.envs import Counter
from tfagents_lite.callbacks import Evaluate, StopAtReturn
from tfagents_lite.errors import SettingsError


def test_a_tag_that_the_agent_never_logs_is_refused_after_one_epoch():
    agent = small("A2C", lambda: Counter(1000))
    for callback in (keras.callbacks.EarlyStopping("loss"), StopAtReturn(9, "train/retrun")):
        steps = agent.steps
        with pytest.raises(SettingsError, match=r"which nothing logs.*loss/actor.*train/return"):
            train(agent, 80, callback, steps_per_epoch=8)
        assert agent.steps == steps + 8
    train(agent, 24, StopAtReturn(9, "train/return"), steps_per_epoch=8)
    assert agent.steps == 40


def test_success_cannot_choose_the_best_in_an_env_without_info():
    agent = small("A2C", "tf/CartPole-v1")
    with pytest.raises(SettingsError, match="has no info"):
        train(agent, 8, Evaluate(monitor="eval/success"))
    assert agent.steps == 0
