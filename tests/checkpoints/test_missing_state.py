"""State that a checkpoint lacks is not made up."""

import pytest
import tensorflow as tf

import tfagents_lite as tfl
from tests.helpers.agents import small


def test_a_module_that_the_checkpoint_lacks_is_refused():
    class Grown(tfl.DQN):
        has_module = False

        def build(self):
            super().build()
            if self.has_module:
                self.tally = tf.Module()
                self.tally.count = tf.Variable(0.0)

    path = small("DQN", kind=Grown).save("agent.tfl")
    Grown.has_module = True
    with pytest.raises(tfl.Error, match=r"lacks state/tally\.count"):
        tfl.load(path, custom_objects={"Grown": Grown})
