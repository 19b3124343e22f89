"""Turning raw observations into what an encoder takes, with running statistics.

Every limit on the statistics is relative, so scaling an input by a power of two changes no bit.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.checkpoints import upgrade
from tfagents_lite.errors import SpaceError
from tfagents_lite.networks import Encoder, board_encoder, cnn, serializable
from tfagents_lite.ops import Tensors
from tfagents_lite.spaces.fields import AgentField, Field
from tfagents_lite.spaces.rows import Rows
from tfagents_lite.spaces.schema import Categories, Numbers
from tfagents_lite.spaces.task import STATE, Task

# How many deviations from its mean a standardised number may be.
CLIP = 10.0
# A spread of fewer float steps than this is rounding, not a signal.
_ROUNDING_STEPS = 2.0
# The largest return so far is scaled to at most this many deviations (Lee et al., 2025).
_LARGEST_RETURN = 5.0
# An export takes float64 where float32 has fewer steps than this in an element's deviation.
_MIN_STEPS = 1000
# In a PettingZoo env, an image with no longer side than this is a board.
_LARGEST_BOARD = 9
# What Python's `strip` removes. TensorFlow's knows only ASCII.
_SPACES = r"[\pZ\t-\r\x1c-\x1f\x{85}]+"


def encode_column(column: Numbers | Categories, values: tf.Tensor) -> tf.Tensor:
    """The column's own `encode`, as tensor code. It needs no lookup table to be set up."""
    text = isinstance(column, Categories)
    if values.shape.rank != 1 or text != (values.dtype == tf.string):
        raise SpaceError(
            f"The column {column.name!r} needs one raw {'string' if text else 'number'} for each "
            f"row, not {values.dtype.name} of shape {values.shape}."
        )
    if isinstance(column, Categories):
        keys = tf.strings.regex_replace(values, f"^{_SPACES}|{_SPACES}$", "")
        codes = {"": 0} | column.codes
        found = tf.equal(tf.strings.lower(keys, "utf-8")[:, None], list(codes))
        return tf.reduce_max(tf.cast(found, tf.int32) * list(codes.values()), axis=1)
    values = values if values.dtype == tf.float32 else tf.cast(values, tf.float64)
    blank = tf.math.is_nan(values)
    filled = tf.where(blank, tf.constant(column.fill, values.dtype), values)
    return tf.stack([filled, tf.cast(blank, values.dtype)][: 1 + column.flagged], axis=1)


def agent_index(field: AgentField, names: tf.Tensor) -> tf.Tensor:
    """The place of each of a batch of names. It fails on one that is unknown."""
    found = tf.equal(tf.convert_to_tensor(names)[:, None], field.names)
    message = f"{field.name} is not one of {', '.join(field.names):.200}"
    with tf.control_dependencies(
        [tf.debugging.Assert(tf.reduce_all(tf.reduce_any(found, 1)), [message])]
    ):
        return tf.argmax(tf.cast(found, tf.int32), axis=1)


def labelled(rows: Rows | None, outputs: Tensors) -> Tensors:
    """`Rows.labelled`, as tensor code. Without a schema, the outputs stay as they are."""
    outputs = dict(outputs)
    for x in rows.outputs if rows else ():
        values = tf.reshape(outputs.pop(x.coded), [-1])
        outputs[x.name] = values if x.labels is None else tf.gather(x.labels, values)
    return outputs


def moments(values: tf.Tensor, weight: tf.Tensor | None = None) -> tf.Tensor:
    """The count, sum and sum of squares of `[rows, ..., size]` values. Such triples add up."""
    values = tf.cast(values, tf.float64)
    powers = tf.stack([tf.ones_like(values), values, tf.square(values)])
    if weight is not None:
        counts = tf.reshape(weight > 0, [1, -1] + [1] * (len(values.shape) - 1))
        powers = tf.where(counts, powers, tf.zeros((), tf.float64))
    return tf.reduce_sum(powers, axis=list(range(1, len(values.shape))))


