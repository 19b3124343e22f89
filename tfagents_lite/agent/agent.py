"""What every agent can do."""

import contextlib
import os
import secrets
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import keras
import numpy as np
import tensorflow as tf
from gymnasium import Space

from tfagents_lite import presets
from tfagents_lite.agent import restoring, saving
from tfagents_lite.agent.acting import Calls
from tfagents_lite.agent.changes import Request
from tfagents_lite.agent.envs import AgentEnvs, StoredEnv
from tfagents_lite.agent.learner import Learner
from tfagents_lite.checkpoints.settings import encode_settings
from tfagents_lite.envs.batch import Totals
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.networks.models import seeded
from tfagents_lite.policies.preprocessing import Tensors
from tfagents_lite.reporting.history import History
from tfagents_lite.running import fitting
from tfagents_lite.running.evaluation import Best, Evaluation, Evaluator
from tfagents_lite.seeds import derive_seed
from tfagents_lite.settings import AgentSettings
from tfagents_lite.spaces.task import Arrays
from tfagents_lite.state import State, Stored
from tfagents_lite.values import whole_number


class Agent(Learner):
    """The base of all agents.

    Args:
        env: A Gymnasium id, an env, a function that returns one, a `VectorEnv`, a
            `tfl.envs.Environment`, or the id of a TensorFlow twin such as `"tf/CartPole-v1"`.
        seed: Determines the whole run. By default one is drawn, and kept as `seed`.
        observation_space: With `action_space` and no env, for use in your own loop.
        action_space: See `observation_space`.
        masked: With no env, whether each observation comes with an `action_mask` argument.
        **settings: Fields of the agent's `Settings` class.
    """

    Settings: ClassVar[type[AgentSettings]] = AgentSettings

    def __init__(
        self,
        env: Any = None,
        *,
        seed: int | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        masked: bool = False,
        **settings: Any,
    ) -> None:
        stored: StoredEnv | None = settings.pop("_stored", None)
        seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, least=0)
        given = self.Settings.read(type(self).__name__, settings)
        self._world = AgentEnvs(env, (observation_space, action_space), masked, given, stored)
        self.stop_training = False
        self.best: Best | None = None
        self._requested = self._draws = 0
        self._preset_steps: int | None = None
        self._unscored_step: int | None = None  # Where an evaluation was cut short.
        self._score: dict[str, Any] | None = None
        self.setting_changes: list[dict[str, Any]] = []
        """What `configure` and `load` have changed: `step`, `setting`, `before` and `after`."""
        self._assemble(seed, {})

    def _assemble(self, seed: int, reusable: Mapping[Any, Any]) -> None:
        self._saved_loop: Arrays | None = None
        self._start(self._world.task, self._world.settings, seed, reusable)
        before = set(vars(self))
        with self._placement.scope(), seeded(derive_seed(seed, "weights")):
            self.build()
            self._prepare()
        self._from_build, self._reusable = set(vars(self)) - before, {}
        self._call = Calls(self._placement, self._models(), self.settings.run_eagerly)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.Settings.model_fields and sys._getframe(1).f_locals.get("self") is not self:
            held = getattr(self, name, None)
            if held is None or isinstance(held, keras.Layer | keras.Optimizer | keras.Variable):
                warnings.warn(
                    f"Assigning agent.{name} changes no setting. Use agent.configure({name}=...).",
                    stacklevel=2,
                )
        super().__setattr__(name, value)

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
                with a warning if they are of another env.
            **changes: New values of settings that are not fixed.
        """
        restoring.configure(self, env, Request(changes, seed, replay))

    @classmethod
    def from_preset(cls, env_id: str, **overrides: Any) -> Self:
        """An agent with settings tuned for a known task. `fit()` then needs no step count."""
        preset = presets.find([base.__name__ for base in cls.__mro__], env_id)
        agent = cls(env_id, **preset.with_overrides(overrides))
        agent._preset_steps = preset.steps
        return agent

    def _prepare(self) -> None:
        """Create what training needs beside the networks."""

    def _advance(self, steps: int, info_keys: Sequence[str]) -> Totals:
        """Train for about `steps` steps: at least one rollout, and no needless further one."""
        raise UsageError(
            f"{type(self).__name__} has no way to gather experience. Subclass an algorithm, "
            "such as tfl.DQN or tfl.A2C, and override its train_step."
        )

    def _before_policy_changes(self) -> None:
        """Called before `fit` or `set_weights` moves the policy."""

    def _use_averages(self) -> bool:
        with self._placement.scope():
            return self._optimizers.use_averages()

    def _stop_workers(self) -> None:
        """Leave no Ray process behind. The next `fit` starts new ones."""

    def _gauges(self, steps: int) -> dict[str, float]:
        """Values that are logged as they stand, not averaged over an epoch."""
        return {}

    @property
    def observation_space(self) -> Space:
        """What `act` takes: the env's space, stacked on a new first axis under `frame_stack`."""
        return self._task.observation_space

    @property
    def action_space(self) -> Space:
        return self._task.actions.space

    def fit(
        self,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | Literal["auto"] = "auto",
        steps_per_epoch: int | None = None,
    ) -> History:
        """Train for `steps` more steps.

        Args:
            steps: The running total is rounded up to a whole rollout. An agent from
                `from_preset` defaults to the preset's budget.
            callbacks: Keras callbacks, such as those in `tfl.callbacks`.
            verbose: 0 is silent, 2 prints plain lines, and 1 or `"auto"` shows a bar if it can.
            steps_per_epoch: Callbacks get logs whenever `steps` passes a multiple of this.
                The default is about a hundredth of the run, and at least 1,000.
        """
        if steps is None and self._preset_steps is None:
            raise SettingsError("fit needs the number of steps, such as fit(50_000).")
        steps = whole_number("steps", self._preset_steps if steps is None else steps, least=0)
        self._require_health("train on")
        self._world.maker  # noqa: B018 - fails now if there is no env
        run = fitting.Fit(self, self._requested + steps, callbacks, verbose, steps_per_epoch)
        self._requested += steps
        self._score = None
        self._before_policy_changes()
        try:
            return run.run()
        except BaseException:
            self._stop_workers()
            raise
        finally:
            # What was asked for but not done is forgotten; what was done in excess is credited.
            self._requested = min(self._requested, self.steps)

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool = True) -> Any:
        """One action for one raw observation. `deterministic=False` explores as training does."""
        fields = self._task.read(observation, action_mask, batched=False)
        actions = self._best_actions(fields) if deterministic else self._explore_once(fields)
        return self._task.actions.member(actions[0])

    def _best_actions(self, fields: Arrays) -> np.ndarray:
        return self._call("act", lambda x: {"action": self.policy.act(x)}, fields)["action"]

    def _explore_once(self, fields: Arrays) -> np.ndarray:
        raise NotImplementedError

    def predict(self, observations: Any, action_mask: Any = None) -> dict[str, np.ndarray]:
        """The outputs of an export's `details` signature, for a batch of raw observations."""
        fields = self._task.read(observations, action_mask, batched=True)
        return self._call("details", self.policy.details, fields)

    def value(self, observations: Any, action_mask: Any = None) -> np.ndarray:
        """The critic's estimate for each of a batch: max Q, V, or Q(s, policy(s)).

        It is in the units of the env's rewards, also under `normalize_rewards`.
        """
        fields = self._task.read(observations, action_mask, batched=True)
        return self._call("value", lambda x: {"value": self._raw_value(x)}, fields)["value"]

    def _raw_value(self, fields: Tensors) -> tf.Tensor:
        return self._value(fields)

    def _value(self, fields: Tensors) -> tf.Tensor:
        raise UsageError(f"{type(self).__name__} has no critic, so it estimates no value.")

    def evaluate(
        self,
        env: Any = None,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
    ) -> Evaluation:
        """Score the deterministic policy on raw rewards, without touching its training.

        Args:
            env: Where to play. By default, new copies of the agent's env.
            episodes: How many to play.
            seed: Determines the episodes. By default they are new each time.
            max_steps: Cuts each episode. The default is the env's time limit, or 30,000.
        """
        evaluator = self._world.evaluator(env)
        try:
            return self._evaluate(evaluator, episodes, seed, max_steps)
        finally:
            evaluator.close()

    def _evaluate(self, evaluator: Evaluator, *arguments: Any) -> Evaluation:
        result = evaluator.run(self._best_actions, *arguments)
        self._score = {
            "env": evaluator.maker.name,
            "mean_return": result.mean_return,
            "std_return": result.std_return,
            "episodes": len(result.returns),
            "updates": self.updates,
        }
        return result

    def get_weights(self) -> list[np.ndarray]:
        """Every network's weights, with the targets' and the observation statistics."""
        return [np.array(weight) for weight in self._attributes().weights().values()]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Take what `get_weights` gave. Optimizers, replay and counters stay as they are."""
        mine = self._attributes().weights().values()
        shapes = [tuple(weight.shape) for weight in mine]
        if shapes != [np.shape(weight) for weight in weights]:
            raise SettingsError(f"set_weights needs {len(mine)} arrays, of the shapes {shapes}.")
        self._before_policy_changes()
        for weight, value in zip(mine, weights, strict=True):
            weight.assign(value)
        self._diverged, self._score = False, None

    @contextlib.contextmanager
    def _at_best(self) -> Iterator[None]:
        """Wear the best weights for a while, if there are any."""
        weights, diverged, score = self.get_weights(), self._diverged, self._score
        try:
            if self.best is not None:
                self.set_weights(self.best.weights)
            yield
        finally:
            self.set_weights(weights)
            self._diverged, self._score = diverged, score

    def get_config(self) -> dict[str, Any]:
        """The settings as JSON values, which is how a checkpoint holds them."""
        return encode_settings(dict(self.settings), self._built)

    def save(self, path: str | os.PathLike[str], replay: bool = True) -> Path:
        """Write the whole training state to one file, atomically. `tfl.load` reads it."""
        return saving.save(self, Path(path), replay)

    def export(
        self,
        base_path: str | os.PathLike[str],
        format: Literal["savedmodel", "litert"] = "savedmodel",
        keep: int | None = None,
    ) -> Path:
        """Publish the policy as the next version under `base_path`, and return its path.

        Args:
            base_path: The folder that TF Serving watches.
            format: `"litert"` writes `model.tflite`, which has no checks of its inputs.
            keep: Remove all but this many of the newest versions.
        """
        from tfagents_lite.serving.export import export

        self._require_health("export")
        with tf.device(self._placement.device):
            return export(self.policy, Path(base_path), saving.card(self), format, keep)

    def _state(self, replay: bool) -> State:
        """The state that no attribute holds, such as the replay and the episodes in progress."""
        return {}

    def _restore(self, stored: Stored) -> None:
        """Take what `_state` gave."""

    def close(self) -> None:
        """Close the envs that the agent made, and stop its processes. It can still act."""
        self._world.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._world.name or 'no env'}, {self.steps:,} steps>"
