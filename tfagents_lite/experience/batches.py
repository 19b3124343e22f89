"""Drawing the batches that `train_step` takes from a buffer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.experience.buffer import Buffer, Returns, Sample
from tfagents_lite.experience.hindsight import Hindsight
from tfagents_lite.experience.windows import Sizes, sample_windows
from tfagents_lite.policies.policy import Policy


class ReplayBatch(NamedTuple):
    """Transitions from replay. Observations are preprocessed, ready for the encoder.

    `reward` sums up to `n_step` steps, and `discount` is the factor for the value of
    `next_observation`: zero after a termination. `weight` corrects for priorities.
    With memory the two observations are `Sequences`, and the rest has a row for each step.
    """

    observation: Any
    action: tf.Tensor
    reward: tf.Tensor
    discount: tf.Tensor
    next_observation: Any
    weight: tf.Tensor
    action_mask: tf.Tensor | None
    next_action_mask: tf.Tensor | None


class Drawn(NamedTuple):
    """`errors` turns an error per row of the batch into one per `sample.slot`."""

    batch: ReplayBatch
    sample: Sample
    errors: Callable[[tf.Tensor], tf.Tensor]


class Sampler(NamedTuple):
    policy: Policy
    sizes: Sizes
    scale_reward: Callable[[tf.Tensor], tf.Tensor]
    hindsight: Hindsight | None = None
    one_step: Callable[[], Any] | None = None

    def draw(self, buffer: Buffer, key: tf.Tensor, importance_exponent: Any = 0.0) -> Drawn:
        policy, sizes = self.policy, self.sizes
        one_step = self.one_step() if self.one_step else False
        returns = Returns(sizes.n_step, sizes.gamma, self.scale_reward, one_step)
        if policy.memory:
            windows = sample_windows(buffer, policy, sizes, key, returns)
            sample, before, after, real = windows
            weight = tf.reshape(real * _importance(sample, importance_exponent)[:, None], [-1])
        else:
            how = (sizes.rows, key, returns)
            sample = self.hindsight.sample(buffer, *how) if self.hindsight else buffer.sample(*how)
            before, after = map(
                policy.preprocessor.apply, (sample.observation, sample.next_observation)
            )
            weight = _importance(sample, importance_exponent)
        masks = map(policy.mask_of, (sample.observation, sample.next_observation))
        outcome = (sample.action, sample.reward, sample.discount, after)
        batch = ReplayBatch(before, *outcome, weight, *masks)
        return Drawn(batch, sample, windows.errors if policy.memory else tf.identity)


def _importance(drawn: Sample, exponent: Any) -> tf.Tensor:
    if drawn.priority is None:
        return tf.ones(drawn.slot.shape)
    return tf.pow(tf.reduce_min(drawn.priority) / drawn.priority, exponent)
