"""Opponents, ratings, exports and the command line."""

import functools
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import urllib3
from pettingzoo.classic import tictactoe_v3
from PIL import Image

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.commands import SMALL, run
from tests.helpers.games import Nim, Roles, Scripted, best_at_nim
from tests.helpers.server import stand_in
from tfagents_lite.errors import ExportError, SettingsError, SpaceError, UsageError
from tfagents_lite.running.games.rating import Ladder, elo


def scripted(**returns):
    moves = [(agent, {}, {}) for agent in returns]
    moves[-1] = moves[-1][0], returns, dict.fromkeys(returns, "terminated")
    return functools.partial(Scripted, moves)


@pytest.mark.parametrize(
    ("returns", "outcomes"),
    [
        ({"a": 1, "b": -1}, [1, -1]),
        ({"a": 2, "b": 2}, [0, 0]),
        ({"a": 3, "b": 2, "c": -5}, [1, -1, -1]),
        ({"a": 1, "b": 1, "c": -1, "d": -1}, [1, 1, -1, -1]),
    ],
)
def test_the_policy_takes_each_seat_in_turn(returns, outcomes):
    score = small("PPO", scripted(**returns)).evaluate(episodes=24, opponent="Random")
    assert score.returns.tolist() == [*returns.values()] * (24 // len(returns))
    assert score.outcomes.tolist() == outcomes * (24 // len(returns))
    assert [score.wins, score.draws, score.losses] == [
        outcomes.count(x) / len(returns) for x in (1, 0, -1)
    ]
    assert score.agent_returns == returns


def test_a_common_task_is_scored_by_the_mean_of_its_agents():
    agent = small("PPO", scripted(a=1, b=4))
    score = agent.evaluate(episodes=3)
    assert (score.mean_return, score.wins, score.agent_returns) == (2.5, None, {"a": 1, "b": 4})
    history = train(agent, 40)
    assert [history[f"train/return{x}"] for x in ("", "/a", "/b")] == [[2.5], [1], [4]]


def test_any_policy_can_be_the_opponent():
    agent, other = small("DQN", Nim), small("DQN", Nim, seed=3)
    path, seen = other.export("other"), set()

    def function(left, action_mask, agent_id):
        seen.add(agent_id)
        return other.act(left, action_mask, agent_id=agent_id)

    opponents = other, path, str(path), tfl.load_policy(path), function
    scores = [agent.evaluate(episodes=4, opponent=x) for x in opponents]
    assert len({(*x.returns, *x.lengths) for x in scores}) == 1 and seen == {"first", "second"}
    assert agent.evaluate(opponent=best_at_nim).agent_returns["second"] == -1
    assert len(set(agent.evaluate(episodes=40, seed=0).lengths)) > 1
    with pytest.raises(UsageError, match="chose 1, which its action_mask does not allow"):
        small("PPO", Nim).evaluate(episodes=40, seed=0, opponent=lambda left: 1)
    with pytest.raises(SettingsError, match="cannot play"):
        agent.evaluate(opponent=tfl.PPO)
    with pytest.raises(SpaceError, match="plays a, b, not first"):
        agent.evaluate(opponent=small("PPO", Roles))


def test_one_seed_gives_the_same_games():
    agent = small("PPO", tictactoe_v3.env)
    first, second, third = (agent.evaluate(episodes=30, seed=x).lengths for x in (1, 1, 2))
    assert first.tolist() == second.tolist() != third.tolist()
    assert agent.evaluate(max_steps=3).lengths.tolist() == [3] * 10


def test_a_game_that_does_not_end_is_not_called_a_draw(monkeypatch):
    monkeypatch.setattr("tfagents_lite.running.games.scoring.DEFAULT_MAX_STEPS", 2)
    agent = small("PPO", Roles)
    with pytest.raises(UsageError, match="after 4 steps, so it has no winner"):
        agent.evaluate(opponent="random")
    with pytest.warns(UserWarning, match="10 of 10 episodes had not ended after 4 steps"):
        agent.evaluate()


def test_elo_follows_the_odds():
    assert elo([100], [74.5], [99]) == pytest.approx(100 + 400 * np.log10(3))
    assert elo([0], [10], [10]) == pytest.approx(400 * np.log10(21))


def test_a_ladder_climbs_past_where_random_play_can_tell():
    ladder, random = Ladder(), np.random.default_rng(0)
    for strength in range(100, 1400, 100):

        def play(theirs, games, strength=strength):
            chance = 1 / (1 + 10 ** (((theirs[0] if theirs else 0) - strength) / 400))
            outcomes = np.where(random.random(games) < chance, 1, -1)
            return tfl.Evaluation(outcomes, outcomes, [], outcomes)

        rating = ladder.rate([np.array(strength)], play, 4000)
    assert rating == pytest.approx(1300, abs=60)
    assert {name.partition("/")[0] for name in ladder.state()} == {"8", "12", "13"}


def test_evaluate_rates_self_play_and_a_resumed_run_goes_on_from_its_ladder():
    agent = tfl.PPO(Nim, seed=0, rollout_length=16, exact_resume=True)
    history = train(agent, 16_384, tfl.callbacks.Evaluate(every=2048))
    assert history["eval/wins"][-1] > 0.8 > history["eval/wins"][0]
    assert history["eval/rating"][-1] > history["eval/rating"][0] + 100
    assert {"eval/draws", "eval/losses", "eval/return/first"} < history.keys()
    assert agent.best.steps == 16_384
    pair = agent, tfl.load(agent.save("a.tfl"), Nim)
    ours, theirs = (train(x, 1024, tfl.callbacks.Evaluate())["eval/rating"] for x in pair)
    assert ours == theirs


def test_a_csv_has_the_columns_of_scores_that_come_later():
    scoring, log = (
        tfl.callbacks.Evaluate(every=16, episodes=4),
        keras.callbacks.CSVLogger("log.csv"),
    )
    train(small("PPO", Nim), 16, scoring, log, steps_per_epoch=8)
    header, _, last = (line.split(",") for line in Path("log.csv").read_text().splitlines())
    row = dict(zip(header, last, strict=True))
    assert np.isfinite([float(row[f"eval/{x}"]) for x in ("wins", "rating", "return/second")]).all()


def test_an_earlier_version_plays_with_its_own_weights():
    agent, other = small("DQN", Roles), small("DQN", Roles, seed=5)
    train(agent, 100)
    fields = agent.policy.zeros(200) | {
        "observation": np.linspace(-50, 50, 200, dtype="f")[:, None]
    }
    earlier = agent._acting.act(fields, weights=other.policy.get_weights())["action"]
    own, theirs = (x._acting.act(fields)["action"] for x in (agent, other))
    assert earlier.tolist() == theirs.tolist() != own.tolist()


def test_a_server_takes_the_agents_name_and_samples_by_default():
    agent = small("PPO", Nim)
    version = agent.export("nim")
    request = json.loads((version / "assets.extra" / "request.json").read_text())
    assert request["instances"][0]["agent_id"] in ("first", "second")
    row = {"observation": 7, "action_mask": [1, 1], "agent_id": "second"}
    with stand_in(version.parent) as server, tfl.load_policy(server.url) as policy:

        def ask(rows, **more):
            return urllib3.request(
                "POST", f"{server.url}:predict", json={"instances": rows, **more}
            )

        assert set(ask([row] * 60).json()["predictions"]) == {0, 1}
        assert len(set(ask([row] * 60, signature_name="likeliest").json()["predictions"])) == 1
        assert "not one of first, second" in ask([row | {"agent_id": "third"}]).json()["error"]
        batch = [7, 7], [[1, 1]] * 2
        ours, theirs = (x.predict(*batch, agent_id=["first", "second"]) for x in (agent, policy))
        assert theirs["probabilities"] == pytest.approx(ours["probabilities"])
        assert policy.evaluate(Nim, 4).wins is not None
    with pytest.raises(ExportError, match="cannot take agent_id"):
        agent.export("other", format="onnx")


def test_a_keras_file_takes_the_agents_name():
    agent = small("PPO", Roles)
    agent.policy.save("policy.keras")
    found = keras.saving.load_model("policy.keras")(
        np.ones((2, 1)), agent_id=tf.constant(["b", "a"])
    )
    expected = agent.predict(np.ones((2, 1)), agent_id=["b", "a"])["probabilities"]
    assert found["probabilities"].numpy() == pytest.approx(expected)


def test_a_player_with_memory_keeps_to_one_agent():
    agent = small("DQN", Nim, memory="gru")
    (player := agent.player()).act(7, [1, 1], agent_id="first")
    with pytest.raises(UsageError, match="remembers first"):
        player.act(6, [1, 1], agent_id="second")
    ours, theirs = (x.evaluate(Nim, 20, 0) for x in (agent, tfl.load_policy(agent.export("out"))))
    assert ours.lengths.tolist() == theirs.lengths.tolist()


def test_the_command_line_trains_resumes_scores_and_shows_a_game(capsys):
    env = "pettingzoo.classic.tictactoe_v3:env"
    sizes = ["--set=num_envs=2", "--set=rollout_length=64", "--set=jit_compile=false"]
    assert run("train", "ppo", env, "--steps=256", "--out=run", *SMALL, *sizes) == 0
    assert run("resume", "run", "--env", env, "--steps=512") == 0
    assert "Against random play it wins" in capsys.readouterr().out
    assert "eval/rating" in Path("run/progress.csv").read_text()
    assert run("evaluate", "run", env, "--episodes=4", "--opponent=run/checkpoints") == 0
    assert "Against run/checkpoints it wins" in capsys.readouterr().out
    assert run("play", "run", env, "--out=game.gif") == 0
    with Image.open("game.gif") as gif:
        assert 6 <= gif.n_frames <= 10
