"""Callbacks follow `configure`, also in the middle of `fit`."""

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import Counter
from tfagents_lite.callbacks import Checkpoint, Evaluate, TensorBoard, Video


def configuring(agent, at, **changes):
    def configure(*_):
        if agent.steps == at:
            agent.configure(**changes)

    return keras.callbacks.LambdaCallback(on_epoch_begin=configure)


@pytest.mark.slow
def test_evaluations_and_videos_move_to_the_new_env():
    drawn = []

    class Drawn(Counter):
        def __init__(self, length, render_mode=None):
            super().__init__(length)
            self.render_mode = render_mode

        def render(self):
            drawn.append(self.length)
            return np.zeros((4, 4, 3), np.uint8)

    agent = small("A2C", Drawn, env_kwargs={"length": 3})
    change = configuring(agent, 8, env_kwargs={"length": 2})
    history = train(agent, 16, change, Evaluate(episodes=1), Video("videos", 8), steps_per_epoch=8)
    assert history["eval/return"] == [3, 2]
    assert (agent.best.steps, agent.best.mean_return) == (16, 2)
    assert drawn == [3, 3, 3, 2, 2]


@pytest.mark.slow
def test_tensorboard_shows_each_change_once_at_its_step():
    agent = small("A2C", Counter, gamma=0.9)
    train(agent, 8, TensorBoard("log"))
    agent = tfl.load(agent.save("agent.tfl"), Counter, gamma=0.8)
    train(agent, 16, configuring(agent, 16, gamma=0.7), TensorBoard("log"), steps_per_epoch=8)
    train(agent, 8, TensorBoard("log"))
    events = EventAccumulator("log", {"tensors": 0}).Reload().Tensors("settings/gamma")
    texts = [(event.step, event.tensor_proto.string_val[0].decode()) for event in events]
    assert texts == [(8, "`0.9` to `0.8`"), (16, "`0.8` to `0.7`")]


def test_a_change_is_saved_though_no_step_follows_it():
    agent = small("A2C", Counter)

    def stop(*_):
        agent.stop_training = agent.steps == 8

    callbacks = (
        configuring(agent, 8, gamma=0.5),
        keras.callbacks.LambdaCallback(on_epoch_begin=stop),
    )
    train(agent, 80, *callbacks, Checkpoint("saved", every=8), steps_per_epoch=8)
    saved = tfl.load("saved")
    assert (saved.steps, saved.settings.gamma) == (8, 0.5)
