"""An env and agents whose columns can be checked against each step's observation and action."""

import gymnasium
import numpy as np
import tensorflow as tf

import tfagents_lite as tfl


class Costly(gymnasium.Env):
    """Observes its step, from 1 to 5. The cost is ten times that, plus the action."""

    observation_space = gymnasium.spaces.Box(0, 6, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time = 1
        return np.float32([1]), {}

    def step(self, action):
        info = {"cost": 10 * self.time + action, "pair": np.array([self.time, action])}
        self.time += 1
        return np.float32([self.time]), float(action), self.time == 6, False, info


def with_columns(name):
    class WithColumns(getattr(tfl, name)):
        def build(self):
            super().build()
            self.add_info_column("cost")
            self.add_info_column("pair", shape=[2])
            self.add_actor_column("choice", lambda output, mask, action: 7 * action)

        def train_step(self, batch, key):
            time = getattr(batch.observation, "observation", batch.observation)[:, 0]
            action, extras = tf.cast(batch.action, tf.float32), batch.extras
            return super().train_step(batch, key) | {
                "mean_cost": tf.reduce_mean(extras["cost"]),
                "cost_error": tf.norm(extras["cost"] - 10 * time - action),
                "pair_error": tf.norm(extras["pair"] - tf.stack([time, action], axis=1)),
                "choice_error": tf.norm(extras["choice"] - 7 * action),
            }

    return WithColumns
