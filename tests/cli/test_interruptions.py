"""Real signals, sent to real runs."""

import os
import random
import shlex
import signal
import time
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights
from tests.helpers.commands import SMALL, run, start, wait_for
from tfagents_lite.checkpoints.archive import checkpoints_in
from tfagents_lite.cli.run_files import read_history
from tfagents_lite.ops import derive_seed
from tfagents_lite.serving import export

pytestmark = pytest.mark.slow

# Each kill costs a start of TensorFlow. `KILLS=20` gives the full trial.
KILLS = int(os.environ.get("KILLS", 3))
STEPS = 1000 * KILLS
TRAIN = ["train", "dqn", "CartPole-v1", "--seed=3", f"--steps={STEPS}", *SMALL]


def newest():
    return max([0, *(steps for steps, _ in checkpoints_in(Path("cut/checkpoints")))])


def curve(folder):
    history = read_history(Path(folder))
    del history.history["train/steps_per_second"]
    return history


def assert_same_curve(first, second):
    assert first.steps == second.steps
    # An epoch's float32 sums are made in calls sized by the clock, so they round differently.
    for tag, values in first.history.items():
        assert values == pytest.approx(second.history[tag], rel=1e-5, abs=1e-6), tag


def test_kills_at_random_moments_resume_to_the_unbroken_runs_weights():
    rng = random.Random(0)
    command = [*TRAIN, "--set=warmup_steps=40", "--checkpoint-every=40", "--out=cut"]
    run(*command[:-1], "--out=whole")
    for _ in range(KILLS):
        before, process = newest(), start(*command)
        while newest() == before:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.3))  # About half of which is spent writing checkpoints.
        process.kill()
        assert "Warning" not in process.communicate()[0]
        assert process.returncode == -signal.SIGKILL
        command = ["resume", "cut"]
    assert run(*command) == 0
    assert same_weights(tfl.load("cut"), tfl.load("whole"))
    assert_same_curve(curve("cut"), curve("whole"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_writer_is_refused(number):
    process = start(*TRAIN, "--steps=50M", "--eval-every=1000", "--out=cut")
    try:
        wait_for("cut/progress.csv", process)
        with pytest.raises(tfl.Error, match="Another run is writing"):
            run("resume", "cut")
    finally:
        process.send_signal(number)
    assert "Stopped and saved" in process.communicate()[0]
    assert process.returncode == 128 + number
    assert tfl.load("cut").steps == newest() >= 1000


SLOW = """
import pathlib, time
from tests.helpers.envs import Counter
class Slow(Counter):
    def reset(self, *, seed=None, options=None):
        self.slow = seed is not None and pathlib.Path(f"slow-{seed}").exists()
        return super().reset(seed=seed)
    def step(self, action):
        if self.slow:
            pathlib.Path("stuck").touch()
            time.sleep(0.05)
            self.count = 0
        return super().step(action)
"""


@pytest.mark.parametrize("evaluation", ["periodic evaluation", "final"])
def test_sigterm_ends_an_endless_evaluation_and_the_printed_command_finishes_the_run(evaluation):
    Path("slow env.py").write_text(SLOW)
    slow = Path(f"slow-{derive_seed(derive_seed(3, evaluation), 'evaluate', 0)}")
    slow.touch()
    options = ["--seed=3", "--steps=40", "--set=jit_compile=false", "--out=cut", *SMALL]
    process = start("train", "dqn", "slow env.py:Slow", *options)
    try:
        wait_for("stuck", process)
        process.terminate()
        text = process.communicate(timeout=20)[0]
    finally:
        process.kill()
    assert process.returncode == 128 + signal.SIGTERM, text
    assert newest() == 40
    assert not Path("cut/result.json").exists()
    slow.unlink()
    assert run(*shlex.split(text.partition("Continue with: tfagents-lite")[2])) == 0
    assert tfl.load_policy("cut").card["steps"] == 40
    assert Path("cut/result.json").exists()
    assert read_history(Path("cut")).steps["train/steps"] == [40]


def test_a_signal_during_the_export_leaves_no_part_of_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(export, "write_card", lambda *_: signal.raise_signal(signal.SIGTERM))
        status = run(*TRAIN, "--steps=40", "--set=jit_compile=false", "--out=cut")
    assert (status, newest()) == (128 + signal.SIGTERM, 40)
    assert not any(Path("cut").rglob("*.pb"))
    assert run("resume", "cut") == 0
    assert tfl.load_policy("cut/savedmodel/1").card["steps"] == 40


def test_a_second_ctrl_c_stops_at_once():
    Path("stuck.py").write_text(
        "from tests.helpers.envs import *\n"
        "def make(): return Counter(trouble=once('stuck', 50, hang))"
    )
    process = start("train", "dqn", "stuck.py:make", *SMALL)
    wait_for("stuck", process)
    for _ in range(2):
        time.sleep(0.3)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
    assert process.wait(30) == -signal.SIGINT
