"""A best score holds only for the evaluation that gave it."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small, train, whole_state
from tests.helpers.envs import Bandit, Counter
from tfagents_lite.callbacks import Evaluate, Export


def bandit(pays=(10, 0)):
    return Bandit(spaces.Discrete(2), lambda action: pays[action])


def always(agent, action):
    """Make a DQN prefer `action`."""
    for weight in agent.policy.trainable_weights:
        weight.assign(np.zeros(weight.shape))
    weight.assign(np.eye(2)[action])


def choosing(agent, *actions):
    """A callback under which a DQN that never learns prefers each of `actions` for an epoch."""
    left = list(actions)
    return keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: always(agent, left.pop(0)))


@pytest.fixture
def agent():
    """Its best takes action 0, which paid 10."""
    agent = small("DQN", bandit, warmup_steps=400, dueling=False)
    train(agent, 8, choosing(agent, 0), Evaluate(episodes=1))
    assert agent.best.mean_return == 10
    return agent


def test_an_old_best_does_not_beat_a_better_policy_on_another_env(agent):
    scorer = Evaluate(lambda: bandit((0, 5)), episodes=1, restore_best_weights=True)
    train(agent, 8, choosing(agent, 1), scorer)
    assert agent.best.mean_return == 5
    assert agent.act([1.0]) == 1


def test_an_old_best_that_still_wins_keeps_its_step_and_gets_the_new_score(agent):
    history = train(agent, 8, choosing(agent, 1), Evaluate(lambda: bandit((3, 2)), episodes=1))
    assert history["eval/return"] == [2]
    assert (agent.best.steps, agent.best.mean_return) == (8, 3)
    assert agent.act([1.0]) == 1


def test_an_old_best_is_not_restored_unchecked_when_no_epoch_ran(agent):
    always(agent, 1)
    train(agent, 0, Evaluate(lambda: bandit((0, 5)), episodes=1, restore_best_weights=True))
    assert agent.act([1.0]) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_evaluations_each_compares_only_its_own_scores(agent, order):
    restoring = Evaluate(lambda: bandit((0, 5)), episodes=1, restore_best_weights=True)
    scorers = [restoring, Evaluate(episodes=1)][::order]
    train(agent, 24, choosing(agent, 0, 1, 0), *scorers, steps_per_epoch=8)
    assert (agent.act([1.0]), agent.best.mean_return) == (1, 5)


def test_the_best_is_not_exported_with_an_old_score(agent):
    scorer = Evaluate(lambda: bandit((3, 2)), every=16, episodes=1)
    export = Export("out", every=4, best=True)  # First due before any evaluation is.
    train(agent, 8, choosing(agent, 1, 1), export, scorer, steps_per_epoch=4)
    assert export.path.name == "1"
    assert tfl.load_policy("out").card["score"]["mean_return"] == 3


@pytest.mark.slow
def test_scoring_the_best_again_leaves_training_as_it_was():
    whole, cut = small("PPO"), small("PPO")
    train(whole, 48, Evaluate(episodes=1), steps_per_epoch=8)
    train(cut, 24, Evaluate(episodes=1), steps_per_epoch=8)
    cut = tfl.load(cut.save("agent.tfl"))
    train(cut, 24, Evaluate(episodes=1), steps_per_epoch=8)
    np.testing.assert_equal(whole_state(cut), whole_state(whole))
    np.testing.assert_equal(vars(cut.best), vars(whole.best))


def test_a_best_of_its_own_is_not_scored_again():
    env = Counter(1)
    train(small("A2C", Counter), 24, Evaluate(env, episodes=1), steps_per_epoch=8)
    assert env.total == 3
