"""`tfl.load_policy` on ONNX and LiteRT exports."""

import concurrent.futures
import json
import os
import shutil
import sys
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

import tfagents_lite as tfl
from tfagents_lite.errors import DependencyError, FormatError, NotFoundError, SpaceError, UsageError

# Written by the first release. Never regenerate them.
RELEASED = Path(__file__).parent / "released"
BATCH = {"Arm angle": [[1000, 1001], [992, 1007], [1009, 995]], "gear": [3, 1, 2]}
MASKS = [[1, 0, 1], [1, 1, 1], [0, 1, 0]]
ROW = {"Arm angle": [1000, 1001], "gear": 3}
both = pytest.mark.parametrize("kind", ["onnx", "litert"])


@pytest.fixture(scope="module")
def exports(masked, tmp_path_factory):
    return {k: masked[0].export(tmp_path_factory.mktemp(k), k) for k in ("onnx", "litert")}


def copy_of(model):
    return shutil.copytree(model.parent, Path("copy")) / model.name


@pytest.mark.slow
@both
def test_it_acts_predicts_and_scores_as_the_live_policy(kind, exports, masked):
    (agent, env, _), model = masked, exports[kind]
    for path in (model, model.parent, model.parent.parent):
        assert tfl.load_policy(path).act(ROW, [0, 0, 1]) == 1
    with tfl.load_policy(model) as policy:
        live, found = agent.predict(BATCH, MASKS), policy.predict(BATCH, MASKS)
        assert found.keys() == live.keys()
        for name in live:
            np.testing.assert_allclose(found[name], live[name], atol=1e-4)
        nothing = policy.predict({"Arm angle": np.zeros((0, 2)), "gear": []}, np.zeros((0, 3)))
        assert {k: x.shape for k, x in nothing.items()} == {"action": (0,), "q_values": (0, 3)}
        np.testing.assert_equal(*(x.evaluate(env, 6, seed=1).returns for x in (policy, agent)))


@both
def test_the_client_makes_the_checks_that_the_model_lacks(kind, exports):
    policy = tfl.load_policy(exports[kind])
    with pytest.raises(SpaceError, match="allows no action"):
        policy.act(ROW, [0, 0, 0])
    with pytest.raises(SpaceError, match="not a finite"):
        policy.act(ROW | {"Arm angle": [np.nan, 0]}, [1, 1, 1])
    with pytest.raises(UsageError, match="cannot sample.*savedmodel"):
        policy.act(ROW, [1, 1, 1], deterministic=False)


def test_an_overflow_is_an_error(exports):
    path = copy_of(exports["onnx"])
    model = onnx.load(path)
    for weight in model.graph.initializer:
        if weight.data_type == weight.FLOAT and 8 in weight.dims:
            huge = np.full(weight.dims, 1e30, np.float32)
            weight.CopyFrom(onnx.numpy_helper.from_array(huge, weight.name))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(SpaceError, match="overflowed"):
        tfl.load_policy(path).act(ROW | {"Arm angle": [1010, 1010]}, [1, 1, 1])


@both
def test_threads_may_share_a_policy(kind, exports):
    policy = tfl.load_policy(exports[kind])

    def actions(rows):
        masks = np.eye(3, dtype=int)[[rows % 3] * rows]
        return policy.predict({k: [x] * rows for k, x in ROW.items()}, masks)["action"].tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(actions, range(1, 200)))
    assert found == [[rows % 3 - 1] * rows for rows in range(1, 200)]


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_a_released_litert_export_opens(name):
    case = json.loads((RELEASED / "expected.json").read_text())[name]
    found = tfl.load_policy(RELEASED / name).predict(case["observations"], case["mask"])
    assert found.keys() == case["details"].keys()
    for key, expected in case["details"].items():
        np.testing.assert_allclose(found[key], expected, rtol=1e-5, atol=1e-5)


