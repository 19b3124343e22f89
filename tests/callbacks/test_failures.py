"""What is saved, and what the user sees, when an exception ends `fit`."""

import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import same_weights, small, train
from tests.helpers.envs import Counter
from tfagents_lite.callbacks import Checkpoint, Evaluate
from tfagents_lite.errors import DivergedError, EnvError


def fail(kind=LookupError):
    raise kind("the licence has expired")


def failing(step, act=fail):
    return lambda: Counter(trouble=lambda env: act() if env.total == step else None)


def at_epoch(number, act):
    return keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: act() if epoch == number else None
    )


def saved_steps():
    return [int(path.stem.removeprefix("step-")) for path in sorted(Path("saved").glob("*.tfl"))]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "act", "kind"),
    [
        ("DQN", fail, LookupError),
        ("PGPE", fail, LookupError),
        ("PPO", lambda: {"reward": np.nan}, EnvError),
        ("A2C", lambda: fail(KeyboardInterrupt), KeyboardInterrupt),
    ],
)
def test_the_last_whole_rollout_is_saved_when_the_env_fails(name, act, kind):
    agent, healthy = small(name, failing(23, act)), small(name, Counter)
    with pytest.raises(kind):
        train(agent, 800, Checkpoint("saved"))
    saved = tfl.load("saved", Counter)
    assert 20 <= saved.steps == agent.steps < 46
    train(healthy, saved.steps)
    assert same_weights(saved, healthy)


@pytest.mark.slow
@pytest.mark.parametrize(
    "callback", [lambda: at_epoch(0, fail), lambda: Evaluate(failing(2), episodes=1)]
)
def test_the_agent_is_saved_when_a_callback_fails(callback):
    with pytest.raises(LookupError):
        train(small("A2C", Counter), 800, callback(), Checkpoint("saved"), steps_per_epoch=8)
    assert saved_steps() == [8]


def test_the_first_error_is_raised_even_if_saving_and_closing_fail_too():
    class Stuck(Counter):
        def close(self):
            raise ConnectionError("the simulator is gone")

    block = at_epoch(0, Path("saved/step-000000000008.tfl").mkdir)
    callbacks = Evaluate(Stuck, episodes=1), block, at_epoch(0, fail), Checkpoint("other")
    with pytest.raises(LookupError) as caught:
        train(small("A2C", Counter), 800, Checkpoint("saved"), *callbacks, steps_per_epoch=8)
    assert "is a folder" in caught.value.__notes__[0]
    assert "simulator is gone" in caught.value.__notes__[1]
    assert tfl.load("other").steps == 8


@pytest.mark.slow
def test_failing_at_once_leaves_the_checkpoint_that_resumes_exactly():
    train(small("A2C", Counter, exact_resume=True), 8, Checkpoint("saved"))
    with pytest.raises(LookupError):
        train(tfl.load("saved", failing(4)), 8, Checkpoint("saved"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        train(tfl.load("saved", Counter), 8)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Step 16 is not saved")
@pytest.mark.parametrize("weight", [1e30, np.nan])
def test_a_diverged_agent_does_not_push_out_the_last_good_checkpoint(weight):
    agent = small("A2C", Counter)

    def ruin():
        agent.set_weights([np.full_like(w, weight) for w in agent.get_weights()])

    # Huge weights show only in the next update, and weights that are not finite at once.
    ruiner = at_epoch(1, ruin) if np.isnan(weight) else None
    ruiner = ruiner or keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: n and ruin())
    with pytest.raises(DivergedError):
        train(agent, 800, ruiner, Checkpoint("saved", every=8, keep=1), steps_per_epoch=8)
    assert saved_steps() == [8]
