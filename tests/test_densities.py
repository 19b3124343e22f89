import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from tfagents_lite import heads


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(3),
        spaces.Box(-1, 1, (2,)),
    ],
    ids=str,
)
def test_a_density_agrees_with_its_distribution(space):
    head, random = heads.for_space(space, stochastic=True), np.random.default_rng(0)
    width = head.size * (1 if head.actions.discrete else 2)
    head.build(None, width)
    output = tf.constant(random.normal(size=(5, width)), tf.float32)
    mask = (
        tf.constant([np.arange(head.actions.mask_size) != 1] * 5) if head.actions.discrete else None
    )
    action = head.sample(output, mask, head.noise([5], tf.constant([1, 2])))
    ours, theirs = head.density(output, mask), head.distribution(output, mask)
    np.testing.assert_allclose(ours.log_prob(action), theirs.log_prob(action), atol=1e-5)
    np.testing.assert_allclose(ours.entropy(), theirs.entropy(), atol=1e-5)
    other = tf.reverse(output, [0])
    expected = theirs.kl_divergence(head.distribution(other, mask))
    np.testing.assert_allclose(ours.kl_divergence(head.density(other, mask)), expected, 1e-4, 1e-5)


def test_the_mean_log_prob_leaves_out_illegal_values():
    head, output = heads.Categorical(spaces.Discrete(3)), tf.math.log([[1.0, 50.0, 3.0]])
    found = head.density(output, tf.constant([[True, False, True]])).mean_log_prob()
    assert found.numpy() == pytest.approx([np.log([0.25, 0.75]).mean()])


def test_a_subclasss_own_distribution_is_what_training_uses():
    class Sharp(heads.Categorical):
        def distribution(self, output, mask=None):
            return super().distribution(100 * output, mask)

    assert Sharp(spaces.Discrete(2)).density(tf.constant([[0.0, 1.0]])).entropy()[0] < 1e-6
