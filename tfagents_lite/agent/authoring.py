"""What an algorithm defines, and the methods that it is written with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.agent import saving
from tfagents_lite.agent.builder import Builder
from tfagents_lite.errors import UsageError
from tfagents_lite.heads import Head
from tfagents_lite.learner import Learner
from tfagents_lite.models import ModelSource
from tfagents_lite.optimizers import Trainable, as_list, safe_step
from tfagents_lite.policy import ActorColumn, Policy
from tfagents_lite.running.training_envs import TrainingEnvs
from tfagents_lite.spaces.fields import InfoColumn
from tfagents_lite.tunables import Tunables
from tfagents_lite.values import whole_number


class Authoring:
    """The part of `Agent` that `build` and `train_step` use."""

    _envs: TrainingEnvs
    _learner: Learner
    _builder: Builder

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

    @property
    def tunables(self) -> Tunables:
        """The continuous settings as variables, for use in `build` and `train_step`."""
        return self._learner.tunables

    @property
    def step_count(self) -> tf.Variable:
        """`steps`, for use in `train_step`."""
        return self._learner.steps

    @property
    def update_count(self) -> tf.Variable:
        """`updates`, for use in `train_step`. The first one sees 0."""
        return self._learner.updates

    @property
    def feature_size(self) -> int:
        """How many features the encoder from `make_encoder` gives."""
        return int(self._builder.features.shape[1])

    @property
    def env_state_size(self) -> int:
        """How many numbers the env's `state()` has, under `central_critic`. Otherwise 0."""
        group = self._envs.task.group
        return group.state_size if group else 0

    def make_encoder(self, trunk: ModelSource | None = None) -> keras.Layer:
        """The `encoder` of the settings or the default one, followed by any `trunk`."""
        return self._builder.encoder(trunk)

    def make_network(
        self,
        name: str,
        default: ModelSource,
        outputs: int | Head | Sequence[int],
        action_size: int | None = None,
        more_features: int = 0,
    ) -> keras.Layer:
        """The model of the setting `name`, or else `default`, built on the encoder's features.

        `outputs` is the size that it must give, a choice of sizes, or the head that reads it.
        With `action_size` it takes `[features, action]`. Its rows are longer by `more_features`.
        """
        sizes = outputs if isinstance(outputs, Head) else tf.nest.flatten(outputs)
        return self._builder.checked_network(name, default, sizes, action_size, more_features)

    def make_twin(self, model: keras.Layer) -> keras.Layer:
        """A second model like one from `make_network`, with other starting weights."""
        return self._builder.twin(model, type(self).__name__)

    def make_target(self, model: keras.Layer) -> keras.Layer:
        """A copy of `model`, which follows it as `schedule_targets` says."""
        target = self._builder.target(model)
        self._learner.targets.pairs.append((target, model))
        return target

    def schedule_targets(self, tau: Any, every_updates: int = 1, every_steps: Any = None) -> None:
        """Move each target the share `tau` of the way, by updates or else by `every_steps`."""
        targets = self._learner.targets
        by_steps = tf.is_tensor(every_steps) or bool(every_steps)
        targets.rate, targets.every_steps = tau, every_steps if by_steps else None
        targets.every_updates = None if by_steps else every_updates

    def make_policy(self, encoder: keras.Layer, network: keras.Layer, head: Head) -> Policy:
        """The model that acts and is exported. Use its `head` from then on."""
        return self._builder.policy(encoder, network, head)

    def make_optimizer(
        self, model: Trainable | Sequence[Trainable], learning_rate: Any = None
    ) -> keras.Optimizer:
        """A new optimizer of the kind in the settings, ready for a model or a list of them."""
        return self._learner.optimizers.make(as_list(model), learning_rate)

    def add_info_column(
        self,
        name: str,
        shape: Sequence[int] = (),
        default: float | None = None,
        needed_by: str | None = None,
    ) -> None:
        """Store `info[name]` with each step, and give it to `train_step` as `batch.extras[name]`.

        A step whose `info` lacks it gets `default`. Without one, that is an error, which
        names any setting that it is `needed_by`.
        """
        self._builder.require_new_column(name)
        sizes = tuple(whole_number("A column's shape", n) for n in np.ravel(shape).tolist())
        self._builder.info_columns[name] = InfoColumn(sizes, default, needed_by)

    def add_actor_column(self, name: str, function: ActorColumn) -> None:
        """Store `function(output, mask, action)` as each action is taken, as `batch.extras[name]`.

        It is tensor code, given the policy network's output and the action as a batch holds it.
        """
        self._builder.require_new_column(name)
        self._builder.actor_columns[name] = function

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
        limit, parts = getattr(self.tunables, "max_gradient_norm", None), as_list(model)
        penalty = self._learner.penalty_on(parts)
        result, norm, finite = safe_step(loss_function, parts, optimizer, limit, penalty, share)
        held = saving.Attributes(vars(self)).held
        # One in a list or a dict has only an index, and logs under the plain tag.
        names = (k for k, v in held.items() if v is optimizer and not k.split(".")[-1].isdigit())
        name = next(names, "optimizer")
        prefix = name.removesuffix("optimizer").replace(".", "_")
        self._learner.metrics.add_update(finite, {f"train/{prefix}gradient_norm": norm})
        return result

    def every(
        self, updates: int, function: Callable[..., Mapping[str, tf.Tensor]], *tensors: Any
    ) -> None:
        """In `train_step`, call `function(*tensors)` once per `updates`, and log its scalars."""
        self._learner.every(updates, function, *tensors)
