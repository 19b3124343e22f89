"""One policy in a PettingZoo env: learning, resuming, and what is refused."""

import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_spread_v4, simple_tag_v4
from pettingzoo.classic import connect_four_v3, rps_v2, tictactoe_v3

import tfagents_lite as tfl
from tests.helpers.agents import (
    CONTINUOUS,
    GRADIENT,
    XLA,
    actions_for,
    same_weights,
    small,
    train,
    whole_state,
)
from tests.helpers.games import Nim, Pennies, Roles, Rounds, Scripted, Signal, best_at_nim
from tfagents_lite.compiling import Jit
from tfagents_lite.errors import DataError, EnvError, SettingsError, SpaceError, UsageError
from tfagents_lite.networks import Windows

pytestmark = pytest.mark.filterwarnings("ignore:.*made no update")


def roles_for(name):
    return functools.partial(Roles, actions_for(name))


@pytest.mark.parametrize("name", GRADIENT)
def test_one_policy_learns_each_agents_own_action(name):
    rate = {} if name == "XQC" else {"learning_rate": 0.01}
    agent = small(name, roles_for(name), hidden_units=(16,), **rate, **XLA)
    history = train(agent, 4000)
    high, low = (np.sum(agent.act([0.5], agent_id=x)) for x in "ab")
    assert high - low > (0.5 if name in CONTINUOUS else 0)
    assert {"train/return", "train/return/a", "train/return/b"} < history.keys()
    assert agent.steps == 4000 and history["train/length"][-1] == 6


def test_self_play_learns_nim_from_both_seats():
    agent = tfl.PPO(Nim, seed=0, rollout_length=16)
    history = train(agent, 30_000)
    assert history["train/return"][-1] > 0.5
    score = agent.evaluate(episodes=100, opponent=best_at_nim, seed=0)
    assert score.agent_returns["first"] > 0.9 and score.agent_returns["second"] == -1
    assert [agent.act(x, [1, 1], True, agent_id="second") for x in (2, 5)] == [1, 1]


@pytest.mark.slow
def test_self_play_settles_on_a_mixture_and_every_way_of_acting_keeps_it():
    agent = tfl.PPO(Pennies, seed=0)
    train(agent, 400_000)
    for _ in range(4):
        train(agent, 25_000)
        chances = agent.predict([[0], [0]], agent_id=["a", "b"])["probabilities"]
        assert chances[:, 1] == pytest.approx([1 / 3, 1 / 3], abs=0.06)
    for policy in (agent, tfl.load_policy(agent.export("out"))):
        for act in (policy.act, policy.player().act):
            assert 0.15 < np.mean([act([0], agent_id="a") for _ in range(200)]) < 0.55
            assert {act([0], deterministic=True, agent_id="a") for _ in range(20)} == {0}
        assert len(set(policy.evaluate(Pennies, 100, opponent=lambda seen: 1).returns)) == 4


def test_the_policy_plays_with_the_average_while_training_moves_the_latest_weights():
    latest, averaged = small("PPO", Nim, averaging=None), small("PPO", Nim, averaging=1.0)
    biases = []
    for _ in range(4):
        train(latest, 8)
        biases.append(latest.actor.get_weights()[-1])
    train(averaged, 32, steps_per_epoch=16)
    assert averaged.actor.get_weights()[-1] == pytest.approx(np.mean(biases, axis=0), abs=1e-7)
    assert not np.allclose(biases[-1], np.mean(biases, axis=0), atol=1e-5)
    averaged.actor.weights[-1].assign([5, 0])
    train(averaged, 8)
    assert averaged.actor.get_weights()[-1] == pytest.approx([5, 0], abs=0.05)


@pytest.mark.parametrize("name", ["A2C", "PPO"])
@pytest.mark.parametrize("setting", ["anchor_weight", "barrier_weight"])
def test_each_term_of_the_recipe_holds_a_policy_back_from_certainty(name, setting):
    def chance(**settings):
        plain = {"competitive": False, "entropy_weight": 0, "learning_rate": 0.01}
        train(agent := small(name, Roles, **plain, **settings), 1200)
        return agent.predict([[0.5]], agent_id="a")["probabilities"][0, 0]

    assert chance() < 0.02 and 0.1 < chance(**{setting: 1.0}) < 0.5


