"""Agents that learn from their latest rollout and then drop it."""

from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite import networks, ops
from tfagents_lite.agent.gradient_agent import GradientAgent
from tfagents_lite.compute.placement import Jit
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.networks.builders import Chain, hidden_layers
from tfagents_lite.ops.keys import stream_key
from tfagents_lite.policies.kinds import CategoricalPolicy, GaussianPolicy
from tfagents_lite.policies.preprocessing import Tensors
from tfagents_lite.settings import (
    Activation,
    Converted,
    Fixed,
    Free,
    GradientSettings,
    Model,
    Scheduled,
)
from tfagents_lite.state import State, Stored, prefixed
from tfagents_lite.values import Count, Flag, Fraction, NonNegative, Positive


class RolloutBatch(NamedTuple):
    """Steps of the latest rollout. Observations are preprocessed, ready for the encoder.

    `log_prob` is that of `action` under the policy that chose it.
    """

    observation: Any
    action: tf.Tensor
    log_prob: tf.Tensor
    advantage: tf.Tensor
    value_target: tf.Tensor
    action_mask: tf.Tensor | None


class RolloutSettings(GradientSettings):
    num_envs: Converted[Count] = 8
    activation: Fixed[Activation] = "tanh"
    normalize_observations: Fixed[Flag] = True
    normalize_rewards: Converted[Flag] = True
    max_gradient_norm: Free[Positive | None] = 0.5
    gae_lambda: Free[Fraction] = 0.95
    entropy_weight: Free[Scheduled] = 0.0
    value_weight: Free[NonNegative] = 0.5
    normalize_advantages: Free[Flag] = False
    initial_stddev: Converted[Positive] = 1.0
    shared_trunk: Fixed[Flag] = False
    actor: Fixed[Model] = None
    critic: Fixed[Model] = None


def _map(function: Any, *batches: Any) -> Any:
    return tf.nest.map_structure(lambda *x: None if x[0] is None else function(*x), *batches)