def mean_and_variance(totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """From summed `moments`."""
    count = tf.maximum(totals[0], 1.0)
    mean = totals[1] / count
    return mean, tf.maximum(totals[2] / count - tf.square(mean), 0.0)


def floored_mean_and_scale(totals: tf.Tensor) -> tf.Tensor:
    """The mean and the inverse deviation without `unit_free`: the variance has a fixed floor."""
    mean, variance = mean_and_variance(totals)
    scale = tf.where(totals[0] > 1, tf.math.rsqrt(variance + 1e-8), tf.ones_like(mean))
    return tf.cast(tf.stack([mean, scale]), tf.float32)


def _statistic(layer: keras.Layer, shape: tuple[int, ...], dtype: str, start: str = "zeros") -> Any:
    return layer.add_weight(shape, start, dtype, trainable=False, autocast=False)


class Standardizer(keras.Layer):
    """The mean and inverse deviation of some columns. One that has never varied has a scale of 0.

    Moments are taken about an early value of each column, since the squares of a timestamp would
    swallow its variance. `wide` says which columns come as float64.
    """

    def __init__(self, wide: np.ndarray) -> None:
        super().__init__(dtype="float32")
        self._rounding = _ROUNDING_STEPS * np.where(wide, 2.0**-52, 2.0**-23)
        # The three moments, the origin that they are taken about, and the mean.
        self.totals = _statistic(self, (5, len(wide)), "float64")
        self.rounded = _statistic(self, (2, len(wide)), "float32")
        self.built = True

    def mean_and_scale(self, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean is of `dtype`, so a graph of float32 inputs holds no float64."""
        mean, scale = tf.unstack(tf.convert_to_tensor(self.rounded))
        return (self.totals.value[4] if dtype == tf.float64 else mean), scale

    def origin(self, sample: tf.Tensor | None = None) -> tf.Tensor:
        """What to take moments about. The first `sample` of each column decides it."""
        totals = self.totals.value
        return totals[3] if sample is None else tf.where(totals[0] > 0, totals[3], sample)

    def add(self, seen: tf.Tensor, origin: tf.Tensor) -> None:
        """Take in `moments` about `origin`."""
        totals = self.totals.value[:3] + seen
        offset, variance = mean_and_variance(totals)
        mean, deviation = origin + offset, tf.sqrt(variance)
        varied = deviation > self._rounding * tf.abs(mean)
        scale = tf.where(varied, tf.minimum(1.0 / deviation, tf.float32.max), tf.zeros_like(mean))
        self.totals.assign(tf.concat([totals, [origin, mean]], axis=0))
        self.rounded.assign(tf.cast(tf.stack([mean, scale]), tf.float32))

    def add_summed(self, seen: tf.Tensor) -> None:
        """Take in `moments` about `origin()`, which were summed without a sample to choose it.

        A first sum that has lost a column's variance only moves that column's origin.
        """
        origin, (mean, variance) = self.origin(), mean_and_variance(seen)
        lost = (self.totals.value[0] < 1) & (origin == 0) & (variance < 1e-9 * tf.square(mean))
        self.add(tf.where(lost, tf.zeros_like(seen), seen), tf.where(lost, mean, origin))


class StateScaler(Standardizer):
    """Standardises the rows of a PettingZoo env's `state()`, for a central critic."""

    def __init__(self, size: int) -> None:
        super().__init__(np.zeros(size, bool))

    def adapt(self, states: tf.Tensor) -> None:
        """Add states with any leading axes to the statistics."""
        rows = tf.cast(tf.reshape(states, [-1, states.shape[-1]]), tf.float64)
        origin = self.origin(rows[0])
        self.add(moments(rows - origin), origin)

    def apply(self, states: tf.Tensor) -> tf.Tensor:
        """A batch of states, as a critic takes them."""
        mean, scale = self.mean_and_scale(tf.float32)
        return tf.clip_by_value((states - mean) * scale, -CLIP, CLIP)


class RewardUnit(keras.Layer):
    """What a critic's 1 is worth in the env's rewards. It is 1 until a reward has been paid."""

    def __init__(self) -> None:
        super().__init__(dtype="float32")
        # The moments of the running discounted return, and its largest size.
        self.totals = _statistic(self, (4,), "float64")
        self.unit = _statistic(self, (), "float32", "ones")
        self.built = True

    def add(self, returns: tf.Tensor, spread: float, counted: bool = True) -> None:
        """Take in returns, and choose the unit in which their deviation is at most `spread`.

        Those that are not `counted` only say how large a return can be.
        """
        returns, totals = tf.cast(tf.reshape(returns, [-1, 1]), tf.float64), self.totals.value
        seen = totals[:3] + moments(returns)[:, 0] if counted else totals[:3]
        largest = tf.maximum(totals[3], tf.reduce_max(tf.abs(returns)))
        size = tf.maximum(tf.sqrt(mean_and_variance(seen)[1]), largest / _LARGEST_RETURN)
        unit = tf.cast(size / spread, tf.float32)
        self.totals.assign(tf.concat([seen, [largest]], axis=0))
        self.unit.assign(tf.where(unit > 0, unit, 1.0))

    def reset(self) -> None:
        self.totals.assign(np.zeros(4))
        self.unit.assign(1.0)


def _is_measured_image(field: Field) -> bool:
    """Bytes and flags have no unit, unlike an image of depths or temperatures."""
    return bool(field.image_axes) and np.dtype(field.space.dtype).itemsize > 1


def _channels(field: Field) -> int:
    assert field.image_axes is not None
    return field.size // math.prod(field.shape[axis] for axis in field.image_axes)


def _one_hot(field: Field, values: tf.Tensor) -> tf.Tensor:
    assert field.categories is not None
    starts, counts = (np.broadcast_to(part, field.shape).ravel() for part in field.categories)
    columns = tf.reshape(values, [-1, field.size])
    if field.size > 1:
        columns = tf.gather(columns, np.repeat(np.arange(field.size), counts), axis=1)
    wanted = np.concatenate([np.arange(s, s + n) for s, n in zip(starts, counts, strict=True)])
    return tf.cast(tf.equal(columns, wanted.astype(np.float32)), tf.float32)


def _channels_last(field: Field, values: tf.Tensor) -> tf.Tensor:
    """Everything but height and width becomes a channel, stacked frames too."""
    axes, values = field.image_axes, tf.reshape(values, [-1, *field.shape])
    assert axes is not None
    others = [axis for axis in range(len(field.shape)) if axis not in axes]
    order = [0, *(axis + 1 for axis in (*axes, *others))]
    if order != sorted(order):
        values = tf.transpose(values, order)
    return tf.reshape(values, [-1, field.shape[axes[0]], field.shape[axes[1]], _channels(field)])


@serializable
class Preprocessor(keras.Layer):
    """One-hot categories, channels-last images in [0, 1], and standardised Boxes.

    A Box has statistics for each element, and a board or an image of floats for each channel. So
    has the last reward, if the policy `takes_reward`. The other arguments are the settings.
    """

    def __init__(
        self,
        task: Task,
        normalize: bool,
        unit_free: bool,
        takes_reward: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.task, self.normalize, self.unit_free = task, normalize, unit_free
        self.takes_reward = takes_reward and normalize and unit_free
        wide = [f.dtype == np.float64 for f in self._boxes() for _ in range(f.size)]
        wide += [False] * (sum(map(_channels, self._images())) + self.takes_reward)
        self.width = len(wide)
        """How many columns have statistics: the Boxes', the images', and then the reward."""
        self.reward_unit = RewardUnit() if unit_free else None
        self.standardizer: Standardizer | None = None
        if self.width and unit_free:
            self.standardizer = Standardizer(np.array(wide))
        elif self.width:
            shape = (3, self.width)
            self.totals = self.add_weight(
                shape, "zeros", "float64", trainable=False, autocast=False
            )
            self.statistics = self.add_weight((2, self.width), "zeros", trainable=False)
            self.statistics.assign(floored_mean_and_scale(self.totals.value))
        self.built = True

    def _boxes(self) -> list[Field]:
        return [field for field in self.task.inputs if field.plain and self.normalize]

    def _images(self) -> list[Field]:
        # A board is mostly empty, and its patterns are learnt sooner once it is centred.
        measured = [x for x in self.task.inputs if _is_measured_image(x) or self._is_board(x)]
        return measured if self.normalize and self.unit_free else []

    def _is_board(self, field: Field) -> bool:
        sides = [field.shape[axis] for axis in field.image_axes or ()]
        return bool(self.task.group and sides) and max(sides) <= _LARGEST_BOARD

    def _groups(self, fields: Tensors) -> list[tf.Tensor]:
        """The Boxes side by side, since many small fields are slow to compile; then each image."""
        groups = [_channels_last(f, tf.cast(fields[f.name], tf.float32)) for f in self._images()]
        boxes = self._boxes()
        if boxes:
            wide = any(f.dtype == fields[f.name].dtype == np.float64 for f in boxes)
            dtype = tf.float64 if wide else tf.float32
            columns = [tf.reshape(tf.cast(fields[f.name], dtype), [-1, f.size]) for f in boxes]
            groups.insert(0, tf.concat(columns, axis=1))
        return groups

    def _measured(self, fields: Tensors) -> list[tf.Tensor]:
        groups = self._groups(fields)
        if self.takes_reward:
            groups.append(tf.reshape(fields[STATE][..., -1], [-1, 1]))
        return [tf.cast(x, tf.float64) for x in groups]

    def _moments(self, groups: list[tf.Tensor], origin: Any, weight: Any = None) -> tf.Tensor:
        if origin is not None:
            origins = tf.split(origin, [x.shape[-1] for x in groups])
            groups = [x - origin for x, origin in zip(groups, origins, strict=True)]
        return tf.concat([moments(x, weight) for x in groups], axis=1)

    def moments(self, fields: Tensors, weight: tf.Tensor) -> tf.Tensor:
        """The moments of the rows that have a `weight`. They add up, for `add_moments`."""
        if not self.width:
            return tf.zeros((3, 0), tf.float64)
        origin = None if self.standardizer is None else self.standardizer.origin()
        return self._moments(self._measured(fields), origin, weight)

    def add_moments(self, seen: tf.Tensor) -> None:
        if self.standardizer is not None:
            self.standardizer.add_summed(seen)
        elif self.width:
            totals = self.totals.value + seen
            self.totals.assign(totals)
            self.statistics.assign(floored_mean_and_scale(totals))

    def adapt(self, fields: Tensors) -> None:
        """Add observations with any leading axes to the statistics."""
        if self.standardizer is not None:
            groups = self._measured(fields)
            sample = tf.concat([tf.reshape(x, [-1, x.shape[-1]])[0] for x in groups], axis=0)
            origin = self.standardizer.origin(sample)
            self.standardizer.add(self._moments(groups, origin), origin)
        elif self.width:
            self.add_moments(self._moments(self._measured(fields), None))

    def _standardize(self, values: tf.Tensor, start: int) -> tf.Tensor:
        """`values` has some of the columns on its last axis. It is centred before it is rounded."""
        if self.standardizer is None:
            statistics = tf.unstack(tf.convert_to_tensor(self.statistics))
        else:
            statistics = self.standardizer.mean_and_scale(values.dtype)
        if values.shape[-1] < self.width:
            statistics = [x[start : start + values.shape[-1]] for x in statistics]
        return tf.cast(values - statistics[0], tf.float32) * statistics[1]

    def _standardized(self, fields: Tensors) -> Tensors:
        groups, start, boxes, found = [], 0, self._boxes(), {}
        for values in self._groups(fields):
            groups.append(self._standardize(values, start))
            start += values.shape[-1]
        if boxes:
            # Images are not clipped, since a small object is many deviations from its background.
            values = tf.clip_by_value(groups.pop(0), -CLIP, CLIP)
            parts = tf.split(values, [f.size for f in boxes], axis=1) if boxes[1:] else [values]
            for field, x in zip(boxes, parts, strict=True):
                found[field.name] = x if len(field.shape) < 2 else tf.reshape(x, [-1, *field.shape])
        return found | {field.name: x for field, x in zip(self._images(), groups, strict=True)}

    def apply_to_state(self, state: tf.Tensor) -> tf.Tensor:
        """A memory's state with its last reward standardised. Callers and replay hold it raw."""
        if not self.takes_reward:
            return state
        reward = self._standardize(state[:, -1:], self.width - 1)
        return tf.concat([state[:, :-1], reward], axis=1)

    def needing_float64(self) -> list[str]:
        """The fields in which rounding to float32 would blur what has been seen to vary."""
        if self.standardizer is None:
            return []
        mean, scale = self.standardizer.rounded.numpy()
        blurred = np.spacing(np.abs(mean)) * scale * _MIN_STEPS > 1
        boxes = self._boxes()
        parts = np.split(blurred, np.cumsum([field.size for field in boxes], dtype=int))
        pairs = zip(boxes, parts, strict=False)
        return [field.name for field, part in pairs if field.dtype == np.float64 and part.any()]

    def apply(self, fields: Tensors) -> Any:
        """float32 tensors, nested as the observation space is.

        A policy of several agents gets a pair: those, and a one-hot row for the agent.
        """
        observation, agent = self.apply_to_observation(fields), self.task.agent
        return (observation, _one_hot(agent, fields[agent.name])) if agent else observation

    def apply_to_observation(self, fields: Tensors) -> Any:
        standardized = self._standardized(fields)

        def prepare(field: Field) -> tf.Tensor:
            if field.name in standardized:
                return standardized[field.name]
            values = fields[field.name]
            if field.categories and not field.binary:
                return _one_hot(field, values)
            if field.image_axes:
                values = _channels_last(field, values)
            values = tf.cast(values, tf.float32)
            if field.pixels:
                values /= 255.0
            return values if field.shape else values[:, None]

        return self.task.nest(prepare)

    def default_encoder(
        self, center_binary: bool = False, input_scale: float | None = 1.0
    ) -> Encoder:
        """A CNN for each image. The arguments are the settings of those names."""
        if input_scale is None:
            # At full size, many standardised numbers drown out the action in a critic.
            count = sum(field.size for field in self._boxes())
            input_scale = float(np.clip((25 / max(count, 1)) ** 2, 0.1, 1.0))

        def branch(field: Field, part: tf.Tensor) -> keras.Layer | None:
            if self._is_board(field):
                return board_encoder(part.shape[1:])
            if field.image_axes:
                return cnn(part.shape[1:])
            if field.plain and input_scale != 1:
                return keras.layers.Rescaling(input_scale)
            return keras.layers.Rescaling(2.0, -1.0) if center_binary and field.binary else None

        shapes = tf.nest.flatten(self.apply_to_observation(self.task.zeros(1)))
        return Encoder(list(map(branch, self.task.inputs, shapes)))

    def get_config(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("normalize", "unit_free", "takes_reward")}
        return {"name": self.name, "task": self.task.describe(), **options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Preprocessor":
        options = upgrade.preprocessor_config(config)
        return cls(Task.rebuild(options.pop("task")), **options)
