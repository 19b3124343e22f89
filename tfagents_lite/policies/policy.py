"""The model that holds everything between a raw observation and the env's action."""

from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.errors import FormatError
from tfagents_lite.heads import Head
from tfagents_lite.heads.head import split_action
from tfagents_lite.networks.builders import serializable
from tfagents_lite.policies.preprocessing import Preprocessor, Tensors
from tfagents_lite.spaces.fields import MASK


@serializable
class Policy(keras.Model):
    """A preprocessor, an encoder, a network and a head. `Agent.make_policy` makes one.

    Calling it on raw observations gives the dict of an export's `details` signature. Its methods
    take `fields`: one batch per leaf of the observation, by the export's input names.
    """

    _implied_head: type[Head] | None = None

    def __init__(
        self,
        preprocessor: Preprocessor,
        encoder: keras.Layer,
        network: keras.Layer,
        head: Head,
        network_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.preprocessor, self.encoder, self.network = preprocessor, encoder, network
        self.head, self.task = head, preprocessor.task
        # While Keras loads a file, the networks cannot be called yet.
        self._network_size = network_size or self.output_of(self.task.zeros(1))[0].shape[1]
        head.build(self._add_head_weight, self._network_size)
        self.built = True

    def _add_head_weight(self, *arguments: Any, **options: Any) -> keras.Variable:
        self.head.weights.append(self.add_weight(*arguments, **options))
        return self.head.weights[-1]

    def output_of(
        self, fields: Tensors, state: Any = (), first: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, Any]:
        """The network's output, and the next `state`. `first` is 1 where an episode starts."""
        features = self.encoder(self.preprocessor.apply(fields), training=False)
        return tf.cast(self.network(features, training=False), tf.float32), state

    def mask_of(self, fields: Tensors) -> tf.Tensor | None:
        """The legal actions, as the head takes them."""
        return self.head.read_mask(fields[MASK]) if MASK in fields else None

    def distribution(self, output: tf.Tensor, mask: tf.Tensor | None = None) -> Any:
        """The TensorFlow Probability distribution that the network's output stands for."""
        return self.head.distribution(output, mask)

    def details(self, fields: Tensors, output: tf.Tensor | None = None) -> Tensors:
        """The best action for the env, and whatever else the head tells."""
        output = self.output_of(fields)[0] if output is None else output
        head, mask = self.head, self.mask_of(fields)
        return self.export_outputs(head.best(output, mask)) | head.details(output, mask)

    def export_outputs(self, action: tf.Tensor) -> Tensors:
        """What each signature of an export gives, for an action as the agent holds it."""
        return split_action(self.task.actions, self.head.to_env(action))

    def call(self, observation: Any, action_mask: Any = None) -> Tensors:
        fields = {f.name: tf.cast(f.find(observation), f.dtype) for f in self.task.inputs}
        if action_mask is not None:
            fields[MASK] = action_mask
        elif self.task.mask is not None and self.task.masked:
            fields[MASK] = self.task.mask.find(observation)
        return self.details(fields)

    def get_config(self) -> dict[str, Any]:
        parts = [self.preprocessor, self.encoder, self.network, self._network_size]
        return {
            "name": self.name,
            "parts": keras.saving.serialize_keras_object(parts),
            "head": keras.saving.get_registered_name(type(self.head)),
            "head_config": self.head.get_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Policy":
        preprocessor, *networks, size = keras.saving.deserialize_keras_object(config["parts"])
        kind = cls._implied_head or keras.saving.get_registered_object(config["head"])
        if not (isinstance(kind, type) and issubclass(kind, Head)):
            raise FormatError(
                f"This policy has the head {config['head']}. Register that class with "
                "keras.saving.register_keras_serializable, or pass it in custom_objects."
            )
        head = kind(preprocessor.task.actions.space, **config.get("head_config", {}))
        return cls(preprocessor, networks[0], networks[1], head, size, name=config["name"])

    def build_from_config(self, config: Any) -> None:
        """The parts are built from their own configs."""
