"""Making updates with an algorithm's `train_step`, and counting them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfagents_lite.compute.metrics import Metrics
from tfagents_lite.compute.placement import Jit, Placement
from tfagents_lite.compute.runner import Runner
from tfagents_lite.envs.batch import Totals
from tfagents_lite.errors import DivergedError, UsageError
from tfagents_lite.learning.attributes import Attributes
from tfagents_lite.learning.gradients import Trainable, trainable_weights
from tfagents_lite.learning.optimizers import Optimizers
from tfagents_lite.learning.targets import Targets
from tfagents_lite.ops import stream_key
from tfagents_lite.state import State


class Penalty(NamedTuple):
    """A term that keeps a policy near logged actions, for one update."""

    policy: keras.Layer
    loss: Callable[[], tf.Tensor]
    weight: Any


class Learner:
    """What an experience trains: the algorithm, with its counters, optimizers and targets."""

    def __init__(self, algorithm: Any, settings: Any, seed: int) -> None:
        self.algorithm, self.settings, self.seed = algorithm, settings, seed
        self.placement = Placement(settings.device)
        self.runner = Runner(self.placement, settings)
        self.optimizers = Optimizers(settings)
        self.targets = Targets(self.placement, lambda: vars(algorithm))
        self.steps, self.updates, self.offline_updates = self.placement.unreplicated(
            lambda: [tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(3)]
        )
        with self.placement.scope():
            self.metrics = Metrics()
        self.preprocessor: keras.Layer | None = None
        self.unscaled: Callable[[Any], Any] = lambda value: value
        """Puts a critic's value into the env's units."""
        self.python_errors: list[BaseException] = []
        """What Python code raised inside a program, where TensorFlow turns it into an OpError."""
        self.diverged = self.offline = False
        self.penalty: Callable[[Any], Penalty] | None = None
        """Given each update's batch. Programs must be dropped when it is set."""
        self._penalty: Penalty | None = None
        self.penalized = False
        self.goals: Callable[[], Any] = lambda: None
        # The steps that callers have asked for, and the exploring actions that they have drawn.
        self.requested = self.draws = 0
        self._switches: list[tuple[Any, bool]] | None = None

    def state(self) -> State:
        return {"state/steps": self.steps, "state/updates": self.updates}

    def attributes(self) -> Attributes:
        # Format 1 sorts the statistics of observations under this name.
        return Attributes(vars(self.algorithm) | {"_preprocessor": self.preprocessor})

    def forget_unless_held(self, optimizer: keras.Optimizer) -> None:
        """A subclass's `build` may replace an optimizer that its parent made."""
        if not any(optimizer is held for held in self.attributes().held.values()):
            self.optimizers.discard(optimizer)

    def update(self, batch: Any) -> dict[str, tf.Tensor]:
        """One `train_step`, as an XLA program of its own where no larger one holds it."""
        if self.runner.jit != Jit.UPDATE:
            return self.update_inline(batch)
        return dict(self.runner.program("update", self.update_inline, Jit.UPDATE)(batch))

    def update_inline(self, batch: Any) -> dict[str, tf.Tensor]:
        """One `train_step` with its bookkeeping. Returns its results, joined over replicas."""
        self.optimizers.apply_schedules(
            self.steps + self.offline_updates if self.offline else self.steps
        )
        step = self.algorithm.train_step
        own = str(getattr(step, "__module__", "")).startswith("tfagents_lite.")
        if not (own or tf.executing_eagerly() or self.placement.strategy):
            # AutoGraph, as in Keras, lets an override use `if` on tensors.
            step = tf.function(step)

        def logged(batch: Any, key: tf.Tensor) -> dict[str, tf.Tensor]:
            results = step(batch, key)
            if not isinstance(results, Mapping):
                raise UsageError(f"train_step must return a dict of scalars, not {results!r:.60}.")
            self.log({k: v for k, v in results.items() if k != "td_error"})
            return {k: tf.cast(v, tf.float32) for k, v in results.items()}

        key = stream_key(self.seed, "update", self.updates)
        self._penalty, self.penalized = self.penalty and self.penalty(batch), False
        try:
            parts = self.placement.per_replica(logged, batch, key)
            if self._penalty and self._penalty.policy.trainable_weights and not self.penalized:
                name = "conservatism" if self.offline else "cloning_steps"
                raise UsageError(f"{name} needs train_step to update the policy with minimize.")
        finally:
            self._penalty = None
        self.updates.assign_add(1)
        self.targets.after_update(self.updates)
        if len(parts) == 1:
            return dict(parts[0])
        joined = {name: tf.stack([part[name] for part in parts]) for name in parts[0]}
        return {
            name: tf.reshape(x, [-1]) if name == "td_error" else tf.reduce_mean(x)
            for name, x in joined.items()
        }

    def log(self, scalars: Mapping[str, Any]) -> None:
        """Add to the metrics, in the env's units where the algorithm's `reward_powers` says how."""
        converted = dict(scalars)
        for tag in scalars:
            for _ in range(self.algorithm.reward_powers.get(tag, 0)):
                converted[tag] = self.unscaled(tf.cast(converted[tag], tf.float32))
        self.metrics.add(converted)

    def extra_loss(self, parts: Sequence[Trainable]) -> Callable[[], tf.Tensor] | None:
        """The present update's penalty, if `parts` hold any of the policy's weights."""
        penalty = self._penalty
        if penalty is None:
            return None
        held = {id(weight) for weight in trainable_weights(parts)}
        if held.isdisjoint([id(weight) for weight in penalty.policy.trainable_weights]):
            return None
        self.penalized = True

        def weighted() -> tf.Tensor:
            loss = penalty.loss()
            self.metrics.add({"loss/imitation": loss})
            return penalty.weight * loss

        return weighted

    def run(self, work: Callable[[], Any]) -> tuple[Any, Totals]:
        """Call `work`, which may make updates. Returns its result and what they logged."""
        self.optimizers.refuse_assigned_rates()
        self.notice_freezing()
        with self.placement.scope():
            try:
                result = self.runner.run(work)
            except tf.errors.OpError:
                if not self.python_errors:
                    raise
                error = self.python_errors.pop()
                raise error from error.__cause__
            finally:
                self.optimizers.note_rates()
            totals, failed = self.metrics.drain()
        self.diverged |= failed
        self.require_health("train on")
        return result, {tag: pair for tag, pair in totals.items() if math.isfinite(pair[0])}

    def notice_freezing(self, undecayed: Sequence[keras.Variable] = ()) -> None:
        """Programs and optimizers hold the weights that were trainable when they were made."""
        known = self._switches is not None
        if known and not undecayed and all(x.trainable == was for x, was in self._switches or ()):
            return
        self.runner.drop_programs()
        with self.placement.scope():
            self.algorithm.trainable_changed()
            self.optimizers.renew(vars(self.algorithm), undecayed)
        attributes = self.attributes()
        self.runner.consider(attributes.models())
        self._switches = [(x, x.trainable) for x in attributes.switches().values()]

    def require_health(self, doing: str) -> None:
        if self.diverged:
            raise DivergedError(
                f"Cannot {doing}: {type(self.algorithm).__name__} diverged by step "
                f"{self.steps.numpy() + self.offline_updates.numpy():,}, "
                "when a loss or a gradient stopped being finite. That "
                "update was not applied. Lower learning_rate or set max_gradient_norm; then start "
                "again, load a checkpoint, or call set_weights."
            )
