"""The command line's cache of compiled programs can cost time, and nothing else."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.commands import SMALL, start
from tfagents_lite.cli import program_cache

pytestmark = pytest.mark.skipif(not tf.__version__.startswith("2.22"), reason="it is not used")
IN_MEMORY = program_cache._IN_MEMORY


def entries():
    return {path.name: path.stat().st_mtime_ns for path in Path("cache/programs").iterdir()}


@pytest.fixture
def new_process(monkeypatch):
    """Call it to act as a command that has just started, and has then compiled `programs`."""
    monkeypatch.setenv(program_cache.VARIABLE, "cache")
    monkeypatch.setenv("TF_XLA_FLAGS", program_cache._FLAGS)

    def clear():
        for path in tf.io.gfile.glob(f"{IN_MEMORY}/*.pb"):
            tf.io.gfile.remove(path)

    def begin(task="DQN", **programs):
        clear()
        monkeypatch.setattr(program_cache, "_prefix", None)
        monkeypatch.setattr(program_cache, "_on_disk", set())
        program_cache.load(task)
        found = {Path(x).stem for x in tf.io.gfile.glob(f"{IN_MEMORY}/*.pb")}
        for name, content in programs.items():
            with tf.io.gfile.GFile(f"{IN_MEMORY}/{name}.pb", "wb") as file:
                file.write(content)
        program_cache.save()
        return found

    yield begin
    clear()


def test_an_entry_comes_back_only_whole_and_for_its_own_task_and_processor(
    new_process, monkeypatch
):
    new_process(a=b"first", b=b"second")
    assert (new_process(), new_process("PPO")) == ({"a", "b"}, set())
    (path,) = Path("cache/programs").glob("*-a.pb*")
    path.write_bytes(path.read_bytes().replace(b"first", b"firsT"))
    assert new_process() == {"b"}
    monkeypatch.setattr(program_cache, "_processor", lambda: ["another"])
    assert new_process() == set()


def test_a_folder_that_others_can_reach_is_not_used(new_process):
    new_process(a=b"first")
    assert Path("cache/programs").stat().st_mode & 0o777 == 0o700
    Path("cache/programs").chmod(0o777)
    assert new_process(b=b"second") == set()
    assert len(entries()) == 1


def test_the_oldest_entries_make_room(new_process, monkeypatch):
    monkeypatch.setattr(program_cache, "MAX_BYTES", 1500)
    new_process(old=bytes(1000))
    os.utime(next(Path("cache/programs").iterdir()), (0, 0))
    new_process(new=bytes(1000))
    assert new_process() == {"new"}


def test_a_full_disk_leaves_nothing_behind(new_process, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    new_process(a=b"first")
    assert entries() == {}


@pytest.mark.slow
def test_two_writers_fill_it_and_another_seed_then_compiles_nothing():
    def train(**seeds):
        options = ["train", "a2c", "CartPole-v1", "--steps=128", *SMALL]
        cache = {program_cache.VARIABLE: "cache"}
        started = [start(*options, f"--seed={x}", f"--out={k}", **cache) for k, x in seeds.items()]
        for process in started:
            printed = process.communicate()[0]
            assert process.returncode == 0, printed

    train(first=0, second=1)
    stored = entries()
    assert max(Path("cache/programs", name).stat().st_size for name in stored) > 100_000
    train(again=0, third=2)
    assert entries() == stored
    weights = [tfl.load(run).get_weights() for run in ("first", "again", "third")]
    assert all(map(np.array_equal, weights[0], weights[1]))
    assert not all(map(np.array_equal, weights[0], weights[2]))
