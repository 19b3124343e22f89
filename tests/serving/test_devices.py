"""Exporting from a process that is set up for a GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import config  # noqa: TID251

import tfagents_lite as tfl
from tests.helpers.agents import small
from tests.helpers.graph import Graph


class RoundsOnTheSecondDevice(keras.Layer):
    """As TF32 does on a GPU, but coarsely enough to show in a tiny network."""

    def call(self, x):
        x = x * 1.0
        return tf.round(x) if x.device.endswith("CPU:1") else x


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["savedmodel", "onnx", "litert"])
def test_the_check_runs_both_sides_on_the_cpu(kind):
    agent = small("TD3", device="cpu:1", encoder=RoundsOnTheSecondDevice())
    assert all(weight.value.device.endswith("CPU:1") for weight in agent.policy.weights)
    for weight in agent.policy.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    batch, means = np.float32([[0.4, -0.3, 0.2], [-0.4, 0.7, 0.3]]), []
    for device in ("cpu:0", "cpu:1"):
        with tf.device(device):
            means.append(agent.policy(batch)["mean"].numpy())
    assert np.abs(means[0] - means[1]).max() > 0.01
    exported = tfl.load_policy(agent.export("out", kind)).predict(batch)["mean"]
    np.testing.assert_allclose(exported, means[0], atol=1e-5)


def test_a_stochastic_policy_exports_and_samples_under_op_determinism():
    agent = small("PPO")
    tf.config.experimental.enable_op_determinism()
    try:
        version = agent.export("out")
        with tfl.load_policy(version) as first, tfl.load_policy(version) as second:
            draws = [
                [policy.act(np.zeros(4), deterministic=False) for _ in range(40)]
                for policy in (first, second)
            ]
    finally:
        config.disable_op_determinism()
    assert draws[0] != draws[1]
    # No seed was stored, so a server's replicas still differ.
    rows = {"observation": np.zeros((64, 4))}
    assert not np.array_equal(*(Graph(version).run(rows, "sample")["action"] for _ in range(2)))
