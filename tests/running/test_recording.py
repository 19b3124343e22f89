"""Recording any policy on any space, and storing the result."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, small, train, whole_state
from tests.helpers.envs import Counter, Ledger, Random
from tests.helpers.logs import SPACES, walk

BOX, THREE = spaces.Box(-2, 3, (2,)), spaces.Discrete(3, start=-1)
TASKS = {
    "image": (spaces.Box(0, 255, (36, 36, 3), np.uint8), BOX, None),
    "nested": (
        spaces.Dict(a=BOX, b=spaces.Tuple([THREE, spaces.MultiBinary(2)])),
        spaces.Dict(valve=THREE, opening=BOX),
        None,
    ),
    "mask in the info": (THREE, spaces.MultiDiscrete([2, 3]), "info"),
    "mask as a key": (BOX, THREE, "key"),
}


def assert_same(first, second):
    np.testing.assert_equal(*(list(dataclasses.asdict(x).values())[:-2] for x in (first, second)))
    assert first.observation_space == second.observation_space
    assert first.action_space == second.action_space


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", TASKS)
def test_a_log_of_any_space_is_stored_without_loss_and_can_be_learned_from(name, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    env = functools.partial(Random, *TASKS[name])
    agent = small("PPO", env)
    log = agent.record(3, seed=0, epsilon=0.5)
    assert (len(log), len(log.episodes)) == (12, 3)
    assert_same(tfl.Dataset.load(log.save("log.npz")), log)
    log.to_minari("test/log-v0")
    assert_same(tfl.Dataset.from_minari("test/log-v0"), log)
    with pytest.raises(tfl.Error, match="Minari cannot store"):
        log.to_minari("test/log-v0")
    assert np.isfinite(agent.imitate(log, 2, verbose=0).history["loss/imitation"]).all()


def test_every_recorded_step_happened_and_training_is_untouched():
    agent = small("DQN", functools.partial(Ledger, spaces.Discrete(2)))
    train(agent, 20)
    before, log = whole_state(agent), agent.record(30, seed=1, epsilon=0.5)
    np.testing.assert_equal(whole_state(agent), before)
    assert len(log.episodes) == 30
    for row, seen in enumerate(log.observations):
        ((action, after, reward, *ends),) = Ledger.happened[seen.tobytes()][-1:]
        assert (action, reward) == (log.actions[row], log.rewards[row])
        assert ends == [log.terminated[row], log.truncated[row]]
        np.testing.assert_equal(after, log.next_observations[row])
    assert_same(agent.record(30, seed=1, epsilon=0.5), log)


def test_an_export_a_rule_and_chance_can_be_recorded():
    policy = tfl.load_policy(ROOT / "savedmodels/dqn_cartpole")
    log = tfl.record(policy, "CartPole-v1", 2, seed=0, max_steps=30)
    assert log.returns().tolist() == [30, 30]
    assert log.actions.tolist() == [policy.act(seen) for seen in log.observations]
    assert tfl.record(lambda seen: int(seen[0] == 1), Counter, 2).actions.tolist() == [0, 1, 0] * 2
    assert 0.4 < tfl.record(None, Counter, 100, seed=0).actions.mean() < 0.6
    with pytest.raises(tfl.Error, match="Discrete"):
        tfl.record(lambda seen: 2, Counter, 1)


def test_a_stored_log_of_format_1_opens():
    log = tfl.Dataset.load(ROOT / "tests/fixtures/v1/log.npz")
    assert_same(log, tfl.Dataset.from_arrays(**walk(), **SPACES))


def test_a_damaged_or_foreign_file_is_refused():
    path = tfl.Dataset.from_arrays(**walk()).save("log.npz")
    path.write_bytes(path.read_bytes()[:-40])
    np.savez("pickled.npz", header=np.array([print], object))
    for name in ("log.npz", "pickled.npz"):
        with pytest.raises(tfl.errors.FormatError, match=name):
            tfl.Dataset.load(name)
