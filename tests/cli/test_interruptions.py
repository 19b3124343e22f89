"""Real signals, sent to real runs."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights
from tests.helpers.commands import SMALL, run, start, wait_for
from tfagents_lite.checkpoints.archive import checkpoints_in
from tfagents_lite.cli.progress_file import read_history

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
