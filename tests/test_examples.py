import itertools
import runpy

import numpy as np
import pytest
import urllib3

from tests.helpers.agents import ROOT
from tests.helpers.graph import Graph
from tests.helpers.server import stand_in

# Far above an untrained policy, and with room for the rounding of another CPU.
LEAST = {
    "a2c": 400,
    "channels": 0.93,
    "ddpg": -300,
    "dqn": 350,
    "hidden_state": 15,
    "new_algorithm": 200,
    "own_environment": -5,
    "own_loop": 100,
    "pgpe": 475,
    "pixels": 0.8,
    "ppo": -130,
    "pqn": 475,
    "qr_dqn": 475,
    "sac": -300,
    "td3": -300,
    "valves": -6,
    "xqc": -300,
}


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def test_every_example_is_tested():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {
        *LEAST,
        "inventory",
        "inventory_logs",
        "offers",
        "tic_tac_toe",
    }


@pytest.mark.parametrize("name", LEAST)
def test_an_example_learns(name):
    assert run(name)["score"] >= LEAST[name]


def test_a_person_plays_tic_tac_toe_to_the_end(monkeypatch, capsys):
    typed = itertools.cycle(["", "ten", "0", *"5193746 82"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    run("tic_tac_toe")
    shown = capsys.readouterr().out
    assert "Type one of" in shown and "O" in shown
    assert shown.endswith(("A draw.\n", "You lose.\n", "You win.\n"))


def test_the_inventory_agent_beats_the_rule_and_its_export_makes_the_same_decisions():
    names = run("inventory")
    assert names["score"] > names["rule_score"]
    agent, env, seen, decisions = names["agent"], names["Inventory"](), [], []
    for step in range(10_000):
        if step % 50 == 0:
            observation, _ = env.reset(seed=step)
        seen.append(observation)
        decisions.append(agent.act(observation))
        observation, *_ = env.step(decisions[-1])
    batch = {key: np.array([row[key] for row in seen]) for key in observation}
    assert Graph(names["version"]).run(batch)["action"].tolist() == decisions
    assert len(set(decisions)) > 2


def test_the_policy_from_logs_beats_the_rule_as_its_estimate_says():
    names = run("inventory_logs")
    assert names["score"] > names["rule_score"] + 5
    assert names["estimate"] == pytest.approx(names["score"], rel=0.15)


def test_the_policy_from_a_csv_earns_what_its_interval_says_and_answers_the_request():
    names = run("offers")
    estimate = names["estimate"]
    assert estimate.verdict == "better"
    assert estimate.interval[0] < names["score"] < estimate.interval[1]
    with stand_in(names["version"].parent) as server:
        reply = urllib3.request("POST", f"{server.url}:predict", body=names["request"])
    assert reply.json() == {"predictions": ["voucher"]}
