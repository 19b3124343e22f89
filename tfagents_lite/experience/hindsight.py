"""Hindsight experience replay (Andrychowicz et al., 2017): drawing samples with other goals."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite import ops
from tfagents_lite.envs.goals import Goal, Goals, Infos, goal_fields
from tfagents_lite.envs.relabelling import GoalSteps, Relabeller
from tfagents_lite.experience.base import Rollout
from tfagents_lite.experience.buffer import Buffer, Returns, Sample
from tfagents_lite.ops import Tensors
from tfagents_lite.state import StateDict, StateMismatchError, Stored

_MAX_STEPS_AHEAD = 512
# How many of a dataset's steps are checked against compute_reward.
_REVIEWED = 10_000


class InfoStore:
    """The entries of each step's `info` that `compute_reward` reads, as JSON beside a replay."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self._envs = buffer, buffer.layout.num_envs
        self._size = buffer.layout.rows * self._envs
        # By slot: the number of the step, which tells if another has taken the slot, and its JSON.
        self._held: dict[int, tuple[int, str]] = {}

    def add(self, row: int, texts: Sequence[str]) -> None:
        """Those of a rollout that starts at `row`, in the order of `[time, envs]`."""
        for step, text in enumerate(texts, row * self._envs):
            if text:
                self._held[step % self._size] = step, text

    def _text(self, step: int) -> str:
        number, text = self._held.get(step % self._size, (-1, ""))
        return text if number == step else ""

    def read(self, rows: np.ndarray, envs: np.ndarray) -> list[str]:
        if not self._held:
            return [""] * len(rows)
        return list(map(self._text, (rows * self._envs + envs).tolist()))

    def _steps(self) -> range:
        oldest, end = self.buffer.variables["span"].numpy().tolist()
        return range(oldest * self._envs, end * self._envs)

    def state(self) -> np.ndarray | None:
        """The bytes of a line of JSON for each slot."""
        if not self._held:
            return None
        steps = self._steps()
        lines = [""] * min(self._size, steps.stop)
        for step in steps:
            lines[step % self._size] = self._text(step)
        return np.frombuffer("\n".join(lines).encode(), np.uint8)

    def restore(self, state: np.ndarray, sources: Sequence[int] | np.ndarray | None) -> None:
        """`sources` has the slot that each step came from, if the replay has been converted."""
        try:
            lines = state.tobytes().decode().split("\n")
            for step in self._steps():
                slot = step % self._size
                if text := lines[slot if sources is None else sources[slot]]:
                    self._held[slot] = step, text
        except (UnicodeDecodeError, IndexError):
            raise StateMismatchError("its infos do not fit its replay") from None


