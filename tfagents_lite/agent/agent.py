"""`Agent`: `fit`, and the methods that an algorithm is written with."""

import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, cast

import keras
import tensorflow as tf
from gymnasium import Space

from tfagents_lite.agent import logs, presets
from tfagents_lite.agent.base import BaseAgent
from tfagents_lite.agent.courses import FromData, Online
from tfagents_lite.agent.envs import AgentEnvs
from tfagents_lite.agent.live_envs import LiveEnvs
from tfagents_lite.agent.offline import Lesson
from tfagents_lite.agent.output_checks import output_problem
from tfagents_lite.agent.parts import Parts
from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.experience import Experience, Generations, Replay
from tfagents_lite.experience.dataset import Dataset
from tfagents_lite.experience.transitions import Transitions
from tfagents_lite.exploration import Exploration
from tfagents_lite.heads import Head
from tfagents_lite.learning import gradients
from tfagents_lite.learning.gradients import Trainable
from tfagents_lite.networks import ModelSource
from tfagents_lite.policies.policy import Policy
from tfagents_lite.running.fitting import Fit
from tfagents_lite.running.reports import History
from tfagents_lite.settings import AgentSettings, Kind
from tfagents_lite.startup import require_own_threads
from tfagents_lite.values import whole_number

_T = TypeVar("_T")


