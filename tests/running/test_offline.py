"""`imitate`, `remember` and `fit_offline`."""

import functools
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import (
    CONTINUOUS,
    GRADIENT,
    ROOT,
    XLA,
    actions_for,
    replayed,
    same_weights,
    small,
    train,
    whole_state,
)
from tests.helpers.envs import UNIT, Bandit, Cue, Ledger
from tests.helpers.logs import SPACES, bandit, walk

QUICK = {"hidden_units": (16,), "learning_rate": 0.01, "batch_size": 32}
SEEN = np.float32([[-0.8], [0.8]])


def quick(name, env=None, **settings):
    sizes = {"rollout_length": 16} if name in ("A2C", "PPO") else {}
    known = {k: v for k, v in QUICK.items() if k in getattr(tfl, name).Settings.model_fields}
    return small(name, env, **known | sizes | settings)


@pytest.mark.parametrize("name", GRADIENT)
def test_every_gradient_agent_clones_a_rule_without_an_env(name):
    rule = (lambda x: 3 + 2 * x) if name in CONTINUOUS else (lambda x: 5 + (x > 0))
    space = spaces.Box(0, 6, (1,)) if name in CONTINUOUS else spaces.Discrete(2, start=5)
    log, task = bandit(space, rule, lambda x, action: x)
    agent = quick(name, **task)
    # Batch-norm's moving statistics take longer to settle than the weights.
    updates = 800 if name == "XQC" else 400
    held_out = agent.imitate(log, updates, verbose=0, steps_per_epoch=20).history["loss/held_out"]
    assert held_out[-1] < held_out[0]
    np.testing.assert_allclose(agent.predict(SEEN)["action"].ravel(), rule(SEEN[:, 0]), atol=0.3)
    assert (agent.steps, agent.offline_updates) == (0, updates)


@pytest.mark.slow
def test_a_clone_with_memory_recalls_a_cue():
    shown = []

    def teacher(seen):
        shown.extend(seen[seen != 0])
        return int(shown[-1] > 0)

    agent = quick("PPO", Cue, memory="gru", memory_units=8, sequence_length=4)
    agent.imitate(tfl.record(teacher, Cue, 40, seed=0), 150, verbose=0)
    assert agent.evaluate(episodes=20, seed=0).mean_return == 1


@pytest.mark.parametrize("name", ["DQN", "PPO", "TD3"])
@pytest.mark.slow
def test_fit_holds_a_clone_for_cloning_steps_and_then_lets_go(name):
    taught = 0.5 if name in CONTINUOUS else 1
    env = functools.partial(Bandit, actions_for(name), lambda action: -np.sum(action))
    log = tfl.record(lambda seen: [taught] if name in CONTINUOUS else taught, env, 20)
    agent = quick(name, env, cloning_steps=10**6)
    agent.imitate(log, 200, verbose=0)
    train(agent, 640)
    assert np.sum(agent.act([1.0])) == pytest.approx(taught, abs=0.2)
    agent.configure(cloning_steps=0, **{"entropy_weight": 1.0} if name == "PPO" else {})
    assert "loss/imitation" not in train(agent, 1280)
    assert np.sum(agent.act([1.0])) < taught - 0.5


def test_remember_stores_steps_that_no_window_joins_across_a_gap():
    log = tfl.Dataset.from_arrays(**{name: np.delete(x, 5, 0) for name, x in walk().items()})
    agent = small("DQN", **SPACES, warmup_steps=10)
    assert agent.update() == {}
    agent.remember(log)
    drawn = replayed(agent, n_step=2)
    rows = (drawn.observation["observation"] @ [4, 1]).astype(int)
    expected = {row: row + 0.5 * (row + 1) for row in (0, 1, 2, 6, 8, 9, 10)}
    assert dict(zip(rows, drawn.reward, strict=True)) == expected | {3: 3, 4: 4, 7: 7, 11: 11}
    assert agent.update()
    assert agent.steps == 0


def test_remember_names_the_capacity_that_it_needs():
    with pytest.raises(tfl.Error, match="replay_capacity of 12"):
        small("DQN", **SPACES, replay_capacity=8).remember(tfl.Dataset.from_arrays(**walk()))


@pytest.mark.slow
def test_a_replay_becomes_a_dataset_of_steps_that_happened():
    agent = small("TD3", functools.partial(Ledger, UNIT), replay_capacity=30)
    train(agent, 60)
    log = agent.experience.dataset()
    assert len(log) == 30
    for row, seen in enumerate(log.observations):
        action, after, reward, terminated, _ = Ledger.happened[seen.tobytes()][-1]
        assert (action, reward) == pytest.approx((log.actions[row, 0], log.rewards[row]))
        assert (after.tolist(), terminated) == (
            log.next_observations[row].tolist(),
            log.terminated[row],
        )


