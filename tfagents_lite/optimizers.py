"""An agent's optimizers: the kinds, making and restoring them, and one safe step."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.errors import SettingsError, UsageError
from tfagents_lite.networks import layers_in, serializable
from tfagents_lite.schedules import Schedule, VariableSchedule
from tfagents_lite.state import StateMismatchError, Stored

Trainable: TypeAlias = keras.Layer | keras.Variable
_UPDATES_AHEAD = [0, *np.unique(np.geomspace(1, 1e9, 200).astype(int)).tolist()]


KerasSchedule = keras.optimizers.schedules.LearningRateSchedule


class _Packed(keras.optimizers.Optimizer):
    """Runs an elementwise optimizer on one long vector, with the same results.

    Each variable costs microseconds at every call into XLA, and a small network's slots
    cost more that way than its arithmetic does.
    """

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            weights = list(variables)
            self._weights = lambda: weights  # Hidden from Keras, which would adopt them.
            size = sum(math.prod(weight.shape) for weight in weights)
            self._change = keras.Variable("zeros", (size,), "float32", name="change")
            super().build([self._change])

    def pack(self, grads: Sequence[Any], variables: Sequence[Any]) -> tuple[tf.Tensor, set[int]]:
        """The gradients as one vector, and the ids of the TensorFlow variables that have one."""
        weights = self._weights()
        found = {
            id(w.value if isinstance(w, keras.Variable) else w): g
            for w, g in zip(variables or weights, grads, strict=True)
            if g is not None
        }
        if found.keys() - {id(weight.value) for weight in weights}:
            raise UsageError("This optimizer was made for other variables. Use make_optimizer.")
        parts = [found[id(w.value)] if id(w.value) in found else tf.zeros(w.shape) for w in weights]
        return tf.concat([tf.reshape(part, [-1]) for part in parts], 0), set(found)

    def apply_packed(self, gradient: tf.Tensor, moving: set[int]) -> None:
        weights = self._weights()
        self._change.assign(tf.zeros(self._change.shape))
        super().apply([gradient], [self._change])
        changes = tf.split(self._change.value, [math.prod(weight.shape) for weight in weights])
        for weight, change in zip(weights, changes, strict=True):
            if id(weight.value) in moving:
                moved = weight.value + tf.reshape(change, weight.shape)
                weight.assign(weight.constraint(moved) if weight.constraint else moved)

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        self.apply_packed(*self.pack(grads, trainable_variables or ()))


class PackedAdam(_Packed, keras.optimizers.Adam):
    pass


class PackedRMSprop(_Packed, keras.optimizers.RMSprop):
    pass


_PACKED = {"adam": PackedAdam, "rmsprop": PackedRMSprop}
_LARGEST_PACKED = 100_000


def named_optimizer(name: str, weights: Sequence[keras.Variable]) -> type[keras.Optimizer]:
    small = 0 < sum(math.prod(weight.shape) for weight in weights) <= _LARGEST_PACKED
    packable = small and len(weights) > 1 and all(w.dtype == "float32" for w in weights)
    return _PACKED[name] if packable and name in _PACKED else OPTIMIZERS[name]


@serializable
class ClipUp(keras.optimizers.Optimizer):
    """Momentum on unit-length gradients, with a speed limit (Toklu et al., 2020).

    Lengths are taken per variable, and the limit is twice the learning rate.
    """

    def __init__(self, learning_rate: Any = 0.075, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = momentum

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        rate = tf.cast(learning_rate, tf.float32)
        stored = self.velocities[self._get_variable_index(variable)]
        direction = tf.math.divide_no_nan(gradient, tf.norm(gradient))
        velocity = self.momentum * stored.value + rate * direction
        velocity *= tf.minimum(1.0, tf.math.divide_no_nan(2.0 * rate, tf.norm(velocity)))
        self.assign(stored, velocity)
        self.assign_sub(variable, velocity)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum}


OPTIMIZERS = {"clipup": ClipUp} | {
    name.lower(): kind
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and not name.endswith("Optimizer")
}


def as_list(model: Trainable | Sequence[Trainable]) -> list[Trainable]:
    return list(model) if isinstance(model, list | tuple) else [model]


def trainable_weights(parts: Sequence[Trainable]) -> list[keras.Variable]:
    weights = [w for part in parts for w in getattr(part, "trainable_weights", [part])]
    return list({id(w): w for w in weights if w.trainable}.values())


def safe_step(
    loss_function: Callable[[], Any],
    parts: Sequence[Trainable],
    optimizer: keras.Optimizer,
    max_norm: Any,
    extra_loss: Callable[[], tf.Tensor] | None = None,
    share: Any = 1.0,
) -> tuple[Any, tf.Tensor, tf.Tensor]:
    """One gradient step that leaves every weight of `parts` finite, whatever the loss does.

    Returns the result of `loss_function`, the gradient's norm, and whether both were finite.
    """
    layers = [part for part in parts if isinstance(part, keras.Layer)]
    weights = trainable_weights(parts)
    # Batch-norm changes its statistics in the forward pass, before the loss is known.
    statistics = [w for x in layers if x.trainable for w in x.non_trainable_weights]
    guarded = [(w, tf.convert_to_tensor(w)) for w in weights + statistics if "float" in w.dtype]
    replica = tf.distribute.get_replica_context()
    replicas = replica.num_replicas_in_sync
    scale = tf.cast(optimizer.scale_loss(1.0), tf.float32)

    with tf.GradientTape() as tape:
        result = loss_function()
        loss = tf.convert_to_tensor(result[0] if isinstance(result, tuple) else result)
        if len(loss.shape):
            raise UsageError(f"A loss must be a scalar, but this one has shape {loss.shape}.")
        penalties = [tf.cast(penalty, tf.float32) for x in layers for penalty in x.losses]
        penalties += [extra_loss()] if extra_loss else []
        loss = sum(penalties, tf.cast(loss, tf.float32))
        scaled = loss * (scale / replicas)
    found = tape.gradient(scaled, [w.value for w in weights])
    used = [w for w, gradient in zip(weights, found, strict=True) if gradient is not None]
    if not used:
        if weights:
            raise UsageError("The loss does not depend on the model that was given to minimize.")
        return result, tf.constant(0.0), tf.math.is_finite(loss)
    gradients = [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]
    if replicas > 1:
        loss, *gradients = replica.all_reduce("sum", [loss, *gradients])
    if isinstance(optimizer, _Packed):  # The norm and the clipping then take one pass each.
        packed, moving = optimizer.pack(gradients, used)
        gradients = [packed]

    norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(g / scale)) for g in gradients]))
    usable = finite = tf.math.is_finite(loss) & tf.math.is_finite(norm)
    # The optimizer sums over the replicas once more.
    factor = (1.0 if max_norm is None else max_norm / tf.maximum(norm, max_norm)) / replicas
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        # A loss-scaling optimizer must see the overflow to find its scale. It skips the step.
        optimizer.apply([g * factor for g in gradients], used)
        finite = tf.math.is_finite(loss)
    elif isinstance(optimizer, _Packed):
        optimizer.apply_packed(tf.where(usable, packed * factor, 0.0), moving)
    else:
        optimizer.apply([tf.where(usable, g * factor, 0.0) for g in gradients], used)
    for weight, before in guarded:
        after = tf.convert_to_tensor(weight)
        if weight.trainable and (tf.is_tensor(share) or share != 1):
            after += tf.cast(1.0 - share, after.dtype) * (before - after)
        weight.assign(tf.where(finite & tf.math.is_finite(after), after, before))
    return result, tf.where(usable, norm, 0.0), finite


@dataclasses.dataclass
class _Entry:
    parts: Sequence[Trainable]
    rate: Any
    # The setting that gives the rate.
    setting: str
    optimizer: keras.Optimizer = None
    weights: Sequence[keras.Variable] = ()
    # What a schedule last set the rate to, which shows if anything else has set it since.
    scheduled_rate: float | None = None
    # The variable or Keras schedule that traced updates read the rate from.
    source: Any = None
    # `rate` as traced updates read it, unless it is Keras's schedule.
    held: VariableSchedule | None = None

    @property
    def scheduled(self) -> bool:
        return isinstance(self.rate, Schedule | KerasSchedule)

    def __str__(self) -> str:
        keras_schedule = isinstance(self.rate, KerasSchedule)
        return f"{self.setting}={type(self.rate).__name__ if keras_schedule else self.rate}"

    def note_rate(self) -> None:
        if isinstance(self.rate, Schedule):
            self.scheduled_rate = float(self.optimizer.learning_rate.numpy())

    def is_assigned(self) -> bool:
        """Whether something else has set a rate that follows a schedule."""
        if not isinstance(self.rate, Schedule):
            return False
        return float(self.optimizer.learning_rate.numpy()) != self.scheduled_rate

    def stays_at_zero(self, step: int) -> bool:
        """Whether its schedule gives 0 from now on."""
        if isinstance(self.rate, Schedule):
            return self.rate.at(step) == self.rate.end == 0
        # A Keras schedule counts updates, and may rise again, so its future is sampled.
        done = int(self.optimizer.iterations)
        return not any(self.rate(tf.constant(done + ahead, tf.int64)) for ahead in _UPDATES_AHEAD)


def _inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _source_of_rate(optimizer: keras.Optimizer) -> Any:
    # Keras's public property gives a schedule's value, and never the schedule.
    return getattr(_inner(optimizer), "_learning_rate", None)


def _counter_index(optimizer: keras.Optimizer) -> int:
    """Where `variables` holds the count of updates. A rate that is a number comes next."""
    return len(optimizer.variables) - len(_inner(optimizer).variables)


def _replace(attributes: dict[str, Any], old: Any, new: Any) -> None:
    for name, value in attributes.items():
        if any(x is old for x in keras.tree.flatten(value)):
            attributes[name] = keras.tree.map_structure(lambda x: new if x is old else x, value)


class Optimizers:
    """Makes optimizers of the kind `choice`. `rates` has the settings that give their rates."""

    def __init__(self, choice: str | keras.Optimizer, rates: Mapping[str, Any]) -> None:
        self._choice, self._rates, self._rate = choice, rates, rates["learning_rate"]
        self._entries: list[_Entry] = []
        self._undecayed: set[int] = set()

    def make(self, parts: Sequence[Trainable], rate: Any) -> keras.Optimizer:
        rate = self._rate if rate is None else rate
        setting = next((name for name, x in self._rates.items() if x is rate), "learning_rate")
        entry = _Entry(parts, rate, setting)
        self._build(entry)
        if isinstance(rate, int | float | Schedule):
            entry.held = VariableSchedule(rate)
        entry.note_rate()
        self._entries.append(entry)
        return entry.optimizer

    def _build(self, entry: _Entry) -> None:
        choice, rate, weights = self._choice, entry.rate, trainable_weights(entry.parts)
        start = float(rate(0)) if isinstance(rate, Schedule) else rate
        if isinstance(choice, str):
            optimizer = named_optimizer(choice, weights)(learning_rate=start)
        else:
            optimizer = type(choice).from_config({**choice.get_config(), "learning_rate": start})
            optimizer.exclude_from_weight_decay([w for w in weights if not self.decays(w)])
        layers = layers_in(*(part for part in entry.parts if isinstance(part, keras.Layer)))
        if any(layer.compute_dtype == "float16" for layer in layers):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        optimizer.build(weights)
        entry.optimizer, entry.weights = optimizer, weights
        entry.source = _source_of_rate(optimizer)

    def discard(self, optimizer: keras.Optimizer) -> None:
        self._entries = [entry for entry in self._entries if entry.optimizer is not optimizer]

    def decays(self, weight: keras.Variable) -> bool:
        # Keras leaves these exclusions out of a config, and has no public way to read them.
        listed = getattr(self._choice, "_exclude_from_weight_decay", ())
        pattern = getattr(self._choice, "_exclude_from_weight_decay_pattern", None)
        named = pattern is not None and pattern.search(weight.name)
        return not (named or id(weight) in listed or id(weight) in self._undecayed)

    def renew(self, attributes: dict[str, Any], undecayed: Sequence[keras.Variable] = ()) -> None:
        """Start afresh each optimizer whose weights were frozen, unfrozen or named here.

        The new one keeps the rate, and takes the old one's place in `attributes`.
        """
        newly = {id(weight) for weight in undecayed if self.decays(weight)}
        self._undecayed |= newly
        for entry in self._entries:
            old, wanted = entry.optimizer, list(map(id, trainable_weights(entry.parts)))
            if wanted != list(map(id, entry.weights)) or newly.intersection(wanted):
                self._build(entry)
                at = _counter_index(old) + (not isinstance(entry.rate, KerasSchedule))
                entry.optimizer.variables[at].assign(old.variables[at])
                _replace(attributes, old, entry.optimizer)

    def apply_schedules(self, step: tf.Tensor) -> None:
        for entry in self._entries:
            if entry.held is not None:
                rate = entry.optimizer.learning_rate
                rate.assign(entry.held(step, unscheduled=rate.value))

    def variables(self) -> dict[str, Any]:
        """The optimizers' variables, and those of their schedules."""
        found: dict[str, Any] = {}
        for number, entry in enumerate(self._entries):
            held = [*entry.optimizer.variables, *([entry.held.variable] if entry.held else [])]
            found |= {f"{number}/{index}": x for index, x in enumerate(held)}
        return found

    def constants(self) -> list[Any]:
        """What a traced step takes from the optimizers as it stands, and never reads again."""
        return [
            (
                x.rate if x.held is None else None,
                repr(_inner(x.optimizer).get_config() | {"name": None, "learning_rate": None}),
                [self.decays(weight) for weight in x.weights],
            )
            for x in self._entries
        ]

    def note_rates(self) -> None:
        """Remember where the schedules have left the rates."""
        for entry in self._entries:
            entry.note_rate()

    def refuse_assigned_rates(self) -> None:
        """Raise if a rate was set by hand in a way that training would ignore or override."""
        for entry in self._entries:
            if _source_of_rate(entry.optimizer) is not entry.source:
                raise SettingsError(
                    "A schedule assigned to an optimizer's learning_rate is neither compiled nor "
                    f"saved. Give it as agent.configure({entry.setting}=...)."
                )
            if entry.is_assigned():
                rate = float(entry.optimizer.learning_rate.numpy())
                raise SettingsError(
                    f"An optimizer's rate was set to {rate:g}, but the schedule {entry} would "
                    f"override that. Use agent.configure({entry.setting}={rate:g}), or give "
                    "the schedule there again to keep it."
                )

    def has_assigned_rate(self, optimizer: keras.Optimizer) -> bool:
        """Whether its rate was set by hand beside a schedule."""
        return any(x.optimizer is optimizer and x.is_assigned() for x in self._entries)

    def refuse_schedules(self, callback: str) -> None:
        """Raise if a rate that `callback` is going to set follows a schedule."""
        for entry in self._entries:
            if entry.scheduled:
                raise SettingsError(
                    f"{callback} cannot set a rate that follows the schedule {entry}. Leave it "
                    f"out, or first give a number: agent.configure({entry.setting}=...)."
                )

    def refuse_zero_rates(self, step: int, only: keras.Optimizer | None = None) -> None:
        """Raise if the scheduled rates, or that of `only`, are all 0 from `step` on."""
        entries = [x for x in self._entries if x.scheduled and only in (None, x.optimizer)]
        if entries and all(entry.stays_at_zero(step) for entry in entries):
            first = entries[0]
            raise SettingsError(
                f"The schedule {first} is at 0 from step {step:,} on, so these updates would "
                "learn nothing. Give a number or a longer schedule, with "
                f"agent.configure({first.setting}=...) or --set {first.setting}=..."
            )

    def follow(self, leader: keras.Optimizer) -> None:
        """Move the other rates as `leader`'s has moved from its setting."""
        rate = float(leader.learning_rate)
        base = next((entry.rate for entry in self._entries if entry.optimizer is leader), None)
        for entry in self._entries:
            entry.optimizer.learning_rate = rate * (entry.rate / base) if base else rate

    def use_averages(self) -> bool:
        """Put the moving averages of `use_ema` into the weights. Returns whether there were any."""
        averaging = [x for x in self._entries if _inner(x.optimizer).use_ema]
        for entry in averaging:
            if int(entry.optimizer.iterations):
                entry.optimizer.finalize_variable_values(entry.weights)
        return bool(averaging)

    def restore(
        self, optimizer: keras.Optimizer, stored: Stored, keep_rate: bool, assigned: bool
    ) -> None:
        """Give one optimizer its state. Without `keep_rate`, its rate stays as it was built.

        `assigned` is what `has_assigned_rate` said when it was stored.
        """
        variables, values = list(optimizer.variables), list(stored.state)
        at = _counter_index(optimizer)
        counts_updates = len(variables) == at + 1 or variables[at + 1].name != "learning_rate"
        if "optimizer" in stored.changed and any(x.optimizer is optimizer for x in self._entries):
            # Another kind starts afresh, but a Keras schedule goes on from its count.
            variables, values = [variables[at]] * counts_updates, values[at:][:counts_updates]
        elif not keep_rate:
            if not counts_updates:
                del variables[at + 1]
            if len(values) == len(variables) + 1:
                del values[at + 1]
        if len(values) != len(variables):
            raise StateMismatchError(f"an optimizer has {len(values)} arrays, not {len(variables)}")
        stored.assign(dict(zip(values, variables, strict=True)))
        for entry in self._entries:
            if entry.optimizer is optimizer and assigned and keep_rate:
                entry.scheduled_rate = None
            elif entry.optimizer is optimizer:
                entry.note_rate()
