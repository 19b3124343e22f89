"""Deep Q-learning (Mnih et al., 2013 and 2015), with double and dueling variants."""

from typing import Annotated, Any, ClassVar, Literal, Self

import keras
import pydantic
import tensorflow as tf

from tfagents_lite import networks, ops
from tfagents_lite.agent.replay_agent import ReplayAgent, ReplayBatch, ReplaySettings
from tfagents_lite.networks.builders import Dueling
from tfagents_lite.ops.targets import select
from tfagents_lite.policies.kinds import QPolicy
from tfagents_lite.policies.preprocessing import Tensors
from tfagents_lite.schedules import Linear, value_at
from tfagents_lite.settings import Converted, Fixed, Free, Model, ScheduledFraction
from tfagents_lite.values import Count, Flag, Fraction, Positive, Sizes, Word


class DQN(ReplayAgent):
    """Learns the value of each discrete action from replay, and explores epsilon-greedily."""

    class Settings(ReplaySettings):
        default_follows: ClassVar = {"target_update_steps": "tau"}

        hidden_units: Fixed[Sizes] = (128, 128)
        rollout_length: Free[Count] = 2
        max_gradient_norm: Free[Positive | None] = 10.0
        normalize_observations: Fixed[Flag] = True
        tau: Free[Fraction] = 1.0
        double: Free[Flag] = True
        dueling: Fixed[Flag] = False
        loss: Free[Annotated[Literal["huber", "squared"], Word]] = "squared"
        epsilon: Free[ScheduledFraction] = Linear(1.0, 0.02, 10_000)
        q_network: Fixed[Model] = None
        target_network: Converted[Flag] = True
        target_update_steps: Free[Count] = 250

        @pydantic.model_validator(mode="after")
        def _agree(self) -> Self:
            if self.dueling and self.q_network is not None:
                raise ValueError("dueling shapes the default q_network, so it cannot go with yours")
            if self.tau < 1 and "target_update_steps" not in self.model_fields_set:
                # A small tau alone asks for a moving average, not for a rare small step.
                vars(self)["target_update_steps"] = 1
            return self

    def build(self) -> None:
        settings, actions = self.settings, self._task.actions
        actions.require_joint(type(self).__name__)

        def default() -> keras.Model:
            size = actions.joint_size + settings.dueling
            network = networks.mlp(size, settings.hidden_units, settings.activation)
            if settings.dueling:
                network.add(Dueling(dtype="float32"))
            return network

        self.encoder, example, features = self._encode_example()
        self.q_network = self._network("q_network", default, features, [actions.joint_size])
        self.target_encoder, self.target_q_network = self.encoder, self.q_network
        if settings.target_network:
            encoder = self._preprocessor.default_encoder
            self.target_encoder = self._target("encoder", self.encoder, encoder, example)
            self.target_q_network = self._target("q_network", self.q_network, default, features)
        self.policy = self._once(
            "policy", lambda: QPolicy(self._preprocessor, self.encoder, self.q_network)
        )
        self.optimizer = self.make_optimizer([self.encoder, self.q_network])

    def _q(self, observation: Any, training: bool = False) -> tf.Tensor:
        features = self.encoder(observation, training=training)
        return tf.cast(self.q_network(features, training=training), tf.float32)

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        settings = self.settings
        next_features = self.target_encoder(batch.next_observation, training=False)
        next_q = tf.cast(self.target_q_network(next_features, training=False), tf.float32)
        if settings.double and settings.target_network:
            selector = self._q(batch.next_observation)
            target = ops.double_q_target(
                batch.reward, batch.discount, next_q, selector, batch.next_action_mask
            )
        else:
            target = ops.q_target(batch.reward, batch.discount, next_q, batch.next_action_mask)

        def loss_function() -> tuple[tf.Tensor, tf.Tensor]:
            q = select(self._q(batch.observation, training=True), batch.action)
            losses = ops.huber(target - q) if settings.loss == "huber" else tf.square(target - q)
            return tf.reduce_mean(batch.weight * losses), q

        loss, q = self.minimize(loss_function, [self.encoder, self.q_network], self.optimizer)
        return {"loss/q": loss, "train/q_value": tf.reduce_mean(q), "td_error": target - q}

    def _before_updates(self, before: tf.Tensor, after: tf.Tensor) -> None:
        period = self.settings.target_update_steps
        if period == 1:
            self._follow()
        elif self.settings.target_network:
            self._placement.when(after // period > before // period, self._follow)

    def _draw(self, steps: tf.Tensor, key: tf.Tensor) -> Any:
        epsilon = tf.where(self._warming_up(steps), 1.0, value_at(self.settings.epsilon, steps))
        choices = self._task.actions.joint_size
        uniform = tf.random.stateless_uniform([*steps.shape[:2], 1 + choices], key)
        coin, scores = tf.split(uniform, [1, choices], axis=-1)
        return coin < epsilon, scores

    def _explore(
        self, output: tf.Tensor, mask: Any, noise: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        at_random, scores = draws
        return self.policy.best(tf.where(at_random, scores, output), mask), noise

    def _gauges(self, steps: int) -> dict[str, float]:
        epsilon = self.settings.epsilon
        now = epsilon if isinstance(epsilon, float) else epsilon._number_at(steps)
        return super()._gauges(steps) | {"train/epsilon": now}

    def _value(self, fields: Tensors) -> tf.Tensor:
        return tf.reduce_max(self.policy.details(fields)["q_values"], axis=1)
