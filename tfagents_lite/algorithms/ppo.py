"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfagents_lite import losses, networks
from tfagents_lite.algorithms.a2c import A2C
from tfagents_lite.costs import CostLimit
from tfagents_lite.curiosity import NoveltyBonus
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.experience import Advantages, RolloutBatch
from tfagents_lite.schedules import value_at
from tfagents_lite.settings import (
    Converted,
    Count,
    Fixed,
    Flag,
    Free,
    NonNegative,
    Positive,
    Rate,
    Scheduled,
)


@keras.saving.register_keras_serializable("tfagents_lite")
class PPO(A2C):
    """A2C that reuses each rollout for several passes, without letting the policy stray far."""

    class Settings(A2C.Settings):
        with_memory: ClassVar = {"memory_units": 64, "batch_size": 256, "learning_rate": 1e-3}

        rollout_length: Free[Count] = 128
        learning_rate: Free[Rate] = 5e-4
        normalize_advantages: Free[Flag] = True
        input_gain: Fixed[Positive | None] = None
        batch_size: Free[Count] = 128
        passes: Free[Count] = 10
        clip_range: Free[Scheduled] = 0.2
        target_kl: Free[Positive | None] = None
        cost_limit: Converted[NonNegative | None] = None
        curiosity: Converted[Flag] = False

        def game_defaults(self, agents: int, others: int, discrete: bool) -> dict[str, Any]:
            sizes = {"num_envs": 32, "rollout_length": 128, "batch_size": 512, "passes": 2}
            defaults = super().game_defaults(agents, others, discrete)
            return defaults | sizes | {"learning_rate": 1.5e-3}

        def longest_sequence(self) -> dict[str, int]:
            return super().longest_sequence() | {"batch_size": self.batch_size}

        def rows_per_update(self) -> int:
            return self.batch_size

    def build(self) -> None:
        super().build()
        settings = self.settings
        self.cost_control = None if settings.cost_limit is None else CostLimit(self)
        self.novelty_bonus = NoveltyBonus(self) if settings.curiosity else None
        self.experience = Advantages(
            self.tunables.gae_lambda,
            settings.normalize_advantages,
            self.state_scaler,
            [x for x in (self.cost_control, self.novelty_bonus) if x is not None],
            passes=settings.passes,
            batch_size=settings.batch_size,
            until=None if settings.target_kl is None else self._has_strayed,
            afterwards=self._move_statistics,
        )

    def train_step(self, batch: RolloutBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        _refuse_random_layers(self.policy)
        limit = value_at(self.tunables.clip_range, self.step_count)

        def loss_function() -> tuple[tf.Tensor, dict[str, tf.Tensor], tf.Tensor]:
            # The policy runs as it did when it acted, or the ratio would not start at 1.
            features = self.encoder(batch.observation, training=False)
            output = self.actor(features, training=False)
            distribution = self.policy.head.density(output, batch.action_mask)
            value = losses.in_training(self.critic, batch.for_critic(features))[:, 0]
            log_ratio = distribution.log_prob(batch.action) - batch.log_prob
            ratio = tf.exp(log_ratio)
            clipped = tf.clip_by_value(ratio, 1.0 - limit, 1.0 + limit)
            gain = tf.minimum(ratio * batch.advantage, clipped * batch.advantage)
            gain = gain * self.cost_control.explored(batch) if self.cost_control else gain
            loss, logs = losses.actor_critic(
                gain, distribution, value, batch.value_target, self.tunables, self.step_count
            )
            loss += self.self_play_loss(distribution, batch)
            logs["train/kl"] = tf.reduce_mean(ratio - 1.0 - log_ratio)
            outside = tf.cast(tf.abs(ratio - 1.0) > limit, tf.float32)
            return loss, logs | {"train/clip_fraction": tf.reduce_mean(outside)}, features

        _, logs, features = self.minimize(loss_function, [self.policy, self.critic], self.optimizer)
        for signal in self.experience.signals:
            logs |= signal.train(batch, features)
        return dict(logs)

    def _has_strayed(self, results: dict[str, tf.Tensor]) -> tf.Tensor:
        if "train/kl" not in results:
            raise UsageError("With target_kl, train_step must return 'train/kl'.")
        return results["train/kl"] > self.tunables.target_kl

    def _move_statistics(self, batch: RolloutBatch) -> None:
        """Batch-norm's statistics stand still in the updates, and move once after them."""
        if any(x.trainable and x.non_trainable_weights for x in (self.encoder, self.actor)):
            self.actor(self.encoder(batch.observation, training=True), training=True)


def _refuse_random_layers(policy: keras.Layer) -> None:
    """Not in `build`, so that a stored agent with one still loads, and any can imitate."""
    for layer in networks.layers_in(policy):
        kind = type(layer).__name__
        amounts = ["dropout", "recurrent_dropout"] if hasattr(layer, "reset_dropout_mask") else []
        amounts += ["rate", "stddev"] if "Dropout" in kind or kind == "GaussianNoise" else []
        augments = kind.startswith("Random") and type(layer).__module__.startswith("keras.")
        if layer.trainable and (augments or any(getattr(layer, x, 0) for x in amounts)):
            raise SettingsError(
                f"PPO cannot train with the randomness of {layer.name!r} in its policy, since it "
                "compares each action's probability with the acting policy's. Take it out, leave "
                "it off with trainable=False on that layer, or use A2C."
            )
