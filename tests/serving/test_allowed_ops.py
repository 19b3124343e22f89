import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tensorflow.core.protobuf import saved_model_pb2

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, small
from tfagents_lite.errors import ExportError, FormatError
from tfagents_lite.serving.graphs import ALLOWED

INIT = "__saved_model_init_op"


def edited(edit):
    """A copy of a released export, with `edit(meta_graph)` applied."""
    folder = Path(shutil.copytree(ROOT / "savedmodels/dqn_cartpole/1", "edited"))
    model = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    edit(model.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())
    return folder


def add_writer(meta, nested):
    """Add an op that writes a checkpoint into the working folder, and return its name."""

    def write():
        return tf.raw_ops.SaveV2(
            prefix="./written", tensor_names=["x"], shape_and_slices=[""], tensors=[1.0]
        )

    def branch():
        write()
        return 0

    with tf.Graph().as_default() as graph, graph.name_scope("added"):
        if nested:
            index = tf.raw_ops.Identity(input=0)
            op = tf.function(
                lambda: tf.switch_case(index, [branch, lambda: 1]), autograph=False
            )().op
        else:
            op = write()
    meta.graph_def.node.extend(graph.as_graph_def().node)
    meta.graph_def.library.MergeFrom(graph.as_graph_def().library)
    return op.name


ROOTS = {
    "initializer": lambda meta: meta.signature_def[INIT].outputs[INIT].name,
    "restore": lambda meta: meta.saver_def.restore_op_name,
    "signature": lambda meta: meta.signature_def["details"].outputs["action"].name,
}


@pytest.mark.parametrize("nested", [False, True], ids=["directly", "in a function's branch"])
@pytest.mark.parametrize("root", ROOTS)
def test_an_export_that_would_write_a_file_is_refused(root, nested):
    def edit(meta):
        name = ROOTS[root](meta).partition(":")[0]
        writer = add_writer(meta, nested)
        next(node for node in meta.graph_def.node if node.name == name).input.append(f"^{writer}")

    with pytest.raises(FormatError, match="not just a policy: it uses SaveV2"):
        tfl.load_policy(edited(edit))
    assert not list(Path().glob("written*"))


def test_an_op_that_nothing_reaches_is_left_out():
    policy = tfl.load_policy(edited(lambda meta: add_writer(meta, nested=True)))
    assert policy.act([0, 0, 0.1, 1]) == 1
    assert not list(Path().glob("written*"))


def test_variables_are_read_only_from_the_exports_own_folder():
    def edit(meta):
        with tf.Graph().as_default() as graph:
            tf.constant(str(ROOT / "savedmodels/dqn_cartpole/1/variables/variables"), name="other")
        meta.graph_def.node.extend(graph.as_graph_def().node)
        restore = next(n for n in meta.graph_def.node if n.name == meta.saver_def.restore_op_name)
        restore.input[0] = "other"

    folder = edited(edit)
    shutil.rmtree(folder / "variables")
    with pytest.raises(FormatError, match="missing or corrupt"):
        tfl.load_policy(folder)


def test_every_allowed_name_is_an_op():
    assert ALLOWED - set(dir(tf.raw_ops)) == set()


def test_a_layer_with_an_effect_is_refused_at_export():
    class Chatty(keras.Layer):
        def call(self, x):
            tf.print("called")
            return x

    with pytest.raises(ExportError, match="uses PrintV2"):
        small("DQN", encoder=Chatty()).export("out")


@pytest.mark.slow
def test_convolutions_recurrence_attention_and_lookups_export_and_load():
    layers = keras.layers
    Path("words.txt").write_text("1\n2\n")
    x = keras.Input((16,))
    image, series = layers.Reshape((4, 4, 1))(x), layers.Reshape((4, 4))(x)
    numbers = keras.ops.cast(keras.ops.round(x), "int64")
    parts = [
        layers.MaxPooling2D()(layers.Conv2DTranspose(2, 2)(layers.SeparableConv2D(2, 2)(image))),
        layers.GroupNormalization(1)(layers.UpSampling2D(interpolation="bilinear")(image)),
        layers.Bidirectional(layers.LSTM(2))(layers.GRU(2, return_sequences=True)(series)),
        layers.MultiHeadAttention(1, 2)(series, series, use_causal_mask=True),
        layers.Embedding(4, 2)(layers.IntegerLookup(vocabulary=[1, 2])(numbers)),
        layers.IntegerLookup(vocabulary="words.txt", output_mode="count")(numbers),
        layers.CategoryEncoding(4)(layers.Hashing(4)(numbers)),
    ]
    joined = layers.Concatenate()([layers.Flatten()(part) for part in parts])
    encoder = keras.Model(x, layers.Dense(4, "gelu")(layers.LayerNormalization()(joined)))
    seen = spaces.Box(0, 3, (16,))
    agent = small("DQN", observation_space=seen, action_space=spaces.Discrete(2), encoder=encoder)
    version = agent.export("out")
    batch = np.arange(32, dtype=np.float32).reshape(2, 16) % 3
    live = agent.predict(batch)["q_values"]
    Path("words.txt").unlink()
    np.testing.assert_allclose(tfl.load_policy(version).predict(batch)["q_values"], live, atol=1e-5)
