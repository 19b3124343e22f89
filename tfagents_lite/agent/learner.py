"""The part of an agent that an algorithm is written with: networks, optimizers and updates."""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.compute import placement
from tfagents_lite.compute.compiling import Traced
from tfagents_lite.compute.metrics import Metrics
from tfagents_lite.compute.placement import Jit, Placement
from tfagents_lite.envs.batch import Totals
from tfagents_lite.errors import DivergedError, UsageError
from tfagents_lite.learning import gradients
from tfagents_lite.learning.attributes import Attributes
from tfagents_lite.learning.gradients import Trainable
from tfagents_lite.learning.optimizers import Optimizers
from tfagents_lite.networks import models
from tfagents_lite.networks.models import Recipe
from tfagents_lite.ops.keys import stream_key
from tfagents_lite.policies.policy import Policy
from tfagents_lite.policies.preprocessing import Preprocessor
from tfagents_lite.spaces.task import Task


class Learner:
    policy: Policy
    """The Keras model that acts, from raw observations to the env's actions."""
    optimizer: keras.Optimizer

    def _start(self, task: Task, settings: Any, seed: int, reusable: Mapping[Any, Any]) -> None:
        self._task, self._settings, self._seed = task, settings, seed
        self._placement = Placement(settings.device)
        self._diverged = False
        self._built: dict[str, keras.Layer] = {}
        self._reusable, self._made = reusable, dict[Any, Any]()
        self._optimizers = Optimizers(settings)
        self._switches: list[tuple[Any, bool]] | None = None
        self._jit_level: Jit | None = None
        self._programs: dict[str, Any] = {}
        self._steps, self._updates = self._placement.unreplicated(
            lambda: [tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(2)]
        )
        with self._placement.scope():
            self._metrics = Metrics()
            self._preprocessor = self._once(
                "preprocessor", lambda: Preprocessor(task, settings.normalize_observations)
            )

    def _once(self, name: Any, make: Callable[[], Any]) -> Any:
        """What `make` gives. Under `configure`, the object that it gave before."""
        key = (name, sum(made == name for made, _ in self._made))
        self._made[key] = self._reusable[key] if key in self._reusable else make()
        return self._made[key]

    def _attributes(self) -> Attributes:
        plumbing = ("_built", "_made", "_reusable", "_switches", "_programs")
        return Attributes({k: v for k, v in vars(self).items() if k not in plumbing})

    def _notice_freezing(self, undecayed: Sequence[keras.Variable] = ()) -> None:
        """Programs and optimizers hold the weights that were trainable when they were made."""
        known = self._switches is not None
        if known and not undecayed and all(x.trainable == was for x, was in self._switches or ()):
            return

        def replace(old: keras.Optimizer, new: keras.Optimizer) -> None:
            for name, value in vars(self).items():
                if name != "_switches" and any(x is old for x in keras.tree.flatten(value)):
                    swapped = keras.tree.map_structure(lambda x: new if x is old else x, value)
                    vars(self)[name] = swapped

        self._drop_programs()
        with self._placement.scope():
            self._trainable_changed()
            self._optimizers.renew(replace, undecayed)
        self._switches = [(x, x.trainable) for x in self._attributes().switches().values()]

    def _trainable_changed(self) -> None:
        """Called when weights may have been frozen or unfrozen."""

    @property
    def settings(self) -> Any:
        """The frozen settings, with the defaults filled in."""
        return self._settings

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def steps(self) -> int:
        """Transitions seen so far, summed over the envs."""
        return int(self._steps.numpy())

    @property
    def updates(self) -> int:
        """Calls of `train_step` so far."""
        return int(self._updates.numpy())

    @property
    def device(self) -> str:
        """Where the networks are, such as `"GPU:0"`."""
        return str(self._placement)

    def build(self) -> None:
        """Create the networks, `policy` and the optimizers.

        A subclass may extend this. Any model, optimizer or variable that it keeps as an
        attribute is saved with the agent.
        """
        raise UsageError(f"{type(self).__name__} has no build method. Subclass an algorithm.")

    def settings_changed(self, names: frozenset[str]) -> None:
        """Called when `configure` or `load` has changed `names`, and restored the state.

        Extend it for a setting that only gives some learnt value its start.
        """

    def train_step(self, batch: Any, key: tf.Tensor) -> dict[str, tf.Tensor]:
        """Make one update, and return the scalars to log. `key` is an int32 pair."""
        raise NotImplementedError

    def make_optimizer(
        self, model: Trainable | Sequence[Trainable], learning_rate: Any = None
    ) -> keras.Optimizer:
        """A new optimizer of the kind in the settings, ready for a model or a list of them."""
        return self._optimizers.make(gradients.as_list(model), learning_rate)

    def minimize(
        self,
        loss_function: Callable[[], Any],
        model: Trainable | Sequence[Trainable],
        optimizer: keras.Optimizer,
    ) -> Any:
        """Take one gradient step on a model or a list of them, and return what the loss did.

        `loss_function` returns a mean loss, or a tuple that starts with one. This adds the
        models' regularizers, scales the loss, sums over replicas, clips, and logs the norm.
        A loss that is not finite leaves the weights alone and stops training.
        """
        limit = getattr(self.settings, "max_gradient_norm", None)
        result, norm, finite = gradients.minimize(
            loss_function, gradients.as_list(model), optimizer, limit
        )
        name = next((k for k, v in vars(self).items() if v is optimizer), "optimizer")
        prefix = name.removesuffix("optimizer").lstrip("_")
        self._metrics.add_update(finite, {f"train/{prefix}gradient_norm": norm})
        return result

    def every(
        self, updates: int, function: Callable[..., Mapping[str, tf.Tensor]], *tensors: Any
    ) -> None:
        """In `train_step`, call `function(*tensors)` in one of every `updates` updates.

        It returns scalars to log.
        """

        def logged(*tensors: Any) -> None:
            self._metrics.add(function(*tensors))

        if updates == 1:
            logged(*tensors)
        else:
            self._placement.when(tf.equal((self._updates + 1) % updates, 0), logged, *tensors)

    def _network(
        self,
        name: str,
        default: Recipe,
        inputs: Any,
        sizes: Sequence[int] = (),
        harmless: Sequence[str] = (),
    ) -> keras.Layer:
        """Build the model that the setting `name` asks for, or else `default`.

        With `sizes` its output must be free, but for the last activations in `harmless`.
        """
        recipe = getattr(self.settings, name, None)
        chosen = default if recipe is None else recipe
        model = self._once(name, lambda: models.realize(name, chosen, inputs, sizes))
        if recipe is not None and name not in self._built:
            self._built[name] = model
            last = models.last_activation(model, inputs) if sizes and not self._reusable else None
            if last is not None and last not in harmless:
                warnings.warn(
                    f"The {name} ends in {last}, which bounds an output that must be free. End it "
                    "in a linear layer: the agent adds any softmax, squashing and scaling itself.",
                    stacklevel=2,
                )
        return model

    def _encode_example(self) -> tuple[keras.Layer, Any, tf.Tensor]:
        """The encoder, with a preprocessed batch and the features that it makes of it."""
        example = self._preprocessor.apply(self._task.zeros(3))
        encoder = self._network("encoder", self._preprocessor.default_encoder, example)
        return encoder, example, tf.cast(encoder(example, training=False), tf.float32)

    def _models(self) -> list[keras.Layer]:
        return list(self._attributes().of_type(keras.Layer).values())

    def _update(self, batch: Any) -> dict[str, tf.Tensor]:
        """One `train_step` with its bookkeeping. Returns its results, joined over replicas."""
        self._optimizers.apply_schedules(self._steps)
        step = self.train_step
        own = str(getattr(step, "__module__", "")).startswith("tfagents_lite.")
        if not (own or tf.executing_eagerly() or self._placement.strategy):
            # AutoGraph, as in Keras, lets an override use `if` on tensors.
            step = tf.function(step)

        def logged(batch: Any, key: tf.Tensor) -> dict[str, tf.Tensor]:
            results = step(batch, key)
            if not isinstance(results, Mapping):
                raise UsageError(f"train_step must return a dict of scalars, not {results!r:.60}.")
            self._metrics.add({k: v for k, v in results.items() if k != "td_error"})
            return {k: tf.cast(v, tf.float32) for k, v in results.items()}

        key = stream_key(self._seed, "update", self._updates)
        parts = self._placement.per_replica(logged, batch, key)
        self._updates.assign_add(1)
        if len(parts) == 1:
            return dict(parts[0])
        joined = {name: tf.stack([part[name] for part in parts]) for name in parts[0]}
        return {
            name: tf.reshape(x, [-1]) if name == "td_error" else tf.reduce_mean(x)
            for name, x in joined.items()
        }

    @property
    def _jit(self) -> Jit:
        if self._jit_level is None:
            self._jit_level = self._choose_jit()
        return self._jit_level

    def _choose_jit(self) -> Jit:
        settings = self.settings
        if settings.run_eagerly or not settings.jit_compile or self._placement.strategy:
            return Jit.NOTHING
        # On a CPU, a convolution is ten times slower inside an XLA loop than outside one.
        if self._placement.on_cpu and placement.has_convolution(self._models()):
            return Jit.UPDATE
        return Jit.LOOP

    def _program(self, name: str, function: Callable[..., Any], level: Jit) -> Callable[..., Any]:
        """`function`, traced once, and compiled if XLA may take a part as large as `level`."""
        if self.settings.run_eagerly:
            return function
        if name not in self._programs:
            self._programs[name] = Traced(function, jit=self._jit >= level)
        return self._programs[name]

    def _run(self, work: Callable[[], Any]) -> tuple[Any, Totals]:
        """Call `work`, without XLA if XLA refuses it. Returns its result and what it logged."""
        self._notice_freezing()
        self._optimizers.note_rates(warn=True)
        with self._placement.scope():
            try:
                result = work()
            except tf.errors.OpError as error:
                optional = self.settings.jit_compile == "auto" and self._jit > Jit.NOTHING
                if not (optional and placement.is_compile_failure(error)):
                    raise
                node = re.search(r"\{\{node ([^}]+)\}\}", error.message)
                warnings.warn(
                    f"XLA cannot compile {node[1] if node else 'a part of this agent'}, so "
                    "training goes on without it, more slowly. Set jit_compile=False to skip "
                    "the attempt.",
                    stacklevel=4,
                )
                self._drop_programs()
                self._jit_level = Jit.NOTHING
                result = work()
            finally:
                self._optimizers.note_rates(warn=False)
            totals, failed = self._metrics.drain()
        self._diverged |= failed
        self._require_health("train on")
        return result, {tag: pair for tag, pair in totals.items() if math.isfinite(pair[0])}

    def _drop_programs(self) -> None:
        self._programs.clear()

    def _require_health(self, doing: str) -> None:
        if self._diverged:
            raise DivergedError(
                f"Cannot {doing}: {type(self).__name__} diverged by step {self.steps:,}, when a "
                "loss or a gradient stopped being finite. That update was not applied. Lower "
                "learning_rate, set max_gradient_norm, or normalise observations and rewards; "
                "then start again, load a checkpoint, or call set_weights."
            )
