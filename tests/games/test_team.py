"""A policy for each group of agents."""

import functools
import warnings
from pathlib import Path

import keras
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import XLA, same_weights, small, train
from tests.helpers.games import Nim, Roles, Signal, best_at_nim, member
from tfagents_lite.errors import EnvError, SettingsError, SpaceError, UsageError


def pair(env=Signal, **settings):
    members = {"speaker_*": member("PPO"), "listener_0": member("DQN")}
    return tfl.Team(env, members, seed=0, **settings)


def test_two_algorithms_learn_to_pass_a_message_and_so_do_their_exports():
    members = {
        "speaker_*": member(
            "PPO",
            learning_rate=0.01,
            entropy_weight=0.2,
            rollout_length=32,
            batch_size=64,
            central_critic=True,
        ),
        "listener_0": member("DQN", learning_rate=0.003, epsilon=0.3, replay_capacity=200),
    }
    team = tfl.Team(Signal, members, seed=0)
    history = train(
        team, 6000, tfl.callbacks.Evaluate(every=3000), tfl.callbacks.TensorBoard("logs")
    )
    assert history["eval/return"][-1] == 1.5 and history["train/return"][0] < 1.3
    assert {"loss/actor/speaker", "loss/q/listener_0", "train/return/speaker_0"} < history.keys()
    assert team["speaker_*"] is team["speaker_0"] and abs(team["speaker_0"].steps - 3000) < 100
    paths = team.export("out")
    assert paths == {"speaker_*": Path("out/speaker/1"), "listener_0": Path("out/listener_0/1")}
    exported = tfl.Team(Signal, paths)
    assert exported.evaluate(episodes=30).agent_returns == {"speaker_0": 2, "listener_0": 1}
    words = [exported.act(goal, agent_id="speaker_0") for goal in (0, 1)]
    assert [team["listener_0"].act(word) for word in words] == [0, 1]
    assert team["listener_0"].evaluate(episodes=30).mean_return == 1
    assert team["listener_0"].evaluate(episodes=30, seed=0, opponent=lambda _: 0).mean_return < 0.8


@pytest.mark.parametrize("kind", [tfl.A2C, tfl.PPO])
def test_a_member_leans_on_its_critic_only_if_that_sees_its_teammates(kind):
    members = {"speaker_0": kind, "listener_0": functools.partial(kind, central_critic=True)}
    team = tfl.Team(Signal, members, competitive=False)
    found = [(team[x].settings.gae_lambda, team[x].settings.entropy_weight) for x in members]
    assert found == [(0.95, 0), (0.7, 0.05)]


def test_a_member_trains_against_a_given_opponent():
    members = {"first": member("DQN", learning_rate=0.01, epsilon=0.3, **XLA), "*": best_at_nim}
    team = tfl.Team(Nim, members, seed=0)
    assert team.evaluate().losses == 1
    history = train(team, 3000)
    assert team.evaluate().wins == 1
    assert history["train/return"] == [-x for x in history["train/return/second"]]


@pytest.mark.parametrize("kind", ["random", "agent", "export"])
def test_a_fixed_member_does_not_learn(kind):
    other = small("PPO", Nim, memory="gru")
    before, fixed = other.get_weights(), {"agent": other, "export": other.export("other")}
    team = tfl.Team(Nim, {"first": fixed.get(kind, kind), "second": member("PPO", **XLA)}, seed=0)
    train(team, 40)
    assert team.steps == team["second"].steps == 40 and other.steps == 0
    assert all((a == b).all() for a, b in zip(before, other.get_weights(), strict=True))


def test_rivals_that_both_learn_are_scored_against_random_play():
    team = tfl.Team(Nim, {"first": member("PPO"), "second": member("DQN")}, seed=0)
    history = train(team, 1000, tfl.callbacks.Evaluate())
    assert history["train/return"][0] != 0 and history["eval/wins"][0] > 0
    assert team.evaluate(opponent=best_at_nim).agent_returns["second"] == -1


