"""Deep Q-learning (Mnih et al., 2013 and 2015), with double and dueling variants."""

from typing import Annotated, Any, ClassVar, Literal, Self

import keras
import pydantic
import tensorflow as tf

from tfagents_lite import heads, losses, networks, ops
from tfagents_lite.agent.agent import Agent
from tfagents_lite.curiosity import Explorer
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.exploration import EpsilonGreedy
from tfagents_lite.schedules import Linear
from tfagents_lite.settings import (
    Activation,
    Converted,
    Count,
    Fixed,
    Flag,
    Fraction,
    Free,
    Model,
    NonNegative,
    Positive,
    ReplaySettings,
    ScheduledFraction,
    Sizes,
    Word,
)

# If typical scaled rewards are smaller than this, full steps make the greedy action flicker.
_SMALL_REWARD = 0.25
_MIN_SHARE = 0.25


def _step_share(reward: tf.Tensor) -> tf.Tensor:
    """Less than 1 where rare large rewards have set the scale, and dwarfed the usual ones."""
    paid = tf.not_equal(reward, 0.0)
    logs = tf.math.log(tf.where(paid, tf.abs(reward) / _SMALL_REWARD, 1.0))
    totals = tf.reduce_sum([logs, tf.cast(paid, tf.float32)], axis=1)
    replica = tf.distribute.get_replica_context()
    if replica.num_replicas_in_sync > 1:
        totals = replica.all_reduce("sum", totals)
    return tf.clip_by_value(tf.exp(totals[0] / tf.maximum(totals[1], 1.0)), _MIN_SHARE, 1.0)


@keras.saving.register_keras_serializable("tfagents_lite")
class DQN(Agent):
    """Learns the value of each discrete action from replay, and explores epsilon-greedily."""

    reward_powers = Agent.reward_powers | {"loss/q": 2}

    class Settings(ReplaySettings):
        default_follows: ClassVar = {"target_update_steps": "tau"}
        tunable_counts = ("target_update_steps",)

        hidden_units: Fixed[Sizes] = (128, 128)
        activation: Fixed[Activation] = "tanh"
        rollout_length: Free[Count] = 2
        max_gradient_norm: Free[Positive | None] = 10.0
        tau: Free[Fraction] = 1.0
        double: Free[Flag] = True
        dueling: Fixed[Flag] = False
        loss: Free[Annotated[Literal["huber", "squared"], Word]] = "squared"
        epsilon: Free[ScheduledFraction] = Linear(1.0, 0.02, 10_000)
        longest_repeat: Free[Annotated[Count, pydantic.Field(le=1000)]] = 1
        q_network: Fixed[Model] = None
        target_network: Converted[Flag] = True
        target_update_steps: Free[Count] = 250
        shrinkage: Free[NonNegative] = 3.0
        curiosity: Converted[Flag] = False

        @pydantic.model_validator(mode="after")
        def _agree(self) -> Self:
            if self.dueling and self.q_network is not None:
                raise ValueError("dueling shapes the default q_network, so it cannot go with yours")
            return self

        def dependent_defaults(self) -> dict[str, Any]:
            # A small tau alone asks for a moving average, not for a rare small step.
            average = {"target_update_steps": 1} if self.tau < 1 else {}
            return super().dependent_defaults() | average

    def build(self) -> None:
        settings, head = self.settings, heads.QValues(self.action_space)

        def default() -> keras.Model:
            size = head.size + settings.dueling
            network = networks.mlp(size, settings.hidden_units, settings.activation)
            if settings.dueling:
                network.add(networks.Dueling(dtype="float32"))
            return network

        self.encoder = self.target_encoder = self.make_encoder()
        self.q_network = self.target_q_network = self.make_network("q_network", default, head)
        if settings.target_network:
            self.target_encoder = self.make_target(self.encoder)
            self.target_q_network = self.make_target(self.q_network)
        self.schedule_targets(self.tunables.tau, every_steps=self.tunables.target_update_steps)
        self.policy = self.make_policy(self.encoder, self.q_network, head)
        self.exploration = EpsilonGreedy(
            self.tunables.epsilon, settings.warmup_steps, settings.longest_repeat
        )
        self.explorer = Explorer(self) if settings.curiosity else None
        self.experience = Replay(self.explorer.is_due if self.explorer else None)
        self.optimizer = self.make_optimizer([self.encoder, self.q_network])

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        settings = self.settings
        next_features = self.target_encoder(batch.next_observation, training=False)
        next_q = tf.cast(self.target_q_network(next_features, training=False), tf.float32)
        if settings.double and settings.target_network:
            next_features = self.encoder(batch.next_observation, training=False)
            selector = tf.cast(self.q_network(next_features, training=False), tf.float32)
            target = ops.double_q_target(
                batch.reward, batch.discount, next_q, selector, batch.next_action_mask
            )
        else:
            target = ops.q_target(batch.reward, batch.discount, next_q, batch.next_action_mask)

        # A log is replayed hundreds of times, so its noise would be learnt by heart.
        shrinkage = self.tunables.shrinkage

        def loss_function() -> tuple[tf.Tensor, ...]:
            features = losses.in_training(self.encoder, batch.observation)
            q = ops.select(losses.in_training(self.q_network, features), batch.action)
            errors = ops.huber(target - q) if settings.loss == "huber" else tf.square(target - q)
            error = tf.reduce_mean(batch.weight * errors)
            if not self.offline_rows:
                return error, error, q, features
            prior = losses.shrinkage([self.q_network], error, tf.cast(self.offline_rows, "float32"))
            return error + shrinkage * prior, error, q, features

        scaled = settings.unit_free and settings.normalize_rewards
        share = _step_share(batch.reward) if scaled else 1.0
        if self.offline_rows:
            share *= tf.where(shrinkage > 0, ops.settling(self.update_count), 1.0)
        _, loss, q, features = self.minimize(
            loss_function, [self.encoder, self.q_network], self.optimizer, share
        )
        if self.explorer:
            self.explorer.train(batch, features, next_features)
        return {"loss/q": loss, "train/q_value": tf.reduce_mean(q), "td_error": target - q}

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        q = tf.cast(self.q_network(features, training=False), tf.float32)
        return tf.reduce_max(ops.mask_values(q, mask), axis=1)
