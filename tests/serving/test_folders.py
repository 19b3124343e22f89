import resource
import shutil
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, small
from tfagents_lite import files
from tfagents_lite.errors import StorageError
from tfagents_lite.running.worker import LoadedBundle
from tfagents_lite.running.workers import PolicyBundle

ODD = "lr[0.1] *?\\{a,b}%s#é\udcff"


@pytest.fixture
def odd_temporary_folder(monkeypatch):
    Path("tmp[1]").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("tmp[1]").absolute()))


@pytest.mark.parametrize("has_proc", [True, False])
@pytest.mark.parametrize("name", ["copy[1]", "a*", "a\\b", ODD], ids=ascii)
def test_an_export_loads_from_a_folder_of_any_name(name, has_proc, monkeypatch):
    if not has_proc:
        monkeypatch.setattr(files, "_DESCRIPTORS", Path("nowhere"))
    shutil.copytree(ROOT / "savedmodels/dqn_cartpole", name)
    assert tfl.load_policy(name).act([0, 0, 0.1, 1]) == 1


@pytest.mark.parametrize("kind", ["savedmodel", "onnx", "litert"])
def test_a_policy_exports_to_a_folder_of_any_name(kind, odd_temporary_folder):
    assert small("DQN").export(ODD, kind).exists()
    assert [path.name for path in Path(ODD).iterdir()] == ["1"]


def test_a_policy_reaches_workers_through_a_temporary_folder_of_any_name(odd_temporary_folder):
    weight = tf.Variable(3.0)
    bundle = PolicyBundle({"scale": (lambda x: x * weight, [tf.TensorSpec(())])}, [weight])
    assert LoadedBundle(bundle.files)("scale", 2.0) == 6


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kind", "room"), [("savedmodel", 0), ("savedmodel", 20_000), ("onnx", 100), ("litert", 100)]
)
def test_a_full_disk_gives_one_storage_error_and_leaves_nothing(kind, room):
    agent = small("DQN")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(StorageError, match=r"^Cannot write out: File too large\.$"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            agent.export("out", kind)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(Path("out").iterdir()) == []


def test_a_folder_that_cannot_be_made_gives_a_storage_error():
    with pytest.raises(StorageError, match="name too long"):
        small("DQN").export("x" * 300)
