"""The form in which experience reaches a learner."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfagents_lite.spaces.task import STATE


class Rollout(NamedTuple):
    """Consecutive raw steps. Every tensor starts with `[time, envs]`, and flags are float32.

    `next_observation` is the true outcome of the step, never a reset. `first` is 1 where a
    step does not follow from the one before it: at a new episode, or after any other break.
    `extras` holds whatever else was known as the steps were taken, by name: with memory,
    the `state` that the policy acted from.
    """

    observation: dict[str, tf.Tensor]
    action: tf.Tensor
    reward: tf.Tensor
    terminated: tf.Tensor
    next_observation: dict[str, tf.Tensor]
    first: tf.Tensor
    extras: dict[str, tf.Tensor] = {}  # noqa: RUF012 - a tuple's field is never changed


def extras_of(fields: dict[str, Any]) -> dict[str, Any]:
    """What a rollout keeps of a policy's `fields`, beside the observation."""
    return {"state": fields[STATE]} if STATE in fields else {}
