"""What a server reads, through its own loader and its own protos."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml
from google.protobuf import text_format

from tests.helpers.agents import ROOT
from tests.helpers.graph import Graph

SHIPPED = ROOT / "savedmodels"
BASES = sorted(path.parent for path in SHIPPED.glob("*/1"))


def protos(name):
    # The package needs TensorFlow 2.21 or later.
    return pytest.importorskip(f"tensorflow_serving.{name}_pb2")


def replay_warm_up(version):
    log, graph, warmed = protos("apis.prediction_log").PredictionLog, Graph(version), []
    path = version / "assets.extra" / "tf_serving_warmup_requests"
    for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
        request = log.FromString(record).predict_log.request
        signature = request.model_spec.signature_name
        wanted = graph.signatures[signature].inputs
        assert {k: x.dtype for k, x in request.inputs.items()} == {
            k: x.dtype for k, x in wanted.items()
        }
        graph.run({k: tf.make_ndarray(x) for k, x in request.inputs.items()}, signature)
        warmed.append(signature)
    assert sorted(warmed) == sorted(graph.signatures)


def test_a_new_exports_warm_up_runs_each_signature(masked):
    replay_warm_up(masked[2])


@pytest.mark.slow
@pytest.mark.parametrize("base", BASES, ids=lambda base: base.name)
def test_a_shipped_policy_loads_and_warms_up(base):
    replay_warm_up(base / "1")


def test_the_loader_refuses_an_export_without_its_variables():
    shutil.copytree(SHIPPED / "dqn_cartpole/1", "copy")
    next(Path("copy/variables").glob("*.data-*")).unlink()
    with pytest.raises(tf.errors.NotFoundError):
        Graph("copy")


def test_models_config_lists_each_shipped_policy_where_it_is_mounted():
    config = protos("config.model_server_config").ModelServerConfig()
    models = text_format.Parse((SHIPPED / "models.config").read_text(), config).model_config_list
    assert sorted((x.name, x.base_path, x.model_platform) for x in models.config) == [
        (base.name, f"/models/{base.name}", "tensorflow") for base in BASES
    ]


def test_the_manuals_version_policy_parses():
    (policy,) = (x for x in (ROOT / "docs/serving.md").read_text().split("`") if "specific {" in x)
    model = text_format.Parse(policy, protos("config.model_server_config").ModelConfig())
    assert model.model_version_policy.specific.versions == [1, 2]


def flags(name):
    command = yaml.safe_load((SHIPPED / name).read_text())["services"]["serving"]["command"]
    return dict(flag.removeprefix("--").split("=") for flag in command)


def test_clients_share_batches_only_on_request():
    default, batching = flags("compose.yaml"), flags("compose.batching.yaml")
    assert "enable_batching" not in default
    # Compose replaces the whole command.
    assert batching == default | {
        "enable_batching": "true",
        "batching_parameters_file": "/models/batching.config",
    }


def test_an_export_takes_5000_rows_and_one_bad_row_fails_them_all():
    graph, rows = Graph(SHIPPED / "dqn_cartpole/1"), np.tile([0, 0, 0.1, 1], (5000, 1))
    assert graph.run({"observation": rows})["action"].tolist() == [1] * 5000
    rows[17, 0] = np.nan
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        graph.run({"observation": rows})