@pytest.mark.parametrize(
    "actions",
    [
        spaces.Box(-1, 1),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(2),
        spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, ())]),
    ],
    ids=["box", "choices", "switches", "mixed"],
)
def test_the_recipe_takes_any_actions(actions):
    agent = small("PPO", functools.partial(Roles, actions), competitive=True)
    train(agent, 32)
    policy = tfl.load_policy(agent.export("out"))
    assert len({repr(policy.act([0], agent_id="a")) for _ in range(40)}) > 1


def test_an_action_that_only_exploration_takes_is_not_played():
    agent = small("PPO", functools.partial(Roles, spaces.Discrete(3)), competitive=True)
    agent.actor.weights[-2].assign(np.zeros((8, 3)))
    agent.actor.weights[-1].assign(np.log([100, 25, 7]))
    for policy in (agent, tfl.load_policy(agent.export("out"))):
        assert policy.predict([[0]], agent_id="a")["probabilities"][0] == pytest.approx(
            [0.8, 0.2, 0]
        )
        drawn = dict(policy.sample([0], agent_id="a") for _ in range(200))
        assert drawn == pytest.approx({0: 0.8, 1: 0.2})


def test_a_board_is_read_by_windows_and_survives_a_keras_file():
    agent = small("PPO", connect_four_v3.env, **XLA)
    train(agent, 16)
    assert agent._learner.programs.plan.jit == Jit.LOOP
    agent.policy.save("policy.keras")
    seen = {
        "observation": np.eye(84, dtype=np.int8)[:2].reshape(2, 6, 7, 2),
        "action_mask": np.ones((2, 7)),
    }
    found = keras.saving.load_model("policy.keras")(seen, agent_id=tf.constant(["player_0"] * 2))
    expected = agent.predict(seen, agent_id="player_0")["probabilities"]
    assert found["probabilities"].numpy() == pytest.approx(expected)
    cells = tf.nest.flatten(agent.policy.preprocessor.apply(agent.policy.task.zeros(1)))[0]
    assert (cells.numpy() < 0).all(), "An empty cell lies below the mean of each plane."
    board = np.arange(6).reshape(1, 2, 3, 1)
    assert Windows(2)(board).numpy().tolist() == [[[[0, 1, 3, 4], [1, 2, 4, 5]]]]


@pytest.mark.parametrize("name", ["A2C", "PPO"])
def test_a_central_critic_reads_the_state_and_the_policy_does_not(name):
    class Hidden(Rounds):
        def deal(self, actions):
            self.prize = 1000 + self.random.random()
            return dict.fromkeys(self.possible_agents, np.zeros(1, np.float32))

        def state(self):
            return np.array([self.prize])

        def pay(self, actions):
            return dict.fromkeys(actions, self.prize - 1000)

    errors = {}
    for central in (False, True):
        agent = small(name, Hidden, central_critic=central, learning_rate=0.01, **XLA)
        errors[central] = train(agent, 4000)["loss/critic"][-1]
    assert errors[False] == pytest.approx(1 / 12, rel=0.3) and errors[True] < 0.01
    assert tfl.load_policy(agent.export("out")).card["inputs"].keys() == {"observation", "agent_id"}
    assert same_weights(agent, tfl.load(agent.save("a.tfl")))
    with pytest.raises(UsageError, match="central_critic"):
        agent.value([[0]], agent_id="a")


def same_state(first, second):
    mine, theirs = whole_state(first), whole_state(second)
    return mine.keys() == theirs.keys() and all(np.array_equal(mine[k], theirs[k]) for k in mine)


@pytest.mark.parametrize("name", GRADIENT)
@pytest.mark.parametrize("memory", [None, pytest.param("gru", marks=pytest.mark.slow)])
def test_a_run_resumes_exactly(name, memory):
    if name == "Bandit" and memory:
        pytest.skip("it has no memory")
    env = roles_for(name) if name in CONTINUOUS else tictactoe_v3.env
    settings = {"memory": memory} | ({"exact_resume": True} if name in CONTINUOUS else {})
    whole = small(name, env, **settings)
    train(whole, 44)
    whole.save("a.tfl")
    train(whole, 60, steps_per_epoch=8)
    with warnings.catch_warnings(action="error"):
        resumed = tfl.load("a.tfl", env)
        train(resumed, 60)
    assert same_state(whole, resumed)


