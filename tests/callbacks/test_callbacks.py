import csv
import io
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, small, train
from tests.helpers.envs import Counter
from tfagents_lite.callbacks import Checkpoint, Evaluate, Export, StopAtReturn, TensorBoard, Video
from tfagents_lite.running.reports import Progress


def events(folder):
    return EventAccumulator(str(folder), {"tensors": 0}).Reload()


def scripted(*scores):
    """An env for `Evaluate(episodes=1)` that pays `scores` in turn."""
    left = list(scores)
    return lambda: Counter(1, trouble=lambda _: {"reward": left.pop(0)})


def keeper(weights):
    def keep(epoch, logs):
        weights.append(callback.model.get_weights())

    return (callback := keras.callbacks.LambdaCallback(on_epoch_end=keep))


def test_keras_early_stopping_restores_the_best_weights():
    agent, weights = small("A2C", Counter), []
    stopper = keras.callbacks.EarlyStopping(
        "eval/return", mode="max", patience=2, restore_best_weights=True
    )
    scorer = Evaluate(scripted(1, 5, 2, 3, 9), episodes=1)
    history = train(agent, 800, stopper, keeper(weights), scorer, steps_per_epoch=8)
    assert history["eval/return"] == [1, 5, 2, 3]
    np.testing.assert_equal(agent.get_weights(), weights[1])
    np.testing.assert_equal(agent.best.weights, weights[1])
    assert (agent.best.steps, agent.best.mean_return) == (16, 5)


def test_keras_csv_logger_gets_tags_that_the_first_epoch_lacked():
    agent = small("DQN", lambda: Counter(9), warmup_steps=20)
    loggers = keras.callbacks.CSVLogger("log.csv"), Evaluate(every=40, episodes=1)
    train(agent, 40, *loggers, steps_per_epoch=8)
    last = list(csv.DictReader(io.StringIO(Path("log.csv").read_text())))[-1]
    assert (float(last["train/return"]), float(last["eval/return"])) == (9, 9)
    assert float(last["loss/q"]) > 0


def test_stop_at_return_and_export_of_the_best():
    agent = small("A2C", Counter)
    callbacks = Export("out", every=8, best=True), StopAtReturn(7)
    train(agent, 800, *callbacks, Evaluate(scripted(5, 1, 7), episodes=1), steps_per_epoch=8)
    assert agent.steps == 24
    cards = [tfl.load_policy(path).card for path in sorted(Path("out").iterdir())]
    assert [(c["steps"], c["score"]["mean_return"]) for c in cards] == [(8, 5), (24, 7)]


def test_checkpoint_keeps_a_few_and_one_writer_per_folder():
    agent = small("A2C")

    def intrude(epoch, logs):
        with pytest.raises(tfl.Error, match="Another run is writing"):
            train(small("A2C"), 8, Checkpoint("saved"))

    intruder = keras.callbacks.LambdaCallback(on_epoch_end=intrude)
    train(agent, 32, Checkpoint("saved", every=8, keep=3), intruder, steps_per_epoch=8)
    assert [tfl.load(path).steps for path in sorted(Path("saved").glob("*.tfl"))] == [16, 24, 32]
    assert same_weights(tfl.load("saved"), agent)
    with pytest.raises(tfl.Error, match="later checkpoint"):
        train(small("A2C"), 8, Checkpoint("saved"))


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("DQN", "loss/q train/q_value train/epsilon train/gradient_norm"),
        ("A2C", "loss/actor loss/critic train/entropy"),
        ("DDPG", "loss/actor loss/critic train/action_saturation train/critic_gradient_norm"),
    ],
)
def test_tensorboard_gets_what_history_has_and_more(name, tags):
    agent = small(name, env_kwargs={"max_episode_steps": 10})
    history = train(agent, 48, TensorBoard("log"), Video("videos", every=48), steps_per_epoch=24)
    logged = events("log")
    for tag in [*tags.split(), "train/return", "train/length", "train/steps_per_second"]:
        values = [event.tensor_proto.float_val[0] for event in logged.Tensors(tag)]
        assert values == pytest.approx(history[tag])
    assert logged.PluginTagToContent("histograms")
    assert logged.PluginTagToContent("hparams")
    gif = logged.Tensors("eval/episode")[0].tensor_proto.string_val[2]
    assert gif == next(Path("videos").iterdir()).read_bytes()
    assert Image.open(io.BytesIO(gif)).n_frames > 1


def test_a_resumed_run_is_one_unbroken_curve():
    agent = small("A2C", Counter)
    train(agent, 16, TensorBoard("log", ["count"]), steps_per_epoch=8)
    agent.save("agent.tfl")
    train(agent, 16, TensorBoard("log", ["count"]), steps_per_epoch=8)
    train(tfl.load("agent.tfl", Counter), 24, TensorBoard("log", ["count"]), steps_per_epoch=8)
    assert [event.step for event in events("log").Tensors("info/count")] == [8, 16, 24, 32, 40]


def test_history_plots_returns_and_losses():
    agent = small("A2C", Counter)
    figure = agent.fit(32, [Evaluate(episodes=1)], verbose=0, steps_per_epoch=8).plot("curve.png")
    assert [axes.get_ylabel() for axes in figure.axes] == ["return", "loss/actor", "loss/critic"]
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[3] * 4] * 3
    assert Image.open("curve.png").width > 500


@pytest.mark.parametrize("notebook", [False, True])
def test_progress_is_plain_lines_off_a_terminal_and_one_line_in_a_notebook(
    notebook, capsys, monkeypatch
):
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    display = Progress("title", 0, 2000, plain=False, unit="steps")
    display.show(1000, None), display.show(2000, 12.5), display.close()
    text = capsys.readouterr().out
    assert all(x in text for x in ("2,000/2,000 steps", "return 12.5", "steps/s", "0:00:00 left"))
    assert "\x1b" not in text
    assert ("\r" in text) == notebook
