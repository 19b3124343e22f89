"""What happens to rewards on their way to a loss. Logs and replay keep the raw ones."""

import numpy as np
import tensorflow as tf

from tfagents_lite.ops import linear_scan
from tfagents_lite.preprocessing import CLIP, RewardUnit, floored_mean_and_scale, moments
from tfagents_lite.settings import AgentSettings, GradientSettings
from tfagents_lite.state import Stored

_LONGEST_HORIZON = 100


class RewardScaler:
    """Clips to [-1, 1], divides by the size of the discounted return, both, or neither.

    With `unit_free` the divisor is the policy's `unit`, so that it goes wherever the weights do.
    """

    def __init__(self, settings: AgentSettings, unit: RewardUnit | None) -> None:
        self._normalize = self._clip = False
        self._unit = unit
        self.variables: dict[str, tf.Variable] = {}
        if isinstance(settings, GradientSettings):
            self._normalize, self._clip = settings.normalize_rewards, settings.clip_rewards
            self._gamma, self._spread = settings.gamma, settings.return_spread
        if self._normalize:
            size = settings.num_envs
            self.variables["returns"] = tf.Variable(
                lambda: tf.zeros(size), trainable=False, shape=[size]
            )
            if unit is None:
                self.variables["totals"] = tf.Variable(
                    tf.zeros((3, 1), tf.float64), trainable=False
                )

    def restore(self, stored: Stored) -> None:
        """Statistics outlive a change of envs; the returns of episodes in progress do not."""
        if "normalize_rewards" not in stored.changed:
            dropped = {"returns"} if "num_envs" in stored.changed else set()
            stored.assign({k: v for k, v in self.variables.items() if k not in dropped})
        elif self._unit is not None:
            self._unit.reset()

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
            self.add_returns(returns)

    def add_returns(self, returns: np.ndarray | tf.Tensor) -> None:
        """Take in the running discounted returns of some steps."""
        if self._normalize and self._unit is not None:
            self._unit.add(returns, self._spread)
        elif self._normalize:
            self.variables["totals"].assign_add(moments(tf.reshape(returns, [-1, 1])))

    def __call__(self, reward: tf.Tensor) -> tf.Tensor:
        reward = self._clipped(reward)
        if not self._normalize:
            return reward
        if self._unit is not None:
            return reward / self._unit.unit.value
        return tf.clip_by_value(reward * self._floored_scale(), -CLIP, CLIP)

    def relabelled(self, reward: tf.Tensor) -> tf.Tensor:
        """Scale rewards that the env may never have paid, as hindsight makes them."""
        if self._normalize and self._unit is not None:
            # A goal's values look past its short episodes, so their returns understate them.
            # At XQC's spread of 1, allowing for that would shrink a prize to less than one atom.
            lost = max(1 - self._gamma, 1 / _LONGEST_HORIZON) if self._spread > 1 else 1.0
            self._unit.add(self._clipped(reward) / lost, self._spread, counted=False)
        return self(reward)

    def _floored_scale(self) -> tf.Tensor:
        totals = tf.convert_to_tensor(self.variables["totals"])
        mean, scale = tf.unstack(floored_mean_and_scale(totals)[:, 0])
        # Returns that barely differ would otherwise all be scaled past the clip, and look alike.
        return tf.minimum(scale, 0.8 * CLIP / tf.abs(mean))

    def unscaled(self, value: tf.Tensor) -> tf.Tensor:
        """A value that was learnt from scaled rewards, in the units of the env's own."""
        if not self._normalize:
            return value
        return (
            value / self._floored_scale() if self._unit is None else value * self._unit.unit.value
        )
