"""A table's columns and labels travel with the agent, its checkpoints and its exports."""

import dataclasses
import json
import shutil
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import urllib3
from gymnasium import spaces

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, small_settings
from tests.helpers.offers import ENCODED, OFFERS, ROWS, offers
from tests.helpers.server import stand_in
from tfagents_lite.preprocessing import encode_column
from tfagents_lite.spaces.schema import ActionColumn, Categories, Numbers

RELEASED = ROOT / "tests" / "fixtures" / "v3" / "table"


def agent_for(dataset, name="DQN", **settings):
    return getattr(tfl, name)(dataset, **small_settings(name, seed=0, **settings))


@pytest.fixture(scope="module")
def agent():
    agent = agent_for(offers())
    agent.fit_offline(offers(), 2, verbose=0)
    return agent


@pytest.fixture(scope="module")
def expected(agent):
    """The Q-values that the same weights give for the codes of `ROWS`."""
    coded = agent_for(dataclasses.replace(offers(), schema=None))
    coded.set_weights(agent.get_weights())
    return coded.predict(ENCODED)["q_values"]


@pytest.fixture(scope="module")
def version(agent, tmp_path_factory):
    return agent.export(tmp_path_factory.mktemp("offers"))


@pytest.fixture(scope="module")
def server(version):
    with stand_in(version.parent) as server:
        yield server


@pytest.mark.parametrize("form", ["agent", "checkpoint", "configured", "folder", "server"])
def test_raw_rows_give_labels(form, agent, expected, version, server):
    if form in ("checkpoint", "configured"):
        policy = tfl.load(agent.save("a.tfl"))
        if form == "configured":
            policy.configure(gamma=0.5)
    else:
        policy = (
            agent
            if form == "agent"
            else tfl.load_policy(version if form == "folder" else server.url)
        )
    labels, outputs = [OFFERS[x] for x in expected.argmax(axis=1)], policy.predict(ROWS)
    np.testing.assert_allclose(outputs["q_values"], expected, rtol=1e-4)
    assert outputs["action"].tolist() == labels
    assert [policy.act(row) for row in ROWS] == labels
    assert type(policy.player().act(ROWS[0])) is str
    steps, acting = policy.acting_on(offers())
    np.testing.assert_equal(
        acting.act(steps.fields(np.arange(3)), None)["action"], expected.argmax(1)
    )
    with pytest.raises(tfl.errors.SpaceError, match="'Région' is missing"):
        policy.act({"age": 3})
    known = [] if form == "server" else agent.trained_rows()
    assert len(agent.trained_rows()) == 3
    np.testing.assert_array_equal(policy.trained_rows(), known)


def test_value_and_the_keras_model_take_raw_columns(agent, expected):
    np.testing.assert_allclose(agent.value(ROWS), expected.max(axis=1), rtol=1e-4)
    agent.policy.save("policy.keras")
    model = keras.saving.load_model("policy.keras")
    row = {"AGE": [41.0], "Région": [" North"], "Total spent": [np.nan], "action": ["true"]}
    outputs = model({name: tf.constant(x) for name, x in row.items()})
    np.testing.assert_allclose(outputs["q_values"], expected[:1], rtol=1e-4)
    assert outputs["action"].numpy()[0].decode() == OFFERS[expected[0].argmax()]
    with pytest.raises(tfl.errors.SpaceError, match="'age' needs one raw number"):
        model(ENCODED)


def test_a_rest_request_holds_raw_values(version, server, expected):
    def post(body):
        return urllib3.request("POST", f"{server.url}:predict", body=body)

    text = (version / "assets.extra" / "request.json").read_text()
    row = {"age": 40.0, "r_gion": "north", "total_spent": 12.5, "action": "false"}
    assert json.loads(text) == {"instances": [row]}
    assert post(text).json()["predictions"][0] in OFFERS
    row = {"age": np.nan, "r_gion": " île", "total_spent": 0.1, "action": "False"}
    reply = post(json.dumps({"signature_name": "details", "instances": [row]})).json()
    np.testing.assert_allclose(reply["predictions"][0]["q_values"], expected[1], rtol=1e-4)
    assert (
        "age is infinite"
        in post(json.dumps({"instances": [row | {"age": np.inf}]})).json()["error"]
    )


def test_the_graph_looks_text_up_as_python_does():
    column = Categories("x", ("ΟΔΟΣ", "İzmir", "Straße", "東京", "a b", "007"))
    blanks = [x for x in map(chr, range(sys.maxunicode)) if x.isspace()]
    texts = [f"{x}A B{x}{x}" for x in (*blanks, "\N{ZERO WIDTH SPACE}")]
    texts += ["οδος", "ΟΔΟΣ", "İZMIR", "STRAßE", "STRASSE", "東京", "", "7", "ab"]
    codes = [5] * len(blanks) + [0, 1, 1, 2, 3, 0, 4, 0, 6, 0]
    assert column.encode(texts).tolist() == codes
    assert encode_column(column, tf.constant(texts)).numpy().tolist() == codes


def test_the_self_check_covers_the_lookup(agent, monkeypatch):
    monkeypatch.setattr(tf.strings, "lower", lambda x, encoding: x)
    with pytest.raises(tfl.errors.ExportError, match="differs"):
        agent.export("out")