def test_configure_and_restart_keep_the_games_and_the_result():
    whole, changed = (small("PPO", Nim, **XLA) for _ in range(2))
    train(whole, 80)
    train(changed, 40)
    with warnings.catch_warnings(action="error"):
        changed.configure(worker_timeout=5)
        train(changed, 40)
    assert same_weights(whole, changed)
    changed.restart()
    train(changed, 80)
    assert same_weights(whole, changed)
    changed.configure(num_envs=3, rollout_length=8)
    train(changed, 48)
    assert changed.steps == 128


@pytest.mark.parametrize(
    ("settings", "cause"), [({}, "effects outside"), ({"exact_resume": True}, "somewhere else")]
)
def test_games_that_cannot_be_replayed_start_anew_with_a_warning(settings, cause):
    agent = small("PPO", Nim, **settings)
    train(agent, 24)
    loaded = tfl.load(agent.save("a.tfl"), type("Nim", (Nim,), {"pile": 6}))
    with pytest.warns(UserWarning, match=cause):
        train(loaded, 24)
    assert loaded.steps == 48


@pytest.mark.parametrize("how", [{}, XLA], ids=["graph", "xla"])
def test_training_goes_on_after_an_error_in_the_env(how):
    class Flaky(Roles):
        failing = False

        def pay(self, actions):
            if Flaky.failing:
                raise KeyboardInterrupt
            return super().pay(actions)

    agent = small("PPO", Flaky, **how)
    train(agent, 16)
    Flaky.failing = True
    with pytest.raises(KeyboardInterrupt):
        train(agent, 16)
    Flaky.failing = False
    train(agent, 16)
    assert agent.steps == 32


def test_an_env_may_call_the_agent_that_trains_in_it():
    class Asking(Roles):
        agent = None

        def pay(self, actions):
            if Asking.agent and self.time == 1:
                Asking.agent.act([0.5], agent_id="a")
            return super().pay(actions)

    plain, Asking.agent = small("PPO", Roles, **XLA), small("PPO", Asking, **XLA)
    for agent in (plain, Asking.agent):
        train(agent, 32)
    assert same_weights(plain, Asking.agent)


@pytest.mark.parametrize(
    ("env", "competitive"),
    [
        (tictactoe_v3.env, True),
        (rps_v2.parallel_env, True),
        (Pennies, True),
        (simple_tag_v4.parallel_env, True),
        (simple_adversary_v3.parallel_env, True),
        (simple_spread_v4.env, False),
        (Roles, False),
        (Signal, False),
    ],
)
def test_check_env_tells_a_contest_from_a_common_task(env, competitive):
    report = tfl.check_env(env, 100)
    assert report.competitive is competitive and "PGPE" not in report.agents
    unlike = simple_tag_v4.parallel_env, simple_adversary_v3.parallel_env, Signal
    assert ("Team" in str(report)) == (env in unlike)


def test_the_users_word_on_competition_and_settings_wins():
    assert (
        tfl.PPO(Nim).settings.entropy_weight
        != tfl.PPO(Nim, competitive=False).settings.entropy_weight
    )
    agent = tfl.PPO(Roles, competitive=True, entropy_weight=0.5)
    assert agent.settings.entropy_weight == 0.5 and agent.evaluate().wins is not None


def test_an_env_object_trains_and_is_copied_for_scores():
    with pytest.warns(UserWarning, match="one env object"):
        agent = small("PPO", env := tictactoe_v3.env())
    train(agent, 21)
    board = list(env.unwrapped.board.squares)
    assert agent.evaluate().wins is not None and env.unwrapped.board.squares == board


def test_options_attributes_and_encoders_take_effect():
    def encoder():
        return keras.Sequential([keras.Input((3, 3, 2)), keras.layers.Flatten()])

    agent = small("PPO", Roles, reset_options={"level": 2})
    agent.envs.set_attr("length", 2)
    assert train(agent, 40)["train/length"] == [4] and agent.evaluate().lengths[0] == 4
    assert agent.envs.get_attr("options") == ({"level": 2},) * 2
    wrapped = small("PPO", tictactoe_v3.env, encoder=lambda: tfl.networks.Encoder([encoder()]))
    wrapped.envs.set_attr("screen_height", 5)
    assert [env.screen_height for env in wrapped.envs.get_attr("unwrapped")] == [5, 5]
    assert wrapped.feature_size == 18 + 2


