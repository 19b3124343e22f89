"""Drawing sequences from a replay, which stores each step once."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfagents_lite.experience.buffer import Buffer, Returns, Sample
from tfagents_lite.policies.policy import Policy
from tfagents_lite.recurrent import Outcomes, Sequences

# How much of a sequence's priority its largest error decides, as in R2D2. The mean has the rest.
_OF_LARGEST = 0.9


class Sizes(NamedTuple):
    """A batch has about `rows` steps. With memory they come in sequences of `length`."""

    rows: int
    n_step: int
    gamma: float
    length: int = 1
    burn_in: int = 0


class Windows(NamedTuple):
    """`sample` has a row per step. `real` is `[sequences, length]`, and 0 before the oldest."""

    sample: Sample
    observation: Sequences
    next_observation: Sequences
    real: tf.Tensor

    def errors(self, td_error: tf.Tensor) -> tf.Tensor:
        """One error per sequence, from one per step."""
        sizes = tf.abs(tf.reshape(td_error, self.real.shape)) * self.real
        mean = tf.reduce_sum(sizes, axis=1) / tf.reduce_sum(self.real, axis=1)
        return _OF_LARGEST * tf.reduce_max(sizes, axis=1) + (1 - _OF_LARGEST) * mean


def sample_windows(
    buffer: Buffer, policy: Policy, sizes: Sizes, key: tf.Tensor, returns: Returns
) -> Windows:
    """Each sequence ends at a drawn step, whose `slot` and `priority` stand for all of it."""
    count, length = sizes.rows // sizes.length, sizes.length
    drawn, env, priority = buffer.draw(count, key)
    oldest, end = buffer.span()

    def rows_at(start: int, stop: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        wanted = drawn[:, None] + np.arange(start, stop)
        held = tf.reshape(tf.clip_by_value(wanted, oldest, end - 1), [-1])
        return wanted, held, tf.reshape(tf.tile(env[:, None], [1, stop - start]), [-1])

    def sequences(start: int, stop: int, **more: Any) -> Sequences:
        wanted, *where = rows_at(start, stop)
        steps = buffer.steps(*where)
        first = tf.where(wanted <= oldest, 1.0, tf.reshape(steps.first, wanted.shape))
        observation = policy.preprocessor.apply(steps.observation)
        state = policy.preprocessor.apply_to_state(steps.extras["state"])
        return Sequences(observation, state, first, **more)

    start = 1 - length
    wanted, rows, envs = rows_at(start, 1)
    sample, ahead = buffer.transitions(rows, envs, returns)
    last = buffer.steps(rows + tf.cast(ahead, tf.int64), envs)
    outcomes = Outcomes(
        policy.preprocessor.apply(last.next_observation),
        policy.preprocessor.apply_to_state(policy.state_after(last.action, last.reward)),
        tf.reshape(ahead + tf.cast(rows - tf.reshape(wanted, [-1]), tf.int32), wanted.shape),
    )
    burn_in = sequences(start - sizes.burn_in, start) if sizes.burn_in else ()
    return Windows(
        sample._replace(slot=buffer.slots(drawn, env), priority=priority),
        sequences(start, 1, burn_in=burn_in),
        sequences(start, sizes.n_step, burn_in=burn_in, outcomes=outcomes),
        tf.cast(wanted >= oldest, tf.float32),
    )
