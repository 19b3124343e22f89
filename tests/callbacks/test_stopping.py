"""`stop_training`, set while a callback is playing episodes."""

from pathlib import Path

import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import small, train, whole_state
from tests.helpers.envs import Counter
from tfagents_lite.callbacks import Checkpoint, Evaluate, StopAtReturn, Video
from tfagents_lite.running import reports


class Drawn(Counter):
    render_mode = "rgb_array"

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


def stopping(agent, after, length=1000):
    """An env that stops the agent's training at its own step `after`."""

    def trouble(env):
        agent.stop_training |= env.total == after

    return Drawn(length, trouble=trouble)


@pytest.mark.parametrize("name", ["A2C", "PGPE"])
@pytest.mark.parametrize("video", [False, True])
def test_playing_gives_up_within_a_step_and_the_checkpoint_follows(name, video):
    agent = small(name, Counter)
    env = stopping(agent, after=5)
    player = Video("videos", 8, env) if video else Evaluate(env, episodes=1)
    history = train(agent, 800, player, Checkpoint("saved"), steps_per_epoch=8)
    assert env.total == 5
    assert "eval/return" not in history
    assert agent.best is None
    assert not Path("videos").exists()
    assert tfl.load("saved").steps == agent.steps < 16


@pytest.mark.slow
@pytest.mark.parametrize("steps", [8, 24])
def test_the_next_fit_makes_up_for_an_evaluation_that_was_given_up(steps):
    def first_is_best(agent):
        env = Counter(1, trouble=lambda _: {"reward": 100.0 - agent.steps})
        return Evaluate(env, episodes=1)

    whole, cut = small("A2C", Counter), small("A2C", Counter)
    expected = train(whole, steps, first_is_best(whole), steps_per_epoch=8)
    train(cut, steps, Evaluate(stopping(cut, after=2), episodes=1), steps_per_epoch=8)
    cut = tfl.load(cut.save("agent.tfl"), Counter, exact_resume=True)
    history = train(cut, steps - 8, first_is_best(cut), steps_per_epoch=8)
    assert history["eval/return"] == expected["eval/return"]
    assert (cut.best.steps, cut.best.mean_return) == (8, 92)
    np.testing.assert_equal(whole_state(cut), whole_state(whole))
    assert train(cut, 0, first_is_best(cut)) == {}


def test_an_evaluation_that_is_made_up_for_can_end_the_run():
    agent = small("A2C", Counter)
    train(agent, 80, Evaluate(stopping(agent, after=2), episodes=1), steps_per_epoch=8)
    train(agent, 72, Evaluate(episodes=1), StopAtReturn(3), steps_per_epoch=8)
    assert agent.steps == 8


@pytest.mark.slow
def test_a_generation_is_given_up_and_played_again_after_loading():
    def trouble(env):
        cut.stop_training |= env.total == 11

    whole, cut = small("PGPE", Counter), small("PGPE", lambda: Counter(trouble=trouble))
    train(whole, 48)
    train(cut, 48, Checkpoint("saved"))
    assert max(cut._envs.stepped.steps) == 11
    cut = tfl.load("saved", Counter)
    train(cut, 48 - cut.steps)
    np.testing.assert_equal(whole_state(cut), whole_state(whole))


def test_only_a_long_evaluation_shows_progress(capsys, monkeypatch):
    agent = small("A2C", Counter)
    monkeypatch.setattr(reports, "_QUIET_SECONDS", 1000)
    agent.evaluate()
    assert "evaluating" not in capsys.readouterr().err
    monkeypatch.setattr(reports, "_QUIET_SECONDS", 0)
    agent.evaluate(episodes=2)
    printed = capsys.readouterr()
    assert "evaluating: 0/2 episodes, 2 steps" in printed.err
    assert not printed.out
    for verbose in (0, 2):
        agent.fit(8, [Evaluate(episodes=1), Video("videos", env=Drawn())], verbose)
        text = "".join(capsys.readouterr())
        assert ("evaluating: 0/1" in text) == ("recording: 0/1" in text) == bool(verbose)
