"""Heads: how a network's output becomes an action."""

import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import densities, ops
from tfagents_lite.networks import serializable
from tfagents_lite.spaces.actions import Actions, UnfitActionsError

__all__ = [
    "Categorical",
    "CategoricalGaussian",
    "Clipped",
    "Gaussian",
    "Greedy",
    "GreedyClipped",
    "Head",
    "QValues",
    "SquareCB",
    "Squashed",
    "SquashedGaussian",
    "action_features",
    "for_space",
]
# Finite, so that an illegal action's probability times its log is zero and not NaN.
_ILLEGAL_LOGIT = -1e30
_LOG_STDDEV_RANGE = (-20.0, 2.0)
# A clone of a deterministic teacher keeps this much, so that it can still explore.
_MIN_CLONED_STDDEV = 0.2
# An action with less than this share of the likeliest one's chance is taken for exploration.
_RARE = 0.08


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
    serves_probability: ClassVar[bool] = False
    """Whether that signature also gives the sampled action's `probability`."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        self.actions = Actions(action_space)
        self.size: int = self.actions.network_size
        """How many outputs it needs from the network."""
        self.harmless_activations: tuple[str, ...] = ()
        """Last activations that do not limit what the network can choose."""
        self.weights: list[keras.Variable] = []
        """The weights that `build` made."""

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

    def density(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        """An object with the `log_prob` and the `entropy` of `distribution`, for training."""
        return self.distribution(output, mask)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "distribution" in vars(cls) and "density" not in vars(cls):
            cls.density = Head.density  # type: ignore[method-assign]  # Its parent's would differ.

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        """The random numbers that `sample` takes, for rows of the leading `shape`."""
        raise NotImplementedError(f"{type(self).__name__} cannot sample.")

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        """The random action that `noise` stands for."""
        raise NotImplementedError(f"{type(self).__name__} cannot sample.")

    def without_rare(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor | None:
        """The mask to play an opponent with. It may leave out what is tried only to explore."""
        return mask

    def probability(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor
    ) -> tf.Tensor:
        """For each row, the chance that `sample` gives the discrete `action`."""
        return tf.exp(-self.imitation_loss(output, mask, action, tf.constant(1.0)))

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
            return -self.density(output, mask).log_prob(action)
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
        actions, dtype = self.actions, tf.as_dtype(self.actions.export_dtype)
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
        named[part.name] = tf.cast(tf.round(values) if rounds else values, part.export_dtype)
    return named


def action_features(actions: Actions, sent: tf.Tensor) -> tf.Tensor:
    """What `to_env` gave, as a network's input: one-hot choices, and floats from -1 to 1."""
    rows, features = tf.reshape(sent, [-1, actions.size]), []
    if choices := actions.discrete_part:
        columns = tf.gather(rows, np.repeat(np.arange(choices.size), choices.counts), axis=1)
        ranges = map(np.arange, choices.starts, choices.starts + choices.counts)
        features.append(tf.equal(columns, tf.constant(np.concatenate(list(ranges)), rows.dtype)))
    if levels := actions.continuous_part:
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


