"""An agent's optimizers: making them, moving their rates, and restoring them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfagents_lite.errors import SettingsError
from tfagents_lite.learning.gradients import Trainable, trainable_weights
from tfagents_lite.networks import layers_in
from tfagents_lite.optimizers import named_optimizer
from tfagents_lite.schedules import Schedule
from tfagents_lite.settings import KerasSchedule
from tfagents_lite.state import MisfitError, Stored

_UPDATES_AHEAD = [0, *np.unique(np.geomspace(1, 1e9, 200).astype(int)).tolist()]


@dataclasses.dataclass
class _Entry:
    parts: Sequence[Trainable]
    rate: Any
    # The setting that gives the rate.
    setting: str
    optimizer: Any = None
    weights: Sequence[keras.Variable] = ()
    # What a schedule last set the rate to, which shows if anything else has set it since.
    scheduled_rate: float | None = None
    # The variable or Keras schedule that traced updates read the rate from.
    source: Any = None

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

    def is_spent(self, step: int) -> bool:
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
    def __init__(self, settings: Any) -> None:
        self._choice, self._rate = settings.optimizer, settings.learning_rate
        self._rates = {name: getattr(settings, name) for name in settings.rate_settings}
        self._entries: list[_Entry] = []
        self._undecayed: set[int] = set()

    def make(self, parts: Sequence[Trainable], rate: Any) -> keras.Optimizer:
        rate = self._rate if rate is None else rate
        setting = next((name for name, x in self._rates.items() if x is rate), "learning_rate")
        entry = _Entry(parts, rate, setting)
        self._build(entry)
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

    def refuse_schedules(self, rival: str) -> None:
        """Raise if a rate that `rival` is going to set follows a schedule."""
        for entry in self._entries:
            if entry.scheduled:
                raise SettingsError(
                    f"{rival} cannot set a rate that follows the schedule {entry}. Leave it out, "
                    f"or first give a number: agent.configure({entry.setting}=...)."
                )

    def refuse_spent_schedules(self, step: int, only: keras.Optimizer | None = None) -> None:
        """Raise if the scheduled rates, or that of `only`, are all 0 from `step` on."""
        entries = [x for x in self._entries if x.scheduled and only in (None, x.optimizer)]
        if entries and all(entry.is_spent(step) for entry in entries):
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
            raise MisfitError(f"an optimizer has {len(values)} arrays, not {len(variables)}")
        stored.assign(dict(zip(values, variables, strict=True)))
        for entry in self._entries:
            if entry.optimizer is optimizer and assigned and keep_rate:
                entry.scheduled_rate = None
            elif entry.optimizer is optimizer:
                entry.note_rate()
