"""PQN (Gallici et al., 2025): Q-learning from many envs, with no replay and no target network."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

import tfagents_lite as tfl
from tfagents_lite.settings import (
    Converted,
    Count,
    Fraction,
    Free,
    Rate,
    ScheduledFraction,
)


class Batch(NamedTuple):
    observation: Any
    action: tf.Tensor
    target: tf.Tensor


@keras.saving.register_keras_serializable("examples")
class PQN(tfl.Agent):
    class Settings(tfl.settings.GradientSettings):
        num_envs: Converted[Count] = 32
        rollout_length: Free[Count] = 32
        learning_rate: Free[Rate] = tfl.schedules.Linear(1e-3, 0, 300_000)
        epsilon: Free[ScheduledFraction] = tfl.schedules.Linear(1, 0.05, 60_000)
        q_lambda: Free[Fraction] = 0.9
        passes: Free[Count] = 4
        batch_size: Free[Count] = 128

    def build(self) -> None:
        settings, head = self.settings, tfl.heads.QValues(self.action_space)
        body = (settings.hidden_units, settings.activation)
        self.encoder = self.make_encoder()
        # Layer-norm is what keeps the values stable without a target network.
        self.q_network = self.make_network(
            "q_network", lambda: tfl.networks.mlp(head.size, *body, normalization="layer"), head
        )
        self.policy = self.make_policy(self.encoder, self.q_network, head)
        self.exploration = tfl.exploration.EpsilonGreedy(settings.epsilon)
        self.experience = tfl.experience.Rollouts(
            self.make_batch, settings.passes, settings.batch_size
        )
        self.optimizer = self.make_optimizer(self.policy)

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return tf.reduce_max(tfl.ops.mask_values(self.q_network(features), mask), axis=1)

    def make_batch(self, steps: tfl.experience.Steps) -> Batch:
        """Each step's Q(lambda) return."""
        settings = self.settings
        value = self.estimate_value(self.encoder(steps.observation), steps.action_mask)
        after = self.estimate_value(self.encoder(steps.next_observation), steps.next_action_mask)
        target = value + steps.advantages(value, after, settings.gamma, settings.q_lambda)
        return Batch(steps.observation, steps.action, target)

    def train_step(self, batch: Batch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        def loss_function() -> tf.Tensor:
            q = self.q_network(self.encoder(batch.observation, training=True), training=True)
            return tf.reduce_mean(tf.square(batch.target - tfl.ops.select(q, batch.action)))

        return {"loss/q": self.minimize(loss_function, self.policy, self.optimizer)}


if __name__ == "__main__":
    agent = PQN("tf/CartPole-v1", seed=0)
    agent.fit(300_000, [tfl.callbacks.Evaluate(every=20_000, restore_best_weights=True)])
    with tfl.load_policy(agent.export("exports/pqn")) as policy:
        score = policy.evaluate("CartPole-v1", episodes=20, seed=0).mean_return
    print(f"It scores {score:.0f}")