@serializable
class QValues(Head):
    """The legal action with the highest Q-value. Each combination of choices is one action."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        super().__init__(action_space)
        self.actions.require_joint()
        self.size = self.count = self.actions.joint_size

    def q_values(self, output: tf.Tensor) -> tf.Tensor:
        """`[batch, count]` values. Override it, and set `size`, to learn more than their means."""
        return output

    def greedy(self, values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """The legal action with the highest of `[batch, count]` values."""
        return tf.argmax(ops.mask_values(values, mask), axis=-1, output_type=tf.int32)

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return self.greedy(self.q_values(output), mask)

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        return {"q_values": ops.mask_values(self.q_values(output), mask)}

    def read_mask(self, flags: tf.Tensor) -> tf.Tensor:
        if self.actions.size == 1:
            return super().read_mask(flags)
        counts = self.actions.counts
        columns = self.actions.joint_table() + np.cumsum(counts) - counts
        return tf.reduce_min(tf.gather(tf.cast(flags, tf.float32), columns, axis=1), axis=-1) > 0

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        # The penalty of conservative Q-learning (Kumar et al., 2020).
        values = self.q_values(output) / unit
        legal = values if mask is None else tf.where(mask, values, -1e30)
        return tf.reduce_logsumexp(legal, axis=-1) - ops.select(values, action)

    def from_encoded(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.ravel_multi_index(tuple(rows.T), tuple(self.actions.counts)), np.int32)

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        if self.actions.size > 1:
            action = tf.gather(self.actions.joint_table().astype(np.int32), action)
        return super().to_env(action)


def _gumbel(shape: Any, key: tf.Tensor) -> tf.Tensor:
    """It can be drawn for a whole rollout at once, before the logits are known."""
    return -tf.math.log(-tf.math.log(tf.maximum(tf.random.stateless_uniform(shape, key), 1e-20)))


@serializable
class SquareCB(QValues):
    """Samples each action by the gap between its value and the best (Foster and Rakhlin, 2020).

    Of K legal actions, each but the best has the chance 1 / (K + greed * sqrt(seen) * gap).
    The share `epsilon` of all actions is uniform, so that none has a chance below epsilon / K.
    """

    stochastic = serves_probability = True

    def __init__(self, action_space: gymnasium.Space, greed: float, epsilon: float) -> None:
        super().__init__(action_space)
        self.greed, self.epsilon = greed, epsilon

    def get_config(self) -> dict[str, Any]:
        return {"greed": self.greed, "epsilon": self.epsilon}

    def build(self, add_weight: Callable[..., keras.Variable], network_size: int) -> None:
        self.seen = add_weight((), "zeros", trainable=False, aggregation="mean")
        """How many rewards the values were learnt from."""

    def probabilities(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """`[batch, count]` chances, which are 0 for illegal actions."""
        values = self.q_values(output)
        legal = tf.ones_like(values) if mask is None else tf.cast(mask, tf.float32)
        count = tf.reduce_sum(legal, axis=1, keepdims=True)
        best = tf.one_hot(self.greedy(values, mask), self.count)
        gap = tf.maximum(tf.reduce_sum(best * values, axis=1, keepdims=True) - values, 0.0)
        others = (legal - best) / (count + self.greed * tf.sqrt(self.seen.value) * gap)
        chances = others + best * (1 - tf.reduce_sum(others, axis=1, keepdims=True))
        return (1 - self.epsilon) * chances + self.epsilon * legal / count

    def probability(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor
    ) -> tf.Tensor:
        return ops.select(self.probabilities(output, mask), action)

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        return _gumbel([*shape, self.count], key)

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        return self.greedy(tf.math.log(self.probabilities(output, mask)) + noise, mask)

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        return super().details(output, mask) | {"probabilities": self.probabilities(output, mask)}


@serializable
class Greedy(Head):
    """The legal value with the highest logit, for each choice of a discrete action."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        super().__init__(action_space)
        self.actions.require_discrete()
        if not self.stochastic:
            # Only the outputs' order matters, or for a switch their sign.
            ordered = () if self.actions.binary else ("softmax", "sigmoid")
            self.harmless_activations = ("tanh", *ordered)

    def logits(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """`[batch, values]` for Discrete; otherwise `[batch, choices, values]`, padded."""
        counts = self.actions.counts
        if self.actions.binary:
            pairs = tf.stack([tf.zeros_like(output), output], axis=-1)
            output = tf.reshape(pairs, [-1, self.actions.mask_size])
        if mask is not None:
            output = tf.where(mask, output, _ILLEGAL_LOGIT)
        if self.actions.single:
            return output
        real = self._real_entries()
        places = np.where(real, (np.cumsum(counts) - counts)[:, None] + np.arange(counts.max()), 0)
        return tf.where(real, tf.gather(output, places, axis=1), _ILLEGAL_LOGIT)

    def _real_entries(self) -> np.ndarray:
        return np.arange(self.actions.counts.max()) < self.actions.counts[:, None]

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        table = tf.nn.log_softmax(self.logits(output, mask))
        chosen = tf.one_hot(tf.cast(action, tf.int32), table.shape[-1]) > 0
        return -tf.reduce_sum(tf.where(chosen, table, 0.0), axis=list(range(1, len(table.shape))))

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.argmax(self.logits(output, mask), axis=-1, output_type=tf.int32)


@serializable
class Categorical(Greedy):
    """An independent categorical distribution for each choice of a discrete action."""

    stochastic = True

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        tfd = distributions()
        choices = tfd.Categorical(logits=self.logits(tf.cast(output, tf.float32), mask))
        return choices if self.actions.single else tfd.Independent(choices, 1)

    def density(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        return densities.Choices(self.logits(tf.cast(output, tf.float32), mask))

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        return _gumbel([*shape, *self._real_entries().shape[self.actions.single :]], key)

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        return tf.argmax(self.logits(output, mask) + noise, axis=-1, output_type=tf.int32)

    def _as_rows(self, table: tf.Tensor) -> tf.Tensor:
        """A table like `logits`, laid out as a mask is."""
        if self.actions.single:
            return table
        real = self._real_entries()
        return tf.gather(tf.reshape(table, [-1, real.size]), np.flatnonzero(real), axis=1)

    def without_rare(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor | None:
        logits = self.logits(output, mask)
        return self._as_rows(logits >= tf.reduce_max(logits, -1, keepdims=True) + math.log(_RARE))

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        table = tf.nn.softmax(self.logits(output, mask))
        return {"probabilities": table[:, :, 1] if self.actions.binary else self._as_rows(table)}


@serializable
class Clipped(Head):
    """The network's output, clipped to the action space."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        super().__init__(action_space)
        self.actions.require_continuous()
        self.harmless_activations = ("tanh",) if self.actions.bounded.all() else ()

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return output

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        return tf.reduce_mean(tf.square(self.best(output) - action), axis=-1)

    def _shaped(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *self.actions.shape])

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        return {"mean": self._shaped(output)}


@serializable
class Squashed(Clipped):
    """The network's output, squashed into the action space by tanh."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        Actions(action_space).require_bounded()
        super().__init__(action_space)
        self.harmless_activations = ()

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.tanh(tf.cast(output, tf.float32))


@serializable
class Gaussian(Clipped):
    """A diagonal Gaussian whose samples are clipped on their way to the env.

    A network of twice the action's size gives the means and then the log standard
    deviations. Otherwise the deviations are weights that ignore the observation.
    """

    stochastic = True

    def build(self, add_weight: Callable[..., keras.Variable], network_size: int) -> None:
        shared = network_size == self.actions.size
        self.log_stddev = add_weight((network_size,), "zeros") if shared else None

    def _parameters(self, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        output = tf.cast(output, tf.float32)
        if self.log_stddev is None:
            output, log_stddev = tf.split(output, 2, axis=-1)
            return output, tf.exp(tf.clip_by_value(log_stddev, *_LOG_STDDEV_RANGE))
        return output, tf.exp(self.log_stddev.value)

    def start_stddev_at(self, stddev: float) -> None:
        """Set the deviations, if they are weights."""
        if self.log_stddev is not None:
            self.log_stddev.assign(tf.fill(self.log_stddev.shape, math.log(stddev)))

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        tfd = distributions()
        return tfd.Independent(tfd.Normal(*self._parameters(output)), 1)

    def density(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        return densities.Normal(*self._parameters(output))

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return self._parameters(output)[0]

    def spread_loss(self, output: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        error = tf.stop_gradient(tf.square(self.best(output) - action)) + _MIN_CLONED_STDDEV**2
        stddev = self._parameters(output)[1]
        # Least where the variance is the mean error, and gentle enough not to swamp the means.
        return 0.01 * tf.reduce_mean(tf.math.log(stddev) + error / (2 * tf.square(stddev)), axis=-1)

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_normal([*shape, self.actions.size], key)

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        mean, stddev = self._parameters(output)
        return mean + stddev * noise

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        mean, stddev = self._parameters(output)
        return {"mean": self._shaped(mean), "stddev": self._shaped(stddev + tf.zeros_like(mean))}


@serializable
class SquashedGaussian(Gaussian):
    """A diagonal Gaussian passed through tanh."""

    def __init__(self, action_space: gymnasium.Space) -> None:
        Actions(action_space).require_bounded()
        super().__init__(action_space)
        self.harmless_activations = ()

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.tanh(super().best(output, mask))

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        return tf.tanh(super().sample(output, mask, noise))

    def sample_with_log_prob(
        self, output: tf.Tensor, key: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """A differentiable sample in [-1, 1], and its log-density."""
        # The density comes from the value before the tanh, which a saturated action has lost.
        raw = super().sample(output, None, ops.normal_like(output[:, : self.actions.size], key))
        # log(1 - tanh**2). TFP's Tanh bijector would keep the whole graph in a global cache.
        stretch = tf.reduce_sum(2.0 * (math.log(2.0) - raw - tf.nn.softplus(-2.0 * raw)), axis=-1)
        return tf.tanh(raw), self.density(output).log_prob(raw) - stretch


@serializable
class GreedyClipped(Head):
    """`Greedy` for the discrete parts of a Dict or Tuple action, and `Clipped` for its Boxes.

    The agent holds such an action as floats: first the indices, then the continuous values.
    """

    kinds: ClassVar[tuple[type[Head], type[Head]]] = (Greedy, Clipped)

    def __init__(self, action_space: gymnasium.Space) -> None:
        super().__init__(action_space)
        if self.actions.halves is None:
            raise UnfitActionsError(f"needs discrete and continuous parts, not {action_space}.")
        self.choices, self.levels = (
            kind(half.space) for kind, half in zip(self.kinds, self.actions.halves, strict=True)
        )
        self.size = self.choices.size + self.levels.size

    def build(self, add_weight: Callable[..., keras.Variable], network_size: int) -> None:
        self.levels.build(add_weight, network_size - self.choices.size)

    def _halves(self, output: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.split(output, [self.choices.size, -1], axis=1))

    def _joined(self, choices: tf.Tensor, levels: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.cast(choices, levels.dtype), levels], axis=1)

    def best(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        logits, means = self._halves(output)
        return self._joined(self.choices.best(logits, mask), self.levels.best(means))

    def details(self, output: tf.Tensor, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        logits, means = self._halves(output)
        return self.choices.details(logits, mask) | self.levels.details(means, None)

    def imitation_loss(
        self, output: tf.Tensor, mask: tf.Tensor | None, action: tf.Tensor, unit: tf.Tensor
    ) -> tf.Tensor:
        (logits, means), count = self._halves(output), self.choices.actions.size
        choices = self.choices.imitation_loss(logits, mask, action[:, :count], unit)
        return choices + self.levels.imitation_loss(means, None, action[:, count:], unit)

    def spread_loss(self, output: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        levels = action[:, self.choices.actions.size :]
        return self.levels.spread_loss(self._halves(output)[1], levels)

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        choices, levels = tf.split(action, [self.choices.actions.size, -1], axis=1)
        return self._joined(self.choices.to_env(choices), self.levels.to_env(levels))


@serializable
class CategoricalGaussian(GreedyClipped):
    """The joint distribution of `Categorical` discrete parts and `Gaussian` Boxes."""

    stochastic = True
    kinds = (Categorical, Gaussian)
    levels: Gaussian

    def start_stddev_at(self, stddev: float) -> None:
        """As `Gaussian.start_stddev_at`."""
        self.levels.start_stddev_at(stddev)

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        logits, means = self._halves(output)
        parts = [self.choices.distribution(logits, mask), self.levels.distribution(means)]
        return distributions().Blockwise(parts, dtype_override=tf.float32)

    def noise(self, shape: Any, key: tf.Tensor) -> Any:
        return self.choices.noise(shape, key), self.levels.noise(shape, ops.fold_key(key, "levels"))

    def sample(self, output: tf.Tensor, mask: tf.Tensor | None, noise: Any) -> tf.Tensor:
        logits, means = self._halves(output)
        choices = self.choices.sample(logits, mask, noise[0])
        return self._joined(choices, self.levels.sample(means, None, noise[1]))


def for_space(action_space: gymnasium.Space, stochastic: bool) -> Head:
    """The head that fits any action space, with a distribution or without."""
    actions = Actions(action_space)
    both = CategoricalGaussian if stochastic else GreedyClipped
    return (both if actions.halves else both.kinds[not actions.discrete])(action_space)
