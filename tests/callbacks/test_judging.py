"""Success rates, sampled evaluation, and which policy counts as best."""

import functools

import gymnasium
import keras
import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.goals import AGE, Errand
from tfagents_lite.values import score_text

Evaluate = functools.partial(tfl.callbacks.Evaluate, episodes=2)
UNSURE = functools.partial(Errand, sure=False)


def prefer(agent, logits):
    agent.actor.layers[-1].set_weights([np.zeros((8, 2)), np.array(logits)])


@pytest.mark.parametrize(
    ("name", "key", "subprocess"),
    [("DQN", "is_success", False), ("A2C", "success", True), ("PGPE", "is_success", False)],
)
def test_success_is_counted_per_episode(name, key, subprocess):
    with small(name, Errand, env_kwargs={"key": key}, subprocess=subprocess, **AGE) as agent:
        logs = train(agent, 40, Evaluate())
        result = agent.evaluate(episodes=2)
    assert logs["train/success"] == logs["eval/success"] == [1]
    assert (result.success_rate, result.infos) == (1, [{key: True, "age": 10}] * 2)


def test_an_env_that_tells_of_no_success_has_no_rate_and_an_absent_key_gets_a_warning():
    agent = small("A2C", Errand, env_kwargs={"key": "other"}, **AGE)
    with pytest.warns(UserWarning, match="No step's info had 'aeg', so"):
        logs = train(agent, 24, tfl.callbacks.TensorBoard("logs", info_keys=["age", "aeg"]))
    assert "train/success" not in logs
    assert agent.evaluate(episodes=1).success_rate is None


def test_a_stochastic_policy_can_be_sampled_by_the_agent_and_by_its_export():
    agent = small("PPO", UNSURE, reset_options={"length": 1}, **AGE)
    prefer(agent, [np.log(3), 0])
    assert agent.evaluate(episodes=5).success_rate == 0
    sampled = [agent.evaluate(None, 400, seed=1, deterministic=False) for _ in range(2)]
    assert sampled[0].infos == sampled[1].infos
    policy = tfl.load_policy(agent.export("export"))
    served = policy.evaluate(UNSURE, 400, options={"length": 1}, deterministic=False)
    assert [sampled[0].success_rate, served.success_rate] == pytest.approx([0.25] * 2, abs=0.12)
    with pytest.raises(tfl.Error, match="deterministic"):
        small("DQN").evaluate(deterministic=False)


def test_a_greedy_score_far_below_trainings_is_pointed_out():
    def paid():
        class Paid(gymnasium.Wrapper):
            def step(self, action):
                observation, _, *rest = self.env.step(action)
                return observation, float(action), *rest

        return Paid(Errand())

    agent = small("A2C", paid, learning_rate=0, **AGE)
    prefer(agent, [0.1, 0])
    with pytest.warns(UserWarning, match="scores 0.00 with its likeliest.*--sample"):
        train(agent, 40, Evaluate())
    assert train(agent, 8, Evaluate(deterministic=False))["eval/return"][0] > 0


@pytest.mark.parametrize(("monitor", "step"), [("eval/success", 16), ("eval/return", 24)])
def test_the_best_is_kept_by_any_tag(monitor, step):
    agent = small("A2C", UNSURE, learning_rate=0, **AGE)
    change = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: prefer(agent, [0, 1] if agent.steps == 8 else [1, 0])
    )
    train(agent, 24, change, Evaluate(every=8, monitor=monitor))
    assert agent.best.steps == step


@pytest.mark.slow
def test_evaluations_come_at_the_interval_that_was_asked_for():
    agent, seen = small("A2C", "tf/CartPole-v1", num_envs=5, rollout_length=50), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: seen.append(agent.steps) if "eval/return" in logs else None
    )
    train(agent, 4500, Evaluate(every=1500), note)
    assert seen == [1500, 3000, 4500]


def test_scores_print_with_three_significant_digits():
    shown = map(score_text, (0.0312, 0.96, -12.34, 99.99, 5631.2))
    assert list(shown) == ["0.0312", "0.960", "-12.3", "100", "5631"]


def test_the_spread_of_equal_returns_prints_as_zero():
    assert score_text(2.2e-16) == "0.00"
