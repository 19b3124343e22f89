"""Making updates with an algorithm's `train_step`: counters, targets and metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.compiling import Placement
from tfagents_lite.errors import DivergedError, UsageError
from tfagents_lite.models import move_target
from tfagents_lite.ops import Tensors
from tfagents_lite.optimizers import Optimizers, Trainable, trainable_weights
from tfagents_lite.programs import Programs
from tfagents_lite.settings import AgentSettings
from tfagents_lite.state import StateDict, Stored
from tfagents_lite.tunables import Keys, Tunables
from tfagents_lite.values import Totals

_SLOTS = 32
_FAILURES = "failures"

_T = TypeVar("_T")


class Metrics:
    """A sum and a count per tag, in one variable, since each costs time at an XLA call."""

    def __init__(self, tags: list[str]) -> None:
        """`tags` has the tag of each slot. Programs that are kept have theirs in it already."""
        self._tags = tags
        self._tags += [_FAILURES] * (not tags)
        self.totals = tf.Variable(
            tf.zeros((2, _SLOTS)),
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )

    def add(self, scalars: Mapping[str, Any]) -> None:
        self._tags += [tag for tag in scalars if tag not in self._tags]
        if len(self._tags) > _SLOTS:
            raise UsageError(f"An agent can log at most {_SLOTS - 1} values: {self._tags[1:]}.")
        change = tf.zeros((2, _SLOTS))
        for tag, value in scalars.items():
            slot = np.arange(_SLOTS) == self._tags.index(tag)
            mean = tf.reduce_mean(tf.cast(value, tf.float32))
            pair = tf.where([[True], [False]], mean, 1.0)
            change = tf.where(slot & ~tf.math.is_nan(mean), pair, change)  # NaN: not measured.
        if tf.distribute.in_cross_replica_context():
            tf.distribute.get_strategy().run(self.totals.assign_add, (change,))
        else:
            self.totals.assign_add(change)

    def add_update(self, finite: tf.Tensor, scalars: Mapping[str, Any]) -> None:
        self.add({_FAILURES: ~finite, **scalars})

    def all_finite(self) -> tf.Tensor:
        """Whether every update since the last `drain` had a finite loss and gradient."""
        return tf.equal(tf.convert_to_tensor(self.totals)[0, 0], 0.0)

    @property
    def tags(self) -> list[str]:
        return self._tags[1:]

    def drain(self) -> tuple[Totals, bool]:
        """The totals since the last call, and whether an update failed."""
        totals = self.totals.numpy()
        self.totals.assign(np.zeros_like(totals))
        pairs = dict(zip(self._tags, map(tuple, totals.T.tolist()), strict=False))
        return pairs, pairs.pop(_FAILURES)[0] > 0


class Targets:
    """Target networks, and the schedule by which they move towards the networks that they copy."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.pairs: list[tuple[keras.Layer, keras.Layer]] = []
        """Each target, and its network."""
        self.rate: Any = None
        self.every_steps: Any = None
        self.every_updates: int | None = None

    def _move(self) -> None:
        for target, model in self.pairs:
            move_target(target, model, self.rate)

    def copy(self) -> None:
        """Make each target equal to its network."""
        for target, model in self.pairs:
            move_target(target, model, 1.0)

    def after_steps(self, before: tf.Tensor, after: tf.Tensor) -> None:
        if self.every_steps is not None and self.pairs:
            self._placement.when(after // self.every_steps > before // self.every_steps, self._move)

    def after_update(self, updates: tf.Variable) -> None:
        if self.every_updates == 1:
            self._move()
        elif self.every_updates:
            self._placement.when(tf.equal(updates % self.every_updates, 0), self._move)


class Penalty(NamedTuple):
    """A term that keeps a policy near logged actions, for one update."""

    policy: keras.Layer
    loss: Callable[[], tf.Tensor]
    weight: Any


class Algorithm(NamedTuple):
    """The functions that a learner gets from an agent."""

    name: str
    train_step: Callable[[], Callable[[Any, tf.Tensor], Mapping[str, tf.Tensor]]]
    """Returns the `train_step` to trace."""
    in_env_units: Callable[[str, tf.Tensor], tf.Tensor]
    """Converts a logged value, given its tag."""
    before_updates: Callable[[], None]


class Learner:
    """Makes updates, and holds what they change: counters, optimizers, targets and metrics."""

    def __init__(
        self, algorithm: Algorithm, settings: AgentSettings, seed: int, programs: Programs
    ) -> None:
        self._algorithm, self.name, self.seed = algorithm, algorithm.name, seed
        self.programs, self.placement = programs, programs.plan.placement
        self.key, self.tunables = self.placement.unreplicated(
            lambda: (Keys(seed), Tunables(settings))
        )
        self.optimizers = Optimizers(settings.optimizer, settings.rates())
        self.targets = Targets(self.placement)
        self.steps, self.updates, self.offline_updates = self.placement.unreplicated(
            lambda: [tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(3)]
        )
        with self.placement.scope():
            self.metrics = Metrics(programs.shelf.tags)
        own = self.steps, self.updates, self.offline_updates, self.metrics.totals, self.key.variable
        programs.know("learner", dict(enumerate(own)))
        programs.know("tunables", self.tunables.variables())
        self.requested = 0
        """The steps that callers have asked for. `steps` is this, rounded up to a rollout."""
        self.draws = 0
        """How many exploring actions the user's own loop has drawn."""
        self.diverged = False
        self.offline = False
        """Whether updates come from a dataset, so that schedules count them as steps."""
        self.python_errors: list[BaseException] = []
        """What Python code raised inside a program, where TensorFlow turns it into an OpError."""
        self.penalty_for: Callable[[Any], Penalty] | None = None
        """Gives each batch's penalty, if there is one. Drop the programs after setting it."""
        self._penalty: Penalty | None = None
        self._penalty_used = False

    @property
    def timeline_step(self) -> int:
        return int(self.steps.numpy() + self.offline_updates.numpy())

    def run(self, work: Callable[..., _T], *arguments: Any) -> tuple[_T, Totals]:
        """Call `work`, which may make updates. Returns its result and what they logged."""
        self.optimizers.refuse_assigned_rates()
        self.notice_freezing()
        with self.placement.scope():
            try:
                try:
                    result = work(*arguments)
                except tf.errors.OpError as error:
                    if not self.programs.drop_xla_after(error):
                        raise
                    result = work(*arguments)
            except tf.errors.OpError:
                if not self.python_errors:
                    raise
                original = self.python_errors.pop()
                raise original from original.__cause__
            finally:
                self.optimizers.note_rates()
            totals, failed = self.metrics.drain()
        self.diverged |= failed
        self.refuse_if_diverged("train on")
        return result, {tag: pair for tag, pair in totals.items() if math.isfinite(pair[0])}

    def notice_freezing(self) -> None:
        """Let the agent renew its programs and optimizers, if layers were frozen or unfrozen."""
        self._algorithm.before_updates()

    def update(self, batch: Any) -> dict[str, tf.Tensor]:
        """One `train_step` with its bookkeeping. Returns its results, joined over replicas."""
        self.optimizers.apply_schedules(
            self.steps + self.offline_updates if self.offline else self.steps
        )
        train_step = self._algorithm.train_step()
        key = self.key("update", self.updates)
        self._penalty = self.penalty_for(batch) if self.penalty_for else None
        self._penalty_used = False
        try:
            if self.placement.strategy is None:
                results = self._logged(train_step(batch, key))
            else:
                results = _joined(
                    self.placement.per_replica(lambda *x: self._logged(train_step(*x)), batch, key)
                )
            if self._penalty and self._penalty.policy.trainable_weights and not self._penalty_used:
                name = "conservatism" if self.offline else "cloning_steps"
                raise UsageError(f"{name} needs train_step to update the policy with minimize.")
        finally:
            self._penalty = None
        self.updates.assign_add(1)
        self.targets.after_update(self.updates)
        return results

    def _logged(self, results: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        if not isinstance(results, Mapping):
            raise UsageError(f"train_step must return a dict of scalars, not {results!r:.60}.")
        self._log({tag: x for tag, x in results.items() if tag != "td_error"})
        return {tag: tf.cast(x, tf.float32) for tag, x in results.items()}

    def _log(self, scalars: Mapping[str, tf.Tensor]) -> None:
        self.metrics.add({tag: self._algorithm.in_env_units(tag, x) for tag, x in scalars.items()})

    def every(
        self, updates: int, function: Callable[..., Mapping[str, tf.Tensor]], *tensors: Any
    ) -> None:
        """As `Agent.every`."""

        def logged(*tensors: Any) -> None:
            self._log(function(*tensors))

        if updates == 1:
            logged(*tensors)
        else:
            # An eager update may skip `function`, and with it the penalty. That is no mistake.
            self._penalty_used |= tf.executing_eagerly()
            self.placement.when(tf.equal((self.updates + 1) % updates, 0), logged, *tensors)

    def penalty_on(self, parts: Sequence[Trainable]) -> Callable[[], tf.Tensor] | None:
        """The present update's weighted penalty, if `parts` hold any of the policy's weights."""
        penalty = self._penalty
        if penalty is None:
            return None
        held = {id(weight) for weight in trainable_weights(parts)}
        if held.isdisjoint([id(weight) for weight in penalty.policy.trainable_weights]):
            return None
        self._penalty_used = True

        def weighted() -> tf.Tensor:
            loss = penalty.loss()
            self.metrics.add({"loss/imitation": loss})
            return penalty.weight * loss

        return weighted

    def refuse_if_diverged(self, doing: str) -> None:
        if self.diverged:
            raise DivergedError(
                f"Cannot {doing}: {self.name} diverged by step {self.timeline_step:,}, when a loss "
                "or a gradient stopped being finite. That update was not applied. Lower "
                "learning_rate or set max_gradient_norm; then start again, load a checkpoint, or "
                "call set_weights."
            )

    def state(self, replay: bool) -> StateDict:
        return {"state/steps": self.steps, "state/updates": self.updates}

    def restore(self, stored: Stored) -> None:
        stored.assign(self.state(replay=False))


def _joined(parts: Sequence[Tensors]) -> Tensors:
    """The replicas' results as one: all of their errors, and the mean of everything else."""
    if len(parts) == 1:
        return dict(parts[0])
    stacked = {tag: tf.stack([part[tag] for part in parts]) for tag in parts[0]}
    return {
        tag: tf.reshape(x, [-1]) if tag == "td_error" else tf.reduce_mean(x)
        for tag, x in stacked.items()
    }