class _Replaceable(Generic[_T]):
    """A read-only property whose name a subclass may take for an attribute of its own."""

    def __init__(self, read: Callable[[Any], _T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, agent: Any, kind: Any = None) -> _T:
        return cast(_T, self) if agent is None else self._read(agent)


class Agent(BaseAgent):
    """The base of all agents. An algorithm gives it `Settings`, `build` and `train_step`.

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
    reward_powers: ClassVar[dict[str, int]] = {"train/q_value": 1, "train/value": 1}
    """The logs of `train_step` that are put back into the env's units: 1 for a value, 2 for a
    squared error."""
    optimizer: keras.Optimizer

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
        require_own_threads()
        self._parts = parts = settings.pop("_parts", None) or Parts()
        seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, least=0)
        given = self.Settings.read(type(self).__name__, settings)
        envs = AgentEnvs(env, (observation_space, action_space), masked, given, parts.stored_env)
        self.stop_training = False
        self.best, self.setting_changes, self.unscored_step = None, [], None
        parts.assemble(self, envs, seed, {})

    @classmethod
    def from_preset(cls, env_id: str, **overrides: Any) -> Self:
        """An agent with settings tuned for a known task. `fit()` then needs no step count."""
        preset = presets.find([base.__name__ for base in cls.__mro__], env_id)
        agent: Self = cls(env_id, **preset.with_overrides(overrides))
        agent._parts.preset_steps = preset.steps
        return agent

    def __setattr__(self, name: str, value: Any) -> None:
        for kind in (Exploration, Experience):
            if isinstance(value, kind) and name == kind.__name__.lower():
                if not ("_parts" in vars(self) and self._parts.building):
                    raise UsageError(f"An agent's {name} can only be set in build.")
                self._parts.chosen[kind] = value
        if _caller() is not self and "_parts" in vars(self) and not self._parts.building:
            _refuse_assignment(self, name)
        replaced = vars(self).get(name)
        super().__setattr__(name, value)
        if isinstance(replaced, keras.Optimizer) and self._parts.building:
            self._parts.learner.forget_unless_held(replaced)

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
        parts = self._parts.require_whole()
        if steps is None and parts.preset_steps is None:
            raise SettingsError("fit needs the number of steps, such as fit(50_000).")
        steps = whole_number("steps", parts.preset_steps if steps is None else steps, least=0)
        return Fit(parts, Online(parts, steps), callbacks, verbose, steps_per_epoch).run()

    def imitate(
        self,
        dataset: Dataset,
        updates: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | Literal["auto"] = "auto",
        steps_per_epoch: int | None = None,
        validation_split: float = 0.1,
    ) -> History:
        """Clone the dataset's actions for `updates` more updates. It needs no env.

        It logs `loss/imitation`, and `loss/held_out` on the share `validation_split` of the
        episodes. The other arguments are as in `fit`. A later `fit` goes on cloning, ever
        less, for `cloning_steps`.
        """
        if isinstance(self._parts.require_whole().experience, Generations):
            raise UsageError(f"{type(self).__name__} follows no gradient, so it cannot imitate.")
        lesson = Lesson(Transitions(dataset, self._parts.envs.task), validation_split)
        logs.split(lesson.steps, validation_split)
        course = FromData(self._parts, lesson, whole_number("updates", updates, least=0))
        return Fit(self._parts, course, callbacks, verbose, steps_per_epoch).run()

    def fit_offline(
        self,
        dataset: Dataset,
        updates: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        verbose: int | Literal["auto"] = "auto",
        steps_per_epoch: int | None = None,
    ) -> History:
        """Make `updates` more updates from the dataset alone, in an agent with replay.

        The setting `conservatism` says how near to the logged actions the policy stays.
        The other arguments are as in `fit`. The agent's own replay is not touched.
        """
        _replay_of(self._parts, "fit_offline")
        lesson = Lesson(Transitions(dataset, self._parts.envs.task))
        course = FromData(self._parts, lesson, whole_number("updates", updates, least=0))
        return Fit(self._parts, course, callbacks, verbose, steps_per_epoch).run()

    def remember(self, dataset: Dataset) -> None:
        """Add the dataset to the replay. It counts no steps, so schedules do not move."""
        replay, parts = _replay_of(self._parts, "remember"), self._parts
        steps = Transitions(dataset, parts.envs.task)
        logs.accept(steps, parts.settings, cloning=False)
        replay.remember(steps)
        parts.offline.take_in(steps)
        parts.trainer.mark_break()
        parts.own_loop.previous = {}

    def build(self) -> None:
        """Create the networks and optimizers, `policy`, `exploration` and `experience`.

        Any model, optimizer or variable that it keeps as an attribute is saved with the agent.
        """
        raise UsageError(f"{type(self).__name__} has no build method. Subclass an algorithm.")

    def train_step(self, batch: Any, key: tf.Tensor) -> dict[str, tf.Tensor]:
        """Make one update, and return the scalars to log. `key` is an int32 pair."""
        raise UsageError(f"{type(self).__name__} has no train_step method.")

    def estimate_value(self, features: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """Each row's value from the encoder's features, for `value` and for `Advantages`."""
        raise UsageError(f"{type(self).__name__} has no critic, so it estimates no value.")

    def settings_changed(self, names: frozenset[str]) -> None:
        """Extend it to restart a learnt value when `configure` or `load` has changed `names`."""

    def trainable_changed(self) -> None:
        """Called before training goes on, if weights may have been frozen or unfrozen."""

    def use_averages(self) -> bool:
        """Put the averages of optimizers with `use_ema` into the weights. Returns if any has."""
        with self._parts.learner.placement.scope():
            return self._parts.learner.optimizers.use_averages()

    @_Replaceable
    def envs(self) -> LiveEnvs:
        """The training envs, with `call`, `get_attr` and `set_attr`, as for a curriculum."""
        return LiveEnvs(self._parts.access_envs, self.settings.num_envs)

    @_Replaceable
    def step_count(self) -> tf.Variable:
        """`steps`, for use in `train_step`."""
        return self._parts.learner.steps

    @_Replaceable
    def update_count(self) -> tf.Variable:
        """`updates`, for use in `train_step`. The first one sees 0."""
        return self._parts.learner.updates

    @_Replaceable
    def feature_size(self) -> int:
        """How many features the encoder from `make_encoder` gives."""
        return int(self._parts.models.features.shape[1])

    def make_encoder(self, trunk: ModelSource | None = None) -> keras.Layer:
        """The `encoder` of the settings or the default one, followed by any `trunk`."""
        return self._parts.models.encoder(trunk)

    def make_network(
        self,
        name: str,
        default: ModelSource,
        outputs: int | Head | Sequence[int],
        action_size: int | None = None,
    ) -> keras.Layer:
        """The model of the setting `name`, or else `default`, built on the encoder's features.

        `outputs` is the size that it must give, a choice of sizes, or the head that reads it.
        With `action_size` it takes `[features, action]`.
        """
        inputs = features = self._parts.models.features
        if action_size is not None:
            inputs = [features, tf.zeros((features.shape[0], action_size))]
        parts, head = self._parts, outputs if isinstance(outputs, Head) else None
        sizes = [head.size] if head else tf.nest.flatten(outputs)
        model = parts.models.network(name, default, inputs, sizes)
        # What an algorithm's other networks stand for is not known here.
        known = head or name in ("critic", "q_network") or self.Settings.is_built_in(name)
        loaded = parts.stored_env is not None
        if known and name in parts.models.given and (loaded or not parts.models.reusable):
            found = output_problem(name, model, inputs, head or sizes)
            if found and not loaded:
                raise SettingsError(found)
            parts.models.objection = parts.models.objection or found
        return model

    def make_twin(self, model: keras.Layer) -> keras.Layer:
        """A second model like one from `make_network`, with other starting weights."""
        return self._parts.models.twin(model, type(self).__name__)

    def make_target(self, model: keras.Layer) -> keras.Layer:
        """A copy of `model`, which follows it as `schedule_targets` says."""
        target = self._parts.models.target(model)
        self._parts.learner.targets.made.append((target, model))
        return target

    def schedule_targets(
        self, tau: float, every_updates: int = 1, every_steps: int | None = None
    ) -> None:
        """Move each target the share `tau` of the way, by updates or else by `every_steps`."""
        targets = self._parts.learner.targets
        targets.rate, targets.every_steps = tau, every_steps
        targets.every_updates = None if every_steps else every_updates

    def make_policy(self, encoder: keras.Layer, network: keras.Layer, head: Head) -> Policy:
        """The model that acts and is exported. Use its `head` from then on."""
        return self._parts.models.policy(encoder, network, head)

    def make_optimizer(
        self, model: Trainable | Sequence[Trainable], learning_rate: Any = None
    ) -> keras.Optimizer:
        """A new optimizer of the kind in the settings, ready for a model or a list of them."""
        return self._parts.learner.optimizers.make(gradients.as_list(model), learning_rate)

    def minimize(
        self,
        loss_function: Callable[[], Any],
        model: Trainable | Sequence[Trainable],
        optimizer: keras.Optimizer,
        share: Any = 1.0,
    ) -> Any:
        """Take a gradient step, or that `share` of one, on a model or a list.

        It returns the result of `loss_function`.
        That is a mean loss, or a tuple that starts with one. This adds the models' regularizers,
        scales the loss, sums over replicas, clips to any `max_gradient_norm`, and logs the norm.
        A loss that is not finite leaves the weights alone and stops training. For a part of the
        policy, it also adds the term that `conservatism` or `cloning_steps` asks for.
        """
        limit = getattr(self.settings, "max_gradient_norm", None)
        parts = gradients.as_list(model)
        result, norm, finite = gradients.minimize(
            loss_function, parts, optimizer, limit, self._parts.learner.extra_loss(parts), share
        )
        name = next((k for k, v in vars(self).items() if v is optimizer), "optimizer")
        prefix = name.removesuffix("optimizer").lstrip("_")
        self._parts.learner.metrics.add_update(finite, {f"train/{prefix}gradient_norm": norm})
        return result

    def every(
        self, updates: int, function: Callable[..., Mapping[str, tf.Tensor]], *tensors: Any
    ) -> None:
        """In `train_step`, call `function(*tensors)` once per `updates`, and log its scalars."""
        learner = self._parts.learner

        def logged(*tensors: Any) -> None:
            learner.log(function(*tensors))

        if updates == 1:
            logged(*tensors)
        else:
            learner.penalized |= (
                tf.executing_eagerly()
            )  # It may be skipped, and then shows nothing.
            learner.placement.when(tf.equal((learner.updates + 1) % updates, 0), logged, *tensors)


def _replay_of(parts: Parts, method: str) -> Replay:
    agent, experience = parts.agent, parts.require_whole().experience
    if not isinstance(experience, Replay):
        raise UsageError(
            f"{type(agent).__name__} has no replay, so it cannot {method}. "
            "Use imitate, or DQN, DDPG, TD3, SAC or XQC."
        )
    return experience


def _refuse_assignment(agent: Agent, name: str) -> None:
    """Raise if a user's assignment to this attribute would not reach training."""
    built = name in agent._parts.from_build  # noqa: SLF001
    if (name in vars(agent) and not built) or getattr(getattr(type(agent), name, 0), "fset", None):
        return  # A subclass's own attribute or property.
    if name in agent.Settings.model_fields or name in ("env", "seed"):
        advice = f"Use agent.configure({name}=...)."
        if agent.Settings.declared_kind(name) == Kind.FIXED:
            advice = f"Nor can agent.configure change it: give {name} to a new agent."
        raise SettingsError(f"Assigning agent.{name} changes no setting. {advice}")
    if built and isinstance(vars(agent).get(name), keras.Layer | keras.Optimizer):
        raise SettingsError(
            f"agent.{name} cannot be replaced, since training and saving go on with the one that "
            "build made. Change its weights in place, or its settings with agent.configure."
        )


def _caller() -> Any:
    """The object whose method is assigning an attribute, if any."""
    return sys._getframe(2).f_locals.get("self")  # noqa: SLF001 - documented, despite its name
