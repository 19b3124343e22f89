"""What every head does, and the last step of an action's way to the env."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.spaces.actions import Actions


def distributions() -> Any:
    """TensorFlow Probability's, imported late: that takes a second, and many agents need none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        import tensorflow_probability as tfp

        return tfp.distributions.Normal and tfp.distributions


class Head:
    """Reads a network's `[batch, size]` output as actions.

    The agent holds a discrete action as zero-based indices, and a continuous one as floats in
    which each finite range runs from -1 to 1. A `mask` is boolean, or None.

    For a policy's `.keras` file to load, register a subclass with
    `keras.saving.register_keras_serializable`, and give it `get_config` if it has arguments.
    """

    stochastic: ClassVar[bool] = False
    """Whether it has `noise` and `sample`. Its export then has a `sample` signature."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        self.actions = Actions(action_space)
        self.size: int = self.actions.network_size
        """How many outputs it needs from the network."""
        self.harmless_activations: tuple[str, ...] = ()
        """Last activations that do not limit what the network can choose."""
        self.weights: list[keras.Variable] = []
        """Those that `build` made."""

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments after `action_space`, as JSON values."""
        return {}

    def build(self, add_weight: Callable[..., keras.Variable], network_size: int) -> None:
        """Create any weights of its own. They become the policy's."""

    def read_mask(self, flags: tf.Tensor) -> tf.Tensor:
        """The env's masks, in the layout that the other methods take."""
        return tf.cast(flags, tf.bool)

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        """The deterministic action."""
        raise NotImplementedError

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        """The TensorFlow Probability distribution that `output` stands for."""
        raise NotImplementedError(f"{type(self).__name__} has no distribution.")

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        """The random numbers that `sample` takes, for rows of the leading `shape`."""
        raise NotImplementedError(f"{type(self).__name__} cannot sample.")

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        """The random action that `noise` stands for."""
        raise NotImplementedError(f"{type(self).__name__} cannot sample.")

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """What `predict` and an export's `details` give beside the action."""
        return {}

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        """For each row, how far `output` is from choosing `action`.

        `unit` is the size of a typical reward, for a head whose outputs are values.
        """
        if self.stochastic:
            return -self.distribution(output, mask).log_prob(action)
        return tf.reduce_mean(tf.square(self.best(output, mask) - action), axis=-1)

    def spread_loss(self, output: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """What `imitate` adds, to fit any spread that `imitation_loss` leaves alone."""
        return tf.zeros_like(output[:, 0])

    def from_encoded(self, rows: np.ndarray) -> np.ndarray:
        """As the agent holds them, from `[rows, size]` indices or values between -1 and 1."""
        return rows[:, 0] if self.actions.single else rows

    def from_env(self, action: Any) -> np.ndarray:
        """One of the env's actions, as the agent holds it."""
        return np.asarray(self.from_encoded(self.actions.encode(action)[None])[0])

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        """Offset, scale, clip and shape a batch of actions for `env.step`."""
        actions, dtype = self.actions, tf.as_dtype(self.actions.wire_dtype)
        if actions.discrete:
            action = tf.cast(action, dtype)
            if actions.starts.any():
                action += actions.starts
        elif dtype.is_floating:
            center, radius, low, high = (
                tf.constant(part, dtype)
                for part in (actions.center, actions.radius, actions.low, actions.high)
            )
            action = tf.clip_by_value(center + radius * tf.cast(action, dtype), low, high)
        else:
            action = _to_integers(actions, action)
        if action.shape[1:] == actions.shape:
            return action
        return tf.reshape(action, [-1, *actions.shape])


def split_action(actions: Actions, sent: tf.Tensor) -> dict[str, tf.Tensor]:
    """What `to_env` gave, as an export's outputs: `action`, or one for each of its parts."""
    if actions.nesting is None:
        return {"action": sent}
    named = {}
    for part in actions.nesting.parts:
        values = tf.reshape(sent[:, part.columns], [-1, *part.space.shape])
        rounds = sent.dtype.is_floating and part.space.dtype.kind != "f"
        named[part.name] = tf.cast(tf.round(values) if rounds else values, part.wire_dtype)
    return named


def action_features(actions: Actions, sent: tf.Tensor) -> tf.Tensor:
    """What `to_env` gave, as a network's input: one-hot choices, and levels from -1 to 1."""
    rows, features = tf.reshape(sent, [-1, actions.size]), []
    if choices := actions.choices:
        columns = tf.gather(rows, np.repeat(np.arange(choices.size), choices.counts), axis=1)
        ranges = map(np.arange, choices.starts, choices.starts + choices.counts)
        features.append(tf.equal(columns, tf.constant(np.concatenate(list(ranges)), rows.dtype)))
    if levels := actions.levels:
        values = tf.cast(rows[:, actions.size - levels.size :], tf.float32)
        features.append((values - levels.center) / np.where(levels.radius > 0, levels.radius, 1))
    return tf.concat([tf.cast(x, tf.float32) for x in features], axis=1)


def _to_integers(actions: Actions, action: tf.Tensor) -> tf.Tensor:
    """float32 cannot hold a large bound, so the offset and the last clip are made in integers."""
    space: Any = actions.space
    low, high = (
        np.array([min(int(x), tf.int64.max) for x in bound.ravel()], np.int64)
        for bound in (space.low, space.high)
    )
    offset = np.where(np.abs(actions.center) < 2**24, 0, low // 2 + high // 2)
    center = np.where(offset == 0, actions.center, (low % 2 + high % 2) / 2).astype(np.float32)
    scaled = center + actions.radius.astype(np.float32) * tf.cast(action, tf.float32)
    reach = np.minimum(np.abs(center) + actions.radius + 1, 0.999 * 2.0**63).astype(np.float32)
    step = tf.cast(tf.round(tf.clip_by_value(scaled, -reach, reach)), tf.int64)
    return offset + tf.minimum(tf.maximum(step, low - offset), high - offset)
