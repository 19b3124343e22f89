"""A new algorithm from public names alone: Munchausen DQN (Vieillard et al., 2020).

Replay, masks, checkpoints, export and workers all come with the base class.
"""

import keras
import tensorflow as tf

import tfagents_lite as tfl


@keras.saving.register_keras_serializable("examples")
class MunchausenDQN(tfl.DQN):
    class Settings(tfl.DQN.Settings):
        temperature: float = 0.03
        bonus_weight: float = 0.9

    def soft_value(self, observation: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        """The target network's Q-values, and their soft maximum over the legal actions."""
        q = self.target_q_network(self.target_encoder(observation))
        legal, heat = tfl.ops.mask_values(q, mask), self.settings.temperature
        return q, heat * tf.reduce_logsumexp(legal / heat, axis=1)

    def train_step(self, batch: tuple, key: tf.Tensor) -> dict[str, tf.Tensor]:
        q, value = self.soft_value(batch.observation, batch.action_mask)
        _, next_value = self.soft_value(batch.next_observation, batch.next_action_mask)
        taken = tf.one_hot(batch.action, q.shape[1])
        log_policy = tf.maximum(tf.reduce_sum(taken * q, axis=1) - value, -1.0)
        bonus = self.settings.bonus_weight * log_policy
        target = batch.reward + bonus + batch.discount * next_value

        def loss_function() -> tuple[tf.Tensor, tf.Tensor]:
            q = self.q_network(self.encoder(batch.observation, training=True), training=True)
            error = target - tf.reduce_sum(taken * q, axis=1)
            return tf.reduce_mean(batch.weight * tfl.ops.huber(error)), error

        loss, error = self.minimize(loss_function, [self.encoder, self.q_network], self.optimizer)
        return {"loss/q": loss, "train/bonus": tf.reduce_mean(bonus), "td_error": error}


if __name__ == "__main__":
    agent = MunchausenDQN.from_preset("tf/CartPole-v1", seed=0)
    agent.fit(callbacks=[tfl.callbacks.Evaluate(every=5000, restore_best_weights=True)])
    score = agent.evaluate("CartPole-v1", episodes=20, seed=0).mean_return
    print(f"It scores {score:.0f}")
