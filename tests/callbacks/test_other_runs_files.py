"""A run removes, replaces or hides only its own files."""

import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.manifests import as_released
from tfagents_lite.callbacks import Checkpoint, TensorBoard, Video


def names(folder):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def read(folder):
    return EventAccumulator(folder).Reload()


@pytest.mark.slow
def test_export_prunes_only_its_own_versions():
    for year in ("2023", "2024"):
        Path("out", year).mkdir(parents=True)
        Path("out", year, "sales.csv").touch()
    other = small("A2C", "Acrobot-v1").export("out")
    agent = small("A2C")
    old = agent.export("out")
    (shutil.copytree(old, Path("out/7")) / "notes.txt").touch()
    Path("out/8").symlink_to("7")
    newest = agent.export("out", keep=1)
    assert names("out") == sorted(["2023", "2024", "7", "8", other.name, newest.name])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("released", [False, True])
def test_a_folder_with_another_runs_checkpoints_is_refused(released):
    first, other = small("A2C"), small("A2C", "Acrobot-v1")
    train(first, 16, Checkpoint("saved", every=8))
    for path in Path("saved").glob("*.tfl") if released else ():
        as_released(path)
    Path("saved/.partial-notes").touch()
    before = names("saved")
    train(other, 24)
    with pytest.raises(tfl.Error, match="checkpoint of another run"):
        train(other, 8, Checkpoint("saved", keep=1))
    assert names("saved") == before and other.steps == 24
    train(tfl.load("saved", seed=5), 8, Checkpoint("saved", keep=1))
    assert names("saved") == ["step-000000000024.tfl"] and Path("saved/.partial-notes").exists()


@pytest.mark.slow
def test_two_agents_loaded_from_one_file_are_two_runs():
    small("A2C").save("base.tfl")
    first, second = tfl.load("base.tfl"), tfl.load("base.tfl")
    train(first, 8, Checkpoint("saved"))
    train(second, 16)
    with pytest.raises(tfl.Error, match="another run"):
        train(second, 8, Checkpoint("saved"))


@pytest.mark.slow
def test_another_runs_curves_and_videos_stay():
    for seed in (0, 1):
        agent = small("A2C", seed=seed)
        train(agent, 8, TensorBoard("log"), Video("videos", every=8, max_steps=3))
    train(tfl.load(agent.save("a.tfl")), 8, TensorBoard("log"))
    for folder, steps in (("log", [8]), ("log/run-2", [8, 16])):
        assert [event.step for event in read(folder).Tensors("loss/actor")] == steps
    assert len(names("videos")) == 2


def test_a_value_in_tensorboard_stays_text():
    agent = small("A2C")
    values = ["`<img src=x>`", "", "a\\", "`` ![a](x) `", "a\n\n<img src=x>", "\udc80`<img src=x>"]
    for before, after in zip(values, values[1:] + values[:1], strict=True):
        agent.setting_changes.append({"step": 0, "setting": "x", "before": before, "after": after})
    train(agent, 0, TensorBoard("log"))
    texts = [event.tensor_proto.string_val[0] for event in read("log").Tensors("settings/x")]
    assert len(texts) == len(values)
    for html in map(markdown_to_safe_html, texts):
        assert "<img" not in html and html.count("<code>") == 2