@pytest.mark.parametrize("listener", [member("DQN", memory="gru"), "random", lambda seen: 1])
def test_a_team_resumes_exactly(listener):
    members = {"speaker_0": member("PPO"), "listener_0": listener}
    whole = tfl.Team(Signal, members, seed=0, exact_resume=True)
    train(whole, 150, tfl.callbacks.Checkpoint("run"), tfl.callbacks.Evaluate())
    again = {"members": {"listener_0": listener}} if getattr(listener, "__name__", "") else {}
    resumed = tfl.load("run", Signal, **again)
    assert resumed.best.mean_return == whole.best.mean_return
    train(whole, 100, steps_per_epoch=7)
    with warnings.catch_warnings(action="error"):
        train(resumed, 100, tfl.callbacks.Checkpoint("run"))
    assert resumed.steps == whole.steps and same_weights(whole, resumed)


def test_a_loaded_team_acts_without_its_env_and_names_what_it_lacks():
    team = tfl.Team(Nim, {"first": member("DQN"), "second": best_at_nim})
    loaded = tfl.load(team.save("team.tfl"))
    assert loaded.act(7, [1, 1], agent_id="first") == team["first"].act(7, [1, 1])
    with pytest.raises(UsageError, match="members=.'second'"):
        train(tfl.load("team.tfl", Nim), 10)
    with pytest.raises(SettingsError, match="no fixed member 'first'"):
        tfl.load("team.tfl", members={"first": "random"})
    alone = tfl.load(team["first"].save("first.tfl"), Nim)
    assert alone.evaluate().wins is not None
    with pytest.raises(UsageError, match="only in a Team"):
        train(alone, 10)


def test_a_member_is_an_ordinary_agent():
    whole, changed = pair(), pair()
    train(whole, 200)
    train(changed, 100)
    changed["speaker_0"].configure(worker_timeout=5)
    train(changed, 100)
    assert same_weights(whole, changed)
    before = changed["listener_0"].steps
    train(changed["speaker_0"], 40)
    assert changed["listener_0"].steps == before and changed.steps == whole.steps + 40
    changed["speaker_0"].configure(learning_rate=1e-30)
    frozen = changed["speaker_0"].actor.get_weights()[0]
    train(changed, 100)
    assert changed.steps >= whole.steps + 140
    assert (frozen == changed["speaker_0"].actor.get_weights()[0]).all()


def test_the_best_team_is_restored_and_exported():
    team, export = pair(), tfl.callbacks.Export("out", best=True)
    train(team, 300, tfl.callbacks.Evaluate(every=100, restore_best_weights=True), export)
    assert all((a == b).all() for a, b in zip(team.get_weights(), team.best.weights, strict=True))
    assert (
        tfl.Team(Signal, export.path).evaluate(seed=0).mean_return
        == team.evaluate(seed=0).mean_return
    )


def with_changed_member():
    team = pair()
    team["listener_0"].configure(reset_options={"level": 2})
    return team


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tfl.Team("CartPole-v1", {"*": tfl.PPO}), EnvError, "needs a PettingZoo env"),
        (lambda: tfl.Team(Roles, {"a": tfl.PPO}), SettingsError, "No member plays b"),
        (lambda: tfl.Team(Roles, {"*": tfl.PPO, "b": "random"}), SettingsError, "'b' gets no"),
        (lambda: tfl.Team(Signal, {"*": tfl.PPO}), SpaceError, "cannot play both"),
        (lambda: tfl.Team(Roles, {"*": 3}), SettingsError, "3 cannot play"),
        (lambda: tfl.Team(Roles, {"*": "random"}, gamma=0.5), SettingsError, "gamma would have no"),
        (lambda: tfl.Team(Roles, {"*": "random"}).fit(5), UsageError, "only be evaluated"),
        (
            lambda: tfl.Team(Roles, {"*": functools.partial(tfl.PPO, env_kwargs={})}),
            SettingsError,
            "give env_kwargs to the Team",
        ),
        (lambda: with_changed_member().fit(5), UsageError, "play in one env"),
        (
            lambda: train(pair(), 5, keras.callbacks.LearningRateScheduler(abs)),
            SettingsError,
            "one agent's rate",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, error, message):
    with pytest.raises(error, match=message):
        make()
