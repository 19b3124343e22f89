"""What happens to rewards on their way to a loss. Logs and replay keep the raw ones."""

import numpy as np
import tensorflow as tf

from tfagents_lite.ops.returns import linear_scan
from tfagents_lite.policies.preprocessing import CLIP, mean_and_scale, moments
from tfagents_lite.settings import AgentSettings, GradientSettings
from tfagents_lite.state import Stored


class RewardScaler:
    """Clips to [-1, 1], divides by the spread of the discounted return, both, or neither."""

    def __init__(self, settings: AgentSettings) -> None:
        self._normalize = self._clip = False
        self.variables: dict[str, tf.Variable] = {}
        if isinstance(settings, GradientSettings):
            self._normalize, self._clip = settings.normalize_rewards, settings.clip_rewards
            self._gamma, num_envs = settings.gamma, settings.num_envs
        if self._normalize:
            self.variables = {
                "returns": tf.Variable(
                    lambda: tf.zeros(num_envs), trainable=False, shape=[num_envs]
                ),
                "totals": tf.Variable(tf.zeros((3, 1), tf.float64), trainable=False),
            }

    def restore(self, stored: Stored) -> None:
        """Statistics outlive a change of envs; the returns of episodes in progress do not."""
        if "normalize_rewards" not in stored.changed:
            dropped = {"returns"} if "num_envs" in stored.changed else set()
            stored.assign({k: v for k, v in self.variables.items() if k not in dropped})

    def _clipped(self, reward: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(reward, -1.0, 1.0) if self._clip else reward

    def adapt(self, reward: tf.Tensor, first: tf.Tensor) -> None:
        """Take in `[time, envs]` rewards. `first` marks each episode's first step."""
        if self._normalize:
            carried = self.variables["returns"]
            returns = linear_scan(
                tf.concat([carried[None], self._clipped(reward)], axis=0),
                self._gamma * (1.0 - tf.concat([first[:1], first], axis=0)),
            )[1:]
            carried.assign(returns[-1])
            self.variables["totals"].assign_add(moments(tf.reshape(returns, [-1, 1])))

    def add_returns(self, returns: np.ndarray) -> None:
        """Take in the running discounted returns of logged steps."""
        if self._normalize:
            self.variables["totals"].assign_add(moments(tf.constant(returns[:, None])))

    def __call__(self, reward: tf.Tensor) -> tf.Tensor:
        reward = self._clipped(reward)
        if not self._normalize:
            return reward
        return tf.clip_by_value(reward * self._scale(), -CLIP, CLIP)

    def _scale(self) -> tf.Tensor:
        mean, scale = tf.unstack(
            mean_and_scale(tf.convert_to_tensor(self.variables["totals"]))[:, 0]
        )
        # Returns that barely differ would otherwise all be scaled past the clip, and look alike.
        return tf.minimum(scale, 0.8 * CLIP / tf.abs(mean))

    def unscaled(self, value: tf.Tensor) -> tf.Tensor:
        """A value that was learnt from scaled rewards, in the units of the env's own."""
        return value / self._scale() if self._normalize else value