def test_observe_takes_a_label():
    agent = agent_for(offers())
    agent.observe(ROWS[0], "Voucher", 1.0, ROWS[1], True, False)
    batch = agent._own_loop.read(ROWS[:2], (None, None), "Voucher", (1.0, True, False), None)
    assert batch.action.item() == 2
    with pytest.raises(tfl.errors.SpaceError, match="'offer' is 2, which is none of its labels"):
        agent.observe(ROWS[0], 2, 1.0, ROWS[1], True, False)


def test_several_columns_of_labels_with_masks_and_memory():
    columns = (
        ActionColumn("size_bytes", ("S", "Ł")),
        ActionColumn("Gift", (False, True)),
        ActionColumn("rate", (0.1, 0.3)),
        ActionColumn("days", (7, 30)),
        ActionColumn("price"),
    )
    parts = {x.name: spaces.Discrete(2) for x in columns} | {"price": spaces.Box(0, 5, ())}
    agent = agent_for(offers(columns, spaces.Dict(parts), np.ones((3, 8))), "PPO", memory="gru")
    mask = {"size_bytes": [0, 1], "Gift": [0, 1], "rate": [1, 0], "days": [0, 1]}
    version, found = agent.export("out"), []
    with stand_in("out") as server:
        for policy in (agent, tfl.load_policy(version), tfl.load_policy(server.url)):
            player = policy.player()
            action = [player.act(row, mask) for row in ROWS][-1]
            assert list(map(type, action.values())) == [str, bool, float, int, float]
            found.append(action.pop("price"))
            assert action == {"size_bytes": "Ł", "Gift": True, "rate": 0.1, "days": 30}
    assert found == pytest.approx([found[0]] * 3)


@pytest.mark.slow
def test_a_continuous_column_gives_a_float_and_a_timestamp_stays_float64():
    seen, observed = {"time": 2e9 + np.arange(3.0)[:, None]}, (Numbers("time", 2e9, wide=True),)
    data = offers((ActionColumn("price"),), spaces.Box(0, 5, (1,)), None, observed, seen)
    agent = agent_for(data, "TD3", normalize_observations=True)
    agent.fit_offline(data, 2, verbose=0)
    policy = tfl.load_policy(agent.export("out"))
    assert policy.card["inputs"]["time"] == {"path": ["time"], "dtype": "float64", "shape": [None]}
    price = policy.act({"time": 2e9 + 1})
    assert type(price) is float
    assert price == pytest.approx(agent.act({"time": 2e9 + 1})) != policy.act({"time": None})
    agent.observe({"time": 2e9}, price, 1.0, {"time": 2e9}, True, False)


def test_what_cannot_work_is_refused_by_name(agent):
    coded = agent_for(dataclasses.replace(offers(), schema=None))
    for call, message in [
        (lambda: agent.fit(10), "no env.*fit_offline"),
        (lambda: agent.export("out", "onnx"), "'onnx' cannot hold a table's columns"),
        (lambda: agent.export("out", "litert"), "'litert' cannot hold"),
        (lambda: agent.configure(offers()), "Only a new agent takes a dataset"),
        (lambda: agent_for(offers(), frame_stack=2), "frame_stack"),
        (lambda: agent_for(offers(), masked=True), "its own spaces and masks"),
        (lambda: coded.fit_offline(offers(), 1), "Build the agent from the dataset"),
        (lambda: coded.remember(offers()), "Build the agent from the dataset"),
        (lambda: coded.acting_on(offers()), "Build the agent from the dataset"),
    ]:
        with pytest.raises(tfl.errors.Error, match=message):
            call()


def test_observation_keys_leave_columns_out():
    assert agent_for(offers(), observation_keys=["age"]).act({"age": 3}) in OFFERS


def test_only_files_with_a_schema_have_the_newer_format(agent, version):
    def format_of(agent):
        with zipfile.ZipFile(agent.save("a.tfl")) as file:
            return json.loads(file.read("manifest.json"))["format_version"]

    coded = agent_for(dataclasses.replace(offers(), schema=None))
    assert (format_of(agent), format_of(coded)) == (2, 1)
    assert tfl.load_policy(version).card["format_version"] == 2
    plain = tfl.load_policy(coded.export("out"))
    assert (plain.card["format_version"], len(plain.trained_rows())) == (1, 0)


def test_trained_rows_are_checked_and_cleaned_up(agent, version):
    old = shutil.copytree(version, "out/1")
    file = f"{old}/assets.extra/trained_rows.npy"
    for damaged in (np.array([2, 1], np.uint32), np.array([1.0]), np.array([{}])):
        np.save(file, damaged)
        with pytest.raises(tfl.errors.FormatError, match=r"trained_rows\.npy is corrupt"):
            tfl.load_policy(old)
    newest = agent.export("out", keep=1)
    assert list(newest.parent.iterdir()) == [newest]


def test_released_files_with_a_schema_open():
    expected = json.loads((RELEASED / "expected.json").read_text())
    for policy in (tfl.load(RELEASED / "agent.tfl"), tfl.load_policy(RELEASED / "export")):
        outputs = policy.predict(ROWS)
        assert outputs["action"].tolist() == expected["action"]
        np.testing.assert_allclose(outputs["q_values"], expected["q_values"], rtol=1e-4)
