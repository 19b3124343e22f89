"""The one object that acts: in training, in evaluation, on workers and in an export."""

from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.policies.preprocessing import Preprocessor, Tensors
from tfagents_lite.spaces.actions import Actions
from tfagents_lite.spaces.fields import MASK


def wire_dtype(actions: Actions) -> tf.DType:
    """The dtype of the `action` output: the space's own, widened to one that JSON carries."""
    if actions.dtype.kind != "f":
        return tf.int64
    return tf.float64 if actions.dtype == np.float64 else tf.float32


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


class Policy(keras.Model):
    """Everything between a batch of raw observations and the env's actions.

    Calling it gives the dict of an export's `details` signature.
    """

    stochastic: ClassVar[bool] = False

    def __init__(
        self,
        preprocessor: Preprocessor,
        encoder: keras.Layer,
        network: keras.Layer,
        network_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.preprocessor, self.encoder, self.network = preprocessor, encoder, network
        self.task = preprocessor.task
        self.actions = self.task.actions
        # While Keras loads a file, the networks cannot be called yet.
        self._network_size = network_size or self.network_output(self.task.zeros(1)).shape[1]
        self.add_own_weights(self._network_size)
        self.built = True

    def add_own_weights(self, network_size: int) -> None:
        """Create the weights that belong to neither the encoder nor the network."""

    def network_output(self, fields: Tensors) -> tf.Tensor:
        features = self.encoder(self.preprocessor.apply(fields), training=False)
        return tf.cast(self.network(features, training=False), tf.float32)

    def mask_of(self, fields: Tensors) -> tf.Tensor | None:
        """The legal actions, in the layout that the other methods take."""
        return tf.cast(fields[MASK], tf.bool) if MASK in fields else None

    def best(self, output: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """The deterministic action, as the agent holds actions."""
        raise NotImplementedError

    def noise(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        """The randomness of a stochastic policy, for rows of the leading `shape`."""
        raise NotImplementedError

    def draw(self, output: tf.Tensor, mask: tf.Tensor | None, noise: tf.Tensor) -> tf.Tensor:
        """The sample that `noise` stands for."""
        raise NotImplementedError

    def explain(self, output: tf.Tensor, mask: tf.Tensor | None) -> Tensors:
        """The outputs of `details` beside the action."""
        return {}

    def from_env(self, action: Any) -> np.ndarray:
        """One of the env's actions, as the agent holds it."""
        held = self.actions.encode(action)
        return held.reshape(()) if self.actions.single else held

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        """Offset, scale, clip and shape a batch of actions for `env.step`."""
        actions, dtype = self.actions, wire_dtype(self.actions)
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

    def act(self, fields: Tensors) -> tf.Tensor:
        return self.to_env(self.best(self.network_output(fields), self.mask_of(fields)))

    def details(self, fields: Tensors, output: tf.Tensor | None = None) -> Tensors:
        output = self.network_output(fields) if output is None else output
        mask = self.mask_of(fields)
        return {"action": self.to_env(self.best(output, mask)), **self.explain(output, mask)}

    def call(self, observation: Any, action_mask: Any = None) -> Tensors:
        fields = {f.name: tf.cast(f.find(observation), f.dtype) for f in self.task.inputs}
        if action_mask is not None:
            fields[MASK] = action_mask
        elif self.task.mask is not None and self.task.masked:
            fields[MASK] = self.task.mask.find(observation)
        return self.details(fields)

    def get_config(self) -> dict[str, Any]:
        parts = [self.preprocessor, self.encoder, self.network, self._network_size]
        return {"name": self.name, "parts": keras.saving.serialize_keras_object(parts)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Policy":
        return cls(*keras.saving.deserialize_keras_object(config["parts"]), name=config["name"])

    def build_from_config(self, config: Any) -> None:
        """The parts are built from their own configs."""
