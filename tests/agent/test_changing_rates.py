"""A rate or a setting that would have no effect is refused before any step."""

import keras
import numpy as np
import pytest
from keras.optimizers import schedules

import tfagents_lite as tfl
from tests.helpers.agents import ALL, same_weights, small, train
from tests.helpers.logs import SPACES, walk
from tfagents_lite.errors import SettingsError

EAGER = {"run_eagerly": True}
FALLING = "linear(0.1, 0, 100)"


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("DQN", "linear(0.01, 0, 24)"),
        ("PGPE", "linear(0.1, 0, 24)"),
        ("TD3", schedules.CosineDecay(0.01, 2)),
    ],
)
def test_a_fit_after_its_schedules_have_ended_at_0_is_refused_until_given_a_rate(name, rate):
    agent = small(name, learning_rate=rate, run_eagerly=name != "PGPE")
    train(agent, 32)
    agent, before = tfl.load(agent.save("agent.tfl")), agent
    train(agent, 0)
    with pytest.raises(SettingsError, match=r"learn nothing.*configure\(learning_rate="):
        train(agent, 200)
    assert (agent.steps, agent.requested_steps) == (before.steps, before.requested_steps)
    agent.configure(learning_rate=0.01)
    train(agent, 200 if name == "PGPE" else 8)
    assert float(agent.optimizer.learning_rate) == pytest.approx(0.01)
    assert not same_weights(agent, before)


def test_a_schedule_that_ends_within_the_warm_up_is_refused():
    with pytest.raises(SettingsError, match="learn nothing"):
        train(small("DQN", learning_rate="linear(0.01, 0, 8)"), 32)


@pytest.mark.parametrize(
    "rate", ["linear(0, 0.2, 16)", schedules.PiecewiseConstantDecay([0, 9], [0.0, 0.1, 0.0])]
)
def test_a_rate_that_rises_from_0_trains(rate):
    agent = small("A2C", learning_rate=rate, optimizer="sgd", max_gradient_norm=None, **EAGER)
    train(agent, 0 if isinstance(rate, str) else 8)  # Up to the update whose rate is 0.1.
    weights = agent.actor.weights + agent.critic.weights
    before = [weight.numpy() for weight in weights]
    (norm,) = train(agent, 8)["train/gradient_norm"]
    after = [weight.numpy() for weight in weights]
    moved = np.concatenate([np.ravel(a - b) for a, b in zip(after, before, strict=True)])
    assert np.linalg.norm(moved) == pytest.approx(0.1 * norm, rel=1e-3)


@pytest.mark.parametrize("method", ["imitate", "fit_offline"])
@pytest.mark.parametrize("rate", ["linear(0.01, 0, 2)", schedules.PolynomialDecay(0.01, 2, 0)])
def test_learning_from_logs_at_a_spent_rate_is_refused(method, rate):
    agent = small("DQN", learning_rate=rate, **SPACES, **EAGER)
    learn, log = getattr(agent, method), tfl.Dataset.from_arrays(**walk(), **SPACES)
    learn(log, 2, verbose=0)
    with pytest.raises(SettingsError, match="learn nothing"):
        learn(log, 2, verbose=0)
    assert agent.offline_updates == 2


@pytest.mark.parametrize(
    ("settings", "callback"),
    [
        ({"learning_rate": FALLING}, keras.callbacks.LearningRateScheduler(lambda _: 0.5)),
        (
            {"critic_learning_rate": schedules.CosineDecay(0.1, 9)},
            keras.callbacks.ReduceLROnPlateau("train/return", mode="max"),
        ),
    ],
)
def test_a_rate_callback_beside_a_schedule_is_refused(settings, callback):
    agent, (setting,) = small("DDPG", **settings), settings
    with pytest.raises(SettingsError, match=rf"{type(callback).__name__}.*configure\({setting}="):
        train(agent, 8, callback)
    assert agent.steps == 0


@pytest.mark.parametrize("when", ["new", "trained", "loaded", "before saving"])
def test_a_rate_set_by_hand_beside_a_schedule_is_refused(when):
    agent = small("A2C", learning_rate=FALLING, **EAGER)
    steps = 0 if when == "new" else 8
    train(agent, steps)
    agent = tfl.load(agent.save("agent.tfl")) if when == "loaded" else agent
    agent.optimizer.learning_rate = 0.05  # The schedule passes through it.
    for _ in range(2 * (when == "before saving")):
        agent = tfl.load(agent.save("agent.tfl"))
    for learn in (lambda: train(agent, 8), agent.update):
        with pytest.raises(SettingsError, match=r"configure\(learning_rate=0.05\)"):
            learn()
    assert agent.steps == steps
    agent.configure(learning_rate=0.5)
    train(agent, 8)
    assert float(agent.optimizer.learning_rate) == 0.5


def test_a_callback_that_sets_a_scheduled_rate_stops_the_fit_before_a_step():
    agent = small("A2C", learning_rate=FALLING, **EAGER)
    setter = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: agent.optimizer.learning_rate.assign(0.5)
    )
    with pytest.raises(SettingsError, match="would override"):
        train(agent, 8, setter)
    assert agent.steps == 0


def test_a_schedule_assigned_to_an_optimizer_is_refused():
    agent, rate = small("A2C", **EAGER), schedules.PiecewiseConstantDecay([0], [0.5, 0.25])
    agent.optimizer.learning_rate = rate
    with pytest.raises(SettingsError, match=r"configure\(learning_rate="):
        train(agent, 8)
    agent.configure(learning_rate=rate)
    train(agent, 8)
    assert float(agent.optimizer.learning_rate) == 0.25


@pytest.mark.parametrize("name", ALL)
def test_assigning_any_setting_is_an_error_that_names_configure(name):
    agent = small(name)
    held = dict(vars(agent))
    for setting in (*agent.Settings.model_fields, "env", "seed", "policy"):
        with pytest.raises(SettingsError, match="configure"):
            setattr(agent, setting, 0.9)
    assert vars(agent) == held


def test_other_attributes_can_be_assigned_but_not_a_copy_of_a_setting():
    class Own(tfl.DQN):
        def __init__(self, *args, **settings):
            super().__init__(*args, **settings)
            self.shop = "mine"

        def build(self):
            super().build()
            self.gamma = self.settings.gamma

    agent = small("DQN", kind=Own)
    agent.shop, agent.note = "still mine", 1
    with pytest.raises(SettingsError, match="configure"):
        agent.gamma = 0.9
    assert (agent.shop, agent.note, agent.gamma) == ("still mine", 1, 0.99)