@both
def test_a_damaged_model_or_anothers_card_is_a_format_error(kind, exports):
    model = copy_of(exports[kind])
    content = model.read_bytes()
    for damaged in (b"", b"not a model", content[:40], content[: len(content) // 2]):
        model.write_bytes(damaged)
        with pytest.raises(FormatError, match=f"{model.name} is corrupt"):
            tfl.load_policy(model)
    model.write_bytes(content)
    shutil.copy(RELEASED / "sac/1/assets.extra/card.json", "copy/assets.extra")
    with pytest.raises(FormatError, match="do not fit"):
        tfl.load_policy(model)
    with pytest.raises(NotFoundError, match=f"Name it {model.name}"):
        tfl.load_policy(model.rename(model.with_stem("renamed")))


@pytest.mark.parametrize(
    ("kind", "module"), [("onnx", "onnxruntime"), ("litert", "ai_edge_litert.interpreter")]
)
def test_a_missing_runtime_names_the_extra(kind, module, exports, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DependencyError, match=f"'{kind}' extra"):
        tfl.load_policy(exports[kind])


def test_onnx_runtime_starts_with_its_usage_reports_off(exports, monkeypatch):
    seen, session = [], onnxruntime.InferenceSession

    def watched(*arguments, **options):
        seen.append(os.environ["ORT_DISABLE_TELEMETRY"])
        return session(*arguments, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", watched)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    tfl.load_policy(exports["onnx"])
    assert seen == ["1"]
    assert "ORT_DISABLE_TELEMETRY" not in os.environ


def outside():
    Path("outside").write_bytes(bytes(4))
    tensor = onnx.TensorProto(name="x", data_type=1, dims=[1], data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="outside")
    return tensor


def in_branch(node):
    branch = helper.make_graph([node], "branch", [], [])
    return helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)


def external_constant():
    return helper.make_node("Constant", [], ["x"], value=outside())


CUSTOM = helper.make_node("Relu", ["gear"], ["x"], domain="com.example")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.graph.initializer.append(outside()), "another file"),
        (lambda m: m.graph.sparse_initializer.add(values=outside()), "another file"),
        (lambda m: m.graph.node.append(in_branch(external_constant())), "another file"),
        (lambda m: m.functions.add(node=[external_constant()]), "another file"),
        (lambda m: m.graph.node.append(CUSTOM), "uses com.example.Relu"),
        (lambda m: m.graph.node.append(in_branch(CUSTOM)), "uses com.example.Relu"),
        (lambda m: m.graph.node.add(op_type="EPContext"), "uses EPContext"),
    ],
)
def test_an_onnx_model_may_hold_only_standard_ops_and_its_own_weights(change, message, exports):
    path = copy_of(exports["onnx"])
    model = onnx.load(path)
    change(model)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(FormatError, match=f"not just a policy.*{message}"):
        tfl.load_policy(path)


def test_an_onnx_model_cannot_set_the_sessions_options(exports, monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    path = copy_of(exports["onnx"])
    model = onnx.load(path)
    options = {"session_options": {"enable_profiling": 1}}
    model.metadata_props.add(key="ort_config", value=json.dumps(options))
    path.write_bytes(model.SerializeToString())
    tfl.load_policy(path).act(ROW, [1, 1, 1])
    assert [x.name for x in Path().iterdir()] == ["copy"]


def custom_op(model):
    code = schema.OperatorCodeT()
    code.deprecatedBuiltinCode, code.customCode = schema.BuiltinOperator.CUSTOM, "FlexReadFile"
    model.operatorCodes.append(code)


def external_buffer(model):
    if not hasattr(schema, "ExternalBufferGroupT"):
        pytest.skip("this LiteRT has no external buffers")
    group = schema.ExternalBufferGroupT()
    group.name = "../outside"
    model.externalBufferGroups = [group]


@pytest.mark.parametrize(
    ("change", "message"), [(custom_op, "op 'FlexReadFile'"), (external_buffer, "another file")]
)
def test_a_litert_model_may_hold_only_built_in_ops_and_its_own_weights(change, message, exports):
    path, builder = copy_of(exports["litert"]), flatbuffers.Builder()
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    change(model)
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    with pytest.raises(FormatError, match=f"not just a policy.*{message}"):
        tfl.load_policy(path)
