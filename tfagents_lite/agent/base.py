"""Using an agent between calls of `fit`: acting, scoring, changing and storing it."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf
from gymnasium import Space

from tfagents_lite.agent import restoring, saving
from tfagents_lite.agent.changes import Request
from tfagents_lite.agent.parts import Parts
from tfagents_lite.checkpoints.archive import Lineage
from tfagents_lite.compute import metrics
from tfagents_lite.compute.calls import holding
from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.policies.policy import Policy
from tfagents_lite.running.evaluation import Best, Evaluation, Evaluator
from tfagents_lite.running.playable import Playable
from tfagents_lite.spaces.task import NEXT_STATE, Arrays, Memory, Task, read_state

_Settings = TypeVar("_Settings", covariant=True)


class _HasSettings(Protocol[_Settings]):
    """Lets a type checker see that `settings` is of the agent's own `Settings` class."""

    _parts: Parts

    @property
    def Settings(self) -> type[_Settings]: ...


class BaseAgent(Playable):
    policy: Policy
    """The Keras model that acts, from raw observations to the env's actions."""
    best: Best | None
    """The best evaluation so far, which `tfl.callbacks.Evaluate` keeps."""
    setting_changes: list[dict[str, Any]]
    """What `configure` and `load` have changed: `step`, `setting`, `before` and `after`."""
    unscored_step: int | None
    """The step whose evaluation was cut short, if any. The next `fit` makes up for it."""
    _parts: Parts

    @functools.cached_property
    def _lineage(self) -> Lineage:
        return Lineage()

    @property
    def settings(self: _HasSettings[_Settings]) -> _Settings:
        """The frozen settings, with the defaults filled in."""
        return cast(_Settings, self._parts.settings)

    @property
    def seed(self) -> int:
        return self._parts.learner.seed

    @property
    def steps(self) -> int:
        """Transitions seen so far, summed over the envs."""
        holding.refuse()
        return int(self._parts.learner.steps.numpy())

    @property
    def requested_steps(self) -> int:
        """The steps asked for so far. `steps` is more by the rounding to a whole rollout."""
        return self._parts.learner.requested

    @property
    def updates(self) -> int:
        """Calls of `train_step` so far."""
        holding.refuse()
        return int(self._parts.learner.updates.numpy())

    @property
    def offline_updates(self) -> int:
        """Updates that `imitate` and `fit_offline` have made. They leave `steps` as it is."""
        return int(self._parts.learner.offline_updates.numpy())

    @property
    def timeline_step(self) -> int:
        """`steps` plus `offline_updates`: what logs, checkpoints and callbacks count by."""
        return self.steps + self.offline_updates

    @property
    def device(self) -> str:
        """Where the networks are, such as `"GPU:0"`."""
        return str(self._parts.learner.placement)

    @property
    def observation_space(self) -> Space:
        """What `act` takes: the env's space, stacked on a new first axis under `frame_stack`."""
        return self._parts.envs.task.observation_space

    @property
    def action_space(self) -> Space:
        return self._parts.envs.task.actions.space

    def describe(self) -> dict[str, Any]:
        """The names of the `agent` and its `env`, and the `seed`."""
        return {"agent": type(self).__name__, "env": self._parts.envs.title, "seed": self.seed}

    def configure(
        self,
        env: Any = None,
        *,
        seed: int | None = None,
        replay: bool | None = None,
        **changes: Any,
    ) -> None:
        """Change settings in place, by the same rules as `tfl.load`.

        If a change is refused, the agent stays as it was.

        Args:
            env: Another env with the same spaces, to go on training in.
            seed: Determines the rest of the run.
            replay: Whether to keep the steps that the agent has stored. By default they stay,
                unless the env or its `env_kwargs`, `wrappers` or `reset_options` change.
            **changes: New values of settings that are not fixed.
        """
        restoring.configure(self._parts, env, Request(changes, seed, replay))

    def _policy_memory(self) -> Memory | None:
        return self._parts.require_whole().actor.policy.memory

    def _act_from(
        self, observation: Any, mask: Any, deterministic: bool, state: Arrays
    ) -> tuple[Any, np.ndarray | None]:
        parts = self._parts
        fields = parts.envs.task.read(observation, mask, batched=False) | state
        results = parts.actions(fields) if deterministic else parts.explore(fields)
        return parts.envs.task.actions.member(results["action"][0]), results.get(NEXT_STATE)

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
        parts = self._parts.require_whole()
        seen, masks = (observation, next_observation), (action_mask, next_action_mask)
        step = parts.own_loop.read(seen, masks, action, reward, terminated, truncated)
        if step.first.any():
            parts.trainer.mark_break()
        parts.experience.add(step)
        parts.learner.requested += 1

    def update(self) -> dict[str, float]:
        """Learn from what `observe` took in. Returns the logs, or `{}` if it is too early.

        An agent with replay makes one update, once past `warmup_steps`. A2C and PPO learn
        from each whole rollout that is waiting.
        """
        parts = self._parts.require_whole()
        parts.learner.require_health("train on")
        parts.offline.go_online()
        return metrics.means(parts.learner.run(parts.experience.train)[1])

    def _batch(self, observations: Any, mask: Any, state: Any, reward: Any) -> Arrays:
        fields = self._parts.envs.task.read(observations, mask, batched=True)
        rows = len(next(iter(fields.values())))
        return fields | read_state(self.policy.memory, state, reward, rows)

    def predict(
        self, observations: Any, action_mask: Any = None, *, state: Any = None, reward: Any = None
    ) -> dict[str, np.ndarray]:
        """The outputs of an export's `details` signature, for a batch of raw observations.

        With memory it needs each row's `state`, and with `memory_inputs` perhaps its last `reward`.
        """
        fields = self._batch(observations, action_mask, state, reward)
        return self._parts.call("details", self.policy.details, fields)

    def value(
        self, observations: Any, action_mask: Any = None, *, state: Any = None, reward: Any = None
    ) -> np.ndarray:
        """The critic's estimate for each of a batch: max Q, V, or Q(s, policy(s)).

        It is in the units of the env's rewards. With memory it needs what `predict` does.
        """
        parts = self._parts.require_whole()
        fields = self._batch(observations, action_mask, state, reward)
        unscaled = parts.experience.scale_reward.unscaled
        return parts.call("value", lambda x: {"value": unscaled(parts.value(x))}, fields)["value"]

    def evaluate(
        self,
        env: Any = None,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        deterministic: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> Evaluation:
        """Score the policy on raw rewards, without touching its training.

        Args:
            env: Where to play. By default, new copies of the agent's env, with the values that
                `envs.set_attr` has set.
            episodes: How many to play.
            seed: Determines the episodes. By default they are new each time.
            max_steps: Cuts each episode. The default is the env's time limit, or 30,000.
            deterministic: False samples the actions, if the policy is stochastic.
            options: Passed to `reset`, in place of the setting `reset_options`.
        """
        with self.evaluator(env, options=options) as evaluator:
            return evaluator.run(episodes, seed, max_steps, deterministic)

    def _env_for(self, env: Any, extra: Mapping[str, Any], **shaping: Any) -> tuple[EnvMaker, Task]:
        return self._parts.envs.separate(env, extra, **shaping), self._parts.envs.task

    def _own_task(self) -> Task:
        return self._parts.envs.task

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> Arrays:
        if draw is not None and not self.policy.head.stochastic:
            raise UsageError(
                f"{type(self).__name__}'s policy is deterministic, so it cannot sample."
            )
        return self._parts.actions(fields, draw)

    def _evaluator(self, maker: EnvMaker, task: Task) -> Evaluator:
        def note(result: Evaluation) -> None:
            self._parts.score = {
                "env": maker.title,
                "mean_return": result.mean_return,
                "std_return": result.std_return,
                "episodes": len(result.returns),
                "updates": (self.updates, self.offline_updates),
            }

        return Evaluator(maker, task, self._acting(task), self._parts.settings.subprocess, note)

    def named_weights(self) -> dict[str, keras.Variable]:
        """The variables behind `get_weights`, by names such as `"q_network/0"`."""
        return self._parts.learner.attributes().weights()

    def get_weights(self) -> list[np.ndarray]:
        """Every network's weights, with the targets' and the observation statistics."""
        return [np.array(weight) for weight in self._parts.learner.attributes().weights().values()]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Take what `get_weights` gave. Optimizers, replay and counters stay as they are."""
        parts = self._parts.require_whole()
        mine = parts.learner.attributes().weights().values()
        shapes = [tuple(weight.shape) for weight in mine]
        if shapes != [np.shape(weight) for weight in weights]:
            raise SettingsError(f"set_weights needs {len(mine)} arrays, of the shapes {shapes}.")
        parts.experience.before_policy_changes()
        for weight, value in zip(mine, weights, strict=True):
            weight.assign(value)
        parts.learner.diverged, parts.score = False, None

    @contextlib.contextmanager
    def using_best(self) -> Iterator[None]:
        """Temporarily use the weights of `best`, if there is one."""
        parts = self._parts
        weights, diverged, score = self.get_weights(), parts.learner.diverged, parts.score
        try:
            if self.best is not None:
                self.set_weights(self.best.weights)
            yield
        finally:
            self.set_weights(weights)
            parts.learner.diverged, parts.score = diverged, score

    def get_config(self, redacted: bool = False) -> dict[str, Any]:
        """The settings as JSON values, which is how a checkpoint holds them: without secrets.

        With `redacted`, the text that your own env or wrapper is given is left out too.
        """
        return (saving.redacted_config if redacted else saving.config)(self._parts)

    def save(self, path: str | os.PathLike[str], replay: bool = True) -> Path:
        """Write the whole training state to one file, atomically. `tfl.load` reads it."""
        return saving.save(self._parts, Path(path), replay)

    def export(
        self,
        base_path: str | os.PathLike[str],
        format: Literal["savedmodel", "onnx", "litert"] = "savedmodel",
        keep: int | None = None,
    ) -> Path:
        """Publish the policy as the next version under `base_path`, and return its path.

        Args:
            base_path: The folder that TF Serving watches.
            format: `"onnx"` gives `model.onnx`, `"litert"` `model.tflite`. Neither checks inputs.
            keep: Remove all but this many of the newest exports for the same env.
        """
        from tfagents_lite.serving.export import export

        self._parts.learner.require_health("export")
        self._parts.envs.refuse_normalizers(among=["NormalizeObservation"])
        with tf.device(self._parts.learner.placement.device):
            return export(self.policy, Path(base_path), saving.card(self._parts), format, keep)

    def close(self) -> None:
        """Close the envs that the agent made, and stop its processes. It can still act."""
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        env = self._parts.envs.title or "no env"
        with tf.init_scope():  # AutoGraph's warnings ask for this while it traces.
            return f"<{type(self).__name__} on {env}, {self.steps:,} steps>"
