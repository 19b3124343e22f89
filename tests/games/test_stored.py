"""Stored games and teams open whole. The fixtures are never made again."""

import json

import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, train
from tests.helpers.games import Nim, Signal

FOLDER = ROOT / "tests" / "fixtures" / "v3" / "games"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.filterwarnings("error:The saved episodes")
def test_a_checkpoint_an_export_and_a_team_of_format_2_open_and_go_on():
    agent, team = tfl.load(FOLDER / "nim.tfl", Nim), tfl.load(FOLDER / "team.tfl", Signal)
    assert [agent.steps, team.steps] == EXPECTED["steps"]
    for policy in (agent, tfl.load_policy(FOLDER / "export")):
        found = policy.predict([7, 2], [[1, 1]] * 2, agent_id=["first", "second"])
        np.testing.assert_allclose(found["probabilities"], EXPECTED["nim"], atol=1e-5)
    found = team["listener_0"].predict([0, 3])
    np.testing.assert_allclose(found["q_values"], EXPECTED["team"], atol=1e-5)
    for model in (agent, team):
        updates = model.updates
        train(model, 40)
        assert model.updates > updates
