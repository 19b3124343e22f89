"""The REST contract and the client: on the stand-in, and on the real server if it is on PATH."""

import json
import shutil
import time
import urllib.error
import urllib.request

import numpy as np
import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ROOT
from tests.helpers.server import RefusedError, free_port, real_server, stand_in

ROW = {"arm_angle": [1000, 1001.5], "gear": 3, "action_mask": [1, 0, 1]}
OBSERVATION = {"Arm angle": ROW["arm_angle"], "gear": 3}
CARTPOLE = ROOT / "savedmodels" / "dqn_cartpole"


@pytest.fixture(params=["stand-in", "real"])
def serve(request):
    if request.param == "real" and not shutil.which("tensorflow_model_server"):
        pytest.skip("tensorflow_model_server is not on PATH")
    return stand_in if request.param == "stand-in" else real_server


def post(server, body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    with urllib.request.urlopen(server.url + ":predict", body) as reply:
        return json.load(reply, parse_constant=pytest.fail)


def test_an_observation_alone_gives_the_greedy_action(serve):
    batch = [[0, 0, 0.1, 1], [0, 0, -0.1, -1], [0, 0, 0.1, 1]]
    with serve(CARTPOLE) as server:
        assert post(server, {"instances": batch}) == {"predictions": [1, 0, 1]}
        assert post(server, {"inputs": batch[:1]}) == {"outputs": [1]}


def test_replies_are_strict_json_and_the_sample_request_works(serve, masked):
    agent, _, version = masked
    with serve(version.parent) as server:
        rows = post(server, {"instances": [ROW] * 3, "signature_name": "details"})["predictions"]
        assert [row["action"] for row in rows] == [agent.act(OBSERVATION, [1, 0, 1])] * 3
        assert rows[0]["q_values"][1] < -3e38
        sample = (version / "assets.extra" / "request.json").read_bytes()
        assert post(server, sample)["predictions"][0] in (-1, 0, 1)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(server, {"instances": [ROW | {"arm_angle": [1000]}]})


def test_a_served_policy_acts_and_scores_as_the_live_one(serve, masked):
    agent, env, version = masked
    with serve(version.parent) as server, tfl.load_policy(server.url) as policy:
        assert policy.act(OBSERVATION, [0, 0, 1]) == 1
        batch = {key: [value] for key, value in OBSERVATION.items()}
        for key, expected in agent.predict(batch, [[1, 0, 1]]).items():
            np.testing.assert_allclose(policy.predict(batch, [[1, 0, 1]])[key], expected, rtol=1e-4)
        scores = [x.evaluate(env, episodes=6, seed=1).returns for x in (policy, agent)]
        np.testing.assert_equal(*scores)
        with pytest.raises(ConnectionError, match="(?s)400.*allows no action"):
            policy.act(OBSERVATION, [0, 0, 0])
        with pytest.raises(tfl.Error, match="CartPole-v1 does not give"):
            policy.evaluate("CartPole-v1")
        with pytest.raises(tfl.Error, match="404.*(not found|Could not find)"):
            tfl.load_policy(server.url + "_other")


def unavailable():
    raise RefusedError(503, "busy loading")


def test_the_client_keeps_its_connection_and_retries_a_bounded_number_of_times():
    with stand_in(CARTPOLE) as server:
        policy = tfl.load_policy(server.url, retries=2)
        server.mishaps += [unavailable] * 2
        assert policy.act([0, 0, 0.1, 1]) == 1
        server.mishaps += [unavailable] * 4
        with pytest.raises(tfl.Error, match="503: busy loading"):
            policy.act([0, 0, 0.1, 1])
        assert (len(server.clients), len(set(server.clients))) == (7, 1)


def test_a_silent_or_absent_server_is_an_error():
    with stand_in(CARTPOLE) as server:
        server.mishaps.append(lambda: time.sleep(1))
        with pytest.raises(tfl.Error, match="timed out"):
            tfl.load_policy(server.url, timeout=0.05, retries=0)
    with pytest.raises(tfl.Error, match="No answer"):
        tfl.load_policy(f"http://127.0.0.1:{free_port()}/v1/models/policy", retries=1)


def test_a_folder_is_a_version_or_a_base(masked):
    version = masked[2]
    assert tfl.load_policy(version).card == tfl.load_policy(version.parent).card
    with pytest.raises(FileNotFoundError, match="no exported policy"):
        tfl.load_policy("nowhere")
