"""An agent's optimizers: making them, moving their rates, and restoring them."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfagents_lite.learning.gradients import Trainable, trainable_weights
from tfagents_lite.networks.models import layers_in
from tfagents_lite.networks.optimizers import named_optimizer
from tfagents_lite.schedules import Schedule
from tfagents_lite.settings.types import KerasSchedule
from tfagents_lite.state import MisfitError, Stored


@dataclasses.dataclass
class _Entry:
    parts: Sequence[Trainable]
    rate: Any
    optimizer: Any = None
    weights: Sequence[keras.Variable] = ()
    # What a schedule last set the rate to, which shows if anything else has set it since.
    scheduled_rate: float | None = None


def _inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _counter_index(optimizer: keras.Optimizer) -> int:
    """Where `variables` holds the count of updates. A rate that is a number comes next."""
    return len(optimizer.variables) - len(_inner(optimizer).variables)


def _replace(attributes: dict[str, Any], old: Any, new: Any) -> None:
    for name, value in attributes.items():
        if any(x is old for x in keras.tree.flatten(value)):
            attributes[name] = keras.tree.map_structure(lambda x: new if x is old else x, value)


class Optimizers:
    def __init__(self, settings: Any) -> None:
        self._choice, self._rate = settings.optimizer, settings.learning_rate
        self._entries: list[_Entry] = []
        self._undecayed: set[int] = set()

    def make(self, parts: Sequence[Trainable], rate: Any) -> keras.Optimizer:
        entry = _Entry(parts, self._rate if rate is None else rate)
        self._build(entry)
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

    def discard(self, optimizer: Any) -> None:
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
            if isinstance(entry.rate, Schedule):
                entry.optimizer.learning_rate.assign(entry.rate(step))

    def note_rates(self, warn: bool) -> None:
        """Read the scheduled rates. With `warn`, say so if they have moved since the last time."""
        for entry in self._entries:
            if isinstance(entry.rate, Schedule):
                rate = float(entry.optimizer.learning_rate.numpy())
                if warn and entry.scheduled_rate not in (None, rate):
                    warnings.warn(
                        f"A learning rate was set to {rate:g}, but its schedule, {entry.rate}, "
                        "overrides that. Use agent.configure(learning_rate=...) to replace it.",
                        stacklevel=2,
                    )
                entry.scheduled_rate = rate

    def is_scheduled(self) -> bool:
        return any(isinstance(entry.rate, Schedule | KerasSchedule) for entry in self._entries)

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

    def restore(self, optimizer: keras.Optimizer, stored: Stored, keep_rate: bool) -> None:
        """Give one optimizer its state. Without `keep_rate`, its rate stays as it was built."""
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
            raise MisfitError(f"an optimizer has {len(values)} arrays, not {len(variables)}")
        stored.assign(dict(zip(values, variables, strict=True)))
