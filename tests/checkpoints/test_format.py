import io
import json
import resource
import signal
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, small, train
from tests.helpers.envs import UNIT, Counter


@pytest.fixture
def saved():
    return small("DQN").save("agent.tfl")


def rewrite(path, manifest=None, **entries):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    changed = json.loads(parts["manifest.json"])
    if manifest:
        manifest(changed)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (parts | {"manifest.json": json.dumps(changed)} | entries).items():
            archive.writestr(name, content)


def test_each_kind_of_bad_file_says_which(saved):
    whole = saved.read_bytes()
    with pytest.raises(tfl.Error, match=r"other spaces.*observation space"):
        tfl.load(saved, "Acrobot-v1")
    rewrite(saved, lambda manifest: manifest.update(format_version=99))
    with pytest.raises(tfl.Error, match="newer format 99"):
        tfl.load(saved)
    saved.write_bytes(whole[:-500])
    with pytest.raises(tfl.Error, match="truncated"):
        tfl.load(saved)
    saved.write_bytes(whole[:200] + bytes([whole[200] ^ 1]) + whole[201:])
    with pytest.raises(tfl.Error, match="corrupt"):
        tfl.load(saved)
    with pytest.raises(FileNotFoundError):
        tfl.load("nowhere.tfl")


def test_a_file_cannot_make_load_import_or_unpickle(saved, monkeypatch):
    Path("planted.py").write_text("class Layer: pass")
    monkeypatch.syspath_prepend(Path.cwd())
    whole = saved.read_bytes()
    rewrite(saved, lambda manifest: manifest.update(env_id="planted:CartPole-v1"))
    with pytest.raises(tfl.Error, match="no env"):
        train(tfl.load(saved), 1)
    layer = {"$keras": {"module": "planted", "class_name": "Layer", "config": {}}, "builder": True}
    rewrite(saved, lambda manifest: manifest["settings"].update(encoder=layer))
    with pytest.raises(tfl.Error, match="neither registered"):
        tfl.load(saved)
    assert "planted" not in sys.modules
    saved.write_bytes(whole)
    np.save(pickled := io.BytesIO(), np.array([object]))
    rewrite(saved, **{"state/steps.npy": pickled.getvalue()})
    with pytest.raises(tfl.Error, match="allow_pickle"):
        tfl.load(saved)


def test_a_damaged_newest_checkpoint_falls_back_and_says_so():
    train(small("A2C"), 24, tfl.callbacks.Checkpoint("saved", every=8), steps_per_epoch=8)
    older, newest = sorted(Path("saved").glob("*.tfl"))
    newest.write_bytes(newest.read_bytes()[:1000])
    with pytest.warns(UserWarning, match=f"truncated. Falling back to {older.name}"):
        assert tfl.load("saved").steps == 16


def test_a_full_disk_leaves_the_last_good_checkpoint(saved):
    whole, agent = saved.read_bytes(), small("DQN", seed=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        with pytest.raises(tfl.Error, match="Cannot write agent.tfl"):
            agent.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.read_bytes() for path in Path().iterdir()] == [whole]


def test_an_unregistered_env_is_needed_only_to_step():
    agent = small("A2C", Counter)
    train(agent, 8, tfl.callbacks.Evaluate(episodes=1))
    loaded = tfl.load(agent.save("agent.tfl"))
    assert loaded.act([1]) == agent.act([1])
    assert loaded.best.mean_return == 3
    with pytest.raises(tfl.Error, match=r"tfl.load\(path, env="):
        train(loaded, 8)


class Gain(keras.Layer):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain

    def call(self, x):
        return self.gain * x


class Mine(tfl.DQN):
    class Settings(tfl.DQN.Settings):
        alpha: float = 0.9

    def build(self):
        super().build()
        self.extra = keras.Variable(1.0)


def test_subclasses_and_custom_layers_load_through_custom_objects():
    rate = keras.optimizers.schedules.CosineDecay(0.1, 100)
    optimizer = keras.optimizers.SGD(rate, momentum=0.7)
    agent = small("DQN", kind=Mine, alpha=0.3, encoder=lambda: Gain(5.0), optimizer=optimizer)
    agent.extra.assign(7.0)
    train(agent, 24)
    agent.save("agent.tfl")
    with pytest.raises(tfl.Error, match="custom_objects={'Mine': Mine}"):
        tfl.load("agent.tfl")
    loaded = tfl.load("agent.tfl", custom_objects={"Mine": Mine, "Gain": Gain})
    assert (loaded.settings.alpha, loaded.extra.numpy(), loaded.encoder.gain) == (0.3, 7, 5)
    train(agent, 24), train(loaded, 24)
    assert same_weights(agent, loaded)


def test_a_model_that_forgets_its_arguments_is_not_loaded_wrong():
    class Forgetful(keras.Model):
        def __init__(self, gain=1.0, **kwargs):
            super().__init__(**kwargs)
            self.gain = gain

        def call(self, x):
            return self.gain * x

        def get_config(self):
            return {}

    task = {"observation_space": UNIT, "action_space": spaces.Discrete(2)}
    agent = small("DQN", encoder=Forgetful(50.0), **task)
    with pytest.raises(tfl.Error, match="do not compute what the saved ones did"):
        tfl.load(agent.save("agent.tfl"), custom_objects={"Forgetful": Forgetful})
    assert tfl.load("agent.tfl", encoder=Forgetful(50.0)).value([[1]]) == agent.value([[1]])