class Unreset(Scripted):
    def step(self, action):
        kept = self._cumulative_rewards[mover := self.agent_selection]
        super().step(action)
        if mover in self.agents:
            self._cumulative_rewards[mover] += kept


def broken(**methods):
    return type("Broken", (Roles,), methods)


BAD_ENVS = {
    "a, observation.0. is nan": broken(deal=lambda self, _: {"a": [np.nan], "b": [0]}),
    "b: observation has shape": broken(deal=lambda self, _: {"a": [0], "b": [0, 0]}),
    "no observation for b": broken(deal=lambda self, _: {"a": [0]}),
    "no reward for b": broken(pay=lambda self, _: {"a": 0}),
    "reward is inf": broken(pay=lambda self, _: {"a": 0, "b": np.inf}),
    "possible_agents must name": broken(possible_agents=[]),
    "last.. gives a a reward of 2, but": functools.partial(
        Unreset, [("a", {"a": 1}, {}), ("a", {"a": 1}, {}), ("a", {}, {"a": "terminated"})]
    ),
}


@pytest.mark.parametrize("message", BAD_ENVS)
def test_a_faulty_env_is_named_with_its_agent_and_its_field(message):
    pattern = message.replace("a, ", "a: ")
    with pytest.raises(EnvError, match=pattern):
        tfl.check_env(BAD_ENVS[message])
    with pytest.raises(EnvError, match=pattern):
        train(small("PPO", BAD_ENVS[message]), 16)


def test_check_env_warns_of_bounds_and_of_chance_that_no_seed_decides():
    env = broken(deal=lambda self, _: {x: 200 + np.random.default_rng().random(1) for x in "ab"})
    resuming, bounds = tfl.check_env(env).warnings
    assert "will not resume" in resuming and "outside Box" in bounds
    assert tfl.check_env(Roles).warnings == []
    (unpaid,) = tfl.check_env(broken(pay=lambda self, _: {"a": 0, "b": 0})).warnings
    assert "return of 0 for every agent" in unpaid


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tfl.PPO(Signal), SpaceError, "speaker_0 and listener_0.*tfl.Team"),
        (lambda: tfl.PGPE(Nim), SettingsError, "cannot play a PettingZoo env"),
        (lambda: tfl.PPO(Nim, subprocess=True), SettingsError, "subprocess does not work"),
        (lambda: tfl.PPO(Nim, workers=2), SettingsError, "workers does not work"),
        (lambda: tfl.PPO(Nim, central_critic=True), SettingsError, "state.. to give"),
        (lambda: tfl.PPO("CartPole-v1", central_critic=True), SettingsError, "needs a PettingZoo"),
        (lambda: tfl.PPO("CartPole-v1", averaging=0.1), SettingsError, "needs a PettingZoo"),
        (lambda: tfl.PPO("Pendulum-v1", barrier_weight=0.1), SettingsError, "needs discrete"),
        (lambda: tfl.PPO("CartPole-v1", competitive=True), SettingsError, "needs a PettingZoo"),
        (lambda: small("PPO").evaluate(opponent="random"), SettingsError, "needs a PettingZoo"),
        (lambda: small("PPO").act([0] * 4, agent_id="a"), UsageError, "takes no agent_id"),
        (lambda: small("PPO", Roles).act([0]), UsageError, "one of a, b; not None"),
        (lambda: small("PPO", Roles).act([0], agent_id="c"), UsageError, "one of a, b; not 'c'"),
        (
            lambda: small("PPO", Roles).predict([[0]], agent_id=["a", "b"]),
            SpaceError,
            "2 agent_ids",
        ),
        (lambda: small("PPO", Roles).record(1), UsageError, "several agents"),
        (lambda: small("PPO", Roles).observe([0], 0, 0, [0], 0, 0), UsageError, "follows one"),
        (lambda: small("PPO", Roles).configure("CartPole-v1"), SpaceError, "other spaces"),
        (
            lambda: small("DQN", Roles).remember(tfl.record(None, "CartPole-v1", 1)),
            DataError,
            "whose",
        ),
        (lambda: small("DQN", Roles).experience.dataset(), UsageError, "whose"),
        (lambda: tfl.DQN(functools.partial(Roles, spaces.Box(0, 1))), SpaceError, "DQN needs"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        make()
