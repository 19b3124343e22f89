"""A contextual bandit that explores by SquareCB (Foster and Rakhlin, 2020)."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import keras
import pydantic
import tensorflow as tf

from tfagents_lite import heads, losses, networks, ops
from tfagents_lite.agent.agent import Agent
from tfagents_lite.experience import Replay, ReplayBatch
from tfagents_lite.exploration import Sampling
from tfagents_lite.settings import Count, Fraction, Free, NonNegative, ReplaySettings, Whole

# These are about later steps, which a bandit does not look at.
_UNUSED = ("gamma", "n_step", "tau", "hindsight")


class _Tuned(Sampling):
    """Samples with `greed` and `epsilon` in variables. The head keeps numbers, for its exports."""

    def __init__(self, tunables: Any) -> None:
        super().__init__()
        self._tunables = tunables

    def choose(self, head: Any, *step: Any) -> tuple[tf.Tensor, Any]:
        head = copy.copy(head)
        head.greed, head.epsilon = self._tunables.greed, self._tunables.epsilon
        return super().choose(head, *step)


@keras.saving.register_keras_serializable("tfagents_lite")
class Bandit(Agent):
    """Learns what each discrete action pays at once, and tries the better ones more often."""

    reward_powers = Agent.reward_powers | {"loss/q": 2}

    class Settings(ReplaySettings):
        return_spread: ClassVar[float] = 1.0

        gamma: Free[Fraction] = 0.0
        n_step: Free[Count] = 1
        batch_size: Free[Count] = 256
        warmup_steps: Free[Whole] = 50
        greed: Free[NonNegative] = 2.0
        epsilon: Free[Fraction] = 0.05
        shrinkage: Free[NonNegative] = 15.0

        @pydantic.model_validator(mode="after")
        def _one_step(self) -> Self:
            for name in _UNUSED:
                if getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(f"A bandit looks at no later step, so it takes no {name}")
            return self

    def build(self) -> None:
        settings = self.settings
        head = heads.SquareCB(self.action_space, settings.greed, settings.epsilon)
        self.encoder = self.make_encoder()
        self.q_network = self.make_network(
            "q_network",
            lambda: networks.mlp(head.size, settings.hidden_units, settings.activation),
            head,
        )
        self.policy = self.make_policy(self.encoder, self.q_network, head)
        self.exploration, self.experience = _Tuned(self.tunables), Replay()
        self.optimizer = self.make_optimizer([self.encoder, self.q_network])

    def train_step(self, batch: ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        seen = cast(heads.SquareCB, self.policy.head).seen
        rows = tf.maximum(seen.value, tf.cast(self.step_count + self.offline_rows, tf.float32))
        seen.assign(rows)

        def loss_function() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            features = losses.in_training(self.encoder, batch.observation)
            q = ops.select(losses.in_training(self.q_network, features), batch.action)
            error = tf.reduce_mean(batch.weight * tf.square(batch.reward - q))
            prior = losses.shrinkage([self.q_network], error, rows)
            return error + self.tunables.shrinkage * prior, error, q

        models, share = [self.encoder, self.q_network], ops.settling(self.update_count)
        _, error, q = self.minimize(loss_function, models, self.optimizer, share)
        return {"loss/q": error, "train/q_value": tf.reduce_mean(q), "td_error": batch.reward - q}

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        q = tf.cast(self.q_network(features, training=False), tf.float32)
        return tf.reduce_max(ops.mask_values(q, mask), axis=1)

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any = None,
        terminated: bool = True,
        truncated: bool = False,
        action_mask: Any = None,
        next_action_mask: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Take in what an action paid. The first three arguments are enough.

        Rewards may come at any time and in any order, since no decision depends on another.
        """
        after = observation if next_observation is None else next_observation
        masks = (action_mask, next_action_mask)
        super().observe(observation, action, reward, after, terminated, truncated, *masks, info)
