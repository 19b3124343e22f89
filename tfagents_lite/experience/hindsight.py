"""Hindsight experience replay (Andrychowicz et al., 2017), with goals chosen as it is sampled."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.envs.goals import Goals, goal_fields
from tfagents_lite.experience.buffer import Buffer, Sample
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.policies.preprocessing import Tensors
from tfagents_lite.spaces.task import Task

# A new goal comes from at most this many steps ahead.
_REACH = 512


class Hindsight:
    """Gives all but one in `1 + goals_per_real` samples a goal that their episode later met."""

    def __init__(self, task: Task, goals_per_real: int, goals: Callable[[], Goals]) -> None:
        self._achieved, self._desired = goal_fields(task)
        self._share, self._goals = goals_per_real / (goals_per_real + 1), goals
        self._stacked = task.frame_stack > 1
        self.endings = tf.Variable(0, dtype=tf.int64, trainable=False)
        """How many more of the real successes that were sampled ended their episode than not."""

    def _newest(self, fields: Tensors, which: list[Any]) -> list[tf.Tensor]:
        return [fields[f.name][:, -1] if self._stacked else fields[f.name] for f in which]

    def _aimed(self, fields: Tensors, goal: list[tf.Tensor], chosen: tf.Tensor) -> Tensors:
        aimed = dict(fields)
        for field, values in zip(self._desired, goal, strict=True):
            where = tf.reshape(chosen, [-1] + [1] * len(field.shape))
            values = values[:, None] if self._stacked else values
            aimed[field.name] = tf.where(where, values, fields[field.name])
        return aimed

    def typical(self, rollout: Rollout) -> Tensors:
        """Observations with goals such as it gives, which a normaliser must have seen too."""
        pairs = zip(self._desired, self._achieved, strict=True)
        return rollout.observation | {d.name: rollout.next_observation[a.name] for d, a in pairs}

    def _steps_left(self, buffer: Buffer, row: tf.Tensor, env: tf.Tensor) -> tf.Tensor:
        """How many stored steps each one's episode has from it on."""
        reach = min(_REACH, buffer.layout.rows)
        breaks = buffer.breaks(row + np.arange(1, reach)[:, None], env) > 0
        return tf.reduce_min(tf.where(breaks, np.arange(1, reach)[:, None], reach), axis=0)

    def _outcomes(self, steps: Rollout, goal: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """The rewards and terminations that `steps` would have had under `goal`."""
        goals = self._goals()
        achieved = self._newest(steps.next_observation, self._achieved)
        real = self._newest(steps.observation, self._desired)
        inputs = [steps.reward, steps.terminated, *achieved, *real, *goal]
        found = tf.numpy_function(goals.judge, inputs, [tf.float32, tf.bool, tf.bool])
        reward, met_real, met_new = (tf.reshape(x, steps.reward.shape) for x in found)
        ended, goals_end = steps.terminated > 0, tf.constant(True)
        if not goals.knows_ends:
            votes = tf.cast(met_real, tf.int64) * (2 * tf.cast(ended, tf.int64) - 1)
            goals_end = self.endings.assign_add(tf.reduce_sum(votes)) > 0
        ended = tf.where(goals_end, met_new | (ended & ~met_real), ended)
        return reward, tf.cast(ended, tf.float32)

    def sample(
        self,
        buffer: Buffer,
        count: int,
        key: tf.Tensor,
        n_step: int,
        gamma: float,
        scale_reward: Callable[[tf.Tensor], tf.Tensor],
    ) -> Sample:
        row, env, priority = buffer.draw(count, key)
        luck, how_far = tf.unstack(
            tf.random.stateless_uniform([2, count], ops.fold_key(key, "hindsight"))
        )
        chosen, left = luck < self._share, self._steps_left(buffer, row, env)
        later = tf.minimum(tf.cast(how_far * tf.cast(left, tf.float32), tf.int64), left - 1)
        goal = self._newest(buffer.steps(row + later, env).next_observation, self._achieved)

        ahead = np.arange(n_step)[:, None]
        rows = tf.reshape(row + tf.minimum(ahead, left - 1), [-1])
        window = buffer.steps(rows, tf.tile(env, [n_step]))
        imagined = self._outcomes(window, [tf.concat([x] * n_step, axis=0) for x in goal])
        reward, terminated = (
            tf.where(chosen, *(tf.reshape(x, [n_step, count]) for x in pair))
            for pair in zip(imagined, (window.reward, window.terminated), strict=True)
        )
        total, discount, last = ops.n_step_return(
            scale_reward(reward), terminated, ahead + 1 >= left, gamma
        )
        start, finish = (buffer.steps(row + tf.cast(x, tf.int64), env) for x in (0, last))
        before, after = (
            self._aimed(x, goal, chosen) for x in (start.observation, finish.next_observation)
        )
        return Sample(
            before, start.action, total, discount, after, buffer.slots(row, env), priority
        )
