"""Agents that learn from gradients: their loop, and its stand-in for the user's own."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfagents_lite.agent.agent import Agent
from tfagents_lite.compute import metrics
from tfagents_lite.compute.placement import Jit
from tfagents_lite.envs.batch import Totals, read_outcome
from tfagents_lite.errors import SpaceError, UsageError
from tfagents_lite.experience.rollout import Rollout
from tfagents_lite.learning.rewards import RewardScaler
from tfagents_lite.ops.keys import stream_key
from tfagents_lite.policies.policy import wire_dtype
from tfagents_lite.policies.preprocessing import Tensors
from tfagents_lite.running import loop
from tfagents_lite.settings import GradientSettings
from tfagents_lite.spaces.fields import MASK
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.state import State, Stored, prefixed

_SATURATED = 0.99


class GradientAgent(Agent):
    Settings: ClassVar[type[GradientSettings]] = GradientSettings
    # Whether workers may act with a policy that is a little out of date.
    _off_policy = False

    def _prepare(self) -> None:
        settings = self.settings
        self._scale_reward = RewardScaler(
            settings.num_envs, settings.gamma, settings.normalize_rewards, settings.clip_rewards
        )
        self._loop: loop.Loop | None = None
        # For the user's own loop: its noise, the last action drawn, and the last outcome seen.
        self._own: Arrays = {}
        self._previous: Arrays = {}

    @property
    def _rollout_steps(self) -> int:
        return int(self.settings.num_envs * self.settings.rollout_length)

    @property
    def _action_spec(self) -> tf.TensorSpec:
        output = self.policy.network_output(self._task.zeros(1))
        best = self.policy.best(output, None)
        return tf.TensorSpec(best.shape[1:], best.dtype)

    def _raw_value(self, fields: Tensors) -> tf.Tensor:
        return self._scale_reward.unscaled(self._value(fields))

    def _noise_size(self) -> int:
        """How many numbers exploration remembers per env."""
        return 0

    def _draw(self, steps: tf.Tensor, key: tf.Tensor) -> Any:
        """Exploration's random numbers for a rollout, given its `[time, envs, 1]` step counts.

        Drawing them all at once leaves few ops to run between env steps.
        """
        raise NotImplementedError

    def _explore(
        self, output: tf.Tensor, mask: Any, noise: Any, draws: Any
    ) -> tuple[tf.Tensor, Any]:
        """An exploring action for each row of the network's `output`, and the next noise."""
        raise NotImplementedError

    def _learn_from(self, rollout: Rollout) -> None:
        raise NotImplementedError

    def _behave(
        self, fields: Tensors, noise: Any, first: tf.Tensor, draws: Any
    ) -> tuple[tf.Tensor, tf.Tensor, Any]:
        if self._noise_size():
            noise *= 1.0 - first[:, None]
        policy = self.policy
        output, mask = policy.network_output(fields), policy.mask_of(fields)
        action, noise = self._explore(output, mask, noise, draws)
        return action, policy.to_env(action), noise

    def _learn(self, rollout: Rollout) -> None:
        self._steps.assign_add(rollout.reward.shape.num_elements())
        if not self._task.actions.discrete:
            self._metrics.add({"train/action_saturation": tf.abs(rollout.action) > _SATURATED})
        self._learn_from(rollout)

    def _step_once(self, batch: Any) -> dict[str, tf.Tensor]:
        """`_update`, as an XLA program of its own where no larger one holds it."""
        if self._jit != Jit.UPDATE:
            return self._update(batch)
        return dict(self._program("update", self._update, Jit.UPDATE)(batch))

    def _make_loop(self) -> loop.Loop:
        settings, maker, size = self.settings, self._world.maker, self._noise_size()
        learner = loop.Learner(
            self._task,
            self._seed,
            settings.num_envs,
            settings.rollout_length,
            self._action_spec,
            wire_dtype(self._task.actions),
            tf.zeros((settings.num_envs, size)) if size else (),
            self._steps,
            self._draw,
            self._behave,
            self._learn,
            self._metrics.healthy,
        )
        if maker.tensor_env is not None:
            whole = self._jit == Jit.LOOP
            return loop.TensorLoop(learner, maker, self._saved_loop, settings.run_eagerly, whole)
        inline = self._placement.on_host and not settings.run_eagerly and not settings.workers
        if self._jit >= Jit.LEARNING or not inline:
            learner = learner._replace(learn=self._program("learn", self._learn, Jit.LEARNING))
        if settings.workers:
            from tfagents_lite.distributed.collecting import RemoteLoop

            staleness = settings.max_staleness if self._off_policy else None
            return RemoteLoop(learner, maker, self.policy, self._saved_loop, settings, staleness)
        if not inline:
            learner = learner._replace(
                draw=self._program("draw", self._draw, Jit.LEARNING),
                explore=self._program("explore", self._behave, Jit.LEARNING),
            )
        return loop.HostLoop(learner, self._world.stream(self._seed), self._saved_loop, inline)

    def _advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        def work() -> Any:
            if self._loop is None:
                self._loop, self._saved_loop = self._make_loop(), None
            return self._loop.run(-(-steps // self._rollout_steps), info_keys)

        self._previous = {}
        episodes, totals = self._run(work)
        metrics.merge(totals, episodes)
        return totals

    def _gauges(self, steps: int) -> dict[str, float]:
        if self._loop is None or not self.settings.workers:
            return {}
        return self._loop.gauges() | {"workers/updates_per_step": self.updates / max(steps, 1)}

    def _stop_workers(self) -> None:
        if self.settings.workers:
            self._drop_programs()

    def _drop_programs(self) -> None:
        super()._drop_programs()
        if self._loop is not None:
            self._saved_loop = self._loop.snapshot()
            self._loop.close()
            self._loop = None

    def _explore_once(self, fields: Arrays) -> np.ndarray:
        size = self._noise_size()

        def explore(inputs: Tensors) -> Tensors:
            key = stream_key(self._seed, "act", inputs["_draw"])
            noise = inputs["_noise"] if size else ()
            draws = self._draw(tf.reshape(self._steps, [1, 1, 1]), key)
            draws = tf.nest.map_structure(lambda x: x[0], draws)
            held, sent, noise = self._behave(inputs, noise, tf.zeros(1), draws)
            return {"held": held, "sent": sent, "noise": noise if size else inputs["_noise"]}

        noise = self._own.get("noise", np.zeros((1, size), np.float32))
        inputs = {**fields, "_noise": noise, "_draw": np.array(self._draws, np.int64)}
        self._own = self._call("explore", explore, inputs)
        self._draws += 1
        return self._own["sent"]

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        action_mask: Any = None,
        next_action_mask: Any = None,
    ) -> None:
        """Take in one raw transition from your own loop. `update` learns from it."""
        task = self._task
        if self.settings.num_envs != 1:
            raise UsageError(
                f"observe follows one env, but num_envs is {self.settings.num_envs}. Build the "
                "agent from observation_space and action_space, or with num_envs=1."
            )
        if not task.masked and (action_mask is not None or next_action_mask is not None):
            raise UsageError("To learn with action masks, build the agent with masked=True.")
        try:
            reward, terminated, truncated = read_outcome(reward, terminated, truncated)
        except SpaceError as error:
            raise SpaceError(f"Cannot use this transition: {error}.") from None
        before = task.read(observation, action_mask, batched=False)
        after = task.read(next_observation, next_action_mask, batched=False, terminal=terminated)
        if terminated and task.masked:
            after[MASK] = np.ones_like(after[MASK])
        for field in task.inputs if task.frame_stack > 1 else ():
            if not np.array_equal(before[field.name][0, 1:], after[field.name][0, :-1]):
                raise SpaceError(
                    f"Under frame_stack, {field.label} must shift by one frame a step."
                )
        held = self.policy.from_env(action)
        if "sent" in self._own and np.array_equal(
            task.actions.member(self._own["sent"][0]), action
        ):
            held = self._own["held"][0]  # The sample as it was before clipping.
        follows = bool(self._previous) and all(
            np.array_equal(self._previous[name], before[name]) for name in before
        )
        paid, ended, first = np.array([[reward], [terminated], [not follows]], np.float32)
        row = Rollout(before, held[None], paid, ended, after, first)
        self._mark_break()
        self._take(tf.nest.map_structure(lambda x: np.array(x[None]), row))
        self._previous = {} if terminated or truncated else {k: x.copy() for k, x in after.items()}
        if terminated or truncated:
            self._own = {}
        self._requested += 1

    def _mark_break(self) -> None:
        """The envs' next step will not follow from the last one stored."""
        if self._loop is not None:
            if not self._previous:
                self._loop.mark_break()
        elif self._saved_loop and "first/0" in self._saved_loop:
            self._saved_loop["first/0"] = np.ones(1, np.float32)

    def _take(self, step: Rollout) -> None:
        """Store one step of the user's own loop, and count it."""
        raise NotImplementedError

    def update(self) -> dict[str, float]:
        """Learn from what `observe` took in. Returns the logs, or `{}` if it is too early.

        An agent with replay makes one update, once past `warmup_steps`. A2C and PPO learn
        from each whole rollout that is waiting.
        """
        self._require_health("train on")
        return metrics.means(self._run(self._update_on_request)[1])

    def _update_on_request(self) -> None:
        raise NotImplementedError

    def _state(self, replay: bool) -> State:
        running = (self._saved_loop or {}) if self._loop is None else self._loop.snapshot()
        return {
            **prefixed("rewards", self._scale_reward.variables),
            **prefixed("running/loop", running),
            **prefixed("running/own", self._own),
            **prefixed("running/previous", self._previous),
        }

    def _restore(self, stored: Stored) -> None:
        self._scale_reward.restore(stored.under("rewards"))
        self._saved_loop, self._own, self._previous = (
            stored.under(f"running/{part}").arrays() for part in ("loop", "own", "previous")
        )
        if "noise" in self._own and self._own["noise"].shape[1] != self._noise_size():
            del self._own["noise"]

    def close(self) -> None:
        self._drop_programs()
        super().close()
