"""The only code that acts: in the loop, on workers, in `act`, in evaluation and for PGPE."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.exploration import Exploration
from tfagents_lite.networks import has_convolution
from tfagents_lite.policies.policy import Policy
from tfagents_lite.preprocessing import Tensors
from tfagents_lite.spaces.task import NEXT_STATE, STATE


class Actor:
    """A policy and an exploration, as tensor code.

    It takes a policy's `fields`, and gives its `results`. `noise` is the exploration's state.
    """

    def __init__(self, policy: Policy, exploration: Exploration) -> None:
        self.policy, self.exploration, self._head = policy, exploration, policy.head
        self._sizes = [x.shape[1] for x in tf.nest.flatten(self.initial_noise(1))]
        self.noise_size = sum(self._sizes)
        best = self._head.best(policy.output_of(policy.zeros(1))[0], None)
        self.action_spec = tf.TensorSpec(best.shape[1:], best.dtype)
        """One action, as the agent holds it."""

    def initial_noise(self, envs: int) -> Any:
        return self.exploration.initial_state(self._head, envs)

    def initial_memory(self, envs: int) -> Tensors:
        """The field that holds the policy's state, if it has one."""
        return {STATE: tf.zeros((envs, self.policy.memory.size))} if self.policy.memory else {}

    def carried(self, results: Tensors, reward: tf.Tensor, ended: tf.Tensor) -> Tensors:
        """That field for the next step, once the env has answered."""
        memory = self.policy.memory
        return {STATE: memory.carried(results[NEXT_STATE], reward, ended)} if memory else {}

    def draw(self, steps: tf.Tensor, key: tf.Tensor) -> Any:
        """The random numbers of a rollout, given each step's `[time, envs, 1]` count."""
        return self.exploration.draw(self._head, steps, key)

    def explore(
        self, fields: Tensors, noise: Any, first: tf.Tensor, draws: Any
    ) -> tuple[tf.Tensor, Tensors, Any]:
        """An action as the agent holds it, the results, and the next noise."""
        noise = tf.nest.map_structure(lambda x: x * (1.0 - first[:, None]), noise)
        output, core = self.policy.output_of(fields)
        mask = self.policy.mask_of(fields)
        action, noise = self.exploration.choose(self._head, output, mask, noise, draws)
        return action, self.policy.results(action, core), noise

    def explore_flat(
        self, fields: Tensors, noise: tf.Tensor, first: tf.Tensor, draws: Any
    ) -> Tensors:
        """`explore` as one dict, for callers that hold the noise as `[envs, noise_size]`."""
        parts = tf.split(noise, self._sizes, axis=1) if self._sizes else []
        nested = tf.nest.pack_sequence_as(self.initial_noise(1), parts)
        action, results, nested = self.explore(fields, nested, first, draws)
        noise = tf.concat(tf.nest.flatten(nested), axis=1) if parts else noise
        return results | {"held": action, "noise": noise}

    def best(self, fields: Tensors, weights: Sequence[tf.Tensor] | None = None) -> Tensors:
        """The results of the deterministic action.

        With `weights`, row `i` is acted on with row `i` of each as the trainable weights.
        """
        policy = self.policy
        output, core = (
            policy.output_of(fields) if weights is None else self._rowwise(fields, weights)
        )
        return policy.results(self._head.best(output, policy.mask_of(fields)), core)

    def sample(self, fields: Tensors, key: tf.Tensor) -> Tensors:
        """The results of a draw from a stochastic policy, with no other exploration."""
        (output, core), mask = self.policy.output_of(fields), self.policy.mask_of(fields)
        noise = self._head.noise([tf.shape(output)[0]], key)
        return self.policy.results(self._head.sample(output, mask, noise), core)

    def _rowwise(self, fields: Tensors, weights: Sequence[tf.Tensor]) -> Any:
        policy = self.policy

        def output(inputs: tuple[list[tf.Tensor], Tensors]) -> Any:
            values, row = inputs
            with keras.StatelessScope(list(zip(policy.trainable_weights, values, strict=True))):
                batch = policy.output_of({name: x[None] for name, x in row.items()})
            return tf.nest.map_structure(lambda x: x[0], batch)

        names = [field.name for field in policy.task.inputs] + [STATE] * bool(policy.memory)
        inputs = (list(weights), {name: fields[name] for name in names})
        # Eagerly, vectorizing would trace at every step. Some layers cannot take a kernel per row.
        if not (tf.executing_eagerly() or has_convolution([policy])):
            with contextlib.suppress(ValueError, TypeError, NotImplementedError):
                return tf.vectorized_map(output, inputs, fallback_to_while_loop=False)
        return tf.map_fn(
            output, inputs, fn_output_signature=(tf.float32, tf.float32 if policy.memory else ())
        )
