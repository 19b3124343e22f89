"""The only code that acts: in the loop, on workers, in `act`, in evaluation and for PGPE."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.exploration import Exploration
from tfagents_lite.networks.models import has_convolution
from tfagents_lite.policies.policy import Policy
from tfagents_lite.policies.preprocessing import Tensors


class Actor:
    """A policy and an exploration, as tensor code.

    Its state is a nest of `[envs, size]` tensors: the exploration's, then the policy's.
    """

    def __init__(self, policy: Policy, exploration: Exploration) -> None:
        self.policy, self.exploration, self._head = policy, exploration, policy.head
        self._sizes = [x.shape[1] for x in tf.nest.flatten(self.initial_state(1))]
        self.state_size = sum(self._sizes)
        best = self._head.best(policy.output_of(policy.task.zeros(1))[0], None)
        self.action_spec = tf.TensorSpec(best.shape[1:], best.dtype)
        """One action, as the agent holds it."""

    def initial_state(self, envs: int) -> Any:
        return self.exploration.initial_state(self._head, envs), ()

    def draw(self, steps: tf.Tensor, key: tf.Tensor) -> Any:
        """The random numbers of a rollout, given each step's `[time, envs, 1]` count."""
        return self.exploration.draw(self._head, steps, key)

    def explore(
        self, fields: Tensors, state: Any, first: tf.Tensor, draws: Any
    ) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """An action as the agent holds it, the same for the env, and the next state."""
        noise, memory = tf.nest.map_structure(lambda x: x * (1.0 - first[:, None]), state)
        output, memory = self.policy.output_of(fields, memory, first)
        mask = self.policy.mask_of(fields)
        action, noise = self.exploration.choose(self._head, output, mask, noise, draws)
        return action, self._head.to_env(action), (noise, memory)

    def explore_flat(
        self, fields: Tensors, state: tf.Tensor, first: tf.Tensor, draws: Any
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """`explore`, for callers that hold the state as one `[envs, state_size]` array."""
        parts = tf.split(state, self._sizes, axis=1) if self._sizes else []
        nested = tf.nest.pack_sequence_as(self.initial_state(1), parts)
        action, sent, nested = self.explore(fields, nested, first, draws)
        return action, sent, tf.concat(tf.nest.flatten(nested), axis=1) if parts else state

    def best(self, fields: Tensors, weights: Sequence[tf.Tensor] | None = None) -> tf.Tensor:
        """The deterministic action, for the env.

        With `weights`, row `i` is acted on with row `i` of each as the trainable weights.
        """
        policy = self.policy
        output = policy.output_of(fields)[0] if weights is None else self._rowwise(fields, weights)
        return self._head.to_env(self._head.best(output, policy.mask_of(fields)))

    def sample(self, fields: Tensors, key: tf.Tensor) -> tf.Tensor:
        """A draw from a stochastic policy, for the env, with no other exploration."""
        output, mask = self.policy.output_of(fields)[0], self.policy.mask_of(fields)
        noise = self._head.noise([tf.shape(output)[0]], key)
        return self._head.to_env(self._head.sample(output, mask, noise))

    def _rowwise(self, fields: Tensors, weights: Sequence[tf.Tensor]) -> tf.Tensor:
        policy = self.policy

        def output(inputs: tuple[list[tf.Tensor], Tensors]) -> tf.Tensor:
            values, row = inputs
            with keras.StatelessScope(list(zip(policy.trainable_weights, values, strict=True))):
                return policy.output_of({name: x[None] for name, x in row.items()})[0][0]

        inputs = (list(weights), {field.name: fields[field.name] for field in policy.task.inputs})
        # Eagerly, vectorizing would trace at every step. Some layers cannot take a kernel per row.
        if not (tf.executing_eagerly() or has_convolution([policy])):
            with contextlib.suppress(ValueError, TypeError, NotImplementedError):
                return tf.vectorized_map(output, inputs, fallback_to_while_loop=False)
        return tf.map_fn(output, inputs, fn_output_signature=tf.float32)
