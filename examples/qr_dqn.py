"""QR-DQN (Dabney et al., 2018): DQN with a head of its own, which reads quantiles of the return."""

import gymnasium
import keras
import tensorflow as tf

import tfagents_lite as tfl
from tfagents_lite.settings import Count, Fixed, Free, Rate, ScheduledFraction


@keras.saving.register_keras_serializable("examples")
class Quantiles(tfl.heads.QValues):
    """Acts on the mean of each action's quantiles."""

    def __init__(self, action_space: gymnasium.Space, quantiles: int) -> None:
        super().__init__(action_space)
        self.quantiles, self.size = quantiles, self.count * quantiles

    def table(self, output: tf.Tensor) -> tf.Tensor:
        return tf.reshape(output, [-1, self.count, self.quantiles])

    def q_values(self, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(self.table(output), axis=-1)

    def get_config(self) -> dict[str, int]:
        return {"quantiles": self.quantiles}


@keras.saving.register_keras_serializable("examples")
class QRDQN(tfl.Agent):
    class Settings(tfl.settings.ReplaySettings):
        learning_rate: Free[Rate] = tfl.schedules.Linear(2e-3, 0, 40_000)
        rollout_length: Free[Count] = 2
        n_step: Free[Count] = 5
        quantiles: Fixed[Count] = 16
        epsilon: Free[ScheduledFraction] = tfl.schedules.Linear(1, 0.02, 10_000)

    def build(self) -> None:
        settings = self.settings
        head = Quantiles(self.action_space, settings.quantiles)
        self.encoder = self.make_encoder()
        self.network = self.make_network(
            "network",
            lambda: tfl.networks.mlp(head.size, settings.hidden_units, settings.activation),
            head,
        )
        self.target_encoder = self.make_target(self.encoder)
        self.target_network = self.make_target(self.network)
        self.schedule_targets(settings.tau)
        self.policy = self.make_policy(self.encoder, self.network, head)
        self.exploration = tfl.exploration.EpsilonGreedy(settings.epsilon, settings.warmup_steps)
        self.experience = tfl.experience.Replay()
        self.optimizer = self.make_optimizer(self.policy)

    def train_step(self, batch: tfl.experience.ReplayBatch, key: tf.Tensor) -> dict[str, tf.Tensor]:
        head = self.policy.head
        next_output = self.target_network(self.target_encoder(batch.next_observation))
        next_action = head.best(next_output, batch.next_action_mask)
        following = tf.gather(head.table(next_output), next_action, batch_dims=1)
        target = batch.reward[:, None] + batch.discount[:, None] * following
        levels = (tf.range(head.quantiles, dtype=tf.float32)[:, None] + 0.5) / head.quantiles

        def loss_function() -> tuple[tf.Tensor, tf.Tensor]:
            output = self.network(self.encoder(batch.observation, training=True), training=True)
            taken = tf.one_hot(batch.action, head.count)[:, :, None] * head.table(output)
            # Every target against every quantile: [batch, quantile, target].
            error = target[:, None, :] - tf.reduce_sum(taken, axis=1)[:, :, None]
            slope = tf.abs(levels - tf.cast(error < 0, tf.float32))
            losses = tf.reduce_mean(slope * tfl.ops.huber(error), axis=[1, 2])
            return tf.reduce_mean(batch.weight * losses), losses

        loss, losses = self.minimize(loss_function, self.policy, self.optimizer)
        return {"loss/quantiles": loss, "td_error": losses}


if __name__ == "__main__":
    agent = QRDQN("tf/CartPole-v1", seed=0)
    agent.fit(40_000, [tfl.callbacks.Evaluate(every=2000, restore_best_weights=True)])
    with tfl.load_policy(agent.export("exports/qr-dqn")) as policy:
        score = policy.evaluate("CartPole-v1", episodes=20, seed=0).mean_return
    print(f"It scores {score:.0f}")
