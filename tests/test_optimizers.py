import keras
import numpy as np
import pytest

from tfagents_lite.optimizers import OPTIMIZERS, ClipUp, named_optimizer


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_a_packed_optimizer_moves_weights_as_keras_does(name):
    ours, theirs = ([keras.Variable(np.ones(s, "f4")) for s in ((2, 3), 4)] for _ in range(2))
    packed, plain = named_optimizer(name, ours)(0.1), OPTIMIZERS[name](0.1)
    assert type(packed) is not type(plain)
    packed.build(ours)
    rng = np.random.default_rng(0)
    for _ in range(5):
        gradients = [keras.ops.array(rng.normal(size=w.shape), "float32") for w in ours]
        packed.apply(gradients, ours), plain.apply(gradients, theirs)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_clipup_ignores_the_gradients_length_and_has_a_top_speed():
    x, optimizer, places = keras.Variable([0.0, 0.0]), ClipUp(0.1), []
    for size in (1e-6, 1e6, 1, 1):
        optimizer.apply([keras.ops.array([-3.0 * size, -4.0 * size])], [x])
        places.append(np.linalg.norm(x.numpy()))
    assert np.diff(places, prepend=0) == pytest.approx([0.1, 0.19, 0.2, 0.2], rel=1e-4)