class Hindsight:
    """Gives all but one in `1 + goals_per_real` samples a goal that their episode later met."""

    def __init__(
        self,
        replay: Buffer,
        goals_per_real: int,
        goals: Callable[[], Goals],
        errors: list[BaseException],
    ) -> None:
        """An exception inside a traced program is put in `errors`, to be raised as it was."""
        task = replay.layout.task
        self._achieved, self._desired = goal_fields(task)
        self._share, self._stacked = goals_per_real / (goals_per_real + 1), task.frame_stack > 1
        self._relabeller, self._errors = Relabeller(goals), errors
        self._infos = InfoStore(replay)
        self._endings = tf.Variable(0, dtype=tf.int64, trainable=False)
        """Sampled real successes that ended their episode, less those that did not."""

    def _newest(self, fields: Tensors, which: list[Any]) -> list[tf.Tensor]:
        return [fields[f.name][:, -1] if self._stacked else fields[f.name] for f in which]

    def _with_goal(self, fields: Tensors, goal: list[tf.Tensor], chosen: tf.Tensor) -> Tensors:
        aimed = dict(fields)
        for field, values in zip(self._desired, goal, strict=True):
            where = tf.reshape(chosen, [-1] + [1] * len(field.shape))
            values = tf.cast(values[:, None] if self._stacked else values, field.dtype)
            aimed[field.name] = tf.where(where, values, fields[field.name])
        return aimed

    def with_achieved_goals(self, rollout: Rollout) -> Tensors:
        """Observations like relabelled ones, which the normaliser must have seen too."""
        pairs = zip(self._desired, self._achieved, strict=True)
        met = {d.name: tf.cast(rollout.next_observation[a.name], d.dtype) for d, a in pairs}
        return rollout.observation | met

    def _steps_left(self, buffer: Buffer, row: tf.Tensor, env: tf.Tensor) -> tf.Tensor:
        """How many stored steps each one's episode has from it on."""
        reach = min(_MAX_STEPS_AHEAD, buffer.layout.rows)
        breaks = buffer.breaks(row + np.arange(1, reach)[:, None], env) > 0
        return tf.reduce_min(tf.where(breaks, np.arange(1, reach)[:, None], reach), axis=0)

    def _columns(self, steps: Rollout) -> list[Any]:
        """The arrays of a `GoalSteps`, from steps with one leading axis."""
        before, after = steps.observation, steps.next_observation
        goals = (after, self._achieved), (before, self._desired), (after, self._desired)
        leaves = [leaf for pair in goals for leaf in self._newest(*pair)]
        return [steps.reward, steps.terminated, *leaves]

    def _read(self, columns: Goal, infos: Infos) -> GoalSteps:
        (reward, terminated, *leaves), size = columns, len(self._achieved)
        achieved, before, after = (leaves[at * size : (at + 1) * size] for at in range(3))
        return GoalSteps(reward, terminated > 0, achieved, before, after, infos)

    def _in_python(self, function: Callable[..., Any], inputs: list[Any], kinds: list[Any]) -> Any:
        def noting_errors(*arrays: np.ndarray) -> Any:
            try:
                return function(*arrays)
            except Exception as error:
                self._errors[:] = [error]
                raise

        return tf.numpy_function(noting_errors, inputs, kinds)

    def note_played(self, rollout: Rollout) -> None:
        """Check a rollout that is about to be stored, and keep what is needed of its infos."""
        shape, goals = tuple(rollout.reward.shape), self._relabeller.goals()

        def note(row: np.ndarray, *columns: np.ndarray) -> bool:
            infos = goals.take_infos(*shape)
            self._relabeller.review(self._read(columns, infos))
            self._infos.add(int(row), list(map(goals.to_text, infos)))
            return True

        flat = tf.nest.map_structure(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), rollout)
        self._in_python(note, [self._infos.buffer.span()[1], *self._columns(flat)], [tf.bool])

    def note_observed(self, step: Rollout) -> None:
        """Check a step of arrays from the user's own loop, which has no `info`."""
        flat = tf.nest.map_structure(lambda x: x[0], step)
        self._relabeller.review(self._read(self._columns(flat), [None]))

    def _outcomes(
        self, buffer: Buffer, row: tf.Tensor, env: tf.Tensor, steps: Rollout, goal: list[tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The rewards and terminations of `steps` under `goal`, and where these are known."""
        goals, logged = self._relabeller.goals(), buffer is not self._infos.buffer

        def relabel(rows: np.ndarray, envs: np.ndarray, *arrays: np.ndarray) -> Any:
            infos = goals.from_texts([""] * len(rows) if logged else self._infos.read(rows, envs))
            found, check = self._read(arrays[len(goal) :], infos), self._relabeller.check
            if logged and check.steps < _REVIEWED:
                self._relabeller.review(found)
            return list(self._relabeller.relabel(found, arrays[: len(goal)]))

        inputs = [row, env, *goal, *self._columns(steps)]
        *found, knows_ends = self._in_python(relabel, inputs, [tf.float32, *[tf.bool] * 4])
        reward, met_real, met_new, usable = (tf.reshape(x, steps.reward.shape) for x in found)
        ended, knows_ends = steps.terminated > 0, tf.reshape(knows_ends, [])
        votes = tf.cast(met_real & ~knows_ends, tf.int64) * (2 * tf.cast(ended, tf.int64) - 1)
        goals_end = knows_ends | (self._endings.assign_add(tf.reduce_sum(votes)) > 0)
        ended = tf.where(goals_end, met_new | (ended & ~met_real), ended)
        return reward, tf.cast(ended, tf.float32), usable

    def state(self, replay: bool) -> StateDict:
        state: StateDict = {"goals/endings": self._endings}
        if (slope := self._relabeller.check.slope) is not None:
            state["goals/slope"] = np.array(slope)
        if replay and (infos := self._infos.state()) is not None:
            state["replay/infos"] = infos
        return state

    def restore(self, stored: Stored, sources: np.ndarray | None) -> None:
        """`sources` is what `restore_buffer` returned."""
        if "goals/endings" in stored and "env" not in stored.changed:
            stored.assign({"goals/endings": self._endings})
        if "goals/slope" in stored and not stored.changed & {"env", "env_kwargs", "wrappers"}:
            self._relabeller.check.slope = float(stored["goals/slope"])
        if "replay/infos" in stored:
            self._infos.restore(stored["replay/infos"], sources)

    def sample(self, buffer: Buffer, count: int, key: tf.Tensor, returns: Returns) -> Sample:
        n_step = returns.n_step
        row, env, priority = buffer.draw(count, key)
        luck, how_far = tf.unstack(
            tf.random.stateless_uniform([2, count], ops.fold_key(key, "hindsight"))
        )
        chosen, left = luck < self._share, self._steps_left(buffer, row, env)
        later = tf.minimum(tf.cast(how_far * tf.cast(left, tf.float32), tf.int64), left - 1)
        goal = self._newest(buffer.steps(row + later, env).next_observation, self._achieved)

        ahead = np.arange(n_step)[:, None]
        rows = tf.reshape(row + tf.minimum(ahead, left - 1), [-1])
        envs = tf.tile(env, [n_step])
        window, tiled = buffer.steps(rows, envs), [tf.concat([x] * n_step, axis=0) for x in goal]
        *imagined, usable = self._outcomes(buffer, rows, envs, window, tiled)
        chosen &= tf.reduce_all(tf.reshape(usable, [n_step, count]), axis=0)
        reward, terminated = (
            tf.where(chosen, *(tf.reshape(x, [n_step, count]) for x in pair))
            for pair in zip(imagined, (window.reward, window.terminated), strict=True)
        )
        columns = {k: tf.reshape(window.extras[k], [n_step, count]) for k in buffer.layout.summed}
        total, discount, last, sums = returns.summed(reward, terminated, ahead + 1 >= left, columns)
        start, finish = (buffer.steps(row + tf.cast(x, tf.int64), env) for x in (0, last))
        before, after = (
            self._with_goal(x, goal, chosen) for x in (start.observation, finish.next_observation)
        )
        return Sample(
            before,
            start.action,
            total,
            discount,
            after,
            buffer.slots(row, env),
            priority,
            start.extras,
            sums,
        )