def test_offline_dqn_takes_the_best_logged_action_and_shuns_an_unlogged_one():
    chance = np.random.default_rng(1)
    log, task = bandit(
        spaces.Discrete(3),
        lambda x: (chance.random(len(x)) < 0.25).astype(int),
        lambda x, action: action - 5.0,
    )
    chosen = {}
    for conservatism in (0, 0.03, 100):
        agent = quick("DQN", **task, conservatism=conservatism, dueling=False)
        agent.fit_offline(log, 500, verbose=0)
        chosen[conservatism] = set(agent.predict(SEEN)["action"])
    assert chosen == {0: {2}, 0.03: {1}, 100: {0}}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTINUOUS)
def test_conservatism_holds_an_actor_near_the_logged_actions(name):
    chance = np.random.default_rng(1)
    log, task = bandit(UNIT, lambda x: chance.uniform(-0.6, 0, len(x)), lambda x, action: action)
    agents = [quick(name, **task, conservatism=x) for x in (100, 0.4)]
    for agent in agents:
        agent.fit_offline(log, 300, verbose=0)
    assert agents[0].act([0.0])[0] == pytest.approx(-0.3, abs=0.1)
    assert agents[1].act([0.0])[0] > 0


@pytest.mark.parametrize(
    ("name", "method", "settings"),
    [
        ("DQN", "fit_offline", XLA | {"normalize_observations": True, "normalize_rewards": True}),
        ("SAC", "fit_offline", {"memory": "gru", "sequence_length": 2}),
        ("PPO", "imitate", XLA),
        ("DDPG", "imitate", {}),
    ],
)
@pytest.mark.slow
def test_learning_from_a_log_resumes_exactly_and_so_does_the_fit_after_it(name, method, settings):
    env = functools.partial(Ledger, actions_for(name))
    log, whole = tfl.record(None, env, 20, seed=0), small(name, env, **settings)
    getattr(whole, method)(log, 7, verbose=0)
    resumed = tfl.load(whole.save("agent.tfl"), env)
    for agent in (whole, resumed):
        getattr(agent, method)(log, 6, verbose=0)
    np.testing.assert_equal(whole_state(resumed), whole_state(whole))
    if not settings:
        train(whole, 24)
        resumed = tfl.load(whole.save("agent.tfl"), env, exact_resume=True)
        train(whole, 8), train(resumed, 8)
        assert same_weights(whole, resumed)


def test_callbacks_count_updates_and_the_result_exports():
    log, agent = tfl.record(None, "CartPole-v1", 5, seed=0), small("DQN")
    callbacks = [
        tfl.callbacks.Evaluate(every=10, episodes=1),
        tfl.callbacks.TensorBoard("run"),
        tfl.callbacks.Checkpoint("run/checkpoints", 10),
    ]
    history = agent.fit_offline(log, 20, callbacks, verbose=0)
    assert history.steps["eval/return"] == [10, 20]
    assert list(Path("run").rglob("*tfevents*"))
    assert tfl.load("run/checkpoints").offline_updates == 20
    seen = log.observations[0]
    assert tfl.load_policy(agent.export("model")).act(seen) == agent.act(seen)


@pytest.mark.parametrize(
    ("name", "settings", "call", "message"),
    [
        ("PGPE", {}, lambda x, log: x.imitate(log, 1), "PGPE follows no gradient"),
        ("PPO", {}, lambda x, log: x.fit_offline(log, 1), "PPO has no replay.*imitate"),
        ("A2C", {}, lambda x, log: x.remember(log), "A2C has no replay"),
        ("DQN", {"prioritized": True}, lambda x, log: x.fit_offline(log, 1), "prioritized"),
        ("DQN", {}, lambda x, log: x.imitate(log, 1, validation_split=1), "validation_split"),
        ("DQN", {}, lambda x, log: x.imitate("log.csv", 1), "needs a tfl.Dataset"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, settings, call, message):
    with pytest.raises(tfl.Error, match=message):
        call(small(name, **SPACES, **settings), tfl.Dataset.from_arrays(**walk()))


@pytest.mark.slow
def test_a_cloned_dqn_keeps_its_score_while_its_values_catch_up():
    teacher, agent = (
        tfl.load_policy(ROOT / "savedmodels/dqn_cartpole"),
        tfl.DQN("CartPole-v1", seed=0),
    )
    agent.imitate(teacher.record(50, "CartPole-v1", 0), 10_000, verbose=0)
    assert min(train(agent, 24_000, tfl.callbacks.Evaluate(every=6000))["eval/return"]) > 400
