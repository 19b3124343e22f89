"""The caller of an export with memory holds its state."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import small, train
from tests.helpers.envs import UNIT, Random
from tests.helpers.graph import Graph
from tests.helpers.server import stand_in

ACTIONS = spaces.Dict(valve=spaces.Discrete(3, start=1), opening=UNIT)
ENV = functools.partial(Random, spaces.Dict(state=UNIT, speed=UNIT), ACTIONS)


@pytest.fixture(scope="module")
def agent():
    agent = small("PPO", ENV, memory="lstm", memory_units=2, memory_inputs="Action, reward")
    train(agent, 16)
    return agent


@pytest.fixture(scope="module")
def version(agent, tmp_path_factory):
    return agent.export(tmp_path_factory.mktemp("memory"))


def assert_plays_alike(agent, policy):
    players, env = (agent.player(), policy.player()), ENV()
    seen, reward = env.reset(seed=0)[0], None
    for _ in range(3):
        actions = [player.act(seen, reward=reward) for player in players]
        tf.nest.map_structure(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), *actions)
        seen, reward, *_ = env.step(actions[0])
    np.testing.assert_allclose(players[0].state, players[1].state, atol=1e-5)
    scores = [x.evaluate(ENV, 3, seed=0).returns.tolist() for x in (agent, policy)]
    assert scores[0] == scores[1]
    with pytest.raises(tfl.Error, match=r"player\(\)"):
        policy.act(seen)
    batch = {key: x[None] for key, x in seen.items()}
    for state, message in [(None, "pass state"), ([[0]], "shape"), ([[np.nan] * 9], "not finite")]:
        with pytest.raises(tfl.Error, match=message):
            policy.predict(batch, state=state, reward=[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["onnx", "litert"])
def test_a_converted_export_plays_as_the_agent_does(agent, kind):
    assert_plays_alike(agent, tfl.load_policy(agent.export("out", kind)))


def test_a_folder_and_a_server_play_as_the_agent_does(agent, version):
    assert_plays_alike(agent, tfl.load_policy(version))
    with stand_in(version.parent) as server:
        assert_plays_alike(agent, tfl.load_policy(server.url))


def test_the_graph_itself_checks_the_state_and_keeps_rows_apart(version):
    graph = Graph(version)
    (row,) = json.loads((version / "assets.extra" / "request.json").read_text())["instances"]
    assert row.keys() == {"observation__state", "speed", "state", "reward"}
    assert row["state"] == [0] * 9
    alone = graph.run(graph.columns([row]))
    assert alone.keys() == {"action_valve", "action_opening", "next_state"}
    mixed = graph.run(graph.columns([row | {"state": [0.5] * 9}, row, row | {"reward": 3.0}]))
    same = np.isclose(mixed["next_state"], alone["next_state"], atol=1e-6).all(axis=1)
    assert same.tolist() == [False, True, False]
    sampled = graph.run(graph.columns([row] * 20), "sample")
    assert (sampled["next_state"][:, 4:7].argmax(axis=1) + 1 == sampled["action_valve"]).all()
    for wrong in ({"state": [np.inf] * 9}, {"reward": np.nan}, {"state": [0] * 8}):
        with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match="finite|hape"):
            graph.run(graph.columns([row | wrong]))


@pytest.mark.slow
def test_a_gru_alone_adds_one_input_and_one_output():
    agent = small("DQN", memory="gru", memory_units=5)
    signature = Graph(agent.export("out")).signatures["serving_default"]
    assert (set(signature.inputs), set(signature.outputs)) == (
        {"observation", "state"},
        {"action", "next_state"},
    )
    for kind in ("onnx", "litert"):
        policy = tfl.load_policy(agent.export(kind, kind))
        outputs = policy.predict(np.ones((3, 4)), state=np.zeros((3, 5)))
        assert outputs["next_state"].shape == (3, 5)
