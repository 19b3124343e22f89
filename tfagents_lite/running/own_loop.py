"""Exploring and taking in steps one at a time, for a loop that the user writes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfagents_lite.envs.batch import read_outcome
from tfagents_lite.errors import SpaceError, UsageError
from tfagents_lite.experience import Rollout
from tfagents_lite.learner import Learner
from tfagents_lite.ops import Tensors
from tfagents_lite.policy import Actor, extras_of
from tfagents_lite.spaces.fields import MASK, InfoColumn
from tfagents_lite.spaces.task import STATE, Arrays
from tfagents_lite.state import StateDict, Stored, prefixed


class OwnLoop:
    """The state behind `act(deterministic=False)` and `observe`."""

    def __init__(
        self, learner: Learner, actor: Actor, num_envs: int, info_columns: Mapping[str, InfoColumn]
    ) -> None:
        self._learner, self._actor, self._task = learner, actor, actor.policy.task
        self._num_envs, self._info_columns = num_envs, info_columns
        # The last action drawn, as the agent holds it and as the env got it, and the next noise.
        self._drawn: Arrays = {}
        self.previous: Arrays = {}
        """The last outcome taken in, unless its episode or `fit` has ended since."""

    def explore(self, fields: Arrays) -> Arrays:
        learner, actor = self._learner, self._actor

        def step(inputs: Tensors) -> Tensors:
            key = learner.key("act", inputs["_draw"])
            draws = actor.draw(learner.steps, 1, 1, key)
            draws = tf.nest.map_structure(lambda x: x[0], draws)
            return actor.explore_flat(inputs, inputs["_noise"], tf.zeros(1), draws)

        noise = self._drawn.get("noise", np.zeros((1, actor.noise_size), np.float32))
        inputs = {**fields, "_noise": noise, "_draw": np.array(learner.draws, np.int64)}
        results = self._actor.call("explore", step, inputs)
        self._drawn = {
            "held": results["held"],
            "noise": results["noise"],
            "sent": results["action"],
            **{name: extras_of(results)[name] for name in actor.unexplored},
        }
        learner.draws += 1
        return results

    def _state_after(self, fields: Arrays, held: np.ndarray, reward: np.ndarray) -> Arrays:
        """The memory's state after a step. The action may have come from anywhere."""

        def step(inputs: Tensors) -> Tensors:
            policy, paid = self._actor.policy, inputs["_reward"]
            results = policy.results(inputs["_held"], policy.features_of(inputs)[1])
            return self._actor.carried(results, paid, tf.zeros_like(paid))

        return self._actor.call("remember", step, fields | {"_held": held, "_reward": reward})

    def read(
        self,
        observations: tuple[Any, Any],
        masks: tuple[Any, Any],
        action: Any,
        outcome: tuple[Any, Any, Any],
        info: Mapping[str, Any] | None,
    ) -> Rollout:
        """Check one raw transition, and return it as a rollout of arrays."""
        task = self._task
        if task.group:
            raise UsageError("observe follows one agent. In a PettingZoo env, use fit.")
        if self._num_envs != 1:
            raise UsageError(
                f"observe follows one env, but num_envs is {self._num_envs}. "
                "Build the agent from observation_space and action_space, or with num_envs=1."
            )
        if not task.masked and any(mask is not None for mask in masks):
            raise UsageError("To learn with action masks, build the agent with masked=True.")
        try:
            reward, terminated, truncated = read_outcome(*outcome)
            extras = {name: x.read(name, info)[None] for name, x in self._info_columns.items()}
        except SpaceError as error:
            raise SpaceError(f"Cannot use this transition: {error}.") from None
        before = task.read(observations[0], masks[0], batched=False)
        after = task.read(observations[1], masks[1], batched=False, terminal=terminated)
        if terminated and task.masked:
            after[MASK] = np.ones_like(after[MASK])
        for field in task.inputs if task.frame_stack > 1 else ():
            if not np.array_equal(before[field.name][0, 1:], after[field.name][0, :-1]):
                raise SpaceError(
                    f"Under frame_stack, {field.label} must shift by one frame a step."
                )
        if task.rows:
            action = task.actions.member(task.rows.actions_of([action])[0])
        held, drawn = self._actor.policy.head.from_env(action), self._drawn
        extras |= self._actor.unexplored
        if "sent" in drawn and task.actions.is_member_of(drawn["sent"][0], action):
            held = drawn["held"][0]  # The sample as it was before clipping.
            extras |= {name: x for name, x in drawn.items() if name in self._actor.unexplored}
        follows = bool(self.previous) and all(
            np.array_equal(self.previous[name], before[name]) for name in before
        )
        paid, ended, first = np.array([[reward], [terminated], [not follows]], np.float32)
        state, following = {}, {}
        if memory := self._actor.policy.memory:
            state = {STATE: self.previous[STATE] if follows else memory.zeros(1)}
            following = self._state_after(before | state, held[None], paid)
        extras |= extras_of(state) | self._actor.columns_for(before | state, held[None])
        self.previous = {k: x.copy() for k, x in after.items()} | following
        if terminated or truncated:
            self._drawn, self.previous = {}, {}
        row = Rollout(before, held[None], paid, ended, after, first, extras)
        step: Rollout = tf.nest.map_structure(lambda x: np.array(x[None]), row)
        return step

    def state(self, replay: bool) -> StateDict:
        return prefixed("running/own", self._drawn) | prefixed("running/previous", self.previous)

    def restore(self, stored: Stored) -> None:
        self._drawn = stored.under("running/own").arrays()
        self.previous = stored.under("running/previous").arrays()
        if "noise" in self._drawn and self._drawn["noise"].shape[1] != self._actor.noise_size:
            del self._drawn["noise"]