class RolloutAgent(GradientAgent):
    Settings: ClassVar[type[RolloutSettings]] = RolloutSettings
    policy: CategoricalPolicy | GaussianPolicy

    def build(self) -> None:
        settings, actions = self.settings, self._task.actions
        self.encoder, example, features = self._encode_example()
        units = settings.hidden_units
        if settings.shared_trunk and units:
            trunk = keras.Sequential(hidden_layers(units, settings.activation, "none", True))
            self.encoder, units = self._once("trunk", lambda: Chain(self.encoder, trunk)), ()
            features = self.encoder(example, training=False)

        def head(name: str, size: int, gain: float) -> keras.Layer:
            def default() -> keras.Model:
                last = keras.initializers.Orthogonal(gain)
                return networks.mlp(
                    size, units, settings.activation, output_initializer=last, orthogonal=True
                )

            # A Gaussian's mean is not squashed, and spans a finite range from -1 to 1.
            spans = name == "actor" and not actions.discrete and actions.bounded.all()
            return self._network(name, default, features, [size], ["tanh"] * int(spans))

        self.actor, self.critic = head("actor", actions.network_size, 0.01), head("critic", 1, 1.0)
        kind = CategoricalPolicy if actions.discrete else GaussianPolicy
        self.policy = self._once(
            "policy", lambda: kind(self._preprocessor, self.encoder, self.actor)
        )
        if isinstance(self.policy, GaussianPolicy):
            self.policy.start_stddev_at(settings.initial_stddev)
        self.optimizer = self.make_optimizer([self.policy, self.critic])

    def settings_changed(self, names: frozenset[str]) -> None:
        if "initial_stddev" in names and isinstance(self.policy, GaussianPolicy):
            self.policy.start_stddev_at(self.settings.initial_stddev)

    def _prepare(self) -> None:
        super()._prepare()
        self._pending: list[Rollout] = []
        # The acting policy's log-probability of the first few, noted before that policy changed.
        self._acted = np.zeros(0, np.float32)
        self._placement.require_even_split("The batch size", self._schedule()[1])

    def _schedule(self) -> tuple[int, int]:
        """How many passes to make over a rollout, and the size of each batch."""
        return 1, self._rollout_steps

    def _enough(self, results: dict[str, tf.Tensor]) -> tf.Tensor:
        """Whether to skip the rest of this rollout's updates, given the last one's results."""
        return tf.constant(False)

    def _assess(self, observation: Any, mask: Any, training: bool) -> tuple[Any, tf.Tensor]:
        """The policy's distribution and the critic's value."""
        features = self.encoder(observation, training=training)
        distribution = self.policy.distribution(self.actor(features, training=training), mask)
        return distribution, tf.cast(self.critic(features, training=training), tf.float32)[:, 0]

    def _value(self, fields: Tensors) -> tf.Tensor:
        features = self.encoder(self._preprocessor.apply(fields), training=False)
        return tf.cast(self.critic(features, training=False), tf.float32)[:, 0]

    def _draw(self, steps: tf.Tensor, key: tf.Tensor) -> Any:
        return self.policy.noise(steps.shape[:2], key)

    def _explore(
        self, output: tf.Tensor, mask: Any, noise: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        return self.policy.draw(output, mask, draws), noise

    def _batch_of(self, rollout: Rollout) -> RolloutBatch:
        settings, shape = self.settings, rollout.reward.shape
        flat = _map(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), rollout)
        observation = self._preprocessor.apply(flat.observation)
        mask = self.policy.mask_of(flat.observation)
        distribution, value = self._assess(observation, mask, training=False)
        advantage = ops.gae(
            self._scale_reward(rollout.reward),
            tf.reshape(value, shape),
            tf.reshape(self._value(flat.next_observation), shape),
            rollout.terminated,
            tf.concat([rollout.first[1:], tf.ones((1, shape[1]))], axis=0),
            settings.gamma,
            settings.gae_lambda,
        )
        advantage = tf.reshape(advantage, [-1])
        log_prob = distribution.log_prob(flat.action)
        return RolloutBatch(observation, flat.action, log_prob, advantage, advantage + value, mask)

    def _learn_from(self, rollout: Rollout, acted: tf.Tensor | None = None) -> None:
        self._scale_reward.adapt(rollout.reward, rollout.first)
        batch = self._batch_of(rollout)
        if acted is not None:
            log_prob = tf.where(tf.math.is_nan(acted), batch.log_prob, acted)
            batch = batch._replace(log_prob=log_prob)
        passes, size = self._schedule()
        if (passes, size) == (1, self._rollout_steps):
            self._train_on(batch)
        else:
            self._train_in_passes(batch, passes, size)
        self._after_updates(batch)
        # Last, so that the updates saw the observations as the acting policy did.
        self._preprocessor.adapt(self._preprocessor.moments(rollout.observation))

    def _after_updates(self, batch: RolloutBatch) -> None:
        """Called when a rollout has been learnt from."""

    def _train_on(self, batch: RolloutBatch) -> dict[str, tf.Tensor]:
        if self.settings.normalize_advantages and batch.advantage.shape[0] > 1:
            mean, variance = tf.nn.moments(batch.advantage, [0])
            batch = batch._replace(advantage=(batch.advantage - mean) / (tf.sqrt(variance) + 1e-8))
        return self._step_once(batch)

    def _train_in_passes(self, batch: RolloutBatch, passes: int, size: int) -> None:
        total = self._rollout_steps
        count = passes * (total // size)
        if size < total:
            key = stream_key(self._seed, "shuffle", self._updates)
            order = tf.argsort(tf.random.stateless_uniform([passes, total], key), axis=1)
            order = tf.reshape(order[:, : total - total % size], [count, size])

        def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            part = batch if size == total else _map(lambda x: tf.gather(x, order[done]), batch)
            return done + 1, self._enough(self._train_on(part))

        start = (tf.constant(0), tf.constant(False))
        tf.while_loop(
            lambda done, enough: (done < count) & ~enough, body, start, parallel_iterations=1
        )

    def _take(self, step: Rollout) -> None:
        self._pending.append(step)
        self._steps.assign_add(1)

    def _before_policy_changes(self) -> None:
        def log_prob(inputs: Tensors) -> Tensors:
            output, mask = self.policy.network_output(inputs), self.policy.mask_of(inputs)
            return {"": self.policy.distribution(output, mask).log_prob(inputs["_action"])}

        if unnoted := self._pending[len(self._acted) :]:
            steps = _map(lambda *x: np.concatenate(x)[:, 0], *unnoted)
            inputs = {**steps.observation, "_action": steps.action}
            self._acted = np.append(self._acted, self._call("log_prob", log_prob, inputs)[""])

    def _update_on_request(self) -> None:
        length = self.settings.rollout_length
        while len(self._pending) >= length and self.settings.num_envs == 1:
            if len(self._pending) > length:
                self._before_policy_changes()
            rollout = _map(lambda *x: tf.constant(np.concatenate(x)), *self._pending[:length])
            acted = np.append(self._acted, np.full(length, np.nan, np.float32))[:length]
            self._program("learn_from", self._learn_from, Jit.LEARNING)(rollout, tf.constant(acted))
            self._pending, self._acted = self._pending[length:], self._acted[length:]

    def _state(self, replay: bool) -> State:
        columns = zip(*map(tf.nest.flatten, self._pending), strict=True)
        pending = {str(index): np.stack(column) for index, column in enumerate(columns)}
        acted = {"running/acted": self._acted} if len(self._acted) else {}
        return super()._state(replay) | prefixed("running/pending", pending) | acted

    def _restore(self, stored: Stored) -> None:
        super()._restore(stored)
        fields = self._task.zeros(1)
        shape = Rollout(fields, 0, 0, 0, fields, 0)
        rows = zip(*stored.under("running/pending").arrays().values(), strict=True)
        self._pending = [tf.nest.pack_sequence_as(shape, row) for row in rows]
        if "running/acted" in stored:
            self._acted = stored["running/acted"]
