"""Each of Keras's callbacks works, or is refused before training."""

import json

import keras
import numpy as np
import pytest
from keras import callbacks as theirs

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import Counter
from tfagents_lite.callbacks import Checkpoint, Evaluate
from tfagents_lite.errors import DivergedError, SettingsError

REFUSED = {
    "BackupAndRestore": "tfl.callbacks.Checkpoint",
    "ModelCheckpoint": "tfl.callbacks.Checkpoint",
    "OrbaxCheckpoint": "tfl.callbacks.Checkpoint",
    "ProgbarLogger": "verbose",
    "SwapEMAWeights": "use_ema",
    "TensorBoard": "tfl.callbacks.TensorBoard",
}
WORKING = """Callback CallbackList CSVLogger EarlyStopping History LambdaCallback
LearningRateScheduler ReduceLROnPlateau RemoteMonitor TerminateOnNaN"""


@pytest.fixture
def agent():
    return small("A2C", Counter)


def test_every_callback_of_keras_is_accounted_for():
    names = {name for name, value in vars(keras.callbacks).items() if isinstance(value, type)}
    assert names <= {*REFUSED, *WORKING.split()}


@pytest.mark.parametrize("name", [name for name in REFUSED if hasattr(theirs, name)])
def test_one_that_needs_a_model_is_refused_with_what_to_use(agent, name):
    subclass = type("Mine", (getattr(theirs, name),), {"__init__": theirs.Callback.__init__})
    with pytest.raises(SettingsError, match=f"{name}.*{REFUSED[name]}"):
        train(agent, 8, subclass())
    assert agent.steps == 0


@pytest.mark.parametrize("kind", [theirs.EarlyStopping, theirs.ReduceLROnPlateau])
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "'val_loss', which nothing logs"),
        ({"monitor": "eval/return", "mode": "max"}, "tfl.callbacks.Evaluate"),
        ({"monitor": "train/return"}, "mode='max'"),
    ],
)
def test_a_monitor_that_cannot_work_is_refused(agent, kind, options, advice):
    with pytest.raises(SettingsError, match=f"{kind.__name__}.*{advice}"):
        train(agent, 8, kind(**options))
    assert agent.steps == 0


def test_early_stopping_may_watch_what_another_callback_logs(agent):
    logger = theirs.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(val_loss=epoch))
    train(agent, 80, logger, theirs.EarlyStopping(), steps_per_epoch=8)
    assert agent.steps == 16


def test_the_rate_callbacks_change_the_rate(agent):
    train(agent, 8, theirs.LearningRateScheduler(lambda epoch: 0.5))
    plateau = theirs.ReduceLROnPlateau("train/return", factor=0.5, patience=1, mode="max")
    train(agent, 16, plateau, steps_per_epoch=8)
    assert float(agent.optimizer.learning_rate) == 0.25


def test_history_and_remote_monitor_get_the_logs(agent, monkeypatch):
    posted, history = [], theirs.History()
    requests = pytest.importorskip("requests")
    monkeypatch.setattr(requests, "post", lambda url, data, **_: posted.append(data["data"]))
    logged = train(agent, 16, history, theirs.RemoteMonitor(), steps_per_epoch=8)
    assert history.history == logged
    assert [json.loads(text)["loss/actor"] for text in posted] == logged["loss/actor"]


@pytest.mark.slow
def test_the_members_of_a_callback_list_take_their_usual_turns(agent):
    train(agent, 8, theirs.CallbackList([Checkpoint("saved"), Evaluate(episodes=1)]))
    assert tfl.load("saved").best.steps == 8


@pytest.mark.slow
def test_terminate_on_nan_ends_a_diverged_run_in_order(agent):
    def ruin(epoch, logs):
        if epoch:
            agent.set_weights([np.full_like(w, 1e30) for w in agent.get_weights()])

    ruiner, saver = theirs.LambdaCallback(on_epoch_begin=ruin), Checkpoint("saved", every=8)
    with pytest.warns(UserWarning, match="diverged"):
        history = train(agent, 80, ruiner, theirs.TerminateOnNaN(), saver, steps_per_epoch=8)
    assert history["train/steps"] == [8]
    with pytest.raises(DivergedError):
        agent = tfl.load("saved", Counter)
        train(agent, 80, ruiner, theirs.TerminateOnNaN(raise_error=True), steps_per_epoch=8)
    assert tfl.load("saved").steps == 8
